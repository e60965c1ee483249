"""Submits a sweep's jobs to a cluster through submitit, and polls their directories.

The settings are those of Hydra's submitit launchers. Their `launch` is not used: it blocks, gives
up at the first failure, cannot cancel, and asks for the same resources for every job.
"""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import submitit
from omegaconf import DictConfig, OmegaConf
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from gptlab.config.compose import translate_hydra_errors
from gptlab.config.identity import compute_digest
from gptlab.config.parsing import parse_value
from gptlab.config.schema import Auto, Count
from gptlab.errors import GptlabError
from gptlab.execution.hardware import Hardware
from gptlab.execution.job import Job
from gptlab.execution.launchers.base import Event, Launcher
from gptlab.execution.launchers.node import NodeTask, TaskResult
from gptlab.execution.launchers.resources import Request, is_gpu_job, make_resource_request
from gptlab.execution.launchers.schedulers import LocalQueue, SlurmQueue
from gptlab.execution.packer import MEMORY_SHARE, Packer
from gptlab.execution.resume import is_done, record_end
from gptlab.signals import StopRequest
from gptlab.store.files import lock_directory
from gptlab.store.run import Result

GROUP_GPU_MEMORY = 8 * 2**30  # what `group_size=auto` fills, as the nodes' GPUs are unknown
MAX_ARRAY_SIZE = 1000  # within SLURM's default MaxArraySize
POLL_SECONDS = 0.5

_UNPREFIXED = (
    *("name", "timeout_min", "mem_gb", "stderr_to_stdout"),
    *("nodes", "tasks_per_node", "cpus_per_task", "gpus_per_node"),
)
_ENDED = "the cluster ended it early (cancelled, or out of time or memory): run the command again."


@dataclass
class SubmittedTask:
    jobs: list[Job]
    """One job, or the members of a run group."""
    unstarted: dict[int, int | None]
    """By index, for each job that has not begun: its `_get_metrics_mtime` at submission."""
    needed: set[str | None]
    """The `out` of each job that has not been cancelled."""


