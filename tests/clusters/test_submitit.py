import importlib.util
import os
import signal
import sys
from pathlib import Path

import pytest
from commands import list_runs, read_result, read_table
from faults.process_control import (
    KINDS,
    TRAPPED,
    disarm_trap,
    find_task_process,
    finish_command,
    list_trapped_pids,
    parse_printed_command,
    preempt_task,
    read_outcome,
    start_trapped_command,
)

from gptlab.config.compose import Composer
from gptlab.execution.job import plan_job
from gptlab.execution.launchers.resources import make_resource_request
from gptlab.execution.lifecycle import run_submitted_job

pytestmark = pytest.mark.usefixtures("tests_on_python_path")
LOCAL = "hydra/launcher=submitit_local"


@pytest.mark.slow
def test_a_preempted_job_resumes(uninterrupted):
    command = start_trapped_command("-m", *TRAPPED, LOCAL, "out=out")
    task = find_task_process(*list_trapped_pids())
    Path("hold").unlink()
    preempt_task(task)
    assert command.wait_for_exit() == 0, command.log.read_text()
    (run,) = list_runs("out")
    assert "resuming after step 10" in (run / "train.log").read_text()
    assert read_outcome(run) == uninterrupted(*TRAPPED)


@pytest.mark.slow
def test_a_preempted_job_resumes_and_a_killed_one_hides_nothing(uninterrupted):
    command = start_trapped_command("-m", "seed=1,2", *TRAPPED, LOCAL, "out=out", ranks=2)
    preempted, killed = map(find_task_process, list_trapped_pids())
    Path("hold").unlink()
    preempt_task(preempted)
    killed.kill()
    assert command.wait_for_exit() == 1
    printed = command.log.read_text()
    assert "FAILED: the cluster ended it early" in printed and "Traceback" not in printed
    by_status = {read_result(run)["status"]: run for run in list_runs("out")}
    assert sorted(by_status) == ["failed", "finished"]
    assert "resuming after step 10" in (by_status["finished"] / "train.log").read_text()
    assert len(read_table("out/runs.csv")) == 2 and Path("out/report.html").exists()

    disarm_trap()
    assert "1 already done" in finish_command(
        *KINDS["sweep"], *TRAPPED, "out=out"
    )  # on this machine
    assert read_outcome(Path("out")) == uninterrupted(*KINDS["sweep"], *TRAPPED)


@pytest.mark.slow
def test_ctrl_c_cancels_the_jobs_which_save_and_continue(uninterrupted):
    arguments = ["-m", "trainer.devices=1,2", *TRAPPED]
    command = start_trapped_command(*arguments, LOCAL, "out=out", ranks=3)
    os.kill(command.process.pid, signal.SIGINT)
    assert command.wait_for_exit() == 130
    assert [
        (read_result(run)["status"], read_result(run)["steps"]) for run in list_runs("out")
    ] == [("interrupted", 10)] * 2
    disarm_trap()
    finish_command(*parse_printed_command(command.log.read_text()))
    assert read_outcome(Path("out")) == uninterrupted(*arguments)


@pytest.mark.slow
def test_hardware_is_judged_on_the_node():
    printed = finish_command("-m", *TRAPPED, "trainer.accelerator=mps", LOCAL, "out=out", status=1)
    assert "FAILED: trainer.accelerator=mps is not on this machine" in printed


def test_text_that_changes_while_a_job_is_queued_is_refused():
    with Composer().initialize_hydra() as composer:
        config = composer.compose_config([*TRAPPED, "out=out"])
    job = plan_job(config, "")
    Path("text.txt").write_text(Path("text.txt").read_text() + " the")
    assert "the data changed while the job was queued" in run_submitted_job(job, None).error


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["hydra/launcher=slurm"], "needs sbatch"),
        ([LOCAL, "hydra.launcher.nodes=2"], "hydra.launcher.nodes=2 is not supported"),
        ([LOCAL, "hydra.launcher.tasks_per_node=2"], "tasks_per_node=2 is not supported"),
        ([LOCAL, "trainer.num_nodes=2"], "trainer.num_nodes=2 is not supported"),
        ([LOCAL, "hydra.launcher.gpus_per_node=2"], "gpus_per_node asks for 2 GPUs"),
    ],
)
def test_what_is_not_supported_is_named(gptlab, monkeypatch, arguments, named):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    assert named in gptlab("train", "-m", *TRAPPED, *arguments, "out=out", status=2).err
    assert not Path("out").exists()


def test_sbatch_output_without_a_job_id_is_an_error_message(gptlab, install_slurm):
    install_slurm(sbatch="echo quota exceeded")
    error = gptlab("train", "-m", *TRAPPED, "hydra/launcher=submitit_slurm", status=2).err
    assert "quota exceeded" in error and "Traceback" not in error


def test_a_missing_extra_is_named(gptlab, monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if "submitit" in name else real(name)
    )
    error = gptlab("train", "-m", "hydra/launcher=submitit_slurm", status=2).err
    assert "pip install 'gptlab[slurm]'" in error


@pytest.mark.parametrize(
    ("trainer", "stated", "cluster_has_gpus", "cpus_and_gpus"),
    [
        ([], {}, True, (1, 1)),
        ([], {}, False, (1, None)),
        (["devices=4", "threads=2"], {}, True, (8, 4)),
        (["devices=2", "accelerator=cpu"], {}, True, (2, None)),
        (["accelerator=cuda"], {"cpus_per_task": 6}, False, (None, 1)),
        ([], {"gpus_per_node": 0}, True, (1, None)),
        (["devices=2"], {"gres": "gpu:a100:2,scratch:10"}, True, (2, None)),
        (["devices=2"], {"gres": "gpu:2"}, True, (2, None)),
        ([], {"gres": "gpu:a100"}, True, (1, None)),
    ],
)
def test_a_job_asks_for_what_it_uses(trainer, stated, cluster_has_gpus, cpus_and_gpus):
    with Composer().initialize_hydra() as composer:
        config = composer.compose_config([f"trainer.{setting}" for setting in trainer])
    settings = {"nodes": 1, "tasks_per_node": 1, "cpus_per_task": None} | stated
    assert make_resource_request(config, settings, cluster_has_gpus) == cpus_and_gpus
