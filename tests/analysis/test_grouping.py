"""What is pooled into an arm, and what never is."""

import pytest
from analysis.synthetic_runs import BASE, LAYER, LOWER, NEAR, RMS, make_arm, write_run, write_sweep
from configs import compose_config
from hypothesis import given
from hypothesis import strategies as st

from gptlab.config.parsing import to_primitives
from gptlab.reporting.dataframes import build_runs_table
from gptlab.reporting.loading import load_study
from gptlab.store.run import RunDirectory


def get_sizes(rows):
    return {label: row["n"] for label, row in rows.items()}


def test_loose_runs_are_grouped_by_identity(tmp_path, summarise):
    runs = [
        write_run(tmp_path / f"{loss}", loss, seed, norm | {"trainer.devices": seed})
        for norm, losses in ((RMS, BASE), (LAYER, LOWER))
        for seed, loss in enumerate(losses, 1)
    ]
    rows = summarise(*runs)
    assert get_sizes(rows) == {"model.norm=rmsnorm": 5, "model.norm=layernorm": 5}
    assert rows["model.norm=layernorm"]["verdict"] == "better"


def test_a_seed_counts_once_and_an_ended_run_stands_for_it(tmp_path, summarise):
    outcomes = {"a": "interrupted", "b": 2.0, "c": 2.5}
    runs = [write_run(tmp_path / name, outcome) for name, outcome in outcomes.items()]
    (row,) = summarise(*runs, runs[1]).values()
    assert (row["n"], row["mean"]) == (1, 2.0)
    assert build_runs_table(runs)["repeat"].tolist() == [True, False, True]


@pytest.mark.parametrize("hashed", ["code_fingerprint", "data_hash", "parent_hash"])
def test_other_code_or_data_is_never_pooled(tmp_path, summarise, hashed):
    first, later = (
        make_arm(BASE[:3], RMS),
        make_arm(BASE[3:], RMS, first_seed=4, **{hashed: "0ther"}),
    )
    assert list(get_sizes(summarise(write_sweep(tmp_path, first, later))).values()) == [3, 2]


def test_accepted_code_is_pooled_and_flagged(tmp_path, summarise):
    later = make_arm(BASE[3:], RMS, first_seed=4, code_fingerprint="third")
    accepted = {"third": "second", "second": "c0de0001"}
    (row,) = summarise(
        write_sweep(tmp_path, make_arm(BASE[:3], RMS), later, accepted_code=accepted)
    ).values()
    assert (row["n"], row["flags"]) == (5, "code changed")


def test_sweeps_given_together_pool_their_seeds(tmp_path, summarise):
    a = write_sweep(tmp_path / "a", make_arm(BASE[:3], RMS), make_arm(LOWER[:3], LAYER))
    b = write_sweep(
        tmp_path / "b",
        make_arm(LOWER[2:], LAYER, first_seed=3),
        make_arm(BASE[2:], RMS, first_seed=3),
    )
    assert get_sizes(summarise(a, b)) == {"model.norm=rmsnorm": 5, "model.norm=layernorm": 5}


def test_equal_labels_with_other_settings_stay_apart(tmp_path, summarise):
    a = write_sweep(tmp_path / "a", make_arm(BASE, RMS), make_arm(LOWER, LAYER))
    b = write_sweep(tmp_path / "b", make_arm(NEAR, RMS, settings={"optim.lr": 0.01}))
    assert list(summarise(a, b)) == [
        "model.norm=rmsnorm optim.lr=0.003",
        "model.norm=layernorm optim.lr=0.003",
        "model.norm=rmsnorm optim.lr=0.01",
    ]


def test_a_swept_key_always_separates_arms(tmp_path, summarise):
    arms = make_arm(BASE, {"trainer.devices": 1}), make_arm(NEAR, {"trainer.devices": 2})
    sweep = write_sweep(tmp_path / "sweep", *arms)
    loose = write_run(tmp_path / "loose", 2.1, 6, {"trainer.devices": 2})
    assert get_sizes(summarise(sweep)) == {"trainer.devices=1": 5, "trainer.devices=2": 5}
    assert get_sizes(summarise(sweep, loose)) == {"trainer.devices=1": 5, "trainer.devices=2": 6}


