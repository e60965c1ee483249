"""The Lightning logger that gathers what callbacks and the module log, for metrics.csv."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from gptlab.store.metrics import COLUMNS


class MetricsLogger(Logger):
    name = "gptlab"
    version = ""

    def __init__(self) -> None:
        super().__init__()
        self.pending: dict[str, Any] = {}
        self.taken: set[str] = set()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # After a step, Lightning passes in metrics that `take_metrics` has already returned.
        self.pending |= {name: v for name, v in metrics.items() if name not in self.taken}

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: they are in config.yaml."""

    def take_metrics(self, trainer: Trainer) -> dict[str, float]:
        """Return the metrics logged since the last call, except for the built-in columns."""
        logged = trainer.logged_metrics
        metrics, self.pending = self.pending | logged, {}
        self.taken |= logged.keys()
        logged.clear()  # or validation metrics would repeat in every later row
        return {
            " ".join(name.split()): float(value)
            for name, value in metrics.items()
            if name not in (*COLUMNS, "epoch")
        }
