"""The rows of a forest plot, which the page and the figure both draw."""

from dataclasses import dataclass

from gptlab.analysis.contrasts import MAX_EFFECTS
from gptlab.analysis.verdict import Estimate, Verdict
from gptlab.config.identity import format_value
from gptlab.reporting import formatting
from gptlab.reporting.sections import Section

MAX_ARMS, MAX_LABEL_LENGTH = 24, 60
HEADINGS = {"main effect": "Main effects", "interaction": "Interactions", "pair": "Other pairs"}
COLOURS = {"better": "#15803d", "worse": "#dc2626", "same": "#2563eb", "baseline": "#111827"}


@dataclass(frozen=True)
class Line:
    """A row of the plot: an estimate with its per-seed differences, or a heading."""

    label: str
    delta: float | None = None
    interval: tuple[float, float] | None = None
    differences: tuple[float, ...] = ()
    verdict: str = ""
    remark: str = ""
    heading: bool = False

    @property
    def colour(self) -> str:
        return COLOURS.get(self.verdict, "#64748b")


def make_forest_lines(verdict: Verdict, section: Section) -> list[Line]:
    """Return the rows of the plot, or none if no arm has a delta."""
    comparison, rows = section.comparison, {row["arm"]: row for row in section.rows}
    estimates = comparison.by_arm
    if all(rows[label]["delta"] is None for label in estimates):
        return []
    lines = []
    for arm in comparison.select_top_arms(MAX_ARMS):
        row, estimate = rows[arm.label], estimates.get(arm.label)
        label = _shorten_label(arm.label)
        if verdict.tuning and (tuned := comparison.tuned.get(arm.label)) and tuned.choice:
            names = map(formatting.format_key_name, verdict.tuning.keys)
            settings = (f"{k} {format_value(v)}" for k, v in zip(names, tuned.choice, strict=True))
            label += f" ({', '.join(settings)})"
        failures = [f"{row[status]} {status}" for status in ("diverged", "failed") if row[status]]
        if estimate:
            lines.append(_make_line(label, row["delta"], estimate, failures))
        else:
            remark = ", ".join(["baseline", *failures])
            lines.append(Line(label, 0.0, verdict="baseline", remark=remark))
    if len(lines) < len(rows):
        lines.insert(0, Line(f"The best {len(lines)} of {len(rows)} arms", heading=True))
    for kind, heading in HEADINGS.items():
        effects = [e for e in comparison.effects if e.contrast.kind == kind and e.differences]
        if effects and len(rows) <= MAX_ARMS and len(effects) <= MAX_EFFECTS:
            lines.append(Line(heading, heading=True))
            lines += [_make_line(_shorten_label(e.contrast.label), e.delta, e, []) for e in effects]
    return lines


def format_axis_title(section: Section) -> str:
    metric = section.comparison.metric
    return f"difference from the baseline, {metric.unit} ({metric.direction})"


def format_legend(verdict: Verdict) -> str:
    level = formatting.format_confidence_level(verdict)
    bars = f"Bars are simultaneous {level} intervals. " if formatting.has_intervals(verdict) else ""
    band = "The band is the margin. " if verdict.margin else ""
    return f"{bars}{band}Small dots are single seeds."


def _shorten_label(label: str) -> str:
    half = MAX_LABEL_LENGTH // 2
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[:half]}…{label[-half:]}"


def _make_line(label: str, delta: float | None, estimate: Estimate, failures: list[str]) -> Line:
    verdict = estimate.verdict or ""
    remarks = [f"{formatting.format_signed(delta)}  {verdict}".strip(), *failures]
    remark = ", ".join(filter(None, remarks))
    return Line(label, delta, estimate.interval, tuple(estimate.differences), verdict, remark)