def test_pooled_sweeps_name_the_rate_that_sets_them_apart(tmp_path, summarise):
    def make_sweep(name, learning_rate, *activations):
        arms = [
            make_arm(BASE, {"model.activation": a}, settings={"optim.lr": learning_rate})
            for a in activations
        ]
        return write_sweep(tmp_path / name, *arms)

    labels = summarise(
        make_sweep("a", 0.002, "relu2", "gelu"), make_sweep("b", 0.003, "relu", "swiglu")
    )
    assert list(labels)[::3] == [
        "model.activation=relu2 optim.lr=0.002",
        "model.activation=swiglu optim.lr=0.003",
    ]


def test_two_optimizers_swept_over_rates_stay_two_arms(tmp_path, summarise):
    def make_sweep(optim, *learning_rates):
        arms = [
            make_arm(BASE, {"optim.lr": learning_rate}, settings={"optim": optim})
            for learning_rate in learning_rates
        ]
        return write_sweep(tmp_path / optim, *arms)

    rows = summarise(
        make_sweep("adamw", 0.001, 0.003), make_sweep("muon", 0.01, 0.03), best_of="optim.lr"
    )
    assert get_sizes(rows) == {"optim=adamw": 3, "optim=muon": 3}


CHOICES = {
    "model.norm": ["rmsnorm", "layernorm"],
    "model.activation": ["relu2", "gelu", "relu"],
    "model.n_layer": [3, 4],
    "optim.lr": [0.003, 0.002],
    "data.block_size": [8, 16],
    "trainer.max_steps": [1000, 5],
}
SETTINGS = st.fixed_dictionaries({key: st.sampled_from(v) for key, v in CHOICES.items()})
SWEEPS = st.tuples(SETTINGS, st.sampled_from([None, *CHOICES]))


@given(st.lists(SWEEPS, min_size=2, max_size=4))
def test_a_label_names_every_setting_that_differs(tmp_path_factory, directories):
    root, paths = tmp_path_factory.mktemp("pooled"), []
    for number, (settings, swept) in enumerate(directories):
        path = root / str(number)
        if swept is None:
            paths.append(write_run(path, 2.0, settings=settings, rows=1))
        else:
            arms = [
                make_arm([2.0], {swept: v}, settings=settings | {swept: v}) for v in CHOICES[swept]
            ]
            paths.append(write_sweep(path, *arms))
    runs = load_study(paths).runs
    for key in CHOICES:
        if len({run.config[key] for run in runs}) > 1:
            assert all(
                f"{key}={run.config[key]}" in run.entry.format_arm_label().split() for run in runs
            )


def test_what_a_shipped_name_implies_is_left_out_of_a_label(tmp_path, summarise):
    def make_run(name, *overrides):
        directory = RunDirectory(write_run(tmp_path / name, 2.0))
        directory.write_config(to_primitives(compose_config("trainer.max_steps=9", *overrides)))
        return directory.path

    muon = make_run("muon")
    assert list(summarise(muon, make_run("adamw", "optim=adamw"))) == ["optim=muon", "optim=adamw"]
    assert list(summarise(muon, make_run("slow", "optim=adamw", "optim.lr=1e-5"))) == [
        "optim=muon optim.lr=0.045",
        "optim=adamw optim.lr=1e-05",
    ]


def test_runs_table_has_a_row_for_every_job(tmp_path):
    write_sweep(tmp_path, make_arm([2.0, "diverged"], RMS), make_arm([2.5, None], LAYER))
    table = build_runs_table([tmp_path])
    assert table["status"].tolist() == ["finished", "diverged", "finished", "queued"]
    assert table.groupby("model.norm")["val_loss"].mean().to_dict() == {
        "rmsnorm": 2,
        "layernorm": 2.5,
    }
