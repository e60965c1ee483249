"""Sweeps through the training command."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
import yaml
from commands import (
    TINY,
    has_same_weights,
    list_runs,
    make_prose,
    mark_slow,
    read_result,
    read_table,
    run_command,
)
from configs import list_options
from wandb_reader import read_offline_runs

from gptlab.store import fingerprint

pytestmark = pytest.mark.usefixtures("no_figures")

NORMS = "model.norm=rmsnorm,layernorm"


@pytest.fixture
def tiny(tmp_path):
    """Return overrides for a run smaller than TINY, with a short validation text."""
    (tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(600)))
    return [*TINY[1:-1], "trainer.max_steps=8", "data=text", "data.path=text.txt", "out=sweep"]


def write_experiment(text):
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("conf/experiment/mine.yaml").write_text(textwrap.dedent(text))
    return ["--config-dir", "conf", "experiment=mine"]


def read_summary():
    return {row["arm"]: row for row in read_table("sweep/summary.csv")}


def get_modification_times():
    return {
        directory: (directory / "result.json").stat().st_mtime_ns
        for directory in list_runs("sweep")
    }


@pytest.mark.parametrize("seed_count", [2, mark_slow(5)])
@pytest.mark.slow
def test_a_grid_with_wandb_ends_in_a_verdict(gptlab, tiny, tmp_path, seed_count):
    grid = [NORMS, "model.activation=relu2,gelu", f"seed=range(1,{seed_count + 1})"]
    done = run_command("train", *tiny, *grid, "logger=wandb", "-m", cwd=tmp_path)
    assert done.stderr == ""
    assert "baseline" in done.stdout
    assert len(list_runs("sweep")) == len(read_table("sweep/runs.csv")) == 4 * seed_count
    assert Path("sweep/report.html").exists()
    assert [row["n"] for row in read_summary().values()][:4] == [str(seed_count)] * 4
    order = [line.split("seed=")[1][0] for line in done.stdout.splitlines() if line.startswith("[")]
    assert set(order[:2]) == {"1"}
    assert set(order[-2:]) == {str(seed_count)}

    published = read_offline_runs(tmp_path / "sweep")
    jobs = [one for one in published if one.job_type == "train"]
    assert len({one.id for one in jobs}) == 4 * seed_count == len(published) - 1
    assert len({one.group for one in published}) == 1
    assert {
        (one.config["arm"], str(one.config["seed"]), one.get_curve("val_loss", "step")[-1][1])
        for one in jobs
    } == {(row["arm"], row["seed"], float(row["val_loss"])) for row in read_table("sweep/runs.csv")}

    (last,) = Path("sweep").glob("norm-layernorm_activation-gelu_seed-2_*")
    continuing = next(line for line in done.stdout.splitlines() if line.startswith("continue"))
    assert continuing in (last / "train.log").read_text().splitlines()
    alone = ["model.norm=layernorm", "model.activation=gelu", "seed=2", "trainer.threads=1"]
    gptlab("train", *tiny, *alone, "out=alone")
    assert has_same_weights(last, "alone")


def test_device_counts_are_separate_arms(gptlab, tiny):
    gptlab("train", *tiny, "-m", "trainer.devices=1,2")
    one, two = map(read_result, list_runs("sweep"))
    assert (one["hardware"]["ranks"], two["hardware"]["ranks"]) == (1, 2)
    assert one["val_loss"] == pytest.approx(two["val_loss"], abs=1e-3)
    assert list(read_summary()) == ["trainer.devices=1", "trainer.devices=2"]


@pytest.mark.slow
def test_added_seeds_arms_and_axes_run_alone(gptlab, tiny, monkeypatch):
    gptlab("train", "-m", *tiny, NORMS, "seed=1,2")
    first = get_modification_times()
    assert (
        "4 already done"
        in gptlab("train", "-m", "seed=2,1,3", "model.norm=layernorm,rmsnorm", *tiny).out
    )
    gptlab("train", "-m", *tiny, "model.norm=none", "seed=1,2,3")
    assert {arm: row["n"] for arm, row in read_summary().items()} == {
        f"model.norm={norm}": "3" for norm in ("rmsnorm", "layernorm", "none")
    }
    # The second command listed it first, and the third omits it.
    assert read_summary()["model.norm=layernorm"]["verdict"] == "baseline"
    assert Path("sweep/report.html").read_text().count("out=DIRECTORY") == 2
    gptlab("train", "-m", *tiny, "model.bias=false,true", "seed=1")
    assert len(get_modification_times()) == 10
    assert first.items() <= get_modification_times().items()

    before = get_modification_times()
    refusal = gptlab("train", "-m", *tiny, NORMS, "seed=9", "optim.lr=0.001", status=2).err
    assert "optim.lr was" in refusal
    edited = fingerprint.hash_package_code() | {"gptlab/models/gpt.py": "edited"}
    monkeypatch.setattr(fingerprint, "hash_package_code", lambda: edited)
    assert "models/gpt.py" in gptlab("train", "-m", *tiny, NORMS, "seed=4", status=2).err
    assert get_modification_times() == before
    gptlab("train", "-m", *tiny, NORMS, "seed=4", "accept_code_change=true")
    gptlab("train", "-m", *tiny, NORMS, "seed=5")  # it is not asked for again
    assert read_summary()["model.norm=rmsnorm model.bias=false"]["n"] == "5"


@pytest.mark.slow
def test_models_are_arms_and_other_contexts_turn_on_the_strided_score(gptlab, tiny):
    base = [*tiny[1:2], *tiny[4:], "model=bigram,single_head,multi_head,gpt"]
    gptlab("train", "-m", *base, "data.block_size=8")
    assert list(read_summary()) == [
        f"model={n}" for n in ("bigram", "single_head", "multi_head", "gpt")
    ]
    losses = {directory: read_result(directory)["val_loss"] for directory in list_runs("sweep")}
    assert not any(read_result(directory)["val_strided_bpb"] for directory in losses)
    gptlab("train", "-m", *base, "data.block_size=8,16")
    assert all(read_result(directory)["val_strided_bpb"] for directory in list_runs("sweep"))
    assert losses == {directory: read_result(directory)["val_loss"] for directory in losses}


@pytest.mark.slow
def test_named_arms_are_each_tuned_and_then_run_at_their_best_rate(gptlab, tiny):
    chosen = write_experiment("""
        settings: {optim.warmup_steps: 0}
        grid: {seed: [1, 2], optim.lr: [0.0001, 0.03]}
        arms:
          adamw: {optim: adamw, grid: {optim.lr: [0.00001, 0.01]}}
          muon:
        baseline: muon
        best_of: optim.lr
    """)
    gptlab("train", *chosen, *tiny)
    jobs = json.loads(Path("sweep/sweep.json").read_text())["jobs"]
    assert len(jobs) == len(list_runs("sweep")) == 12
    compared = {(job["name"], job["axes"]["optim.lr"]) for job in jobs if job["seed"] in (1, 2)}
    assert compared == {("adamw", 0.01), ("muon", 0.03)}
    assert [row["verdict"] for arm, row in read_summary().items() if "muon" in arm] == ["baseline"]
    before = get_modification_times()
    gptlab("train", *chosen, *tiny)
    assert get_modification_times() == before


def test_an_experiment_in_hydras_own_form(gptlab, tiny):
    chosen = write_experiment("""\
        # @package _global_
        model: {bias: true}
        hydra: {mode: MULTIRUN, sweeper: {params: {seed: "1,2"}}}
    """)
    gptlab("train", *chosen, *tiny)
    configs = [
        yaml.safe_load((directory / "config.yaml").read_text()) for directory in list_runs("sweep")
    ]
    assert [(config["seed"], config["model"]["bias"]) for config in configs] == [
        (1, True),
        (2, True),
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("arm: {}", "Did you mean experiment.arms?"),
        ("grid: {seed: 1}", "a list of values"),
        ("arms: {a: {model.nrom: none}}", "arm a: model.nrom"),
        ("{arms: {a: {}}, baseline: b}", "baseline=b"),
        ("best_of: optim.lr", "not swept"),
        ("grid: [", "mine.yaml"),
    ],
)
def test_a_mistake_in_an_experiment_is_named_before_any_job(gptlab, tiny, text, named):
    assert named in gptlab("train", *write_experiment(text), *tiny, status=2).err
    assert not Path("sweep").exists()


def test_a_failure_and_a_divergence_are_shown_and_the_rest_go_on(gptlab, tiny, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "import torch\n"
        "class Act(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        assert len(x) < 8 or not x.requires_grad, 'boom'\n"
        "        return x\n"
        "class Wild(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x * float('inf') if x.requires_grad else x\n"
    )
    arms = "model.activation=flaky.Act,flaky.Wild,gelu"
    printed = gptlab("train", "-m", *tiny, arms, status=1).out
    statuses = {
        read_result(directory)["status"]: directory for directory in list_runs(tmp_path / "sweep")
    }
    assert statuses.keys() == {"failed", "diverged", "finished"}
    assert f"log: sweep/{statuses['failed'].name}/train.log" in printed
    assert "flaky.py" in (statuses["failed"] / "train.log").read_text()


def test_jobs_run_their_snapshot_although_the_file_is_edited(gptlab, tiny, tmp_path):
    source = "from torch.nn import Tanh\nopen(__file__, 'a').write('raise RuntimeError\\n')\n"
    (tmp_path / "self_editing.py").write_text(source)
    gptlab("train", "-m", *tiny, "model.activation=self_editing.Tanh", "seed=1,2")
    stored = [(run / "source/self_editing.py").read_text() for run in list_runs("sweep")]
    assert stored == [source, source]


def test_a_job_fails_if_an_input_too_large_for_its_snapshot_changes(gptlab, tiny, tmp_path):
    (tmp_path / "large.bin").write_bytes(bytes(2**21))
    (tmp_path / "appending.py").write_text(
        "from torch.nn import Tanh\nopen('large.bin').close()\nopen('large.bin', 'a').write('1')\n"
    )
    printed = gptlab("train", "-m", *tiny, "model.activation=appending.Tanh", status=1)
    assert "file:large.bin changed" in printed.out


def test_a_sweep_over_files_continues_from_another_directory(gptlab, tiny, tmp_path, monkeypatch):
    (tmp_path / "other.txt").write_text(make_prose(200))
    paths = [f"data.path={tmp_path}/text.txt,{tmp_path}/other.txt", f"out={tmp_path}/sweep"]
    gptlab("train", "-m", *tiny, *paths)
    monkeypatch.chdir(tmp_path.parent)
    assert "2 already done" in gptlab("train", "-m", *tiny, *paths).out


@pytest.mark.parametrize("name", list_options("experiment"))
def test_every_experiment_plans(name):
    from gptlab.config.compose import Composer
    from gptlab.sweeps.spec import SweepSpec

    with Composer().initialize_hydra() as composer:
        spec = SweepSpec.from_config(
            composer.compose_raw([f"experiment={name}"]), [], compares=False
        )
        one_per_name = {arm.name or tuple(arm.overrides[:-1]): arm for arm in spec.arms}
        configs = [composer.compose_config(arm.overrides) for arm in one_per_name.values()]
    assert len(spec.seeds) >= 5 or spec.compare
    assert len({repr(config) for config in configs}) == len(configs) > 1


SCALED_TANH = """
import json, os, pathlib, torch

