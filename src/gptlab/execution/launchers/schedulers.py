"""Polling and cancellation for submitit's two executors: SLURM and local."""

import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress

from submitit import Job

from gptlab.errors import GptlabError

SQUEUE_SECONDS = 5


class SlurmQueue:
    """Polls squeue, since submitit's own watcher needs accounting and can be ten minutes late."""

    executor = "slurm"

    def __init__(self, name: str, partition: str | None) -> None:
        if not shutil.which("sbatch"):
            raise GptlabError(
                "hydra/launcher=submitit_slurm needs sbatch: run it on a cluster's login node."
            )
        self.name, self.polled_at, self.cancelled = name, -math.inf, False
        partition_flags = [f"-p{partition}"] if partition else []
        self.has_gpus = "gpu" in _query_slurm("sinfo", "--format=%G", *partition_flags)
        if queued := self._list_job_ids():
            raise GptlabError(
                f"{len(queued)} of this sweep's jobs are still with SLURM: wait for them, "
                f"or stop them with `scancel --name {name}`."
            )

    def find_ended_jobs(self, jobs: Collection[Job]) -> list[Job]:
        if time.monotonic() - self.polled_at < SQUEUE_SECONDS:
            return []
        self.polled_at = time.monotonic()
        try:
            listed = self._list_job_ids()
        except GptlabError:  # the controller may be busy: retry at the next poll
            return []
        return [job for job in jobs if job.job_id not in listed]

    def cancel_jobs(self, jobs: Collection[Job]) -> None:
        if not self.cancelled:
            self.cancelled = not subprocess.call(["scancel", "--me", "--name", self.name])

    def cancel_job(self, job: Job) -> None:
        subprocess.call(["scancel", job.job_id])

    def _list_job_ids(self) -> set[str]:
        output = _query_slurm("squeue", "--me", "--array", "--format=%i", "--name", self.name)
        return set(output.split())


class LocalQueue:
    executor = "local"
    has_gpus = False

    def find_ended_jobs(self, jobs: Collection[Job]) -> list[Job]:
        return [job for job in jobs if job.done()]

    def cancel_jobs(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            self.cancel_job(job)

    def cancel_job(self, job: Job) -> None:
        """Send SIGTERM, as SLURM does. submitit's `cancel` allows only one second to save."""
        with suppress(ProcessLookupError):
            os.kill(int(job.job_id), signal.SIGTERM)


def _query_slurm(*command: str) -> str:
    completed = subprocess.run([*command, "--noheader"], capture_output=True, text=True)
    if completed.returncode:
        raise GptlabError(f"{command[0]} failed: {' '.join(completed.stderr.split())}")
    return completed.stdout
