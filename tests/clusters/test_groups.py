"""A cluster's task can be a run group."""

import os
import signal
from pathlib import Path

import pytest
import submitit
from commands import TINY, list_runs, read_result
from faults.groups import GROUPED, assert_equals_lone_runs, read_group_sizes, read_states
from faults.process_control import (
    disarm_trap,
    find_task_process,
    finish_command,
    list_trapped_pids,
    parse_printed_command,
    preempt_task,
    start_trapped_command,
)
from submitit.core.utils import FailedSubmissionError

from gptlab.config.compose import Composer
from gptlab.execution.job import plan_job
from gptlab.execution.launchers.cluster import ClusterLauncher
from gptlab.signals import StopRequest

pytestmark = pytest.mark.usefixtures("tests_on_python_path")
SUBMITTED = [*GROUPED, "hydra/launcher=submitit_local", "out=out"]


@pytest.mark.slow
def test_a_preempted_group_is_requeued_and_resumes(uninterrupted):
    command = start_trapped_command(*SUBMITTED)
    task = find_task_process(*list_trapped_pids())
    Path("hold").unlink()
    preempt_task(task)
    assert command.wait_for_exit() == 0, command.log.read_text()
    for run in list_runs("out"):
        assert "resuming after step 10" in (run / "train.log").read_text()
    assert read_group_sizes() == [4] * 4 and len(list(Path("out/.submitit").glob("*/*.out"))) == 1
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.slow
def test_ctrl_c_cancels_a_group_which_saves_and_continues(uninterrupted):
    command = start_trapped_command(*SUBMITTED)
    os.kill(command.process.pid, signal.SIGINT)
    assert command.wait_for_exit() == 130
    assert read_states() == [("interrupted", 10)] * 4
    disarm_trap()
    finish_command(*parse_printed_command(command.log.read_text()))
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.slow
def test_a_killed_task_fails_its_members_and_the_same_command_continues(uninterrupted):
    command = start_trapped_command(*SUBMITTED)
    find_task_process(*list_trapped_pids()).kill()
    assert command.wait_for_exit() == 1
    assert "FAILED: the cluster ended it early" in command.log.read_text()
    assert [status for status, _ in read_states()] == ["failed"] * 4
    disarm_trap()
    finish_command(*SUBMITTED)
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trap", "note", "size"), [("hog", "ran out of memory", 2), ("fail", "not batched", 1)]
)
def test_a_failed_group_is_submitted_again_in_smaller_tasks(uninterrupted, trap, note, size):
    Path(trap).touch()
    assert note in finish_command(*SUBMITTED)
    assert len(list(Path("out/.submitit").glob("*/*.out"))) == 1 + 4 // size
    assert all(("batched" in read_result(r)["declined"]) == (size == 1) for r in list_runs("out"))
    assert size == 1 or read_group_sizes() == [size] * 4
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.parametrize(
    ("gres", "overrides", "expected"),
    [
        ("gpu:4", [], [5]),
        ("gpu:4", ["hydra.launcher.group_size=3"], [2, 3]),
        ("gpu:4", ["trainer.accelerator=cpu", "trainer.max_steps=200"], [1] * 5),
        ("(null)", ["trainer.max_steps=200"], [1] * 5),
    ],
)
def test_auto_groups_only_on_gpus(gptlab, install_slurm, monkeypatch, gres, overrides, expected):
    sizes = []

    def record_array(_, tasks):
        sizes.extend(len(task.jobs) for task in tasks)
        raise FailedSubmissionError("recorded")

    install_slurm(sinfo=f"echo '{gres}'")
    monkeypatch.setattr(submitit.AutoExecutor, "submit_array", record_array)
    arguments = [*TINY, *overrides, "seed=1,2,3,4,5", "hydra/launcher=submitit_slurm"]
    assert "recorded" in gptlab("train", "-m", *arguments, status=2).err
    assert sizes == expected


def test_a_bad_group_size_is_named(gptlab):
    error = gptlab("train", *SUBMITTED, "hydra.launcher.group_size=0", status=2).err
    assert "hydra.launcher.group_size" in error and not Path("out").exists()


def test_a_task_is_cancelled_once_none_of_its_members_is_needed(install_slurm):
    install_slurm(sinfo="echo gpu:1", sbatch="echo job 7", scancel='echo "$@" >> cancelled')
    with Composer().initialize_hydra() as composer:
        master = composer.compose_raw(["hydra/launcher=slurm"])
        job = plan_job(composer.compose_config(TINY), "")
    launcher = ClusterLauncher(master, Path("out"), StopRequest())
    (job,) = launcher.check_jobs([job], runs=2)
    jobs = [job.replace_config(seed=seed, out=f"out/{seed}") for seed in (1, 2)]
    assert len(launcher.start_jobs(jobs)) == 1
    launcher.cancel_job(jobs[0])
    assert not Path("cancelled").exists()
    launcher.cancel_job(jobs[1])
    assert Path("cancelled").read_text() == "7\n"
    assert [event.result.status for event in launcher.wait_for_events()] == ["interrupted"] * 2