class ClusterLauncher(Launcher):
    def __init__(self, master: DictConfig, directory: Path, stop: StopRequest) -> None:
        self.stop, self.submitted = stop, dict[submitit.Job, SubmittedTask]()
        relative = OmegaConf.merge(master, {"hydra": {"sweep": {"dir": "."}}})
        with translate_hydra_errors():
            settings: Any = OmegaConf.to_container(relative.hydra.launcher, resolve=True)
        self.settings: dict[str, Any] = settings
        group_size = settings.pop("group_size", "auto")
        self.group_size = parse_value(Count | Auto, group_size, "hydra.launcher.group_size")
        self.logs = directory / settings.pop("submitit_folder")
        settings["name"] += f"-{compute_digest(str(directory.resolve()))[:8]}"
        self.queue = (
            SlurmQueue(settings["name"], settings["partition"])
            if settings.pop("_target_").endswith(".SlurmLauncher")
            else LocalQueue()
        )

    def check_jobs(self, jobs: list[Job], runs: int) -> list[Job]:
        for job in jobs:
            self._make_request(job)
        # With no host memory, `auto` groups nothing on the CPU, where tasks can run in parallel.
        gpus, gpu_memory = ("any",) * self.can_use_gpus(jobs), MEMORY_SHARE * GROUP_GPU_MEMORY
        node = Hardware(cores=1, threads=1, memory=0, gpus=gpus, gpu_memory=gpu_memory)
        self.packer = Packer(self.group_size, node)
        return super().check_jobs(jobs, runs)

    def can_use_gpus(self, jobs: list[Job]) -> bool:
        return any(is_gpu_job(job.config, self.settings, self.queue.has_gpus) for job in jobs)

    def count_free_members(self, job: Job) -> int:
        return self.packer.count_free_members(job)

    def cancel_job(self, job: Job) -> None:
        for handle, task in self.submitted.items():
            if task.needed == {job.config.out}:
                self.queue.cancel_job(handle)
            task.needed.discard(job.config.out)

    def wait_for_events(self) -> list[Event]:
        time.sleep(POLL_SECONDS)
        if self.stop.signal:
            self.queue.cancel_jobs(self.submitted)
        ended_handles, events = set(self.queue.find_ended_jobs(self.submitted)), []
        for handle, task in list(self.submitted.items()):
            for index, mtime in list(task.unstarted.items()):
                if _get_metrics_mtime(task.jobs[index]) != mtime:
                    del task.unstarted[index]
                    events.append(Event(task.jobs[index]))
            if handle in ended_handles:
                events += self._collect_events(handle, self.submitted.pop(handle))
        return events

    def close(self) -> None:
        if self.submitted:
            self.queue.cancel_jobs(self.submitted)

    def start_jobs(self, jobs: list[Job]) -> list[list[Job]]:
        """Submit a task for each run group, as one array for each distinct resource request."""
        groups, by_request = self.packer.pack(jobs, lane_count=1), defaultdict(list)
        for group in groups:
            unstarted = dict(enumerate(map(_get_metrics_mtime, group)))
            task = SubmittedTask(group, unstarted, {job.config.out for job in group})
            by_request[self._make_request(group[0])].append(task)
        for request, tasks in by_request.items():
            for array in batched(tasks, MAX_ARRAY_SIZE):
                functions = [NodeTask(task.jobs) for task in array]
                try:
                    handles = self._make_executor(request).submit_array(functions)
                except (FailedJobError, FailedSubmissionError) as error:
                    reason = " ".join(str(error).split())
                    raise GptlabError(f"{reason}\nCheck hydra.launcher's settings.") from None
                self.submitted.update(zip(handles, array, strict=True))
        return groups

    def _collect_events(self, handle: submitit.Job, task: SubmittedTask) -> list[Event]:
        outcome, events = TaskResult({}), []
        if handle.paths.result_pickle.exists():
            with suppress(UncompletedJobError):
                outcome = handle.result()
        if outcome.group_error:
            self.packer.record_failure(task.jobs, outcome.group_error)
        is_stopped = bool(self.stop.signal) or not task.needed
        for job in task.jobs:
            if outcome.group_error and not is_done(job):
                events.append(Event(job, is_returned=True))
            else:
                result = _collect_result(job, outcome.results.get(job.config.out), is_stopped)
                has_log = result.error != _ENDED and job.run.log.exists()
                events.append(Event(job, result, None if has_log else handle.paths.folder))
        return events

    def _make_request(self, job: Job) -> Request:
        return make_resource_request(job.config, self.settings, self.queue.has_gpus)

    def _make_executor(self, request: Request) -> submitit.AutoExecutor:
        kind = self.queue.executor
        settings = self.settings | {key: n for key, n in request._asdict().items() if n}
        if not settings["gpus_per_node"]:
            settings["gpus_per_node"] = None  # a cluster without GPUs refuses a request for 0
        named = {key if key in _UNPREFIXED else f"{kind}_{key}": v for key, v in settings.items()}
        retries = {key: named.pop(key) for key in ["slurm_max_num_timeout"] if key in named}
        executor = submitit.AutoExecutor(self.logs, kind, **retries)
        executor.update_parameters(**named)
        return executor


def _get_metrics_mtime(job: Job) -> int | None:
    """Return the mtime of metrics.csv, which every attempt rewrites before its first step."""
    path = job.run.metrics.path
    return path.stat().st_mtime_ns if path.exists() else None


def _collect_result(job: Job, returned: Result | None, stopped: bool) -> Result:
    """Return the result of a job that has left the queue, even if it was killed or never ran."""
    run = job.run
    if is_done(job):
        return run.read_result()
    if run.exists():
        with suppress(GptlabError), lock_directory(run.path):
            record_end(run, None if stopped else _ENDED)
    if returned and (returned.status == "failed" or job.config.trainer.max_time):
        return returned
    status: Any = "interrupted" if stopped else "failed"
    return replace(job.make_result(), status=status, error=_ENDED)
