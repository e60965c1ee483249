"""Pauses or breaks a run group's process at a point that a file in its directory names.

A part with state cannot be batched, so the trap is installed by importing a custom schedule:
`optim.schedule=faults.group_trap.get_constant_factor`. It never acts on a run that trains alone.
"""

import os
import time
from pathlib import Path

import torch

from gptlab.backends.batched.supervisor import GroupSupervisor
from gptlab.config.sampling import Sampling
from gptlab.execution import results

STEP = 10
end_step, replace_file = GroupSupervisor.on_train_batch_end, os.replace


def get_constant_factor(step, max_steps):
    return 1.0


def wait_for_release(stop):
    """Create `held-PID`, and wait until it is deleted or the process is asked to stop."""
    held = Path(f"held-{os.getpid()}")
    held.touch()
    while held.exists() and not stop.signal:
        time.sleep(0.01)
    held.unlink(missing_ok=True)


def trap_rename(index, stop):
    """Pause before the rename of that index, when a complete temporary file is on the disk."""
    indices = iter(range(10**6))

    def replace_after_pause(*paths):
        if next(indices) == index:
            wait_for_release(stop)
        replace_file(*paths)

    os.replace = replace_after_pause


def trap_step(supervisor, *arguments):
    """In step 10, `hold` pauses, `hog` fills the memory of over 2 members and `fail` raises.

    `hold-rename` contains the index of a rename to pause at, counted from the first step.
    """
    if os.replace is replace_file and Path("hold-rename").exists():
        trap_rename(int(Path("hold-rename").read_text()), supervisor.stop)
    if supervisor.step + 1 == STEP:
        if Path("hog").exists() and len(supervisor.recorders) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        if Path("fail").exists():
            raise RuntimeError("this operator has no batching rule")
        if Path("hold").exists():
            wait_for_release(supervisor.stop)
    end_step(supervisor, *arguments)


GroupSupervisor.on_train_batch_end = trap_step
# Samples of the usual length would take most of these runs' time.
results.Sampling = lambda **settings: Sampling(**settings | {"max_tokens": 20})
