"""runs.csv, summary.csv and verdict.json."""

import csv
import io
import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from gptlab.analysis.flags import flag_arms
from gptlab.analysis.intervals import compute_error_rate
from gptlab.analysis.study import Metric, Run, Study
from gptlab.analysis.tuning import TuningResult
from gptlab.analysis.verdict import Comparison, Verdict
from gptlab.config.identity import format_value
from gptlab.reporting.formatting import get_text_name
from gptlab.reporting.timing import compute_mean_seconds
from gptlab.store.files import FORMAT, write_text

Row = dict[str, Any]

RESULT_COLUMNS = (
    *("val_loss", "best_val_loss", "val_bpb", "val_strided_bpb", "params", "steps", "tokens"),
    *("flops", "train_seconds", "tokens_per_second", "error", "held_out_hash", "code_fingerprint"),
)
MEAN_COLUMNS = ("best_val_loss", "params", "tokens", "flops")


def make_run_rows(study: Study) -> list[Row]:
    """Return the rows of runs.csv: one for each run, with a column for each axis."""
    axes = list(dict.fromkeys(key for run in study.runs for key in run.entry.axes))
    return [_make_run_row(run, axes) for run in study.runs]


def _make_run_row(run: Run, axes: list[str]) -> Row:
    return {
        "arm": run.entry.format_arm_label(),
        "seed": run.entry.seed,
        "status": run.status,
        **{key: _to_scalar(run.entry.axes.get(key)) for key in axes},
        **{column: getattr(run.result, column, None) for column in RESULT_COLUMNS},
        "repeat": run.repeat,
        "folder": Path(run.sweep.name if run.sweep else "", run.entry.folder).as_posix(),
        "group_size": run.result and run.result.hardware.get("group_size", 1),
    }


def make_arm_rows(verdict: Verdict, comparison: Comparison) -> list[Row]:
    """Return the rows of summary.csv for the arms of `comparison`, in their listed order."""
    metric, estimates = comparison.metric, comparison.by_arm
    flags = flag_arms(comparison, bool(verdict.study.compare))
    baseline_mean = comparison.baseline.compute_mean(metric.name)
    seconds = compute_mean_seconds(comparison)
    rows, contenders = [], verdict.get_contenders(comparison)
    for arm in comparison.arms:
        scores, mean = arm.get_scores(metric.name), arm.compute_mean(metric.name)
        best_scores = [s for s in map(metric.get_best_score, arm.results) if s is not None]
        estimate = estimates.get(arm.label)
        delta = estimate.delta if estimate else None
        if delta is None and mean is not None and baseline_mean is not None:
            delta = mean - baseline_mean  # the baseline itself, or an arm with other seeds
        low, high = estimate.interval if estimate and estimate.interval else (None, None)
        row = {
            "arm": arm.label,
            "n": len(scores),
            "mean": mean,
            "delta": delta,
            "ci_low": low,
            "ci_high": high,
            "verdict": estimate.verdict if estimate else "baseline",
            "sd": stdev(scores.values()) if len(scores) > 1 else None,
            "pairs": len(estimate.differences) if estimate else None,
            "level": None if low is None else 1 - compute_error_rate(verdict.look),
            "metric": metric.name,
            "text": verdict.study.other_text or get_text_name(comparison),
            "best": fmean(best_scores) if best_scores else None,
            **{key: arm.compute_mean(key) for key in MEAN_COLUMNS},
            "train_seconds": seconds.get(arm.label),
            "diverged": arm.count_runs("diverged"),
            "failed": arm.count_runs("failed"),
            "flags": ", ".join(flags[arm.label]),
        }
        if verdict.study.compare:
            row["more_seeds"] = estimate.more_seeds if estimate else None
            row["may_be_best"] = arm.label in contenders if contenders else None
        if verdict.trends:
            multiplier = (estimate and estimate.multiplier) or [None] * 3
            row |= dict(zip(("compute", "compute_low", "compute_high"), multiplier, strict=True))
        if verdict.tuning:
            tuned = comparison.tuned.get(arm.label)
            values, provisional = tuned.choice if tuned else None, None
            if tuned and mean is None and not verdict.study.other_text:
                values, provisional = _find_best_trial(tuned, metric)
            choice = dict(zip(verdict.tuning.keys, values or (), strict=False))
            row["regret"] = tuned.regret if tuned else None
            row |= {key: _to_scalar(choice.get(key)) for key in verdict.tuning.keys}
            row["provisional"] = provisional
        rows.append(row)
    return rows


def _find_best_trial(tuned: TuningResult, metric: Metric) -> tuple[Any, float | None]:
    """Return the tuned values and the mean of the best trial in which no run diverged."""
    trials = [trial for trial in tuned.trials if trial.mean is not None and not trial.lost]
    best = min(trials, key=lambda trial: metric.to_nats(trial.mean) or 0, default=None)
    return (best.values, best.mean) if best else (tuned.choice, None)


def make_verdict_record(verdict: Verdict, rows: list[Row]) -> dict[str, Any]:
    """Return the content of verdict.json. `rows` are those of summary.csv."""
    estimates = [e for comparison in verdict.comparisons for e in comparison.by_arm.values()]
    is_settled = [e.verdict in ("better", "worse", "same") and not e.is_too_wide for e in estimates]
    results = [run.result for run in verdict.study.runs if run.result]
    reused_count = sum(bool(result.reused_from) for result in results)
    return {
        "format": FORMAT,
        "settled": bool(estimates) and all(is_settled),
        "trained_runs": len(results) - reused_count,
        "reused_runs": reused_count,
        "arms": [{key: _to_json(value) for key, value in row.items()} for row in rows],
    }


def _to_json(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _to_scalar(value: Any) -> Any:
    return format_value(value) if isinstance(value, dict | list) else value


def write_csv(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text).writerows(map(_escape_formula, line) for line in lines)
    write_text(path, text.getvalue())


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell
