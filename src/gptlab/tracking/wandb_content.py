"""What W&B receives of a run directory or a sweep directory. Each becomes one W&B run."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import wandb

from gptlab.config.identity import compute_digest
from gptlab.config.privacy import redact_paths
from gptlab.store.run import RunDirectory
from gptlab.store.sweep import SweepDirectory
from gptlab.tracking.curves import LOSSES, read_next_rows
from gptlab.tracking.privacy import select_shareable_samples

AXES = ("tokens", "seconds")
EXIT_CODES = {"finished": 0, "interrupted": 130}
SUMMARY_METRICS = (
    *("steps", "params", "vocab_size", "val_loss", "best_val_loss", "best_step", "val_bpb"),
    *("val_strided_bpb", "val_tokens", "train_seconds", "tokens_per_second"),
    *("data_hash", "code_fingerprint"),
)


@dataclass
class RunContent:
    path: Path
    group: str | None
    arm: str | None
    _next_step: int = 0

    def get_init_arguments(self) -> dict[str, Any]:
        """Return the arguments of `wandb.init` that describe the run."""
        run = RunDirectory(self.path)
        config = run.read_config() | {"arm": self.arm or "all"}
        del config["out"]
        name = f"{self.arm} seed={config['seed']}" if self.arm else self.path.name
        labels = {"name": name, "group": self.group, "job_type": "train"}
        return labels | {"id": run.read_result().id, "config": config}

    def compute_version(self) -> str:
        result = RunDirectory(self.path).read_result()
        return compute_digest([result.id, result.status, result.steps, self.group, self.arm])

    def begin_run(self, target: wandb.Run) -> None:
        self._next_step = 0
        for axis in AXES:
            target.define_metric(f"by_{axis}/*", step_metric=axis)

    def send_rows(self, target: wandb.Run) -> bool:
        """Send the next rows, if any. W&B drops those that a resumed online run already has."""
        rows = read_next_rows(RunDirectory(self.path), self._next_step)
        for row in rows:
            values = row.to_dict()
            curves = {f"by_{x}/{y}": values[y] for x in AXES for y in LOSSES if y in values}
            target.log(values | curves, step=row.step, commit=True)
            self._next_step = row.step + 1
        return bool(rows)

    def end_run(self, target: wandb.Run) -> int:
        """Send the remaining rows, the summary and the samples. Return the run's exit code."""
        while self.send_rows(target):
            pass
        run = RunDirectory(self.path)
        result = vars(run.read_result())
        status = "failed" if result["status"] == "running" else result["status"]  # it was killed
        target.summary.update({key: result[key] for key in SUMMARY_METRICS} | {"status": status})
        if samples := select_shareable_samples(run):
            _log_table(target, "samples", ["sample"], [[sample] for sample in samples])
        return EXIT_CODES.get(status, 1)


@dataclass(frozen=True)
class SummaryContent:
    path: Path

    def get_init_arguments(self) -> dict[str, Any]:
        group = SweepDirectory(self.path).read_record().id
        labels = {"name": "summary", "group": group, "job_type": "summary"}
        return labels | {"id": f"summary-{compute_digest(group)[:16]}"}

    def compute_version(self) -> str:
        return compute_digest(self._read_table())

    def end_run(self, target: wandb.Run) -> int:
        header, *rows = self._read_table()
        redacted = redact_paths(rows)
        columns = map(_parse_numeric_column, zip(*redacted, strict=True))
        _log_table(target, "verdict", header, list(map(list, zip(*columns, strict=True))))
        figure_path = self.path / "report.png"
        if figure_path.exists() and redacted == rows:  # otherwise the figure's labels show paths
            target.log({"figure": wandb.Image(str(figure_path))})
        return 0

    def _read_table(self) -> list[list[str]]:
        with (self.path / "summary.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file))


def _parse_numeric_column(cells: tuple[str, ...]) -> list[Any]:
    """Return `cells` as floats, with None for empty ones, unless one of them is not a number."""
    try:
        return [float(cell) if cell else None for cell in cells]
    except ValueError:
        return list(cells)


def _log_table(target: wandb.Run, key: str, columns: list[str], rows: list[list[Any]]) -> None:
    # A bound table is a file of the run. An unbound one becomes an artifact, which waits on the
    # network and is staged outside the run directory under an absolute path.
    table = wandb.Table(columns=list(columns), data=list(rows))
    table.bind_to_run(target, key, target.step)
    target.log({key: table})
