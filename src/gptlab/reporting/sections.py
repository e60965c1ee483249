"""The verdict as sentences and formatted table cells, for the terminal, the page and the paper."""

from dataclasses import dataclass

from gptlab.analysis.flags import FLAG_DESCRIPTIONS
from gptlab.analysis.study import LOSS, Metric, Run
from gptlab.analysis.verdict import Comparison, Estimate, Verdict
from gptlab.config.identity import format_value
from gptlab.reporting import formatting
from gptlab.reporting.formatting import TRENDS, format_interval, format_loss, format_signed
from gptlab.reporting.ngram_baseline import compute_ngram_baselines
from gptlab.reporting.tables import Row, make_arm_rows

Cells = dict[str, str]
VERDICT_COLUMNS = ("n", "mean", "provisional", "delta", "interval", "verdict")
WRAPPED_COLUMNS = ("arm", "effect", "pair", "trend", "flags")


@dataclass(frozen=True)
class Section:
    """The formatted results of one `Comparison`."""

    comparison: Comparison
    text: str
    is_validation: bool  # false under `report --text` or `--split test`
    headline: str
    rows: list[Row]
    arms: list[Cells]
    effects: list[Cells]
    margin: float | None  # in the unit of `comparison.metric`, as are the n-gram losses
    ngram_baselines: dict[str, float]

    @classmethod
    def from_comparison(cls, verdict: Verdict, comparison: Comparison) -> "Section":
        rows = make_arm_rows(verdict, comparison)
        tuned = verdict.tuning.keys if verdict.tuning else []
        scale = comparison.metric.compute_units_per_nat(comparison.baseline.results)
        return cls(
            comparison,
            formatting.format_scope(verdict, comparison),
            not verdict.study.other_text,
            formatting.format_headline(verdict, comparison),
            rows,
            [_make_arm_cells(row, tuned, comparison.metric) for row in rows],
            [_make_effect_cells(effect) for effect in comparison.effects if effect.differences],
            verdict.margin and verdict.margin * scale,
            {} if verdict.study.other_text else _compute_ngram_baselines(comparison),
        )

    @property
    def caption(self) -> str:
        metric = self.comparison.metric
        if not metric.is_loss:
            return f"The last value of {metric.name}."
        score = "strided score" if metric.name == "val_strided_bpb" else "loss"
        where = f" on {self.text}" if self.text else ""
        ngrams = (f" A {name} scores {format_loss(v)}." for name, v in self.ngram_baselines.items())
        score = f"validation {score}" if self.is_validation else score
        return f"Final {score}{where}, in {metric.unit}.{''.join(ngrams)}"


def make_trend_cells(verdict: Verdict) -> list[Cells]:
    return [
        {"trend": t.contrast.label, "change": format_signed(t.delta)}
        | {"interval": format_interval(t.interval), "verdict": TRENDS.get(str(t.verdict), "")}
        for t in verdict.trends
    ]


def describe_flags(sections: list[Section]) -> dict[str, str]:
    """Return the description of each flag that is raised for some arm."""
    raised = {flag for f in sections for row in f.rows for flag in row["flags"].split(", ")}
    return {flag: meaning for flag, meaning in FLAG_DESCRIPTIONS.items() if flag in raised}


def find_filled_columns(rows: list[Cells]) -> list[str]:
    return [column for first in rows[:1] for column in first if any(row[column] for row in rows)]


def get_unit_scale(run: Run, metric: Metric) -> float | None:
    """Return the factor from nats per token to `metric.unit`, or None if it is not yet known."""
    known = metric is LOSS or run.status == "finished"
    return metric.compute_units_per_nat([run.result] if run.result else []) if known else None


def _compute_ngram_baselines(comparison: Comparison) -> dict[str, float]:
    for run in (run for arm in comparison.arms for run in arm.runs if comparison.metric.is_loss):
        if run.config and run.result and (scale := get_unit_scale(run, comparison.metric)):
            return {name: loss * scale for name, loss in compute_ngram_baselines(run).items()}
    return {}


def _make_arm_cells(row: Row, tuned: list[str], metric: Metric) -> Cells:
    interval = None if row["ci_low"] is None else (row["ci_low"], row["ci_high"])
    flags = [
        f"{row[f]} {f}" if f in ("diverged", "failed") else f for f in row["flags"].split(", ")
    ]
    return {
        "arm": row["arm"],
        "n": str(row["n"]),
        "mean": format_loss(row["mean"]),
        "provisional": format_loss(row.get("provisional")),
        "delta": "" if row["verdict"] == "baseline" else format_signed(row["delta"]),
        "interval": format_interval(interval),
        "verdict": row["verdict"] or "",
        **{key: "" if row[key] is None else format_value(row[key]) for key in tuned},
        "best loss": format_loss(row["best"]) if metric.is_loss else "",
        "params": formatting.format_si_number(row["params"]),
        "tokens": formatting.format_si_number(row["tokens"]),
        "FLOPs": formatting.format_si_number(row["flops"]),
        "seconds": "" if row["train_seconds"] is None else f"{row['train_seconds']:,.1f}",
        "flags": ", ".join(flags),
    }


def _make_effect_cells(effect: Estimate) -> Cells:
    return {
        "pair" if effect.contrast.kind == "pair" else "effect": effect.contrast.label,
        "delta": format_signed(effect.delta),
        "interval": format_interval(effect.interval),
        "verdict": effect.verdict or "",
    }
