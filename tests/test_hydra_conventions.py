"""What a user of Hydra expects of an application, through the real command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from commands import (
    TINY,
    has_same_weights,
    list_runs,
    make_prose,
    read_result,
    read_table,
    run_command,
)

pytestmark = pytest.mark.usefixtures("no_figures")


def read_config(directory):
    return yaml.safe_load(Path(directory, "config.yaml").read_text())


def test_a_custom_config_by_path_and_name(gptlab):
    Path("mine").mkdir()
    Path("mine/wide.yaml").write_text(
        "defaults: [config, {override model: mlp}, _self_]\n"
        "model: {n_hidden: 24}\n"
        "hydra: {run: {dir: 'runs/${model.name}'}}\n"
    )
    custom_arguments = ["--config-path", "mine", "--config-name", "wide", *TINY[:3], TINY[-1]]
    gptlab("train", *custom_arguments)
    assert read_config("runs/mlp")["model"]["n_hidden"] == 24
    assert sorted(path.name for path in Path().iterdir()) == ["mine", "runs"]
    gptlab("train", *custom_arguments, "-m", "seed=1,2", "out=sweep")
    assert [read_config(directory)["model"]["n_hidden"] for directory in list_runs("sweep")] == [
        24,
        24,
    ]


def test_a_saved_config_reruns_its_run(gptlab):
    Path("${odd}.txt").write_text(make_prose(500))
    data = ["data=text", "data.path=${odd}.txt", *TINY[1:]]
    gptlab("train", "recipe=small_gpt", *data, "seed=7", "callbacks=ema", "out=first")
    gptlab("train", "--config-path", "first", "--config-name", "config")
    (again,) = Path("outputs").iterdir()
    assert has_same_weights("first", again)
    assert read_config(again) == read_config("first") | {"out": str(again.absolute())}
    gptlab("train", "-cp", "first", "-m", "seed=7,8", "out=sweep")
    assert has_same_weights("first", list_runs("sweep")[0])


def test_info_cfg_and_resolve(gptlab):
    assert "model: gpt" in run_command("train", "--info", "defaults-tree").stdout
    assert "SlotLauncher" in gptlab("train", "--cfg", "hydra", "-p", "hydra.launcher").out
    learning_rate = ["model.n_embd=32", "optim.lr=${eval:0.64/${model.n_embd}}", "--cfg", "job"]
    assert "lr: ${eval:0.64/${model.n_embd}}" in gptlab("train", *learning_rate).out
    assert (
        yaml.safe_load(gptlab("train", *learning_rate, "--resolve", "-p", "optim").out)["lr"]
        == 0.02
    )
    assert not list(Path().iterdir())


def test_shell_completion():
    program = Path(sys.executable).with_name("gptlab-train")
    if not program.exists():
        pytest.skip("gptlab's commands are not installed beside this Python")
    script = f'eval "$({program} -sc install=bash)"; complete -p {program.name}'
    assert "hydra_bash_completion" in subprocess.check_output(["bash", "-c", script], text=True)
    line = {"COMP_LINE": "gptlab-train model.n_"}
    offered = subprocess.check_output([program, "-sc", "query=bash"], env=os.environ | line)
    assert offered.split() == [b"model.n_embd=", b"model.n_head=", b"model.n_layer="]


def test_hydras_directories_are_other_names_for_out(gptlab):
    gptlab("train", *TINY, "hydra.run.dir=my run")
    assert "already ended" in gptlab("train", *TINY, "out=my run").out
    gptlab("train", *TINY, "-m", "seed=1,2", "hydra.sweep.dir=sweeps/${model.name}")
    assert len(read_table("sweeps/gpt/runs.csv")) == 2


def test_a_glob_sweeps_a_group_and_the_learning_rate_follows_the_width(gptlab):
    learning_rate = "optim.lr=${eval:'0.16 / ${model.n_embd}'}"
    shared = [*TINY[:3], TINY[-1], "model=glob(*_head)", "model.n_embd=8,16", learning_rate]
    gptlab("train", "-m", *shared, "out=sweep")
    found = [read_config(directory) for directory in list_runs("sweep")]
    assert {(c["model"]["name"], c["model"]["n_embd"], c["optim"]["lr"]) for c in found} == {
        (name, width, 0.16 / width) for name in ("single_head", "multi_head") for width in (8, 16)
    }


def test_a_key_of_a_swept_groups_options_can_be_set(gptlab):
    Path("conf/optim").mkdir(parents=True)
    for name in ("SGD", "RMSprop"):
        Path(f"conf/optim/{name}.yaml").write_text(f"_target_: torch.optim.{name}\nforeach: true")
    gptlab("train", "-m", "-cd", "conf", *TINY, "optim=SGD,RMSprop", "optim.foreach=false", "out=s")
    assert [read_config(directory)["optim"]["foreach"] for directory in list_runs("s")] == [
        False,
        False,
    ]


PID = """
import os
from lightning.pytorch import Callback

