"""Verdicts within sizes, their trend, and what a gain is worth in compute."""

import numpy as np
import pytest
from analysis import simulated_scaling
from analysis.simulated_scaling import PLANTED, WIDTH, Ladder
from analysis.synthetic_runs import BASE, LAYER, LOWER, RMS, make_arm, write_sweep

from gptlab import api
from gptlab.analysis.scaling import compute_trend_weights
from gptlab.analysis.verdict import judge_study
from gptlab.errors import GptlabError
from gptlab.reporting.loading import load_study
from gptlab.store.sweep import CompareRecord


def write_ladder(path, gains, widths=(16, 32, 64), key=WIDTH):
    noise = np.random.default_rng(0).normal(0, 0.002, (len(gains), len(BASE)))
    arms = []
    for size, (width, gain) in enumerate(zip(widths, gains, strict=True)):
        base, cost = np.array(BASE) - 0.2 * size, {"params": 1000 * 4**size, "flops": 4.0**size}
        arms.append(make_arm(base.tolist(), {key: width} | RMS, **cost))
        arms.append(make_arm((base - gain + noise[size]).tolist(), {key: width} | LAYER, **cost))
    return write_sweep(path, *arms)


def test_a_trend_is_the_change_along_a_least_squares_line():
    positions, deltas = [0.0, 1.0, 3.5], [0.02, -0.01, -0.05]
    losses = {(size, side): 2 + side * deltas[size] for size in range(3) for side in (0, 1)}
    weights = compute_trend_weights([((size, 1), (size, 0)) for size in range(3)], positions)
    change = sum(weight * losses[arm] for arm, weight in weights.items())
    assert change == pytest.approx(3.5 * np.polyfit(positions, deltas, 1)[0])


@pytest.mark.parametrize(
    ("gains", "widths", "expected"),
    [
        ((0.02, 0.05, 0.08), (16, 32, 64), "grows"),
        ((0.02, 0.05, 0.08), (64, 32, 16), "shrinks"),
        ((0.05, 0.05, 0.05), (16, 32, 64), "has an unresolved trend"),
    ],
)
def test_each_size_has_its_own_baseline_and_the_trend_follows_the_key(
    tmp_path, gains, widths, expected
):
    found = api.read_verdict(write_ladder(tmp_path, gains, widths), within=WIDTH)
    assert list(found.arms["verdict"]) == ["baseline", "better"] * 3
    assert list(found.contrasts["delta"][:3]) == pytest.approx([-g for g in gains], abs=0.003)
    assert f"From {WIDTH}=16 to 64, the gain of model.norm=layernorm {expected}" in found.headline


def test_a_multiplier_is_stated_only_inside_the_measured_range(tmp_path):
    """The baseline gains 0.2 for four times the compute, so 0.1 is worth twice as much."""
    found = api.read_verdict(write_ladder(tmp_path, (0.1, 0.1, 0.1)), within=WIDTH)
    worth = found.arms["compute"][1::2]
    assert list(worth[:2]) == pytest.approx([2, 2], rel=0.03) and worth.isna().iloc[2]
    assert found.headline.count("times the compute") == 2
    two_sizes = Ladder(1.4, widths=(16, 32)).simulate_verdict(0).comparisons[0].estimates[0]
    assert two_sizes.verdict == "better" and not two_sizes.multiplier


def test_levels_without_an_order_or_a_common_unit_have_no_trend(tmp_path):
    for key, values in (("model.activation", "abc"), ("data.block_size", (8, 16, 32))):
        verdict = judge_study(
            load_study([write_ladder(tmp_path / key, (0.02, 0.05, 0.08), values, key)]), within=key
        )
        assert (verdict.family, verdict.trends) == (3, [])
    with pytest.raises(GptlabError, match="is not swept: choose one of"):
        judge_study(verdict.study, within=WIDTH)


@pytest.mark.parametrize(
    ("quartiles", "expected"), [([4, 4, 4.4], "better"), ([2, 4, 4], "unresolved")]
)
def test_an_unsteady_timing_gets_no_verdict(tmp_path, summarise, quartiles, expected):
    timings = {"model.norm=rmsnorm": quartiles, "model.norm=layernorm": [2, 2, 2]}
    asked = {"margin": 0.01, "pairs": "baseline", "first_seed": 1, "axes": [], "chosen": {}}
    plan = CompareRecord(**asked, equal="seconds", step_seconds=timings)
    sweep = write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(LOWER, LAYER), compare=plan)
    assert summarise(sweep)["model.norm=layernorm"]["verdict"] == expected


def test_a_comparison_finds_a_planted_trend():
    *sizes, change = simulated_scaling.simulate_tuned_ladder(0, gains=(0.03, 0.06, 0.09)).results
    assert [result.verdict for result in (*sizes, change)] == ["better"] * 4
    assert change.interval[0] < -0.06 < change.interval[1]


def test_equal_arms_rarely_get_a_verdict_or_a_trend_in_a_sweep():
    assert (
        np.mean([simulated_scaling.has_false_sweep_verdict(number) for number in range(600)])
        <= 0.065
    )


@pytest.mark.slow
@pytest.mark.parametrize("curves", [("relu2", "gelu"), ("flat", "lopsided")])
def test_equal_arms_rarely_get_a_verdict_or_a_trend_in_a_comparison(curves):
    assert (
        np.mean([simulated_scaling.has_false_comparison_verdict(n, curves) for n in range(600)])
        <= 0.065
    )


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_multiplier_lies_in_its_interval(name, count):
    covered = [
        one
        for number in range(count)
        for one in simulated_scaling.check_coverage(PLANTED[name], number)
    ]
    assert len(covered) >= count and np.mean(covered) >= 0.93
