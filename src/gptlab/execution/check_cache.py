"""A cache of a comparison's model checks, so that one that trains nothing never imports torch."""

import json
import os
import platform
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import psutil

from gptlab.config.identity import compute_digest
from gptlab.config.parsing import to_primitives
from gptlab.errors import GptlabError
from gptlab.execution.hardware import Hardware, count_available_cores
from gptlab.execution.job import Job, ModelSize
from gptlab.store.disk_cache import hold_run_entry
from gptlab.store.external_inputs import find_changed_inputs
from gptlab.store.files import write_json
from gptlab.store.fingerprint import capture_snapshot, has_library_code

# The prefixes of the environment variables that select compilers or numerical libraries.
_RUNTIME_VARIABLES = (
    *("CUBLAS_", "NVIDIA_", "OMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_"),
    *("ATEN_", "TORCH_ALLOW", "PYTORCH_", "CXX"),
)


@cache
def hash_installation() -> str:
    """Return a hash of the versions of Python and of all installed distributions."""
    names = {path.name for entry in sys.path for path in Path(entry).glob("*.dist-info")}
    return compute_digest([sys.version, sorted(names)])


def get_runtime_variables() -> dict[str, str]:
    return {k: value for k, value in os.environ.items() if k.startswith(_RUNTIME_VARIABLES)}


def load_checks(jobs: list[Job], runs: int | None) -> tuple[list[Job], Hardware] | None:
    """Return the cached result of `check_jobs`, if the inputs of custom code are unchanged."""
    with suppress(OSError, ValueError):
        cached, checked = json.loads(_get_cache_path(jobs, runs).read_bytes()), []
        for job, (code, size, compiles) in zip(jobs, cached["jobs"], strict=True):
            with job.snapshot.activate():
                if find_changed_inputs(code):
                    return None
                snapshot = capture_snapshot(to_primitives(job.config), code, job.snapshot.commit)
            job = replace(job, code=code, snapshot=snapshot)
            checked.append(replace(job, size=ModelSize(**size), compiles=compiles))
        return checked, Hardware(**cached["hardware"] | {"gpus": (*cached["hardware"]["gpus"],)})
    return None


def save_checks(jobs: list[Job], runs: int | None, checked: list[Job], hardware: Hardware) -> None:
    """Cache the result of `check_jobs`, unless only running it again could show a change.

    A library can read a file without Python's `open`, and a broken GPU driver can be repaired.
    """
    for job in checked:
        with job.snapshot.serve_modules():
            if hardware.cuda_problem or has_library_code(to_primitives(job.config)):
                return
    results = [(job.code, asdict(job.size), job.compiles) for job in checked]
    with suppress(OSError, GptlabError):  # a read-only cache
        (path := _get_cache_path(jobs, runs)).parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"jobs": results, "hardware": asdict(hardware)})


def _get_cache_path(jobs: list[Job], runs: int | None) -> Path:
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    machine = [
        platform.node(),
        round(psutil.boot_time(), -2),
        count_available_cores(),
        visible_gpus,
    ]
    arms = [[job.compute_identity(), job.get_reuse_settings()] for job in jobs]
    key = [arms, runs, machine, hash_installation(), get_runtime_variables(), str(Path.cwd())]
    return hold_run_entry(key) / "checks.json"
