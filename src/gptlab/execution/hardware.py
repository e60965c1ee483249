"""The hardware description, and resolution of `auto` values. Does not import torch."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gptlab.config.rules import check_batch
from gptlab.config.schema import RecurrentConfig
from gptlab.errors import GptlabError
from gptlab.execution.job import Job, ModelSize, ResolvedJob

BYTES_PER_PARAMETER = 16  # the weight, its gradient and two optimizer moments


@dataclass(frozen=True, kw_only=True)
class Hardware:
    cores: int
    threads: int
    """torch's default thread count: the physical cores, or OMP_NUM_THREADS."""
    memory: int
    gpus: tuple[str, ...] = ()
    gpu_memory: int = 0
    bfloat16: bool = False
    """Whether all GPUs support bfloat16."""
    cpu_bfloat16: bool = False
    cpu: str = ""
    """Its model name and instruction set."""
    cuda_problem: str | None = None
    """Why CUDA cannot use the installed GPUs."""
    mps: bool = False
    compiler: bool = False
    launched: bool = False
    """Whether torchrun or srun started this rank, which may then see only its own GPU."""


def count_available_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the core count that this process's affinity and cgroup quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((cgroups / f).read_text() for f in files).split())
            limits += [max(1, quota // period)] if quota > 0 else []
    return min(limits)


def check_memory(size: ModelSize, memory: int, copies: int = 1) -> None:
    needed = size.params * BYTES_PER_PARAMETER * copies
    if needed > memory:
        raise GptlabError(
            f"a model of {size.params:,} parameters needs {needed / 1e9:,.1f} GB to train, and "
            f"the device has {memory / 1e9:.1f} GB: lower model.n_embd, model.n_layer or "
            "data.vocab_size."
        )


def resolve_job(job: Job, hardware: Hardware) -> ResolvedJob:
    """Resolve the job's remaining `auto` values, from its config and the hardware alone."""
    trainer, size = job.config.trainer, job.size
    devices = 1 if trainer.devices == "auto" else trainer.devices
    nodes = 1 if trainer.num_nodes == "auto" else trainer.num_nodes
    if nodes > 1 and not hardware.launched:
        raise GptlabError(f"trainer.num_nodes={nodes} needs torchrun or srun to start the nodes.")
    check_batch(job.config)
    accelerator = _resolve_accelerator(trainer.accelerator, devices, hardware)
    on_gpu = accelerator == "cuda"
    if on_gpu and max(trainer.device_ids, default=0) >= len(hardware.gpus):
        raise GptlabError(
            f"trainer.devices={list(trainer.device_ids)} names a GPU that does not exist: "
            f"this machine's are numbered 0 to {len(hardware.gpus) - 1}."
        )
    check_memory(size, *((hardware.gpu_memory, 1) if on_gpu else (hardware.memory, devices)))

    precision = trainer.precision
    if trainer.is_precision_unresolved:
        is_requested = precision == "bf16-native" and accelerator == "cpu"
        is_native = hardware.bfloat16 if on_gpu else is_requested and hardware.cpu_bfloat16
        # Under autocast, cuDNN may run a recurrent layer in float16, which needs a scaled loss.
        is_recurrent = isinstance(job.config.model, RecurrentConfig)
        precision = "bf16-mixed" if is_native and not is_recurrent else "32-true"
    if precision == "16-mixed" and accelerator == "cpu":
        raise GptlabError("trainer.precision=16-mixed needs a GPU: use 32-true on the CPU.")
    if precision == "bf16-mixed" and on_gpu and not hardware.bfloat16:
        raise GptlabError("this GPU lacks trainer.precision=bf16-mixed: use 16-mixed or 32-true.")

    # A resumed run keeps its thread count, unless its devices have changed.
    stored = job.run.read_config() if job.run.has_config() else None
    stored_trainer = stored["trainer"] if stored else {}
    threads = trainer.threads
    if threads == "auto":
        # In a sweep, a second core does more for another job than for this one.
        threads = 1 if on_gpu or job.arm or job.trial else choose_thread_count(job, hardware)
        if (stored_trainer.get("accelerator"), stored_trainer.get("devices")) == (
            accelerator,
            devices,
        ):
            threads = min(stored_trainer["threads"], hardware.cores)
    job = job.replace_trainer(accelerator=accelerator, devices=devices, num_nodes=nodes)
    job = job.replace_trainer(precision=precision, threads=threads)

    compile = job.config.compile
    if compile is True and not hardware.compiler:
        raise GptlabError(
            "compile=true needs a C++ compiler, Python's headers and, on a GPU, Triton: "
            "install them, or use compile=false."
        )
    if compile == "auto":
        compile = hardware.compiler and (stored["compile"] if stored else job.compiles)
    return job.replace_config(compile=compile)


def choose_thread_count(job: Job, hardware: Hardware) -> int:
    """Return the thread count per rank, for a job that has the whole machine."""
    devices = job.config.trainer.devices
    devices = 1 if devices == "auto" else devices
    useful_threads = math.isqrt(int(job.step_flops / devices / 1e7))
    return max(1, min(useful_threads, hardware.threads, hardware.cores // devices))


def resolve_device_type(requested: str, hardware: Hardware) -> str:
    """Return the device type that `trainer.accelerator=requested` selects."""
    aliases = {"auto": "cuda" if hardware.gpus else "cpu", "gpu": "mps" if hardware.mps else "cuda"}
    return aliases.get(requested, requested)


def _resolve_accelerator(requested: str, devices: int, hardware: Hardware) -> str:
    name = resolve_device_type(requested, hardware)
    devices = 1 if hardware.launched else devices
    available = {"cpu": devices, "cuda": len(hardware.gpus), "mps": int(hardware.mps)}[name]
    if name == "cuda" and hardware.cuda_problem:
        raise GptlabError(f"{hardware.cuda_problem} with trainer.accelerator=cpu.")
    if not available:
        raise GptlabError(
            f"trainer.accelerator={requested} is not on this machine: use cpu or auto."
        )
    if devices > available:
        raise GptlabError(
            f"trainer.devices={devices} needs {devices} GPUs, and this machine shows {available}: "
            f"use trainer.devices={available}, or trainer.accelerator=cpu."
        )
    return name
