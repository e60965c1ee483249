"""The numbers against scipy, and the rules on when a verdict is given."""

from itertools import product

import numpy as np
import pytest
from analysis.synthetic_runs import (
    BASE,
    HIGHER,
    LAYER,
    LOWER,
    NEAR,
    NONE,
    RMS,
    make_arm,
    write_sweep,
)
from scipy import stats

from gptlab.analysis.verdict import judge_study
from gptlab.errors import GptlabError
from gptlab.reporting.formatting import format_headline
from gptlab.reporting.loading import load_study


def get_bounds(row):
    return row["ci_low"], row["ci_high"]


def get_first_headline(directory):
    verdict = judge_study(load_study([directory]))
    return format_headline(verdict, verdict.comparisons[0])


def test_arms_agree_with_scipy(tmp_path, summarise):
    losses = {"base": BASE, "lower": LOWER, "higher": HIGHER, "near": NEAR}
    rows = summarise(write_sweep(tmp_path, *(make_arm(x, name=name) for name, x in losses.items())))
    assert [row["verdict"] for row in rows.values()] == [
        "baseline",
        "better",
        "worse",
        "unresolved",
    ]
    for name in ("lower", "higher", "near"):
        expected = stats.ttest_rel(losses[name], BASE).confidence_interval(1 - 0.05 / 3)
        assert get_bounds(rows[name]) == pytest.approx(tuple(expected))
        assert rows[name]["mean"] == pytest.approx(np.mean(losses[name]))
        assert rows[name]["delta"] == pytest.approx(np.mean(losses[name]) - np.mean(BASE))


def test_a_grids_effects_agree_with_scipy_and_share_the_family(tmp_path):
    y = np.random.default_rng(0).normal(2, 0.01, (2, 3, 2, 4))  # norm, layers, heads, seed
    arms = [
        make_arm(
            y[a, b, c].tolist(), [RMS, LAYER][a] | {"model.n_layer": b + 1, "model.n_head": c + 1}
        )
        for a, b, c in product(range(2), range(3), range(2))
    ]
    verdict = judge_study(load_study([write_sweep(tmp_path, *arms)]))
    effects = {e.contrast.label: e for e in verdict.comparisons[0].effects}
    assert verdict.family == 11 + 4 + 5
    for label, per_seed in {
        "model.norm=layernorm": (y[1] - y[0]).mean((0, 1)),
        "model.n_layer=3": (y[:, 2] - y[:, 0]).mean((0, 1)),
        "model.norm=layernorm × model.n_layer=2": (y[1, 1] - y[1, 0] - y[0, 1] + y[0, 0]).mean(0),
    }.items():
        expected = stats.ttest_1samp(per_seed, 0).confidence_interval(1 - 0.05 / 20)
        assert effects[label].interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("shape", "missing", "effects"), [((2, 2), 1, 0), ((7, 7), 0, 12)])
def test_a_partial_grid_has_no_effects_and_a_large_one_no_interactions(
    tmp_path, shape, missing, effects
):
    cells = list(product(*map(range, shape)))[missing:]
    arms = [make_arm([2.0], {"model.n_layer": a, "model.n_head": b}) for a, b in cells]
    assert (
        len(judge_study(load_study([write_sweep(tmp_path, *arms)])).comparisons[0].effects)
        == effects
    )


@pytest.mark.parametrize(
    ("outcomes", "record", "reason"),
    [
        (LOWER[:1], {}, "two seeds in common"),
        ([*LOWER[:4], None], {}, "9 of 10 runs ended"),
        ([*LOWER[:4], "running"], {}, "9 of 10 runs ended"),
        ([*LOWER[:4], "interrupted"], {}, "9 of 10 runs ended"),
        (LOWER, {"pending": True}, "planned so far"),
    ],
)
def test_numbers_without_a_verdict(tmp_path, summarise, outcomes, record, reason):
    write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(outcomes, LAYER), **record)
    row = summarise(tmp_path)["model.norm=layernorm"]
    assert row["delta"] == pytest.approx(-0.05, abs=0.005)
    assert (row["verdict"], *get_bounds(row)) == (None, None, None)
    assert reason in get_first_headline(tmp_path)


