"""Reuse of the ended runs of earlier comparisons, through copies in the cache directory."""

import secrets
import shutil
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gptlab.config.identity import compute_digest
from gptlab.config.parsing import to_primitives
from gptlab.errors import GptlabError
from gptlab.execution.check_cache import get_runtime_variables, hash_installation
from gptlab.execution.hardware import Hardware
from gptlab.execution.job import Job
from gptlab.execution.resume import is_done
from gptlab.store.disk_cache import get_size_limit, hold_run_entry, trim_cache
from gptlab.store.files import translate_write_errors
from gptlab.store.run import RunDirectory

_UNCACHED_NAMES = ("wandb", "tensorboard", "source")


class RunCache:
    """Each entry is one zip file: it is replaced atomically, and its checksums detect damage."""

    def __init__(self, hardware: Hardware) -> None:
        devices = sorted(set(hardware.gpus)), hardware.cpu
        self.environment = devices, hash_installation(), get_runtime_variables()
        self.has_grown = False

    def save_run(self, job: Job) -> None:
        """Copy the ended run of `job` to the cache, if all of it ran on the job's code."""
        if not job.reuse or not is_done(job):
            return
        result, archive = job.run.read_result(), self._get_archive_path(job)
        if result.code_changes or result.code_fingerprint != compute_digest(job.code):
            return
        partial = archive.with_name(f"{secrets.token_hex(8)}.partial")
        with suppress(OSError):  # a full or read-only cache only costs a later command time
            try:
                archive.parent.mkdir(parents=True, exist_ok=True)
                with zipfile.ZipFile(partial, "w") as file:
                    for path in job.run.path.rglob("[!.]*"):
                        if (name := path.relative_to(job.run.path)).parts[0] not in _UNCACHED_NAMES:
                            file.write(path, name)
                partial.replace(archive)
                self.has_grown = True
            finally:
                partial.unlink(missing_ok=True)

    def restore_run(self, job: Job) -> bool:
        """Copy a cached run to the new directory of `job`. Return whether there was one."""
        if not job.reuse or job.run.path.exists():
            return False
        copy = RunDirectory(job.run.path.with_name(".reused.partial"))
        shutil.rmtree(copy.path, ignore_errors=True)  # left by a kill
        try:
            with zipfile.ZipFile(self._get_archive_path(job)) as file:
                file.extractall(copy.path)
            result, compiled = copy.read_result(), copy.read_config()["compile"]
        except (OSError, zipfile.BadZipFile, GptlabError):
            shutil.rmtree(copy.path, ignore_errors=True)
            return False
        new = job.make_result()
        provenance = {"id": new.id, "command": new.command, "commit": new.commit}
        copy.write_result(replace(result, reused_from=result.id, **provenance))  # type: ignore[arg-type]
        copy.write_config(to_primitives(job.config) | {"compile": compiled})
        job.snapshot.write_directory(copy.source)
        with translate_write_errors(job.run.path):
            copy.path.rename(job.run.path)
        return True

    def trim_cache(self) -> None:
        if self.has_grown:
            trim_cache(get_size_limit())

    def _get_archive_path(self, job: Job) -> Path:
        key = [job.compute_identity(), job.get_reuse_settings(), job.tuning, self.environment]
        return hold_run_entry(key) / "run.zip"
