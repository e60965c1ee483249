"""Each sweep is refused with advice, and reaches its report once the advice is followed."""

import shlex
from pathlib import Path

import pytest
from analysis.conftest import no_drawing  # noqa: F401
from commands import apply_changes, make_prose, mark_slow, read_table

pytestmark = pytest.mark.usefixtures("no_drawing")

BASE = {
    "data": "text",
    "data.path": "a.txt",
    "data.block_size": 4,
    "data.batch_size": 4,
    "model": "mlp",
    "model.n_embd": 2,
    "model.n_hidden": 4,
    "trainer.max_steps": 1,
    "out": "out",
}
EXPERIMENTS = {
    "two_keys": "grid: {optim.lr: [0.1, 0.2]}\nbest_of: [optim.lr, optim.weight_decay]",
    "one_key": "grid: {optim.lr: [0.1, 0.2]}\nbest_of: optim.lr",
    "no_key": "grid: {model.window: [1, 2]}",
    "unswept": "best_of: optim.lr",
    "no_such_arm": "arms: {a: {model.window: 1}, b: {model.window: 2}}\nbaseline: c",
    "arms": "arms: {a: {model.window: 1}, b: {model.window: 2}}\nbaseline: b",
    "own_seed": "arms: {a: {seed: 2}}",
    "shared_seed": "arms: {a: null}\ngrid: {seed: [2]}",
}
ARMS = "model.window=1,2"
QUICK = "compare.max_seeds=3 optim.lr=0.1"
TUNING = "compare.max_time=1e-9"  # the first runs of a search, and no more
LOCAL = "hydra/launcher=submitit_local"

# A command with a mistake, the words of its advice, and the command that follows them.
ADVICE = [
    (f"train {ARMS}", "add -m", f"sweep {ARMS}"),
    mark_slow("train hydra/launcher=slots", "add -m", "sweep hydra/launcher=slots"),
    ("sweep trust_code=true,false", "give it one value", "sweep trust_code=true"),
    ("sweep experiment=two_keys", "one key, such as optim.lr", "sweep experiment=one_key"),
    mark_slow("sweep experiment=no_such_arm", "use one of a, b", "sweep experiment=arms"),
    mark_slow(
        "sweep experiment=own_seed", "seed in the experiment's grid", "sweep experiment=shared_seed"
    ),
    mark_slow(f"sweep {ARMS} {QUICK}", "for python -m gptlab.compare", f"compare {ARMS} {QUICK}"),
    mark_slow(
        "sweep experiment=unswept", "several values", "sweep experiment=unswept optim.lr=0.1,0.2"
    ),
    mark_slow(f"compare {QUICK}", "list values", f"compare {QUICK} {ARMS}"),
    mark_slow(f"compare {ARMS} seed=1,2", "or use train -m", f"sweep {ARMS} seed=1,2"),
    mark_slow(
        "compare experiment=two_keys",
        "leave it out, and give gptlab.compare an interval",
        f"compare experiment=no_key optim.weight_decay=interval(0,0.1) {TUNING}",
    ),
    mark_slow(
        f"compare {ARMS} optim.lr=interval(0,1)",
        "start it above 0",
        f"compare {ARMS} optim.lr=interval(0.01,1) {TUNING}",
    ),
    mark_slow("compare model.window=interval(1,2)", "list values", f"compare {ARMS} {QUICK}"),
    mark_slow(
        f"compare data.split=spread,tail {QUICK}",
        "name that key in compare.within, and list another key",
        f"compare data.split=spread,tail compare.within=data.split {ARMS} {QUICK}",
    ),
    mark_slow(
        f"compare {ARMS} {QUICK} compare.within=model.n_hidden",
        "list its values",
        f"compare {ARMS} {QUICK} compare.within=model.n_hidden model.n_hidden=4,8",
    ),
    mark_slow(
        f"compare {ARMS} {QUICK} compare.metric=accuracy compare.mode=max",
        "one of train_loss",
        f"compare {ARMS} {QUICK} compare.metric=train_loss",
    ),
    mark_slow(
        f"sweep {LOCAL} hydra.launcher.tasks_per_node=2",
        "Use trainer.devices",
        f"sweep {LOCAL} trainer.devices=2",
    ),
    mark_slow(f"sweep {LOCAL} hydra.launcher.gpus_per_node=2", "leave it out", f"sweep {LOCAL}"),
]


@pytest.fixture
def run(gptlab):
    """Runs `train`, `sweep` or `compare` with some changes to `BASE`."""
    Path("a.txt").write_text(make_prose(1500))
    Path("conf/experiment").mkdir(parents=True)
    for name, text in EXPERIMENTS.items():
        Path(f"conf/experiment/{name}.yaml").write_text(text)

    def call_command(line, status=0):
        name, _, changes = line.partition(" ")
        command = ["train", "-m"] if name == "sweep" else [name]
        return gptlab(*command, "--config-dir=conf", *apply_changes(BASE, changes), status=status)

    return call_command


def read_statuses(directory="out"):
    return {row["status"] for row in read_table(f"{directory}/runs.csv")}


@pytest.mark.parametrize(("mistake", "advice", "corrected"), ADVICE, ids=lambda text: text[:30])
def test_following_the_advice_gives_a_report(run, mistake, advice, corrected):
    assert advice in run(mistake, status=2).err
    assert "Report: out/report.html" in run(corrected).out
    assert TUNING in corrected or read_statuses() == {"finished"}


@pytest.mark.slow
def test_a_comparison_is_continued_as_its_directory_asks(run):
    run(f"compare {ARMS} {QUICK}")
    assert "continue it so" in run(f"sweep {ARMS}", status=2).err
    assert "restore them" in run(f"compare {ARMS} {QUICK} seed=5", status=2).err
    assert "list it beside the new arms" in run(f"compare model.window=1,3 {QUICK}", status=2).err
    run(f"compare {ARMS},3 {QUICK}")
    assert [row["n"] for row in read_table("out/summary.csv")] == ["3"] * 3


@pytest.mark.slow
def test_a_plain_sweep_is_tuned_by_the_command_that_it_prints(run, gptlab):
    printed = run(f"sweep {ARMS} seed=1,2 optim.lr=0.1").out
    command = shlex.split(printed.partition("To tune each arm: ")[2].splitlines()[0])
    assert command[:3] == ["python", "-m", "gptlab.compare"]
    gptlab("compare", *command[3:], TUNING, "out=tuned")
    assert "optim.lr" in read_table("tuned/summary.csv")[0]


def test_a_report_on_another_text_advises_its_own_flags(run, gptlab):
    run("train data.tokenizer=byte")
    Path("a.csv").write_bytes("word\ncafé\nau lait\n".encode("cp1252"))
    command = "report", "out", "--text=a.csv"
    assert "--column=NAME" in gptlab(*command, status=2).err
    assert "--encoding=cp1252" in gptlab(*command, "--column=word", status=2).err
    gptlab(*command, "--column=word", "--encoding=cp1252")
    assert read_table("out/on-a.csv/summary.csv")[0]["text"] == "a.csv"


@pytest.mark.slow
def test_runs_that_read_the_text_otherwise_get_a_verdict_once_they_are_strided(run, gptlab):
    def get_report_output(change):
        for size in (4, 8):
            run(f"sweep data.block_size={size} seed=1,2 out=at{size} {change}")
        return " ".join(gptlab("report", "at4", "at8", "--out=both").out.split())

    assert "Train them with trainer.strided_score=true" in get_report_output("")
    assert "No verdict" not in get_report_output("trainer.strided_score=true")
