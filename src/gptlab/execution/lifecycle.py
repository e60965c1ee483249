"""Where every job starts: a single run, a sweep's job, a cluster's job or a launched rank's."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from gptlab.config.identity import find_differing_keys
from gptlab.errors import GptlabError, describe_error
from gptlab.execution.group_process import GroupProcess
from gptlab.execution.hardware import Hardware, resolve_job
from gptlab.execution.job import Job, ResolvedJob, plan_job
from gptlab.execution.ranks import ChildRanks
from gptlab.execution.resume import is_done, load_resumed_job, open_attempt, record_end
from gptlab.signals import StopRequest
from gptlab.store.files import lock_directory
from gptlab.store.run import Result


class Ranks(Protocol):
    """The processes that train a job."""

    def check_job(self, job: Job) -> tuple[Job, Hardware]:
        """Return the checked job and the hardware. Raise if its model cannot train."""

    def train_job(self, job: ResolvedJob, on_start: Callable[[], None]) -> str | None:
        """Wait until the ranks have ended. Return the error, if they failed."""


def run_job(job: Job, ranks: Ranks, on_start: Callable[[], None]) -> Result:
    """Start or resume `job`. `on_start` is called once a logger can read its directory."""
    job, checked = load_resumed_job(job), None
    if job.has_custom_code:  # the check adds what that code computes and reads to the identity
        checked = ranks.check_job(job)
        job = load_resumed_job(checked[0])
    if is_done(job):
        on_start()
        return job.run.read_result()
    resolved = resolve_job(*checked or ranks.check_job(job))
    with lock_directory(job.run.path):
        open_attempt(resolved)
        error: str | None = "the job ended without a result."
        try:
            error = ranks.train_job(resolved, on_start)
        finally:
            result = record_end(job.run, error)
    return result


def run_group(
    jobs: list[ResolvedJob], process: GroupProcess, on_start: Callable[[], None]
) -> tuple[list[Result | None], str | None]:
    """Train unfinished jobs as one batched model. Return their results, and any error.

    An error cannot be attributed to a member, so one that has not ended gets None: run it again.
    """
    error, results = process.train_group(jobs, on_start), list[Result | None]()
    for job in jobs:
        result = job.run.read_result() if job.run.exists() else job.make_result()
        if result.status == "running" and job.run.exists():
            with suppress(GptlabError), lock_directory(job.run.path):
                result = record_end(job.run, None)
        has_ended = result.status in ("finished", "diverged")
        results.append(
            result if has_ended else None if error else replace(result, status="interrupted")
        )
    return results, error


def replan_job(sent: Job) -> Job:
    """Return a sweep's job with its data prepared on this machine, which has its own cache."""
    with sent.snapshot.serve_modules():
        local = plan_job(sent.config, sent.command)
    local = replace(local, code=sent.code | local.code)
    if changed := find_differing_keys(sent.compute_identity(), local.compute_identity()):
        raise GptlabError(
            f"the {' and '.join(changed)} changed while the job was queued: "
            "restore that, and run the command again."
        )
    return replace(sent, dataset=local.dataset)


def run_submitted_job(sent: Job, stop: StopRequest) -> Result:
    try:
        return run_job(replan_job(sent), ChildRanks(stop, to_log=True), lambda: None)
    except (GptlabError, OSError) as error:
        return replace(sent.make_result(), status="failed", error=describe_error(error))
