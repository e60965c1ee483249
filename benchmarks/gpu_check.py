"""`make test-gpu`: the GPU tests and a short benchmark, with a summary for a bug report."""

import platform
import subprocess
import sys
from importlib.metadata import version

import torch

from benchmarks import contenders as c
from gptlab.inference.devices import find_cuda_problem

SWEEP = ["recipe=small_gpt", "trainer.max_steps=500", "seed=1,2,3,4,5,6,7,8"]


def describe_machine() -> list[str]:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("gptlab", "torch", "lightning"))
    count = 0 if find_cuda_problem() else torch.cuda.device_count()
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    return [
        f"{libraries}, CUDA {torch.version.cuda}",
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
        *(f"{p.name}, {p.total_memory / 2**30:.0f} GiB, sm_{p.major}{p.minor}" for p in gpus),
    ]


def run_tests() -> tuple[bool, list[str]]:
    """Whether they passed, and pytest's line for each failure and its total."""
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-rfE", "--tb=short"]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as pytest:
        for line in pytest.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    return pytest.returncode == 0, [*failures, *lines[-1:]]


def run_timings(device: str) -> tuple[bool, list[str]]:
    """Whether every command succeeded, and a line for each."""
    on = f"trainer.accelerator={device}"
    work = {
        "500 steps of plain PyTorch": c.make_baseline_contender(
            "small_gpt", "--steps", "500", "--device", device
        ),
        "8 such runs, each alone": c.make_gptlab_sweep_contender(
            *SWEEP, on, "hydra.launcher.group_size=1"
        ),
        "8 such runs, as a group": c.make_gptlab_sweep_contender(*SWEEP, on),
        "the defaults": c.make_gptlab_contender(on),
        "the defaults, compiled": c.make_gptlab_contender(on, "compile=true"),
    }
    lines = []
    for name, contender in work.items():
        try:
            trial = contender(11)
            lines.append(f"{name:<30}{trial.seconds:7.1f} s, loss {trial.loss:.4f}")
        except SystemExit as failure:
            print(failure)
            lines.append(f"{name:<30}FAILED")
    return not any(line.endswith("FAILED") for line in lines), lines


def main() -> int:
    if problem := find_cuda_problem() or (
        not torch.cuda.is_available() and "there is no CUDA device"
    ):
        parts = [(False, [f"Nothing has run: {problem}."])]
    else:
        parts = [run_tests(), run_timings("cuda")]
    summary = [*describe_machine(), *(line for _, lines in parts for line in lines)]
    print("\nFor a bug report:\n\n```", *summary, "```", sep="\n")
    return int(not all(passed for passed, _ in parts))


if __name__ == "__main__":
    sys.exit(main())
