"""From runs to a verdict. `compute_verdict` decides each contrast. No file is accessed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from gptlab.analysis.axes import LEARNING_RATE_KEY, Axis
from gptlab.analysis.contrasts import (
    Contrast,
    make_baseline_contrasts,
    make_grid_effects,
    make_pair_contrasts,
)
from gptlab.analysis.decision import UNSTEADY_TIMING, ArmEvidence, compute_verdict
from gptlab.analysis.intervals import ALPHA, Interval, Rule, VerdictLabel, compute_error_rate
from gptlab.analysis.scaling import (
    Multiplier,
    Size,
    compute_level_positions,
    compute_multiplier,
    compute_trend_weights,
    is_unsteady,
)
from gptlab.analysis.study import (
    LOSS,
    Arm,
    Metric,
    Study,
    choose_fair_metric,
    group_arms_by_text,
    group_by_key,
    group_by_level,
)
from gptlab.analysis.tuning import Tuning, TuningResult
from gptlab.errors import GptlabError
from gptlab.store.sweep import CompareRecord

MAX_LISTED_ARMS = 12
PRECISION = "trainer.precision"
MIXED_PRECISION = (
    f"the runs used different precisions on different devices. Set {PRECISION}=32-true, "
    "with a new out"
)


@dataclass(frozen=True)
class Estimate:
    """The result of one contrast, in the units of its metric."""

    contrast: Contrast
    differences: list[float]
    interval: Interval | None = None
    verdict: VerdictLabel | None = None
    withheld: str | None = None
    """Why the verdict is not the one that the interval would give."""
    more_seeds: int | None = None
    """For an unresolved or too wide interval: the estimated further seeds that would settle it."""
    multiplier: Multiplier | None = None
    favored_seed_count: int | None = None
    """For a resolved contrast: the fewest finished seeds of an arm that its verdict favors."""
    is_too_wide: bool = False
    """Whether a limit ended the comparison before the interval met `compare.half_width`."""

    @property
    def delta(self) -> float | None:
        return fmean(self.differences) if self.differences else None


@dataclass(frozen=True)
class Comparison:
    """The arms that share a validation text, and a level of `within`."""

    arms: list[Arm]
    baseline: Arm
    metric: Metric
    tuned: dict[str, TuningResult]
    estimates: list[Estimate] = field(default_factory=list)

    @property
    def by_arm(self) -> dict[str, Estimate]:
        return {e.contrast.label: e for e in self.estimates if e.contrast.kind == "arm"}

    @property
    def effects(self) -> list[Estimate]:
        """A grid's main effects and interactions, or the pairs without the baseline."""
        return [estimate for estimate in self.estimates if estimate.contrast.kind != "arm"]

    def select_top_arms(self, most: int) -> list[Arm]:
        """Return the baseline and the best other arms, `most` in all, in their listed order."""
        others = [arm for arm in self.arms if arm is not self.baseline]
        losses = {a.label: self.metric.to_nats(a.compute_mean(self.metric.name)) for a in others}
        ranked = sorted(others, key=lambda arm: (losses[arm.label] is None, losses[arm.label] or 0))
        kept = {arm.label for arm in ranked[: most - 1]}
        return [self.baseline, *(arm for arm in others if arm.label in kept)]


@dataclass(frozen=True)
class Verdict:
    study: Study
    comparisons: list[Comparison]
    tuning: Tuning | None
    look: int
    family: int
    """The number of intervals, which hold simultaneously."""
    margin: float | None
    within: str | None = None
    trends: list[Estimate] = field(default_factory=list)

    def get_contenders(self, comparison: Comparison) -> list[str]:
        """Return the arms with a score that no other arm beats, if all pairs were compared."""
        if not (self.family and self.study.compare and self.study.compare.pairs == "all"):
            return []
        signs: dict[VerdictLabel | None, int] = {"worse": 1, "better": -1}
        beaten = {
            arm
            for estimate in comparison.estimates
            for arm, weight in estimate.contrast.weights.items()
            if weight == signs.get(estimate.verdict)
        }
        scored = [arm.label for arm in comparison.arms if arm.count_runs("finished")]
        return [label for label in scored if label not in beaten]


