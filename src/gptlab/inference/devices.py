"""Checks whether PyTorch can use this machine's GPUs, and selects a device."""

import functools
import os
import warnings

import torch

from gptlab.errors import GptlabError

ADVICE = "install a build of torch that suits it (pytorch.org/get-started), or use the CPU"


@functools.cache
def find_cuda_problem() -> str | None:
    """Return why the listed GPUs cannot be used, or None if they can or there are none."""
    with warnings.catch_warnings(action="ignore"):  # torch only warns, and fails later
        try:
            count = torch.cuda.device_count()
            gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
        except RuntimeError as error:
            # Lightning would start CUDA even for a run on the CPU, if it saw a GPU listed.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
            return f"CUDA cannot start ({cause}): update the NVIDIA driver, {ADVICE}"
    for gpu in gpus:
        if not _has_kernels(gpu.major, gpu.minor):
            return f"torch {torch.__version__} has no kernels for the {gpu.name}: {ADVICE}"
    return None


def _has_kernels(major: int, minor: int) -> bool:
    """Return whether torch has SASS for this major version, or PTX for an earlier GPU."""
    if torch.version.hip:
        return True
    for architecture in torch.cuda.get_arch_list():
        kind, _, version = architecture.partition("_")
        built = divmod(int(version.rstrip("af")), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return True
    return False


def choose_device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.device_count() and not find_cuda_problem() else "cpu"
    if name == "cuda" and (problem := find_cuda_problem()):
        raise GptlabError(f"{problem} with --device cpu.")
    if name != "cpu" and not getattr(torch, name).is_available():
        raise GptlabError(f"there is no {name} device here: use --device cpu.")
    return name
