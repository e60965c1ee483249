"""The two ways to run a job's ranks: in this process, or in fresh ones. No torch until then."""

import contextlib
import multiprocessing.connection
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from gptlab.config.parsing import to_primitives
from gptlab.errors import GptlabError, explain_error
from gptlab.execution.check_cache import load_checks, save_checks
from gptlab.execution.hardware import Hardware
from gptlab.execution.job import Job, ResolvedJob
from gptlab.execution.processes import ChildProcess, call_in_child, start_server
from gptlab.runtime import prepare_torch_import
from gptlab.signals import Aborted, StopRequest
from gptlab.store.external_inputs import find_changed_inputs
from gptlab.store.fingerprint import find_edited_code
from gptlab.training.placement import Placement

if TYPE_CHECKING:
    from gptlab.training.distributed import ProcessGroup


@dataclass
class InProcessRank:
    stop: StopRequest
    group: "ProcessGroup | None" = None
    """The other ranks, if torchrun or srun started some."""

    def check_job(self, job: Job) -> tuple[Job, Hardware]:
        with prepare_torch_import():
            import gptlab.execution.worker  # noqa: F401

        (checked,), hardware = _check_jobs([job], None, None)
        return checked, hardware

    def train_job(self, job: ResolvedJob, on_start: Callable[[], None]) -> str | None:
        from gptlab.execution.worker import train_rank
        from gptlab.training.distributed import ProcessGroup

        try:
            with self.stop.abort_on_signal("urgent"):
                group = self.group or ProcessGroup(Placement(), job.config.trainer.accelerator)
                train_rank(job, group, self.stop, on_start)
        except (Aborted, SystemExit):  # Lightning exits on a SIGTERM just before the first step
            pass
        except Exception as failure:
            error, trace = explain_error(failure)
            print(trace, end="", file=sys.stderr)
            return error
        return None


@dataclass
class ChildRanks:
    stop: StopRequest
    to_log: bool = False
    """Whether the ranks print to the run's train.log."""
    gpus: Sequence[int] = ()
    hardware: Hardware | None = None
    """Given by a sweep that has checked the job already."""
    cancelled: bool = False
    """Another thread sets it to kill the ranks."""

    def check_job(self, job: Job) -> tuple[Job, Hardware]:
        if self.hardware:
            return job, self.hardware
        (checked,), hardware = check_in_child([job])
        self.stop.install_handlers()
        return checked, hardware

    def train_job(self, job: ResolvedJob, on_start: Callable[[], None]) -> str | None:
        trainer = job.config.trainer
        gpus = self.gpus or trainer.device_ids or range(trainer.devices)
        with contextlib.ExitStack() as stack:
            rendezvous = f"file://{stack.enter_context(TemporaryDirectory(prefix='gptlab-'))}/ranks"
            children = []
            for rank, gpu in enumerate(gpus):
                placement = Placement(rank, trainer.devices, gpu, rendezvous)
                children.append(ChildProcess(_train_rank, job, placement, self.to_log))
                stack.callback(children[-1].close)
            error, trace = self._wait_for_ranks(children, on_start)
        if error and self.to_log:
            with contextlib.suppress(OSError), job.run.log.open("a", encoding="utf-8") as log:
                log.write(f"{trace}error: {error}\n")
        else:
            print(trace, end="", file=sys.stderr)
        return error

    def _wait_for_ranks(
        self, children: list[ChildProcess], on_start: Callable[[], None]
    ) -> tuple[str | None, str]:
        """Wait until all ranks have ended or one has failed. Return its error and traceback."""
        alive, failures = list(children), list[tuple[str, str]]()

        def poll_children(seconds: float) -> None:
            multiprocessing.connection.wait([child.process.sentinel for child in alive], seconds)
            for child in [child for child in alive if child.poll()]:
                alive.remove(child)
                failures.extend(filter(None, [child.get_failure()]))

        while alive and not failures and not (self.stop.urgent or self.cancelled):
            poll_children(0.05)
            if children[0].messages.pop("started", False):
                on_start()
            for child in alive if self.stop.signal else ():
                child.request_stop()
        # When one rank ends the others lose their connection, and say so with a traceback.
        # Word of their end can arrive first.
        if alive and failures and all(trace for _, trace in failures):
            poll_children(1)
        if any("abandoned" in child.messages for child in children):
            return None, ""
        return min(failures, key=lambda failure: bool(failure[1]), default=(None, ""))


def check_in_child(
    jobs: list[Job], hardware: Hardware | None = None, runs: int | None = None
) -> tuple[list[Job], Hardware]:
    may_reuse = hardware is None and all(job.reuse for job in jobs)
    start_server()
    if may_reuse and (cached := load_checks(jobs, runs)):
        return cached
    checked = call_in_child(_check_jobs, jobs, hardware, runs)
    if may_reuse:
        save_checks(jobs, runs, *checked)
    return checked


def _check_jobs(
    jobs: list[Job], hardware: Hardware | None, runs: int | None
) -> tuple[list[Job], Hardware]:
    from gptlab.execution.checks import check_jobs

    return check_jobs(jobs, hardware, runs)


def _train_rank(
    stop: StopRequest, send: Callable[[Any], None], job: Job, placement: Placement, to_log: bool
) -> None:
    from gptlab.execution.worker import train_rank
    from gptlab.training.distributed import ProcessGroup

    if to_log:
        with job.run.log.open("ab") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
    with job.snapshot.activate():
        check_code_unchanged(job)
        group = ProcessGroup(placement, job.config.trainer.accelerator)
        try:
            train_rank(job, group, stop, lambda: send({"started": True}))
        except (Aborted, SystemExit):
            send({"abandoned": True})
            os._exit(1)  # without waiting for ranks that are waiting for this one
    group.close()


def check_code_unchanged(job: Job) -> None:
    """Check what the active snapshot does not hold: libraries, variables and large files."""
    edited = find_edited_code(job.code, to_primitives(job.config)) + find_changed_inputs(job.code)
    if edited:
        raise GptlabError(f"{', '.join(edited)} changed while this job waited: restore it.")
