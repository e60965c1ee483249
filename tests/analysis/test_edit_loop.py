"""The statistics of the edit loop: warm starts, reused runs, `half_width` and time limits."""

from collections import Counter

import numpy as np
import pytest
from analysis.designs import (
    HALF_WIDTHS,
    MEASURED,
    build_study,
    measure_coverage,
    measure_waves,
    run_comparison,
)
from analysis.simulated_arms import Design, SimulatedArms
from analysis.simulated_edits import (
    EDITS,
    compare_pair,
    decide_by_comparison,
    decide_by_lower_loss,
    simulate_edits,
)

from gptlab.analysis.requests import Observation, Request
from gptlab.analysis.sequential_comparison import SequentialComparison
from gptlab.analysis.verdict import judge_study


def get_runs(procedure, arm):
    return {(r.seed, r.point) for r in procedure.observations if r.arm == arm}


@pytest.mark.parametrize(("count", "stride"), [(1, 3), pytest.param(10, 1, marks=pytest.mark.slow)])
def test_a_sequence_of_edits_keeps_gains_and_rejects_noise(count, stride):
    tested, naive = (
        sum((simulate_edits(n, decide, EDITS[::stride]) for n in range(count)), Counter())
        for decide in (decide_by_comparison, decide_by_lower_loss)
    )
    assert tested["noise", "kept"] <= 3 * count / stride < naive["noise", "kept"]
    assert tested["gain", "kept"] >= 0.95 * tested["gain", "edits"]
    assert tested["bad", "kept"] == 0
    assert tested["bad", "trained"] <= tested["bad", "requested"] / 4


@pytest.mark.parametrize("number", range(3))
def test_a_winner_has_all_runs_that_it_needs_as_the_next_baseline(number):
    world = SimulatedArms(Design(("gelu",) * 3, (0, -0.05, 0.1)), number)
    first, second = (compare_pair(world, arms) for arms in ((0, 1), (1, 2)))
    assert (first.results[0].verdict, second.results[0].verdict) == ("better", "worse")
    assert get_runs(second, 0) <= get_runs(first, 1)


@pytest.mark.parametrize("shift", [-6.6, 3.3])
def test_a_warm_start_finds_a_candidates_distant_minimum(shift):
    for number in range(4):
        world = SimulatedArms(Design(("sharp", "gelu"), (0, -0.03)), number)
        world.optima[1] += shift
        procedure = run_comparison(world, warm_start=True)
        assert procedure.results[0].verdict == "better"
        assert procedure.warm_arms == {1} or shift > 0


@pytest.mark.slow
def test_a_warm_start_needs_at_most_four_waves():
    wave_counts, _ = measure_waves(capacity=256, count=10, warm_start=True)
    assert np.mean(wave_counts <= 4) >= 0.9


@pytest.mark.parametrize("count", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_intervals_of_a_requested_width_cover_the_difference_without_bias(count):
    designs = enumerate(HALF_WIDTHS.values())
    rows = [measure_coverage(*design, count, first=index * count) for index, design in designs]
    coverage, _, met = np.mean(rows, axis=0)
    assert coverage >= 0.93 and met >= 0.9
    assert np.mean([abs(bias) for _, bias, _ in rows]) < 0.1


@pytest.mark.parametrize(("max_seeds", "is_too_wide"), [(100, False), (6, True)])
def test_the_report_says_whether_half_width_was_met(max_seeds, is_too_wide):
    world = SimulatedArms(Design(MEASURED, (0, 0.1)), 0)
    procedure = run_comparison(world, min_seeds=3, max_seeds=max_seeds, half_width=0.005)
    (estimate,) = judge_study(build_study(procedure)).comparisons[0].estimates
    assert (estimate.verdict, estimate.interval) == ("worse", procedure.results[0].interval)
    assert estimate.is_too_wide == is_too_wide == (np.ptp(estimate.interval) > 0.01)
    assert bool(estimate.more_seeds) == is_too_wide


def test_every_arm_has_a_provisional_loss_after_the_first_round():
    world = SimulatedArms(Design(MEASURED * 2), 0)
    options = {"levels": [(0, 1), (2, 3)], "warm_start": True, "sample_all_arms": True}
    procedure = SequentialComparison(world.axes, [world.start] * 4, 0.01, 20, 100, **options)
    rounds = procedure.generate_rounds()
    needed = next(rounds).needed
    rounds.send({r: Observation(r.point, r.seed, 2.0 + r.arm) for r in needed})
    assert len(needed) == 4
    assert [procedure.get_provisional_loss(arm) for arm in range(4)] == [2, 3, 4, 5]


def test_a_speculative_divergence_counts_at_the_time_limit():
    diverged = Request(1, 30)
    procedure = SequentialComparison(
        [], [()] * 3, 0.01, 3, 100, find_divergences=lambda: [diverged]
    )
    rounds = procedure.generate_rounds()
    losses = {r: [2, 1, 2 + (-1) ** r.seed][r.arm] for r in next(rounds).needed}
    rounds.send({r: Observation((), r.seed, loss, loss) for r, loss in losses.items()})
    assert [result.verdict for result in procedure.results] == ["better", "unresolved"]
    assert rounds.throw(TimeoutError).needed == [diverged]
    with pytest.raises(StopIteration):
        rounds.send({diverged: Observation((), diverged.seed, None)})
    assert [result.verdict for result in procedure.results] == ["unresolved", "unresolved"]
