"""One task on a cluster's node: a job, which forks its own ranks, or a run group."""

import signal
from contextlib import closing
from dataclasses import dataclass, replace
from types import FrameType
from typing import NamedTuple

import submitit

from gptlab.errors import GptlabError, describe_error
from gptlab.execution.group_process import GroupProcess
from gptlab.execution.hardware import resolve_job
from gptlab.execution.job import Job, ResolvedJob
from gptlab.execution.lifecycle import replan_job, run_group, run_submitted_job
from gptlab.execution.processes import start_server
from gptlab.execution.ranks import check_in_child
from gptlab.execution.resume import is_done, load_resumed_job
from gptlab.signals import StopRequest
from gptlab.store.run import Result

WARNING_SIGNAL = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
"""The signal that a task receives shortly before a timeout or pre-emption."""


class TaskResult(NamedTuple):
    results: dict[str | None, Result]
    """By `out`, for the jobs that this attempt has run."""
    group_error: str | None = None
    """Why the group failed. Its unfinished members must be submitted again."""


@dataclass
class NodeTask:
    jobs: list[Job]

    def __call__(self) -> TaskResult:
        """Run the jobs. On the warning signal, save before submitit's handler requeues them."""
        stop, warnings = StopRequest(), []

        def handle_warning(number: int, _: FrameType | None) -> None:
            warnings.append(number)
            stop.signal = stop.signal or number

        stop.install_handlers()
        requeue = signal.signal(WARNING_SIGNAL, handle_warning)
        # SLURM warns every process of the job. The ranks inherit this mask, and never receive it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [WARNING_SIGNAL])
        start_server()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [WARNING_SIGNAL])
        outcome = run_task(self.jobs, stop)
        if warnings and any(result.status == "interrupted" for result in outcome.results.values()):
            signal.signal(WARNING_SIGNAL, requeue)
            signal.raise_signal(WARNING_SIGNAL)
        return outcome

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Return the task to requeue: the same one, as its progress is in the run directories."""
        return submitit.helpers.DelayedSubmission(self)


def run_task(jobs: list[Job], stop: StopRequest) -> TaskResult:
    if len(jobs) == 1:
        return TaskResult({jobs[0].config.out: run_submitted_job(jobs[0], stop)})
    results: dict[str | None, Result] = {}
    try:
        for group in _resolve_members(jobs):
            with closing(GroupProcess(stop)) as process:
                ended, error = run_group(group, process, lambda: None)
            if error:
                return TaskResult({}, error)
            results |= {j.config.out: r for j, r in zip(group, ended, strict=True) if r}
    except (GptlabError, OSError) as failure:  # each member would fail alone too
        failed = replace(jobs[0].make_result(), status="failed", error=describe_error(failure))
        results = {job.config.out: failed for job in jobs}
    return TaskResult(results)


def _resolve_members(jobs: list[Job]) -> list[list[ResolvedJob]]:
    """Return the unfinished jobs, resolved on this node, by group key.

    There are several keys only if an earlier attempt resolved some members on other hardware.
    """
    (checked,), hardware = check_in_child([replan_job(jobs[0])])
    groups: dict[str, list[ResolvedJob]] = {}
    for job in jobs:
        job = load_resumed_job(replace(job, dataset=checked.dataset, code=checked.code))
        if not is_done(job):
            resolved = resolve_job(job, hardware)
            groups.setdefault(resolved.group_key, []).append(resolved)
    return list(groups.values())
