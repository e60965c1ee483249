"""Reading a run's metrics.csv in chunks, while it grows."""

from gptlab.store.metrics import Row
from gptlab.store.run import RunDirectory

LOSSES = ("train_loss", "val_loss")
ROWS_PER_UPDATE = 2000  # so that a long run reports progress and does not block the others


def read_next_rows(run: RunDirectory, step: int) -> list[Row]:
    """Return up to `ROWS_PER_UPDATE` rows, starting at `step`."""
    last = run.metrics.read_last_row()
    if last is None or last.step < step:
        return []
    return [row for row in run.metrics.read_rows() if row.step >= step][:ROWS_PER_UPDATE]
