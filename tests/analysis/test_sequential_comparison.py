"""False verdicts and costs of `compare`, through the procedure that decides its jobs.

`python -m benchmarks.simulations` runs the same designs many more times.
"""

import numpy as np
import pytest
from analysis.designs import (
    BEYOND_THE_MARGIN,
    EQUAL,
    GRIDS,
    UNSTABLE,
    build_study,
    measure_verdict_rate,
    measure_waves,
    run_comparison,
    simulate_best_of,
    summarise_simulations,
)
from analysis.simulated_arms import Design, SimulatedArms
from scipy import stats

from gptlab.analysis.decision import ArmEvidence, compute_verdict
from gptlab.analysis.intervals import ALPHA_SHARE_PER_LOOK, LOOKS, Rule, generate_looks
from gptlab.analysis.requests import Observation, Request
from gptlab.analysis.sequential_comparison import TUNING_SEEDS, SequentialComparison
from gptlab.analysis.verdict import judge_study

MEASURED = ("relu2", "gelu")


def compute_binomial_bound(probability, count):
    """Return the 99th percentile of the observed rate in `count` trials."""
    return stats.binom.ppf(0.99, count, probability) / count


@pytest.fixture(params=[1, pytest.param(5, marks=pytest.mark.slow)], ids=["quick", "full"])
def scale(request):
    """The factor on a test's number of simulations."""
    return request.param


@pytest.mark.parametrize(
    ("designs", "count"),
    [
        ([d for d in EQUAL.values() if len(d.curves) == 2 and d.keys == 1], 8),
        ([d for d in EQUAL.values() if len(d.curves) == 6], 3),
        ([d for d in EQUAL.values() if d.keys > 1], 3),
    ],
    ids=["two arms", "six arms", "several keys"],
)
def test_equal_minima_rarely_get_a_verdict(designs, count, scale):
    count *= scale
    error_rates = [
        summarise_simulations(design, count, first=count * n)["differs"]
        for n, design in enumerate(designs)
    ]
    limit = 0.065 if scale > 1 else compute_binomial_bound(0.05, count * len(designs))
    assert np.mean(error_rates) <= limit
    assert max(error_rates) <= compute_binomial_bound(0.065, count)


def test_a_difference_beyond_the_margin_is_rarely_called_same(scale):
    designs, count = enumerate(BEYOND_THE_MARGIN.values()), 5 * scale
    assert (
        np.mean([summarise_simulations(d, count, count * n)["same"] for n, d in designs]) <= 0.065
    )


def test_the_measured_curves_settle_in_few_runs():
    equal, apart = (summarise_simulations(Design(MEASURED, (0, gap)), 50) for gap in (0, 0.03))
    assert equal["runs"] <= 36 and equal["same"] > 0.9  # 20 of them are min_seeds
    assert apart["runs"] <= 23 and apart["differs"] == 1
    assert apart["tuning runs"] < 0.75 * equal["tuning runs"]


@pytest.mark.slow
def test_the_best_of_a_grid_rarely_tells_equal_minima_apart(scale):
    found = [
        simulate_best_of(design, step, n)
        for design, step in GRIDS.values()
        for n in range(5 * scale)
    ]
    assert np.all(np.mean(found, axis=0) <= 0.065)


@pytest.mark.parametrize("curve", ["gelu", "sharp", "lopsided", "edge", "ledge"])
@pytest.mark.parametrize("off", [0.01, 100])
def test_the_learning_rate_is_found_from_a_distant_start(curve, off):
    world = SimulatedArms(Design((curve, curve)), 0)
    world.start = (off * 2 ** world.optima[0, 0],)
    for arm, search in enumerate(run_comparison(world).searches):
        assert world.compute_excess_loss(arm, search.choice) < 0.004


