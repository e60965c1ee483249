"""Which jobs a sweep runs next, given the results so far."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gptlab.analysis.requests import Request
from gptlab.execution.display import format_outcome
from gptlab.store.run import Result
from gptlab.store.sweep import Entry, SweepRecord
from gptlab.sweeps.plan import PlannedArm


class Policy(ABC):
    def __init__(self, arms: Sequence[PlannedArm]) -> None:
        self.arms = arms
        self.deadline = math.inf
        """The `time.monotonic()` value at which the policy stops requesting jobs."""

    @abstractmethod
    def get_next_jobs(self, results: Mapping[Request, Result]) -> list[Request]:
        """Return the jobs that it needs, the most urgent first. An empty list ends the sweep."""

    @abstractmethod
    def update_record(self, record: SweepRecord, entries: Mapping[Request, Entry]) -> None:
        """Store the policy's decisions in `record`."""

    def get_arm(self, request: Request) -> PlannedArm:
        return self.arms[request.arm]

    def get_speculative_jobs(self) -> list[Request]:
        """Return the jobs that it will probably need later, the most probable first."""
        return []

    def is_overdue(self) -> bool:
        """Return whether to call `get_next_jobs` again although no job has ended."""
        return False

    def format_announcement(self, new: int, done: int) -> str:
        """Return the line that announces `new` jobs, of which `done` have already finished."""
        return ""

    def format_result(self, request: Request, result: Result) -> str:
        """Return the text for an ended job's progress line."""
        return format_outcome(result)

    def get_progress(self) -> tuple[list[str], int]:
        """Return a line for each contrast, and the estimated count of jobs not yet requested."""
        return [], 0


class GridPolicy(Policy):
    """Every arm on every seed: seed by seed, so that a sweep stopped halfway is balanced.

    With `tuning_seeds`, all arms run on those, and only the `chosen` arms on the other seeds.
    """

    def __init__(
        self,
        arms: Sequence[PlannedArm],
        seeds: Sequence[int],
        tuning_seeds: Sequence[int] = (),
        chosen: Callable[[], Sequence[int]] = list,
    ) -> None:
        super().__init__(arms)
        self.later_seeds = [seed for seed in seeds if seed not in tuning_seeds]
        self.chosen, self.tuning_seeds = chosen, tuning_seeds
        self.tuning = bool(tuning_seeds)
        self.jobs = [Request(a, seed) for seed in tuning_seeds or seeds for a in range(len(arms))]

    def get_next_jobs(self, results: Mapping[Request, Result]) -> list[Request]:
        if self.tuning and all(job in results for job in self.jobs):
            self.tuning, chosen = False, self.chosen()
            self.jobs = [Request(arm, seed) for seed in self.later_seeds for arm in chosen]
        return [job for job in self.jobs if job not in results]

    def update_record(self, record: SweepRecord, entries: Mapping[Request, Entry]) -> None:
        record.pending = self.tuning

    def get_arm(self, request: Request) -> PlannedArm:
        arm = self.arms[request.arm]
        return replace(arm, job=replace(arm.job, tuning=request.seed in self.tuning_seeds))

    def format_announcement(self, new: int, done: int) -> str:
        stage, already = " to tune" * self.tuning, f", {done} already done" * bool(done)
        return f"{new} job{'s' * (new != 1)}{stage}{already}"
