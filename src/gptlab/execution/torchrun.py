"""Runs a job as one of the ranks that torchrun or srun has started.

Only rank 0 touches the run directory, so the nodes need not share a file system.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from gptlab.config.identity import find_differing_keys
from gptlab.errors import GptlabError
from gptlab.execution.hardware import Hardware, resolve_job
from gptlab.execution.job import Job, ResolvedJob
from gptlab.execution.lifecycle import run_job
from gptlab.execution.ranks import InProcessRank
from gptlab.signals import StopRequest
from gptlab.store.run import Result
from gptlab.training.placement import Placement


@dataclass(frozen=True)
class Launch:
    placement: Placement
    nodes: int

    def apply_to_job(self, job: Job) -> Job:
        """Set `trainer.devices` and `trainer.num_nodes`. Raise if the config contradicts them."""
        devices, remainder = divmod(self.placement.ranks, self.nodes)
        if remainder:
            raise GptlabError("the nodes have unequal numbers of ranks: start as many on each.")
        started = {"devices": devices, "num_nodes": self.nodes}
        for key, count in started.items():
            configured = getattr(job.config.trainer, key)
            if configured not in ("auto", count):
                raise GptlabError(
                    f"trainer.{key}={configured}, but the launcher started {count}: leave it out."
                )
        return job.replace_trainer(**started)


def detect_external_launch() -> Launch | None:
    """Return the launch, if torchrun or srun started this process as one of several ranks."""
    env = os.environ
    if int(env.get("WORLD_SIZE", 1)) > 1 and "LOCAL_WORLD_SIZE" in env:
        ranks = int(env["WORLD_SIZE"])
        nodes = int(env.get("GROUP_WORLD_SIZE", ranks // int(env["LOCAL_WORLD_SIZE"])))
        return Launch(Placement(int(env["RANK"]), ranks, int(env["LOCAL_RANK"]), "env://"), nodes)
    # A process started from an `srun --pty` shell inherits the task count, but is not a task.
    in_shell = "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid())
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not in_shell:
        rank, ranks = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        placement = Placement(rank, ranks, int(env["SLURM_LOCALID"]), _get_slurm_rendezvous(env))
        return Launch(placement, int(env["SLURM_STEP_NUM_NODES"]))
    return None


def _get_slurm_rendezvous(env: Mapping[str, str]) -> str:
    """Return a URL on the step's first node, such as `gpu03` of `gpu[03-05,09],big1`."""
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    port = 15_000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 15_000
    return f"tcp://{env.get('MASTER_ADDR', first)}:{env.get('MASTER_PORT', port)}"


def run_as_launched_rank(
    job: Job, launch: Launch, stop: StopRequest, on_start: Callable[[], None]
) -> Result:
    job, hardware = InProcessRank(stop).check_job(launch.apply_to_job(job))
    from gptlab.training.distributed import ProcessGroup

    hardware = replace(hardware, launched=True)
    group = ProcessGroup(launch.placement, resolve_job(job, hardware).config.trainer.accelerator)
    if differences := find_differing_keys(*group.gather(job.compute_identity())):
        raise GptlabError(
            f"the ranks disagree on {', '.join(differences)}: give all the same command."
        )
    if group.has_shared_gpu():
        raise GptlabError("two ranks have the same GPU: start at most one rank for each.")

    if group.is_rank_zero:
        try:
            result = run_job(job, _RankZero(InProcessRank(stop, group), hardware), on_start)
        except GptlabError as error:
            result = replace(job.make_result(), status="failed", error=str(error))
        else:
            if result.status == "failed" or stop.urgent:  # the other ranks are blocked
                return result
        group.broadcast_object(result)
    elif isinstance(message := group.broadcast_object(job.config), Result):
        result = message
    else:
        job = replace(job, config=message)
        if failure := InProcessRank(stop, group).train_job(job, lambda: None):
            raise GptlabError(f"rank {group.rank}: {failure}")
        result = group.broadcast_object(job.make_result())
    group.close()
    return result


@dataclass
class _RankZero:
    """Broadcasts the resolved config to the other ranks before it trains."""

    process: InProcessRank
    hardware: Hardware

    def check_job(self, job: Job) -> tuple[Job, Hardware]:
        return job, self.hardware

    def train_job(self, job: ResolvedJob, on_start: Callable[[], None]) -> str | None:
        assert self.process.group
        self.process.group.broadcast_object(job.config)
        return self.process.train_job(job, on_start)
