"""A tuned setting, and the scale on which its effect on the loss is smooth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

LEARNING_RATE_KEY = "optim.lr"
INTERVAL_WIDTH = 4.0  # so that a quarter of an interval counts like a doubling of the rate


@dataclass(frozen=True)
class Axis:
    """Maps a setting's values to coordinates. Without bounds, a step of 1 is a doubling."""

    key: str
    low: float | None = None
    high: float | None = None
    log: bool = True
    integer: bool = False

    @classmethod
    def from_grid(cls, key: str, values: Sequence[float]) -> "Axis":
        """Return an axis for listed `values`. The optimum may lie beyond them, but not below 0."""
        return cls(key) if min(values) > 0 else cls(key, min(values), 2 * max(values) or 1, False)

    @property
    def bounds(self) -> tuple[float, float]:
        if self.low is None or self.high is None:
            return -math.inf, math.inf
        return self.to_coordinate(self.low), self.to_coordinate(self.high)

    def to_coordinate(self, value: float) -> float:
        return (math.log2(value) if self.log else value) / self._unit

    def to_value(self, coordinate: float) -> float:
        """Return the value at `coordinate`, rounded so that a search repeats its points exactly."""
        low, high = self.bounds
        scaled = round(min(max(coordinate, low), high) * 16) / 16 * self._unit
        value = 2**scaled if self.log else scaled
        if self.low is not None and self.high is not None:
            digits = 2 - math.floor(math.log10(value if self.log else self.high - self.low))
            value = min(max(round(value, digits), self.low), self.high)
        else:
            value = float(f"{value:.3g}")
        return round(value) if self.integer else float(value)

    @property
    def _unit(self) -> float:
        if self.low is None or self.high is None:
            return 1.0
        if self.log:
            return min(1.0, math.log2(self.high / self.low) / INTERVAL_WIDTH)
        return (self.high - self.low) / INTERVAL_WIDTH
