"""Trends over model sizes, and compute multipliers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import exprel

from gptlab.analysis.intervals import Interval

MAX_QUARTILE_RATIO = 1.25
"""A timing is steady if its upper quartile is at most this many times its lower one."""


class Multiplier(NamedTuple):
    """How many times an arm's compute the baseline needs to match its loss."""

    value: float
    low: float
    high: float


class Size(NamedTuple):
    """The baseline at one size."""

    flops: float
    loss: float
    uncertainty: float = 0.0
    """The half-width of the interval on its loss, relative to the size under comparison."""


def compute_quartile_ratio(quartiles: Sequence[float]) -> float:
    return quartiles[-1] / quartiles[0]


def is_unsteady(quartiles: Sequence[float]) -> bool:
    return compute_quartile_ratio(quartiles) > MAX_QUARTILE_RATIO


def compute_level_positions(
    key: str, values: Sequence[Any], params: Sequence[int | None]
) -> list[float] | None:
    """Return the positions of the levels of `within`: log `values`, or log `params` for `size`."""
    numbers: list[Any] = list(params if key == "size" else values)
    if len(set(map(str, numbers))) < 2 or any(type(n) not in (int, float) for n in numbers):
        return None
    return [math.log(number) for number in numbers] if min(numbers) > 0 else numbers


def compute_trend_weights[T](
    pairs: Sequence[tuple[T, T]], positions: Sequence[float]
) -> dict[T, float]:
    """Return the contrast weights for a least-squares line's change from end to end."""
    centred = np.array(positions) - np.mean(positions)
    slopes = (centred / (centred @ centred) * np.ptp(centred)).round(12).tolist()
    return {
        arm: sign * slope
        for pair, slope in zip(pairs, slopes, strict=True)
        for arm, sign in zip(pair, (1, -1), strict=True)
        if slope
    }


def compute_multiplier(
    baseline: Sequence[Size], index: int, flops: float, delta: float, interval: Interval
) -> Multiplier | None:
    """Return the multiplier of an arm that costs `flops` and differs by `delta` at size `index`.

    Return None unless `baseline` has at least three sizes (to show its curvature), improves
    significantly with each, and was measured on both sides of `interval`.
    """
    if len(baseline) < 3:
        return None
    cost, loss, uncertainty = np.array(sorted(baseline)).T
    x, target = np.log(cost), baseline[index].loss + np.array([delta, *interval])
    steeper = np.sign(loss - baseline[index].loss) * uncertainty
    curves = loss, loss + steeper, loss - steeper
    if (np.diff(x) <= 0).any():
        return None
    if any((np.diff(c) >= 0).any() or min(target) < c[-1] or max(target) > c[0] for c in curves):
        return None
    # Between sizes, the power law's error is taken to be its distance from linear interpolation.
    straight = np.array([np.interp(target, curve[::-1], x[::-1]) for curve in curves])
    bent = np.array([[_invert_power_law(x, curve, one) for one in target] for curve in curves])
    error = abs(bent - straight)
    needed = bent[0, 0], (bent - error).min(), (bent + error).max()
    return Multiplier(*(math.exp(log) / flops for log in np.clip(needed, x[0], x[-1])))


def _invert_power_law(x: np.ndarray, loss: np.ndarray, target: float) -> float:
    """Return the log compute at `target`, on `floor + a * compute**power` through three sizes."""
    from scipy.optimize import brentq  # slow to import

    middle = np.clip(abs(loss - target).argmin(), 1, len(x) - 2)
    (x0, x1, x2), (first, second, third) = x[middle - 1 : middle + 2], loss[middle - 1 : middle + 2]

    def compute_residual(power: float) -> float:
        share = (x1 - x0) * exprel(power * (x1 - x0)) / ((x2 - x0) * exprel(power * (x2 - x0)))
        return share - (second - first) / (third - first)

    reach = 600 / (x2 - x0)
    if compute_residual(-reach) * compute_residual(reach) > 0:  # one step has nearly all the gain
        return float(np.interp(target, loss[::-1], x[::-1]))
    power = brentq(compute_residual, -reach, reach) or 1e-9
    gained = (target - first) / (third - first) * math.expm1(power * (x2 - x0))
    return x0 + math.log1p(gained) / power if gained > -1 else x2