def judge_study(
    study: Study,
    *,
    baseline: str | None = None,
    best_of: str | None = None,
    margin: float | None = None,
    within: str | None = None,
    look: int = 1,
) -> Verdict:
    plan = study.compare
    tuning = _make_tuning(study, plan, best_of)
    keys = tuning.keys if tuning else []
    within = within or (plan.within if plan else None)
    texts = group_arms_by_text(study, keys)
    label = baseline or study.get_sweep_setting("baseline")
    named = _find_baseline([arm for arms in texts for arm in arms], label, keys)
    comparisons = [
        _compare_arms(arms, _choose_metric(arms, text, study), named, tuning, study)
        for text in texts
        for arms in group_by_level(text, within)
    ]
    margin = margin or (plan.margin if plan else None)
    fair = not study.has_trials and (not tuning or tuning.has_evaluation_seeds(study))

    def is_testable(comparison: Comparison, estimate: Estimate) -> bool:
        paired = comparison.metric.comparable and len(estimate.differences) > 1
        return not study.unfinished and (bool(plan) or (fair and paired))

    comparisons.append(_compare_across_levels(comparisons, within))
    family = sum(is_testable(c, e) for c in comparisons for e in c.estimates)
    if family:
        rule = Rule(compute_error_rate(look) / family, margin, plan.half_width if plan else None)
        for c in comparisons:
            arms = {arm.label: _collect_evidence(arm, c) for arm in c.arms}
            c.estimates[:] = [
                _decide_contrast(e.contrast, c, arms, rule, study) if is_testable(c, e) else e
                for e in c.estimates
            ]
    *comparisons, across = comparisons
    if across.estimates:
        _add_multipliers(comparisons)
    return Verdict(study, comparisons, tuning, look, family, margin, within, across.estimates)


def _compare_across_levels(levels: list[Comparison], within: str | None) -> Comparison:
    """Return a comparison of all arms, with a trend for each if the levels are ordered."""
    arms, first = [arm for level in levels for arm in level.arms], levels[0]
    tuned = {label: found for level in levels for label, found in level.tuned.items()}
    texts = {result.held_out_hash for arm in arms for result in arm.results}
    values = [run.entry.axes.get(str(within)) for c in levels for run in c.baseline.runs[:1]]
    params = [result.params for c in levels for result in c.baseline.results[:1]]
    alike = len(texts) == 1 and choose_fair_metric([r for a in arms for r in a.runs]).comparable
    positions = compute_level_positions(within, values, params) if within and alike else None
    contrasts = []
    if positions and len(positions) == len(levels):
        pairs = [(arm, c.baseline) for c in levels for arm in c.arms if arm is not c.baseline]
        variants = group_by_key(pairs, lambda pair: pair[0].get_label_without(str(within)))
        for label, same in variants.items():
            if len(same) == len(levels):
                labels = [(arm.label, baseline.label) for arm, baseline in same]
                contrasts.append(Contrast("trend", label, compute_trend_weights(labels, positions)))
    estimates = _compute_estimates(contrasts, arms, first.metric) if contrasts else []
    return Comparison(arms, first.baseline, first.metric, tuned, estimates)


def _add_multipliers(levels: list[Comparison]) -> None:
    for index, level in enumerate(levels):
        if not (curve := _compute_baseline_curve(levels, level)):
            continue
        costs = {arm.label: arm.compute_mean("flops") for arm in level.arms}
        for position, e in enumerate(level.estimates):
            cost = costs.get(e.contrast.label)
            if cost and e.delta and e.interval and e.verdict in ("better", "worse"):
                found = compute_multiplier(curve, index, cost, e.delta, e.interval)
                level.estimates[position] = replace(e, multiplier=found)


def _compute_baseline_curve(levels: list[Comparison], reference: Comparison) -> list[Size] | None:
    """Return the baseline's FLOPs at each level, and its paired loss relative to `reference`."""
    metric_name, curve = reference.metric.name, []
    here = reference.baseline.get_scores(metric_name)
    for level in levels:
        there, cost = level.baseline.get_scores(metric_name), level.baseline.compute_mean("flops")
        gaps = [there[seed] - here[seed] for seed in here if seed in there]
        lost = level.baseline.count_runs("diverged", "failed")
        if not reference.metric.is_loss or not cost or len(gaps) < 2 or lost:
            return None
        low, high = Rule(ALPHA).compute_interval(gaps)
        curve.append(Size(cost, fmean(gaps), (high - low) / 2))
    return curve


def _compute_estimates(
    contrasts: list[Contrast], arms: list[Arm], metric: Metric
) -> list[Estimate]:
    scores = {arm.label: arm.get_scores(metric.name) for arm in arms}
    return [Estimate(c, c.compute_differences(scores)) for c in contrasts]


def _make_tuning(study: Study, plan: CompareRecord | None, best_of: str | None) -> Tuning | None:
    if plan is None:
        key = best_of or study.get_sweep_setting("best_of")
        key = key or (LEARNING_RATE_KEY if study.has_learning_rate_sweep else None)
        return Tuning.from_grid(study, key) if key else None
    if best_of:
        raise GptlabError("--best-of is for a grid: compare has tuned these arms already.")
    axes = [Axis(**axis) for axis in plan.axes]
    seeds = study.get_sweep_setting("tuning_seeds") or []
    return Tuning([axis.key for axis in axes], seeds, axes, plan.chosen) if axes else None


