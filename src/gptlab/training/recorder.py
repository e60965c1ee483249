"""One run's progress, log rows and checkpoint metadata."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from gptlab.inference.scoring import Score
from gptlab.store.metrics import Row
from gptlab.store.run import RunDirectory


@dataclass
class Progress:
    """What a checkpoint holds, beside Lightning's state, so that the log continues exactly."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    logged_tokens: int = 0
    unlogged_nats: list[float] = field(default_factory=list)
    """Each rank's loss sum since the last row. Their total would round differently on resuming."""
    val_nats: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    stopped_early: bool = False
    """Whether a callback ended the run, as EarlyStopping does."""

    def is_complete(self, max_steps: int) -> bool:
        return self.stopped_early or self.step == max_steps


@dataclass
class RunRecorder:
    run: RunDirectory
    progress: Progress
    metadata: dict[str, Any]
    """The config, tokenizer and hashes, which make a checkpoint usable on its own."""
    keeps_best: bool
    get_learning_rate: Callable[[int], float]
    on_row: Callable[[Row], None] = lambda _: None
    writes_rows: bool = True
    """False on all ranks but the first."""
    has_diverged: bool = False

    def __post_init__(self) -> None:
        self.metrics, self.pending_rows = self.run.metrics, list[Row]()

    def flush_rows(self) -> None:
        if self.pending_rows and self.writes_rows:
            self.metrics.append_row(*self.pending_rows)
            for row in self.pending_rows:
                self.on_row(row)
        self.pending_rows.clear()

    def create_row(self, grad_norm: float, logged: dict[str, float]) -> Row:
        """Return the row for the steps since the last one."""
        progress = self.progress
        train_loss = sum(progress.unlogged_nats) / (progress.tokens - progress.logged_tokens)
        progress.logged_tokens, progress.unlogged_nats = progress.tokens, []
        seconds, lr = round(progress.seconds, 4), self.get_learning_rate(progress.step - 1)
        return Row(progress.step, progress.tokens, seconds, train_loss, None, lr, grad_norm, logged)

    def record_validation(self, row: Row, score: Score) -> bool:
        """Log `row` with its validation loss. Return whether to save the best checkpoint."""
        progress = self.progress
        self.pending_rows.append(row._replace(val_loss=score.loss))
        progress.val_nats, self.has_diverged = score.nats, not math.isfinite(score.loss)
        is_best = score.loss < (math.inf if progress.best_step is None else progress.best_val_loss)  # type: ignore[operator]
        if is_best:
            progress.best_val_loss, progress.best_step = score.loss, progress.step
        return is_best and self.keeps_best

    def describe_checkpoint(self, weights: dict[str, Any]) -> dict[str, Any]:
        return self.metadata | {"progress": asdict(self.progress), "model": weights}
