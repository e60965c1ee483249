"""Whatever happens to a run group, each member ends as it would alone."""

import os
import random
from dataclasses import replace
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
from commands import TINY, list_runs, mark_slow, read_result
from faults.groups import GROUPED, assert_equals_lone_runs, read_group_sizes, read_states
from faults.process_control import (
    Command,
    disarm_trap,
    fill_disk,
    finish_command,
    list_trapped_pids,
    parse_printed_command,
    start_trapped_command,
)
from wandb_reader import read_offline_runs

from gptlab.execution.launchers import local

FILES_PER_SAVE = 8  # the best and last checkpoints of four members, at steps 6, 12, 18 and 20


def start_paused_at_rename(index):
    Path("hold-rename").write_text(str(index))
    command = start_trapped_command(*GROUPED, "out=out", trap="hold-rename")
    Path("hold-rename").unlink()
    return command


def kill_command(command):
    command.process.kill()
    assert command.wait_for_exit() == -SIGKILL  # which also waits for the group's process
    disarm_trap()


def test_a_command_killed_during_a_save_continues_with_members_at_different_steps(uninterrupted):
    kill_command(start_paused_at_rename(FILES_PER_SAVE + 3))
    assert list(Path("out").rglob(".last.ckpt.partial"))
    finish_command(*GROUPED, "out=out")
    logs = [(run / "train.log").read_text() for run in list_runs("out")]
    assert sorted("resuming after step 6" in log for log in logs) == [False, True, True, True]
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["command", "group"])
@pytest.mark.parametrize("index", [0, 5, 25, 28, 34, 37])
def test_a_kill_at_any_rename_loses_nothing(uninterrupted, victim, index):
    """The last eight renames write the members' samples and results."""
    command = start_paused_at_rename(index)
    if victim == "command":
        kill_command(command)
        finish_command(*GROUPED, "out=out")
    else:
        os.kill(*list_trapped_pids(), SIGKILL)
        assert command.wait_for_exit() == 0, command.log.read_text()
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.slow
def test_kills_at_random_times_lose_nothing(uninterrupted):
    """Each attempt is killed after it has changed a random number of files, from the first on."""
    rng, kill_count = random.Random(1), 0

    def list_file_versions():
        paths = Path("out").glob("*/**/*")
        return {(path, path.stat().st_mtime_ns) for path in paths if path.name[0] != "."}

    for change_count in sorted(rng.sample(range(1, 25), 8)):
        before, command = list_file_versions(), Command(*GROUPED, "out=out")
        if command.wait_until(lambda: len(list_file_versions() - before) >= change_count):  # noqa: B023
            kill_command(command)
            kill_count += 1
        assert "Traceback" not in command.log.read_text()
    finish_command(*GROUPED, "out=out")
    assert kill_count >= 4
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["kill", "allocation"])
def test_a_group_that_runs_out_of_memory_is_halved(uninterrupted, cause):
    if cause == "kill":  # as by the kernel's OOM killer
        command = start_trapped_command(*GROUPED, "out=out")
        Path("hold").unlink()
        os.kill(*list_trapped_pids(), SIGKILL)
    else:
        Path("hog").touch()
        command = Command(*GROUPED, "out=out")
    assert command.wait_for_exit() == 0, command.log.read_text()
    assert "a group of 4 runs ran out of memory" in command.log.read_text()
    assert read_group_sizes() == [2] * 4
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.slow
def test_the_members_of_a_failed_group_continue_alone(uninterrupted):
    Path("fail").touch()
    assert "not batched: this operator has no batching rule" in finish_command(*GROUPED, "out=out")
    for run in list_runs("out"):
        assert "resuming after step 6" in (run / "train.log").read_text()
        assert read_result(run)["declined"] == {"batched": "this operator has no batching rule"}
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.parametrize("number", [SIGINT, mark_slow(SIGTERM)])
def test_a_signal_saves_every_member_and_the_printed_command_continues(uninterrupted, number):
    command = start_trapped_command(*GROUPED, "out=out")
    os.kill(command.process.pid, number)
    assert command.wait_for_exit() == 128 + number
    assert read_states() == [("interrupted", 10)] * 4
    disarm_trap()
    finish_command(*parse_printed_command(command.log.read_text()))
    assert read_group_sizes() == [4] * 4
    assert_equals_lone_runs(uninterrupted)


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_group_continues_afterwards(disk, uninterrupted):
    command = start_trapped_command(*GROUPED, "out=disk/out")
    fill_disk(disk)
    disarm_trap()
    assert command.wait_for_exit() == 2
    printed = command.log.read_text()
    assert "No space left on device" in printed and "Traceback" not in printed
    assert "not batched" not in printed and not list(disk.rglob("*.partial"))
    (disk / "filler").unlink()
    finish_command(*GROUPED, "out=disk/out")
    assert read_group_sizes("disk/out") == [4] * 4
    assert_equals_lone_runs(uninterrupted, "disk/out")


@pytest.mark.slow
def test_each_member_has_its_own_wandb_run(gptlab, no_figures):
    gptlab("train", *GROUPED, "logger=wandb", "out=out")
    assert read_group_sizes() == [4] * 4
    logged = {run.config["seed"]: run for run in read_offline_runs("out") if run.name != "summary"}
    assert len({run.id for run in logged.values()}) == 4
    for seed, run in logged.items():
        (directory,) = Path("out").glob(f"*seed-{seed}_*")
        assert run.summary["val_loss"] == read_result(directory)["val_loss"]
        assert [step for step, _ in run.get_curve("val_loss")] == [6, 12, 18, 20]
        assert run.exit_code == 0


@pytest.mark.slow
def test_each_gpu_takes_its_own_group(gptlab, no_figures, monkeypatch):
    """The hardware is described as two GPUs, and the groups then train on the CPU."""
    check_in_child, run_group, gpus_by_seed = local.check_in_child, local.run_group, {}

    def check_on_two_gpus(*arguments, **options):
        jobs, hardware = check_in_child(*arguments, **options)
        return jobs, replace(hardware, gpus=("first", "second"), gpu_memory=16 * 2**30)

    def run_on_cpu(jobs, process, on_start):
        gpus_by_seed.update({job.config.seed: process.gpu for job in jobs})
        return run_group(
            [job.replace_trainer(accelerator="cpu") for job in jobs], process, on_start
        )

    monkeypatch.setattr(local, "check_in_child", check_on_two_gpus)
    monkeypatch.setattr(local, "run_group", run_on_cpu)
    gptlab("train", "-m", *TINY, "trainer.max_steps=2", "seed=1,2,3,4,5", "out=out")
    assert gpus_by_seed == {1: 0, 2: 0, 3: 1, 4: 1, 5: 1}
    assert sorted(read_group_sizes()) == [2, 2, 3, 3, 3]
