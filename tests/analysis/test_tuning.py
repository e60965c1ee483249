"""Each arm at its own best rate."""

import pytest
from analysis.synthetic_runs import BASE, LAYER, LOWER, NEAR, NONE, RMS, make_arm, write_sweep
from scipy import stats

from gptlab.analysis.tuning import find_best_values
from gptlab.analysis.verdict import judge_study
from gptlab.errors import GptlabError
from gptlab.reporting.formatting import describe_failed_runs
from gptlab.reporting.loading import load_study


def make_learning_rate_arms(norm, outcomes):
    return [
        job for lr, losses in outcomes.items() for job in make_arm(losses, norm | {"optim.lr": lr})
    ]


def test_the_rate_is_chosen_on_two_seeds_that_the_verdict_leaves_out(tmp_path, summarise):
    decoy = [2.6, 2.6, 1.0, 1.0, 1.0, 1.0, 1.0]  # best on every seed but the first two
    rms = make_learning_rate_arms(RMS, {0.001: decoy, 0.01: [2.5, 2.5, *BASE], 0.1: decoy})
    layer = make_learning_rate_arms(LAYER, {0.01: decoy, 0.1: [2.4, 2.4, *LOWER]})
    base, other = summarise(write_sweep(tmp_path, rms, layer), best_of="optim.lr").values()
    assert (base["optim.lr"], base["n"], base["flags"]) == (0.01, 5, "")
    assert (other["optim.lr"], other["flags"]) == (0.1, "edge of grid")
    low, high = stats.ttest_rel(LOWER, BASE).confidence_interval()
    assert other["regret"] > 0.1  # it was still gaining that much at the edge of its grid
    assert other["ci_low"] == pytest.approx(low - other["regret"])
    assert other["ci_high"] == pytest.approx(high + base["regret"])


def test_a_rate_that_diverges_is_merely_not_chosen(tmp_path, summarise):
    rms = make_learning_rate_arms(RMS, {0.01: [2.5, 2.5, *BASE]})
    layer = make_learning_rate_arms(
        LAYER, {0.001: [3.0, 3.0], 0.01: [2.4, 2.4, *LOWER], 0.1: [1.0, "diverged"]}
    )
    write_sweep(tmp_path, rms, layer, best_of="optim.lr", tuning_seeds=[1, 2])
    row = summarise(tmp_path)["model.norm=layernorm"]
    assert (row["optim.lr"], row["verdict"], row["flags"]) == (0.01, "better", "")
    shown = describe_failed_runs(judge_study(load_study([tmp_path])))
    assert shown == ["model.norm=layernorm optim.lr=0.1 diverged on seed 2."]


def test_a_divergence_below_the_chosen_rate_counts(tmp_path, summarise):
    rms = make_learning_rate_arms(RMS, {0.01: [2.5, 2.5, *BASE]})
    layer = make_learning_rate_arms(
        LAYER, {0.005: [2.41, "diverged"], 0.01: [2.4, 2.4, *LOWER], 0.02: [2.41, 2.41]}
    )
    write_sweep(tmp_path, rms, layer, best_of="optim.lr", tuning_seeds=[1, 2])
    row = summarise(tmp_path)["model.norm=layernorm"]
    assert (row["optim.lr"], row["verdict"], row["diverged"]) == (0.01, "unresolved", 1)


def test_best_values_follow_the_declared_seeds(tmp_path):
    arms = [
        make_learning_rate_arms(RMS, {0.01: [1.0, 2.2, 2.2], 0.1: [3.0, 2.1, 2.1]}),
        make_learning_rate_arms(
            LAYER, {0.03: [None, 2.0, 2.0], 0.3: [None, "diverged", "diverged"]}
        ),
        make_learning_rate_arms(NONE, {0.01: [None, "diverged", "failed"]}),
    ]
    write_sweep(tmp_path, *arms, best_of="optim.lr", tuning_seeds=[2, 3], pending=True)
    expected = {"model.norm=rmsnorm": 0.1, "model.norm=layernorm": 0.03}
    assert find_best_values(load_study([tmp_path])) == expected


@pytest.mark.parametrize(
    ("key", "message"), [("lr", "choose one of data"), ("data", "changes the validation text")]
)
def test_an_axis_that_cannot_be_tuned(tmp_path, summarise, key, message):
    write_sweep(
        tmp_path, make_arm(BASE, {"data": "shakespeare"}), make_arm(LOWER, {"data": "names"})
    )
    with pytest.raises(GptlabError, match=message):
        summarise(tmp_path, best_of=key)


@pytest.mark.parametrize(("seeds", "verdict"), [(5, "better"), (1, None)])
def test_swept_rates_are_never_averaged(tmp_path, summarise, seeds, verdict):
    def make_curve(norm, *offsets):
        losses = [[loss + offset for loss in (BASE if norm is RMS else NEAR)] for offset in offsets]
        return make_learning_rate_arms(
            norm, {0.001 * 2**n: row[:seeds] for n, row in enumerate(losses)}
        )

    write_sweep(
        tmp_path, make_curve(RMS, 0.02, 0.01, 0, 0.01), make_curve(LAYER, 1.5, -0.19, -0.2, -0.19)
    )
    row = summarise(tmp_path)["model.norm=layernorm"]
    assert (row["optim.lr"], row["verdict"]) == (0.004, verdict)
    assert row["delta"] == pytest.approx(-0.2, abs=0.01)


def test_values_without_an_order_have_an_error_of_tuning_too(tmp_path, summarise):
    def make_schedules(norm, gap):
        losses = {"linear": BASE, "cosine": [loss + gap for loss in BASE]}
        return [job for s, x in losses.items() for job in make_arm(x, norm | {"optim.schedule": s})]

    write_sweep(tmp_path, make_schedules(RMS, 0.0005), make_schedules(LAYER, 0.3))
    close, clear = summarise(tmp_path, best_of="optim.schedule").values()
    assert close["regret"] > clear["regret"] == 0


def test_a_margin_gives_an_ordinary_sweep_same(tmp_path, summarise):
    write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(NEAR, LAYER))
    words = [
        summarise(tmp_path, margin=m)["model.norm=layernorm"]["verdict"] for m in (0.002, 0.01)
    ]
    assert words == ["unresolved", "same"]
