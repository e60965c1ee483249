"""Training curves from metrics.csv, averaged over an arm's seeds."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from gptlab.analysis.study import Arm, Metric, Run
from gptlab.analysis.verdict import Comparison
from gptlab.reporting.sections import get_unit_scale
from gptlab.store.metrics import COLUMNS, Row

MAX_POINTS = 200
PALETTE = (  # the first colour is the baseline's
    *("#4b5563", "#2563eb", "#ea580c", "#9333ea", "#0d9488", "#db2777"),
    *("#ca8a04", "#38bdf8", "#65a30d", "#92400e", "#a78bfa", "#1e3a8a"),
)


@dataclass(frozen=True)
class Curve:
    """The mean, minimum and maximum over seeds at each step."""

    label: str
    colour: str
    step: list[float]
    tokens: list[float]
    seconds: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]


def assign_colours(comparison: Comparison) -> list[tuple[Arm, str]]:
    """Pair the baseline and the best other arms with the colours of `PALETTE`."""
    return list(zip(comparison.select_top_arms(len(PALETTE)), PALETTE, strict=False))


def read_arm_curves(comparison: Comparison, columns: list[str]) -> dict[str, list[Curve]]:
    """Return, for each of `columns`, a curve for each arm that has logged it."""
    curves: dict[str, list[Curve]] = {column: [] for column in columns}
    for arm, colour in assign_colours(comparison) if columns else ():
        runs = [run for run in arm.runs if run.status == "finished"] or arm.runs
        logs = [(run, run.directory.metrics.read_rows()) for run in runs]
        for column in columns:
            if series := _compute_series(logs, comparison.metric, column):
                curves[column].append(Curve(arm.label, colour, *series))
    return curves


def list_logged_columns(comparison: Comparison) -> list[str]:
    """Return the columns that callbacks or the model have added to metrics.csv, in any arm."""
    files = [arm.runs[0].directory.metrics for arm, _ in assign_colours(comparison) if arm.runs]
    names = dict.fromkeys(name for file in files for name in file.read_columns())
    return [name for name in names if name not in COLUMNS]


def read_baseline_curves(comparison: Comparison) -> list[Curve]:
    """Return the baseline's training and validation loss curves."""
    styles = {"train_loss": ("training", "#9ca3af"), "val_loss": ("validation", PALETTE[1])}
    curves = read_arm_curves(replace(comparison, arms=[comparison.baseline]), list(styles))
    return [
        replace(curve, label=label, colour=colour)
        for column, (label, colour) in styles.items()
        for curve in curves[column]
    ]


def _compute_series(
    logs: list[tuple[Run, list[Row]]], metric: Metric, column: str
) -> list[list[float]]:
    """Return the list fields of a `Curve`, at the steps that all runs have logged."""
    seeds = []
    for run, rows in logs:
        scale = get_unit_scale(run, metric) if column in COLUMNS else 1
        points = {
            row.step: (row.step, row.tokens, row.seconds, loss * scale)
            for row in rows
            if scale and (loss := row.get_metric(column)) is not None and np.isfinite(loss)
        }
        if points:
            seeds.append(points)
    steps = sorted(set.intersection(*map(set, seeds))) if seeds else []
    if not steps:
        return []
    indices = np.unique(np.linspace(0, len(steps) - 1, MAX_POINTS).round().astype(int))
    table = np.array([[points[steps[i]] for i in indices] for points in seeds])  # seed, step, 4
    losses = table[..., 3]
    series = np.vstack([table.mean(0).T, losses.min(0), losses.max(0)])
    return (series.round(5) if column in COLUMNS else series).tolist()


def compute_loss_range(curves: list[Curve], references: Iterable[float]) -> tuple[float, float]:
    """Return y-axis limits that exclude the steep first tenth of each curve."""
    late = [y for c in curves for x, y in zip(c.step, c.high, strict=True) if x >= c.step[-1] / 10]
    ends = [*late, *(min(curve.low) for curve in curves), *references]
    margin = 0.06 * (max(ends) - min(ends)) or 0.05
    return min(ends) - margin, max(ends) + margin