def test_tuning_seeds_never_count_and_a_settled_arm_stops():
    procedure = run_comparison(SimulatedArms(Design((*MEASURED, "gelu"), (0, 0, 0.2)), 0))
    near, far = procedure.results
    counted = [r for r in procedure.observations if r.seed < TUNING_SEEDS]
    assert not {r.seed for r in counted} & {run.seed for s in procedure.searches for run in s.runs}
    assert (far.verdict, near.verdict) == ("worse", "same")
    assert sum(r.arm == 2 for r in counted) == len(far.differences) < 6 < len(near.differences)


def test_an_arm_that_always_diverges_ends_the_search():
    world = SimulatedArms(Design(MEASURED), 0)
    world.sample_loss = lambda arm, seed, point, loss=world.sample_loss: (
        None if arm else loss(arm, seed, point)
    )
    procedure = run_comparison(world)
    assert procedure.searches[1].choice is None and len(procedure.observations) < 20


def test_a_choice_that_diverges_on_a_later_seed_is_abandoned():
    world = SimulatedArms(Design(("edge", "edge")), 0)
    limit, loss = 2 ** (world.optima[1, 0] - 0.3), world.sample_loss
    world.sample_loss = lambda a, seed, p: (
        None if (a, seed) == (1, 2) and p[0] > limit else loss(a, seed, p)
    )
    procedure = run_comparison(world)
    assert procedure.backoff_counts[1] and procedure.searches[1].choice[0] < 2 ** world.optima[1, 0]


@pytest.mark.parametrize(("design", "wrong_verdict"), UNSTABLE.values(), ids=UNSTABLE)
def test_an_unstable_arm_rarely_wins(design, wrong_verdict, scale):
    count = scale * (20 if design.is_pinned else 4)
    assert measure_verdict_rate(design, wrong_verdict, count) <= compute_binomial_bound(
        0.065, count
    )


@pytest.mark.parametrize(("gap", "seed_counts"), [(-0.2, [3, 20]), (0.2, [20, 3]), (0, [20, 20])])
def test_only_a_favored_arm_needs_min_seeds(gap, seed_counts):
    procedure = run_comparison(
        SimulatedArms(Design(MEASURED, (0, gap), sds=(0.2, 0.2), is_pinned=True), 0)
    )
    assert not procedure.results[0].is_open
    assert [sum(r.arm == arm for r in procedure.observations) for arm in (0, 1)] == seed_counts


def test_a_failure_on_an_unpaired_seed_keeps_the_pair_open():
    world = SimulatedArms(Design(MEASURED, (0, -0.05), sds=(0.2, 0.2), is_pinned=True), 0)
    world.sample_loss = lambda arm, seed, p, loss=world.sample_loss: (
        loss(arm, seed, p) + ((arm, seed) == (1, 19))
    )
    (result,) = run_comparison(world, max_seeds=24).results
    assert (result.verdict, len(result.differences)) == ("unresolved", 24)


@pytest.mark.parametrize("curve", ["gelu", "edge"])
def test_a_tuning_run_that_diverges_below_the_choice_counts(curve):
    world = SimulatedArms(Design(("gelu", curve), (0, -0.2)), 0)
    stable = run_comparison(world)
    assert stable.results[0].verdict == "better"  # divergence beyond the edge does not count
    lowest = min((r for r in stable.observations if r.arm == 1), key=lambda r: r.point)
    world.known[lowest] = None
    verdict = judge_study(build_study(run_comparison(world)))
    assert verdict.comparisons[0].estimates[0].verdict == "unresolved"
    assert verdict.comparisons[0].arms[1].count_runs("diverged") == 1


def test_four_close_arms_need_at_most_four_waves():
    wave_counts, _ = measure_waves(capacity=256, count=20)
    assert np.mean(wave_counts <= 4) >= 0.9


@pytest.mark.parametrize("name", ["measured curves", "flat and edge", "2 keys, measured"])
def test_decisions_do_not_depend_on_the_capacity(name):
    world = SimulatedArms(EQUAL[name], 0)
    alone, *grouped = (run_comparison(world, capacity=capacity) for capacity in (0, 5, 256))
    for procedure in grouped:
        assert (procedure.observations, procedure.results) == (alone.observations, alone.results)