class Pid(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        trainer.logger.log_metrics({"pid": os.getpid()})
"""


def read_pids(directories):
    return {read_table(directory / "metrics.csv")[0]["pid"] for directory in directories}


@pytest.fixture
def logging_pids(tmp_path):
    (tmp_path / "pid.py").write_text(PID)
    return [*TINY, "+callbacks.pid._target_=pid.Pid", "out=sweep", "-m"]


def test_hydras_basic_launcher(gptlab, logging_pids):
    gptlab("train", *logging_pids, "seed=1,2", "hydra/launcher=basic")
    directories = list_runs("sweep")
    assert len(read_pids(directories)) == 2
    assert {path for path in Path("sweep").iterdir() if path.is_dir()} == set(directories)
    assert [read_result(directory)["status"] for directory in directories] == ["finished"] * 2
    assert read_table("sweep/summary.csv")[0]["n"] == "2"


@pytest.mark.slow
def test_the_joblib_launcher(tmp_path, logging_pids):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    grid = ["model.norm=rmsnorm,layernorm", "seed=1,2"]
    run_command(
        "train",
        *logging_pids,
        *grid,
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        cwd=tmp_path,
    )
    directories = list_runs(tmp_path / "sweep")
    assert len(read_pids(directories)) == 4
    assert {path for path in (tmp_path / "sweep").iterdir() if path.is_dir()} == set(directories)
    assert read_table(tmp_path / "sweep/summary.csv")[1]["verdict"]


@pytest.mark.parametrize("launcher", ["slots", "joblib"])
@pytest.mark.slow
def test_the_optuna_sweeper(gptlab, tmp_path, logging_pids, launcher):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=2"]
    search += [f"hydra/launcher={launcher}", "optim.lr=tag(log,interval(0.001,0.1))"]
    assert "Best parameters" in run_command("train", *logging_pids, *search, cwd=tmp_path).stdout
    directories = list_runs("sweep")
    assert len(read_pids(directories)) == 4
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert best["best_value"] == min(
        read_result(directory)["val_loss"] for directory in directories
    )
    assert "another sweeper chose" in " ".join(gptlab("report", *directories).out.split())


def test_the_slots_launcher_serves_another_application(tmp_path):
    (tmp_path / "app.py").write_text(
        "import os, pathlib, hydra\n"
        "@hydra.main(version_base=None)\n"
        "def task(config):\n"
        "    pathlib.Path(f'{config.n}.out').write_text(\n"
        "        f'{os.getpid()} {os.environ[\"CUDA_VISIBLE_DEVICES\"]}')\n"
        "    assert config.n != 3, 'three is unlucky'\n"
        "task()\n"
    )
    command = [sys.executable, "app.py", "-m", "hydra/launcher=slots", "+n=1,2,3"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "4,7"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, "three is unlucky" in done.stderr) == (1, True)
    processes, gpus = zip(
        *((tmp_path / f"{n}.out").read_text().split() for n in "123"), strict=True
    )
    assert (len(set(processes)), gpus[:2]) == (3, ("4", "7"))
