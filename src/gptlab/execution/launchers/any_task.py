"""The `slots` launcher for any task function: another application's, or another sweeper's."""

import multiprocessing
import os
import shutil
import subprocess
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, run_job
from omegaconf import open_dict

from gptlab.execution.hardware import count_available_cores


def launch_jobs(launcher: Any, jobs: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
    jobs_per_gpu = 1 if launcher.jobs_per_gpu == "auto" else launcher.jobs_per_gpu
    free_slots = _list_visible_gpus() * jobs_per_gpu or [""] * count_available_cores()
    getattr(launcher.task_function, "preload", lambda: None)()
    context = multiprocessing.get_context("fork")
    returns = [JobReturn(overrides=list(overrides), status=JobStatus.FAILED) for overrides in jobs]
    waiting, running = list(range(len(jobs))), dict[Any, tuple[int, str, Any]]()
    while waiting or running:
        while waiting and free_slots:
            index, gpu, (reader, writer) = waiting.pop(0), free_slots.pop(0), context.Pipe(False)
            arguments = launcher, first_number + index, list(jobs[index]), gpu, writer
            with writer:
                (process := context.Process(target=_run_task, args=arguments)).start()
            running[reader] = index, gpu, process
        ready: Any = wait(running)[0]
        index, gpu, process = running.pop(ready)
        try:
            returns[index] = ready.recv()
        except EOFError:
            returns[index].return_value = RuntimeError("the job's process ended without a result")
        process.join()
        free_slots.append(gpu)
    return returns


def _run_task(launcher: Any, number: int, overrides: list[str], gpu: str, pipe: Connection) -> None:
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    config = launcher.context.config_loader.load_sweep_config(launcher.config, overrides)
    with open_dict(config):
        config.hydra.job.id = config.hydra.job.num = number
    directories = "hydra.sweep.dir", "hydra.sweep.subdir"
    pipe.send(run_job(launcher.task_function, config, *directories, launcher.context))


def _list_visible_gpus() -> list[str]:
    """Return the GPU ids without initializing CUDA, after which this process could not fork."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    return [] if listed.returncode else listed.stdout.split()