@pytest.mark.parametrize("status", ["diverged", "failed"])
def test_no_verdict_favours_an_arm_that_lost_a_run(tmp_path, summarise, status):
    arms = (
        make_arm(BASE, RMS),
        make_arm([*LOWER[:4], status], LAYER),
        make_arm([*HIGHER[:4], status], NONE),
    )
    _, lucky, poor = summarise(write_sweep(tmp_path, *arms)).values()
    assert (lucky["n"], lucky["verdict"], lucky["flags"]) == (4, "unresolved", status)
    expected = stats.ttest_rel(LOWER[:4], BASE[:4]).confidence_interval(1 - 0.05 / 2)
    assert get_bounds(lucky) == pytest.approx(tuple(expected))
    assert poor["verdict"] == "worse"
    against_lucky = summarise(tmp_path, baseline="model.norm=layernorm")["model.norm=rmsnorm"]
    assert against_lucky["ci_low"] > 0
    assert against_lucky["verdict"] == "unresolved"


@pytest.mark.parametrize(("device", "expected"), [("cpu", "better"), ("T4", "unresolved")])
def test_precisions_that_the_devices_chose_get_no_verdict(tmp_path, summarise, device, expected):
    baseline = make_arm(BASE, RMS, settings={"trainer.precision": "bf16-mixed"})
    other = make_arm(
        LOWER, LAYER, settings={"trainer.precision": "32-true"}, hardware={"device": device}
    )
    assert (
        summarise(write_sweep(tmp_path, baseline, other))["model.norm=layernorm"]["verdict"]
        == expected
    )


@pytest.mark.parametrize("repeats", [1, 4])
def test_few_seeds_state_the_failure_rate_that_they_cannot_exclude(tmp_path, repeats):
    text = get_first_headline(
        write_sweep(tmp_path, make_arm(BASE * repeats, RMS), make_arm(LOWER * repeats, LAYER))
    )
    bound = stats.binomtest(0, 5, alternative="less").proportion_ci().high
    assert ("failure rate" in text) == (repeats == 1)
    assert (f"5 seeds cannot exclude a failure rate of up to {bound:.0%}" in text) == (repeats == 1)


def test_identical_results_changed_nothing(tmp_path, summarise):
    row = summarise(write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(BASE, LAYER)))[
        "model.norm=layernorm"
    ]
    assert (row["verdict"], row["flags"], *get_bounds(row)) == (
        "unresolved",
        "changed nothing",
        0,
        0,
    )
    assert "changed nothing" in get_first_headline(tmp_path)


def test_unresolved_says_where_any_difference_lies(tmp_path):
    write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(NEAR, LAYER))
    low, high = stats.ttest_rel(NEAR, BASE).confidence_interval()
    assert f"lies between {low:+.4f} and {high:+.4f}" in get_first_headline(tmp_path)


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({}, ""),
        ({"tokens": 512_000}, "unequal tokens"),
        ({"best_val_loss": 2.0}, "overfit"),
        ({"settings": {"compile": True}}, "compile differs"),
        ({"settings": {"trainer.precision": "bf16-mixed"}}, "precision differs"),
        ({"hardware": {"device": "H100", "load": 0.1}}, "timed apart"),
        ({"hardware": {"device": "cpu", "load": 0.6}}, "timed apart"),
        ({"hardware": {"device": "cpu", "load": 0.2}}, ""),
        ({"settings": {"optim.warmup_steps": 1001}}, "long warm-up"),
        ({"overlap_kept": 0.3}, "leaked"),
        ({"first_seed": 2}, "unpaired"),
        ({"code_fingerprint": "2", "code_files": {"models/gpt.py": "2"}}, "code differs"),
        ({"code_fingerprint": "2", "code_files": {"models/gpt.py": "1", "mine.py": "1"}}, ""),
        ({"code_changes": [{"step": 10}]}, "code changed"),
    ],
)
def test_flags(tmp_path, summarise, fields, flags):
    rows = summarise(write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(LOWER, LAYER, **fields)))
    assert [row["flags"] for row in rows.values()] == ["", flags]


