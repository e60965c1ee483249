"""Run directories as TensorBoard event files, which stay on the machine."""

import os
import shlex
import textwrap
import time
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from gptlab.store.run import RunDirectory
from gptlab.tracking.curves import LOSSES, read_next_rows


class TensorBoardLogger:
    def __init__(self) -> None:
        self._directories: list[Path] = []

    def create_run_view(self, path: Path, sweep: str | None, arm: str | None) -> "TensorBoardView":
        self._directories.append(path.parent if sweep else path)
        return TensorBoardView(RunDirectory(path))

    def publish_summary(self, path: Path) -> None:
        self._directories.append(path)  # TensorBoard shows no verdict

    def close(self) -> str:
        directory = os.path.commonpath(self._directories)
        return f"TensorBoard: tensorboard --logdir {shlex.quote(directory)}"


class TensorBoardView:
    """One event file with a run's whole curve. It replaces those from before a resume."""

    def __init__(self, run: RunDirectory) -> None:
        self._run, self._start, self._step = run, time.time(), -1
        directory = run.path / "tensorboard"
        for earlier in directory.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._writer = SummaryWriter(str(directory))

    def publish_updates(self) -> bool:
        rows = read_next_rows(self._run, self._step + 1)
        for row in rows:
            metrics = row.to_dict()
            self._step = metrics.pop("step")
            wall_time = self._start + row.seconds  # makes the "Relative" axis the run's own seconds
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, row.step, wall_time)
                if name in LOSSES:
                    self._writer.add_scalar(f"by_tokens/{name}", value, row.tokens, wall_time)
        self._writer.flush()
        return bool(rows)

    def close(self) -> None:
        if samples := self._run.read_samples():
            verbatim = textwrap.indent(samples, "    ")  # a Markdown block
            self._writer.add_text("samples", verbatim, self._step)
        self._writer.close()
