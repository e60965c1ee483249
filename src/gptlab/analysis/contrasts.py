"""Contrasts: weighted sums of the arms' scores on one seed."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, product
from math import fsum, prod
from typing import Literal

from gptlab.analysis.study import Arm

MAX_EFFECTS = 30
"""The maximum number of main effects in a report, and separately of interactions."""


@dataclass(frozen=True)
class Contrast:
    kind: Literal["arm", "pair", "main effect", "interaction", "trend"]
    label: str
    weights: dict[str, float]
    """By arm label. They sum to zero."""

    def compute_differences(self, scores: Mapping[str, Mapping[int, float]]) -> list[float]:
        """Return the contrast on each seed that all of its arms have finished."""
        seeds = set.intersection(*(set(scores[arm]) for arm in self.weights))
        return [fsum(w * scores[a][s] for a, w in self.weights.items()) for s in sorted(seeds)]


def make_baseline_contrasts(arms: list[Arm], baseline: Arm) -> list[Contrast]:
    others = [arm for arm in arms if arm is not baseline]
    return [Contrast("arm", arm.label, {arm.label: 1, baseline.label: -1}) for arm in others]


def make_pair_contrasts(arms: list[Arm], baseline: Arm) -> list[Contrast]:
    pairs = combinations([arm.label for arm in arms if arm is not baseline], 2)
    return [Contrast("pair", f"{b} against {a}", {b: 1, a: -1}) for a, b in pairs]


def make_grid_effects(arms: list[Arm], baseline: Arm) -> list[Contrast]:
    """Return the main effects and two-way interactions of a full grid, relative to `baseline`."""
    changes = _list_changes(arms, baseline)
    mains = [[change] for axis in changes for change in axis]
    pairs = [list(pair) for axes in combinations(changes, 2) for pair in product(*axes)]
    if len(mains) > MAX_EFFECTS:
        return []
    effects = mains + (pairs if len(pairs) <= MAX_EFFECTS else [])
    return [_make_effect(dict(effect), arms, baseline) for effect in effects]


def _list_changes(arms: list[Arm], baseline: Arm) -> list[list[tuple[str, str]]]:
    """Return each axis's values other than the baseline's, or [] if the grid is not full."""
    if any(arm.levels.keys() != baseline.levels.keys() for arm in arms):
        return []
    axes = [
        [(key, value) for value in dict.fromkeys(arm.levels[key] for arm in arms) if value != base]
        for key, base in baseline.levels.items()
    ]
    axes = [axis for axis in axes if axis]
    full = len(axes) > 1 and prod(len(axis) + 1 for axis in axes) == len(arms)
    return axes if full else []


def _make_effect(change: dict[str, str], arms: list[Arm], baseline: Arm) -> Contrast:
    """Return one change's main effect or two changes' interaction, averaged over other axes."""

    def get_sign(arm: Arm, key: str) -> int:
        return (arm.levels[key] == change[key]) - (arm.levels[key] == baseline.levels[key])

    signs = {arm.label: prod(get_sign(arm, key) for key in change) for arm in arms}
    repeats = sum(map(abs, signs.values())) / 2 ** len(change)
    return Contrast(
        "main effect" if len(change) == 1 else "interaction",
        " × ".join(value if key == "arm" else f"{key}={value}" for key, value in change.items()),
        {label: value / repeats for label, value in signs.items() if value},
    )