@pytest.mark.parametrize(
    ("declared", "asked", "expected"),
    [
        (None, None, "a model.dropout=0.1"),
        ("b", None, "b model.dropout=0.1"),
        ("b", "a model.dropout=0.2", "a model.dropout=0.2"),
        (None, "model.dropout=0.2 b", "b model.dropout=0.2"),
    ],
)
def test_naming_the_baseline(tmp_path, summarise, declared, asked, expected):
    arms = [make_arm(BASE[:1], {"model.dropout": lr}, name) for name in "ab" for lr in (0.1, 0.2)]
    rows = summarise(write_sweep(tmp_path, *arms, baseline=declared), baseline=asked)
    assert [label for label, row in rows.items() if row["verdict"] == "baseline"] == [expected]


def test_an_unknown_baseline_lists_the_arms(tmp_path, summarise):
    write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(LOWER, LAYER))
    with pytest.raises(GptlabError, match=r"'rms' is not an arm.\n.*rmsnorm', '.*layernorm'"):
        summarise(tmp_path, baseline="rms")


def test_each_text_has_its_own_baseline_in_one_family(tmp_path, summarise):
    arms = [
        make_arm([loss + shift for loss in losses], {"data": data} | norm)
        for data, shift in (("shakespeare", 0), ("names", 1))
        for norm, losses in ((RMS, BASE), (LAYER, LOWER))
    ]
    rows = summarise(write_sweep(tmp_path, *arms), baseline="data=names model.norm=layernorm")
    assert [row["verdict"] for row in rows.values()] == ["worse", "baseline"] * 2
    expected = stats.ttest_rel(BASE, LOWER).confidence_interval(1 - 0.05 / 2)
    assert get_bounds(rows["data=shakespeare model.norm=rmsnorm"]) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("change", [{"data.block_size": 32}, {"data.tokenizer": "bpe"}])
def test_another_context_or_tokenizer_needs_the_strided_score(tmp_path, summarise, change):
    def make_sweep(path, base_bits, other_bits):
        base = make_arm(BASE, name="base", val_strided_bpb=base_bits)
        other = make_arm(LOWER, name="other", settings=change, val_strided_bpb=other_bits)
        return write_sweep(path, base, other)

    row = summarise(make_sweep(tmp_path / "with", 2.5, 2.75))["other"]
    assert (row["metric"], row["delta"], row["verdict"]) == ("val_strided_bpb", 0.25, "worse")
    row = summarise(make_sweep(tmp_path / "without", 2.5, None))["other"]
    assert (row["metric"], row["n"], row["verdict"]) == ("val_bpb", 5, None)
    assert "trainer.strided_score=true" in get_first_headline(tmp_path / "without")


def test_a_grids_headline_names_the_change_that_matters(tmp_path):
    losses = {"relu2": (BASE, NEAR), "gelu": (HIGHER, [loss + 0.06 for loss in NEAR])}
    arms = [
        make_arm(outcomes, norm | {"model.activation": activation})
        for activation, both in losses.items()
        for norm, outcomes in zip((RMS, LAYER), both, strict=True)
    ]
    assert "grid, model.activation=gelu is worse" in get_first_headline(
        write_sweep(tmp_path, *arms)
    )


def test_no_verdict_stands_against_the_best_checkpoints(tmp_path, summarise):
    write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(HIGHER, LAYER, best_val_loss=1.97))
    row = summarise(tmp_path)["model.norm=layernorm"]
    assert (row["ci_low"] > 0, row["verdict"]) == (True, "unresolved")
    assert "best checkpoints disagree" in get_first_headline(tmp_path)


def test_the_best_loss_is_in_the_unit_of_its_table(tmp_path, summarise):
    base = make_arm([2.0, 2.0], name="base", val_strided_bpb=3.0, best_val_loss=1.0)
    other = make_arm(
        [4.0, 4.0], name="other", settings={"data.tokenizer": "bpe"}, val_strided_bpb=2.5
    )
    rows = summarise(write_sweep(tmp_path, base, other))
    assert [row["best"] for row in rows.values()] == [1.5, 2.5]