def _find_baseline(arms: list[Arm], label: str | None, tuned: Sequence[str]) -> Arm:
    """Return the arm labelled `label`, or else the first whose label has all of its words."""
    if label is None:
        return arms[0]
    words = {word for word in label.split() if word.partition("=")[0] not in tuned}
    exact = [arm for arm in arms if label in (arm.label, arm.levels.get("arm"))]
    matches = exact or [arm for arm in arms if words <= set(arm.label.split())]
    if not matches:
        listed = ", ".join(repr(arm.label) for arm in arms[:MAX_LISTED_ARMS])
        more = f" and {len(arms) - MAX_LISTED_ARMS} more" if len(arms) > MAX_LISTED_ARMS else ""
        raise GptlabError(f"the baseline {label!r} is not an arm.\nChoose from {listed}{more}.")
    return matches[0]


def _choose_metric(level: list[Arm], text: list[Arm], study: Study) -> Metric:
    """Return one metric for all levels of a text if it is comparable, else one for `level`."""
    if (plan := study.compare) and plan.metric != LOSS.name and not study.other_text:
        return Metric.from_logged_metric(plan.metric, plan.margin, plan.mode)
    shared = choose_fair_metric([run for arm in text for run in arm.runs])
    return shared if shared.comparable else choose_fair_metric([r for a in level for r in a.runs])


def _compare_arms(
    arms: list[Arm], metric: Metric, named: Arm, tuning: Tuning | None, study: Study
) -> Comparison:
    """Return estimates without intervals, against the one of `arms` most similar to `named`."""
    tuned = {}
    if tuning:
        tuned = {arm.label: found for arm in arms if (found := tuning.tune_arm(arm, metric))}
        apart = bool(study.compare) or tuning.has_evaluation_seeds(study)
        arms = [tuning.select_runs(arm, tuned.get(arm.label), metric, apart) for arm in arms]
    baseline = min(arms, key=lambda arm: len(arm.levels.items() ^ named.levels.items()))
    contrasts = make_baseline_contrasts(arms, baseline)
    if study.compare is None:
        contrasts += make_grid_effects(arms, baseline)
    elif study.compare.pairs == "all":
        contrasts += make_pair_contrasts(arms, baseline)
    return Comparison(arms, baseline, metric, tuned, _compute_estimates(contrasts, arms, metric))


def _collect_evidence(arm: Arm, comparison: Comparison) -> ArmEvidence:
    metric, tuned = comparison.metric, comparison.tuned.get(arm.label)
    runs = [metric.build_observation((), r.entry.seed, r.result) for r in arm.runs if r.result]
    return ArmEvidence(
        {run.seed: run for run in runs if run.loss is not None},
        tuned.regret / abs(metric.scale) if tuned else 0.0,
        bool(arm.count_runs("diverged", "failed")),
    )


def _decide_contrast(
    contrast: Contrast,
    comparison: Comparison,
    arms: dict[str, ArmEvidence],
    rule: Rule,
    study: Study,
) -> Estimate:
    """Return the result of `compute_verdict` in the units of `comparison.metric`."""
    metric, plan = comparison.metric, study.compare
    margin, width = (x and metric.convert_margin(x) for x in (rule.margin, rule.half_width))
    rule = Rule(rule.error, margin, width)
    confound = _find_confound([a for a in comparison.arms if a.label in contrast.weights], study)
    min_seeds = plan.min_seeds if plan else None
    result = compute_verdict(contrast.weights, arms, rule, min_seeds, confound)
    ends = [end * metric.scale for end in result.interval or ()]
    favored = () if result.withheld else result.favored
    return Estimate(
        contrast,
        [difference * metric.scale for difference in result.differences],
        (min(ends), max(ends)) if ends else None,
        result.verdict,
        result.withheld,
        result.more_seeds,
        favored_seed_count=min((len(arms[label].runs) for label in favored), default=None),
        is_too_wide=result.is_too_wide,
    )


def _find_confound(arms: list[Arm], study: Study) -> str | None:
    """Return the reason, if there is one, why the hardware rules out a verdict on `arms`."""
    timings = study.compare.step_seconds if study.compare else {}
    if any(is_unsteady(timings[arm.label]) for arm in arms if arm.label in timings):
        return UNSTEADY_TIMING
    if len({precision for arm in arms for precision in arm.get_values(PRECISION)}) < 2:
        return None
    # On one device, a difference in precision follows from the configs.
    devices = {r.hardware["device"] for arm in arms for r in arm.results if "device" in r.hardware}
    is_swept = any(PRECISION in job.axes for sweep in study.sweeps.values() for job in sweep.jobs)
    return MIXED_PRECISION if len(devices) > 1 and not is_swept else None