@pytest.mark.parametrize(("arm", "verdict"), [(0, "better"), (1, "unresolved")])
def test_a_speculative_divergence_counts_against_a_favored_arm(arm, verdict):
    world = SimulatedArms(Design(MEASURED, (0, -0.2)), 0)
    stable = run_comparison(world, capacity=256)
    speculative = [r for r in world.waves[0] if r.arm == arm and r not in stable.observations]
    world.known[min(speculative, key=lambda request: request.point)] = None
    procedure = run_comparison(world, capacity=256)
    (estimate,) = judge_study(build_study(procedure)).comparisons[0].estimates
    assert procedure.results[0].verdict == estimate.verdict == verdict


def test_a_divergence_that_an_earlier_command_found_still_counts():
    world, diverged = SimulatedArms(Design(MEASURED, (0, -0.2), is_pinned=True), 0), Request(1, 25)
    world.known[diverged] = None
    assert run_comparison(world).results[0].verdict == "better"
    assert (
        run_comparison(world, find_divergences=lambda: [diverged]).results[0].verdict
        == "unresolved"
    )


def test_the_report_gives_the_verdict_that_stopped_the_procedure():
    designs = [design for design, _ in UNSTABLE.values()]
    designs += [
        EQUAL[name] for name in ("6 arms, mixed shapes", "flat and edge", "2 keys, measured")
    ]
    for number, design in enumerate(designs * 2):
        procedure = run_comparison(SimulatedArms(design, number), max_seeds=28)
        estimates = judge_study(build_study(procedure)).comparisons[0].estimates
        expected = [(r.verdict, r.withheld, r.interval) for r in procedure.results]
        assert [(e.verdict, e.withheld, e.interval) for e in estimates] == expected


def test_all_pairs_are_settled_if_asked():
    world = SimulatedArms(Design(("gelu",) * 3, (0.1, 0, 0.05)), 0)
    verdicts = {tuple(s.weights): s.verdict for s in run_comparison(world, all_pairs=True).results}
    assert verdicts == {(1, 0): "better", (2, 0): "better", (2, 1): "worse"}


def test_the_limit_on_seeds_holds_and_the_rest_is_estimated():
    world = SimulatedArms(Design(MEASURED, sds=(1, 2)), 3)
    (short,) = run_comparison(world, min_seeds=7, max_seeds=7).results
    assert (short.verdict, len(short.differences)) == ("unresolved", 6)
    assert short.more_seeds > 0


def test_pinned_rates_are_compared_as_they_are():
    procedure = SequentialComparison([], [(), ()], margin=0.01, min_seeds=20, max_seeds=40)
    assert [r.point for r in next(procedure.generate_rounds()).needed] == [()] * 6


def test_a_look_is_a_t_interval_and_all_looks_together_keep_the_error_rate():
    differences = [0.03, 0.031, 0.0295, 0.05, 0.04, 0.03, 0.032]  # the last look is at 6 seeds
    expected = stats.ttest_1samp(differences[:6], 0).confidence_interval(
        1 - 0.05 * ALPHA_SHARE_PER_LOOK
    )
    arms = {
        name: ArmEvidence({s: Observation((), s, x, x) for s, x in enumerate(losses)}, regret)
        for name, losses, regret in (("arm", differences, 0.001), ("baseline", [0] * 7, 0.002))
    }
    result = compute_verdict({"arm": 1, "baseline": -1}, arms, Rule(0.05), min_seeds=3)
    assert result.interval == pytest.approx((expected.low - 0.001, expected.high + 0.002))

    noise, missed = np.random.default_rng(0).standard_normal((10_000, 310)), False
    for (seeds, share), _ in zip(generate_looks(), range(len(LOOKS) + 5), strict=False):
        missed |= stats.ttest_1samp(noise[:, :seeds], 0, axis=1).pvalue < 0.05 * share
    assert 0.03 < missed.mean() <= 0.05
