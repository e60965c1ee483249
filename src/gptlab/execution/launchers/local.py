"""Running a sweep's jobs on this machine, as many at once as fit."""

import queue
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from gptlab.config.identity import compute_digest
from gptlab.config.parsing import to_primitives
from gptlab.execution.group_process import GroupProcess
from gptlab.execution.hardware import BYTES_PER_PARAMETER, Hardware, resolve_job
from gptlab.execution.job import Job, ResolvedJob
from gptlab.execution.launchers.base import Event, Launcher
from gptlab.execution.launchers.slots import Lease, ResourceRequirement, Slots
from gptlab.execution.lifecycle import run_group, run_job
from gptlab.execution.packer import Packer
from gptlab.execution.ranks import ChildRanks, check_in_child
from gptlab.signals import StopRequest

SMALL_STEP_FLOPS = 5e10  # a step this cheap leaves most of a GPU idle
SMALL_PARAMS = 2e7
MAX_JOBS_PER_GPU = 8
SHARE_MEMORY = 2 * 2**30  # on the GPU: a CUDA context, and a small model at work
PROCESS_MEMORY = {False: 300 * 2**20, True: 1500 * 2**20}  # on the host, by whether it uses CUDA


@dataclass
class RunningGroup:
    thread: threading.Thread
    lease: Lease
    executor: ChildRanks | GroupProcess
    needed: set[str | None]
    """The `out` of each member that has not been cancelled."""


class LocalLauncher(Launcher):
    """A thread for each running job or run group waits for its processes."""

    def __init__(self, jobs_per_gpu: int | str, group_size: int | str, stop: StopRequest) -> None:
        self.jobs_per_gpu, self.group_size, self.stop = jobs_per_gpu, group_size, stop
        self.events: queue.SimpleQueue[list[Event] | Exception] = queue.SimpleQueue()
        self.running: dict[str | None, RunningGroup] = {}
        self.idle_processes: dict[str, GroupProcess] = {}
        """Those whose group has just ended, by `_compute_process_key`."""

    def check_jobs(self, jobs: list[Job], runs: int) -> list[Job]:
        checked, self.hardware = check_in_child(jobs, runs=runs)
        self.slots = make_slots(self.hardware, self.jobs_per_gpu)
        self.packer = Packer(self.group_size, self.hardware)
        return checked

    def resolve_job(self, job: Job) -> ResolvedJob:
        return resolve_job(job, self.hardware)

    def start_jobs(self, jobs: list[Job]) -> list[list[Job]]:
        on_gpu = any(job.config.trainer.accelerator == "cuda" for job in jobs)
        held = [group.lease for group in self.running.values()]
        busy_count = len(
            {gpu for each in held for gpu in each.gpus} if on_gpu else set(map(id, held))
        )
        idle_count = (self.slots.gpus if on_gpu else self.slots.cores) - busy_count
        groups = self.packer.pack(jobs, max(1, idle_count))
        leases = self.slots.acquire_leases(
            [estimate_resources(g[0], self.jobs_per_gpu != "auto") for g in groups]
        )
        executors = {i: self._create_executor(groups[i], lease) for i, lease in leases.items()}
        if leases:
            self._close_idle_processes()  # they hold no lease for their memory
        for index, executor in executors.items():
            thread = threading.Thread(target=self._run_job, args=(groups[index], executor))
            outs = {job.config.out for job in groups[index]}
            group = RunningGroup(thread, leases[index], executor, outs)
            self.running |= dict.fromkeys(group.needed, group)
            thread.start()
        return [groups[index] for index in leases]

    def count_free_members(self, job: Job) -> int:
        return self.packer.count_free_members(job)

    def has_capacity(self, job: Job) -> bool:
        if lease := self.slots.acquire_lease(estimate_resources(job, self.jobs_per_gpu != "auto")):
            self.slots.release_lease(lease)
        return bool(lease)

    def cancel_job(self, job: Job) -> None:
        group = self.running[job.config.out]
        group.needed.discard(job.config.out)
        group.executor.cancelled = not group.needed

    def wait_for_events(self) -> list[Event]:
        with suppress(queue.Empty):
            events = self.events.get(timeout=0.25)
            if isinstance(events, Exception):  # not the job's fault, such as a full disk
                raise events
            if events[0].result or events[0].is_returned:
                group, *_ = [self.running.pop(event.job.config.out) for event in events]
                self.slots.release_lease(group.lease)
                if isinstance(group.executor, GroupProcess):
                    key = _compute_process_key(events[0].job, group.lease)
                    if self.idle_processes.setdefault(key, group.executor) is not group.executor:
                        group.executor.close()
            return events
        return []

    def close(self) -> None:
        self.stop.urgent |= bool(self.running)
        for group in self.running.values():
            group.thread.join()
            if isinstance(group.executor, GroupProcess):
                group.executor.close()
        self._close_idle_processes()

    def _create_executor(self, jobs: list[Job], lease: Lease) -> ChildRanks | GroupProcess:
        if len(jobs) == 1:
            return ChildRanks(self.stop, to_log=True, gpus=lease.gpus, hardware=self.hardware)
        process = self.idle_processes.pop(_compute_process_key(jobs[0], lease), None)
        process = process or GroupProcess(self.stop, next(iter(lease.gpus), 0))
        process.cancelled = False
        return process

    def _close_idle_processes(self) -> None:
        while self.idle_processes:
            self.idle_processes.popitem()[1].close()

    def _run_job(self, jobs: list[Job], executor: ChildRanks | GroupProcess) -> None:
        on_start = partial(self.events.put, list(map(Event, jobs)))
        try:
            if isinstance(executor, ChildRanks):
                return self.events.put([Event(jobs[0], run_job(jobs[0], executor, on_start))])
            results, error = run_group(jobs, executor, on_start)
            if error:
                self.packer.record_failure(jobs, error)
            pairs = zip(jobs, results, strict=True)
            self.events.put([Event(job, result, is_returned=not result) for job, result in pairs])
        except Exception as error:
            self.events.put(error)


def _compute_process_key(job: Job, lease: Lease) -> str:
    """A process is reused for the same model and code, on the same device."""
    return compute_digest([to_primitives(job.config.model), job.code, lease.gpus])


def make_slots(hardware: Hardware, jobs_per_gpu: int | str) -> Slots:
    gpus = len(hardware.gpus)
    if not isinstance(jobs_per_gpu, int):  # a job that shares a GPU is bound by the core feeding it
        limits = (
            MAX_JOBS_PER_GPU,
            hardware.cores // max(1, gpus),
            hardware.gpu_memory // SHARE_MEMORY,
        )
        jobs_per_gpu = max(1, min(limits))
    return Slots(hardware.cores, gpus, jobs_per_gpu, hardware.memory)


def estimate_resources(job: ResolvedJob, always_share: bool) -> ResourceRequirement:
    trainer, devices = job.config.trainer, job.config.trainer.devices
    memory = devices * PROCESS_MEMORY[trainer.accelerator == "cuda"]
    if trainer.accelerator == "cuda":
        small = job.step_flops < SMALL_STEP_FLOPS and job.size.params < SMALL_PARAMS
        shares = devices == 1 and (small or always_share)
        return ResourceRequirement(
            gpus=devices, among=trainer.device_ids, shares=shares, memory=memory
        )
    memory += devices * job.size.params * BYTES_PER_PARAMETER
    return ResourceRequirement(cores=devices * trainer.threads, memory=memory)
