"""An activation that lets a test catch a run in the middle of a step, by files in its directory."""

import os
import signal
import time
from pathlib import Path

import torch

STEP = 10


class Trap(torch.nn.ReLU):
    """In the tenth step that a process takes: `hold` waits for a stop request, `hang` ignores even
    that, and `hog` runs out of memory. A process that waits leaves `held-PID`, and goes on if that
    is removed.
    """

    steps = 0

    def forward(self, x):
        self.steps += self.training and x.requires_grad
        if self.training and self.steps == STEP:
            if Path("hog").exists():
                torch.empty(2**60, dtype=torch.uint8)
            if Path("hold").exists() or Path("hang").exists():
                self._wait_for_release(honour_stop=Path("hold").exists())
        return super().forward(x)

    def _wait_for_release(self, honour_stop):
        stop = signal.getsignal(signal.SIGTERM).__self__
        held = Path(f"held-{os.getpid()}")
        held.touch()
        while held.exists() and not (honour_stop and stop.signal):
            time.sleep(0.01)
        held.unlink(missing_ok=True)
