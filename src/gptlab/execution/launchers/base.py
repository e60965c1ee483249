"""The interface between a sweep's scheduler and the machines that run its jobs."""

import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from gptlab.execution.hardware import Hardware
from gptlab.execution.job import Job
from gptlab.execution.ranks import check_in_child
from gptlab.store.run import Result


class Event(NamedTuple):
    """A job has begun to train or, with a `result`, has ended."""

    job: Job
    result: Result | None = None
    log: Path | None = None
    """Where to look for the cause of a failure, if not in the run's train.log."""
    is_returned: bool = False
    """Whether its group failed before the job ended, so that it must be started again."""


class Launcher(ABC):
    def check_jobs(self, jobs: list[Job], runs: int) -> list[Job]:
        """Return `jobs` with their sizes. Raise if one cannot run, before any has started.

        Each will be run about `runs` times.
        """
        gpus = ("any",) * self.can_use_gpus(jobs)  # each node will speak for itself
        any_node = Hardware(cores=1, threads=1, memory=sys.maxsize, gpus=gpus, compiler=True)
        return check_in_child(jobs, any_node, runs)[0]

    def can_use_gpus(self, jobs: list[Job]) -> bool:
        return True

    def resolve_job(self, job: Job) -> Job:
        """Return `job` with its `auto` values resolved, if its hardware is already known."""
        return job

    @abstractmethod
    def start_jobs(self, jobs: list[Job]) -> list[list[Job]]:
        """Start the jobs for which there is room, the earliest first. Return their run groups."""

    def count_free_members(self, job: Job) -> int:
        """Return the size up to which a run group of such jobs costs no more than a small one."""
        return 0

    def has_capacity(self, job: Job) -> bool:
        """Return whether a job like `job` could start now on idle hardware, at no cost."""
        return False

    def cancel_job(self, job: Job) -> None:  # noqa: B027
        """End a job that is no longer needed, where that is possible."""

    @abstractmethod
    def wait_for_events(self) -> list[Event]:
        """Return new events after a short wait, and forward any stop request to the jobs."""

    @abstractmethod
    def close(self) -> None:
        """Kill the remaining jobs."""
