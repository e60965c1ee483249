"""A requested run, and its observed loss."""

from typing import NamedTuple

Point = tuple[float, ...]


class Request(NamedTuple):
    arm: int  # an index
    seed: int
    point: Point = ()
    """The values of the tuned settings."""


class Observation(NamedTuple):
    point: Point
    seed: int
    loss: float | None
    """None if the run diverged."""
    best: float = 0.0
    """The loss of the run's best checkpoint."""
    units_per_nat: float = 1.0
    """Converts a margin in nats per token to the units of `loss`."""


TYPICAL_SEEDS = 13  # the expected seed count of a verdict, before any difference is known


def estimate_tuning_runs(keys: int) -> int:
    """Return the typical run count of a bracket and two refinement rounds over `keys` axes."""
    return (5 + 2 * (1 + keys + keys**2) * keys) * bool(keys)