class ScaledTanh(torch.nn.Module):
    def forward(self, x):
        return x.tanh() * {}
"""
READ_SCALE = 'json.loads(pathlib.Path("scale.json").read_text())'


@pytest.mark.slow
def test_a_changed_environment_constant_is_refused_by_name(tiny, tmp_path):
    (tmp_path / "scaled.py").write_text(SCALED_TANH.format('float(os.environ["TANH_SCALE"])'))
    arguments = ["train", "-m", *tiny, "model.activation=gelu,scaled.ScaledTanh"]
    run_command(*arguments, "seed=1", cwd=tmp_path, env={"TANH_SCALE": "2"})
    refusal = run_command(*arguments, "seed=1,2", cwd=tmp_path, env={"TANH_SCALE": "3"}, status=2)
    assert "env:TANH_SCALE" in refusal.stderr
    assert len(list_runs(tmp_path / "sweep")) == 2


def test_a_changed_file_constant_is_refused_by_name(gptlab, tiny):
    Path("scaled.py").write_text(SCALED_TANH.format(READ_SCALE))
    arguments = ["train", "-m", *tiny, "model.activation=gelu,scaled.ScaledTanh"]
    Path("scale.json").write_text("2")
    gptlab(*arguments, "seed=1")
    Path("scale.json").write_text("3")
    assert "file:scale.json" in gptlab(*arguments, "seed=1,2", status=2).err
    assert len(list_runs("sweep")) == 2


@pytest.mark.parametrize("changed", ["file:scale.json", "rescaled.py:ScaledTanh"])
def test_a_finished_run_of_other_code_is_refused_despite_accept_code_change(gptlab, tiny, changed):
    source = SCALED_TANH.format(READ_SCALE)
    Path("rescaled.py").write_text(source)
    Path("scale.json").write_text("2")
    sys.modules.pop("rescaled", None)
    arguments = [*tiny, "model.activation=rescaled.ScaledTanh", "accept_code_change=true"]
    gptlab("train", *arguments)
    result = read_result("sweep")
    if changed.startswith("file:"):
        Path("scale.json").write_text("3")
    else:
        Path("rescaled.py").write_text(source.replace("tanh()", "sin()"))
    printed = gptlab("train", *arguments, status=2)
    assert changed in printed.err and f"{result['val_loss']:.4f}" not in printed.out
    assert read_result("sweep") == result
