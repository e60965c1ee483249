import os
import random
from pathlib import Path
from signal import SIGKILL

import pytest
from commands import list_runs, mark_slow, read_result
from faults.process_control import (
    KINDS,
    TRAPPED,
    disarm_trap,
    finish_command,
    list_trapped_pids,
    parse_printed_command,
    read_outcome,
    run_kill_trial,
    start_trapped_command,
)


@pytest.mark.parametrize(
    ("kind", "kills"),
    [("single", 2), mark_slow("single", 6), mark_slow("two ranks", 2), mark_slow("sweep", 6)],
)
def test_kills_at_random_moments_lose_nothing(kind, kills):
    assert run_kill_trial(kind, kills, random.Random(1)).total() == kills


@pytest.mark.slow
def test_a_killed_rank_fails_the_run_and_takes_the_other_with_it(uninterrupted):
    arguments = [*KINDS["two ranks"], *TRAPPED]
    command = start_trapped_command(*arguments, "out=out", trap="hang", ranks=2)
    os.kill(list_trapped_pids()[1], SIGKILL)
    assert command.wait_for_exit() == 2
    assert "error: the process was killed. If memory ran out, lower" in command.log.read_text()
    assert read_result("out")["status"] == "failed"
    disarm_trap()
    finish_command(*arguments, "out=out")
    assert read_outcome(Path("out")) == uninterrupted(*arguments)


@pytest.mark.slow
def test_a_second_process_is_refused_until_the_first_is_dead(gptlab, uninterrupted):
    arguments = [*KINDS["two ranks"], *TRAPPED]
    command = start_trapped_command(*arguments, "out=out", trap="hang", ranks=2)
    assert "in use by another gptlab process" in gptlab("train", *TRAPPED, "out=out", status=2).err
    command.process.kill()
    assert command.wait_for_exit() == -SIGKILL  # and its ranks, though they hang, are gone
    disarm_trap()
    finish_command(*arguments, "out=out")
    assert read_outcome(Path("out")) == uninterrupted(*arguments)


@pytest.mark.slow
def test_a_sweep_killed_halfway_repeats_no_finished_job(gptlab, uninterrupted):
    arguments = [*KINDS["sweep"], *TRAPPED]
    command = start_trapped_command(*arguments, "out=out")
    Path(f"held-{list_trapped_pids()[0]}").unlink()
    assert command.wait_until(
        lambda: "[1/3]" in command.log.read_text() and list_trapped_pids(), 0.02
    )
    assert (
        "in use by another gptlab process" in gptlab("train", *arguments, "out=out", status=2).err
    )
    os.kill(list_trapped_pids()[0], SIGKILL)
    assert command.wait_until(
        lambda: "FAILED" in command.log.read_text() and list_trapped_pids(), 0.02
    )
    command.process.kill()
    command.wait_for_exit()
    statuses = {read_result(run)["status"]: run for run in list_runs("out")}
    assert sorted(statuses) == ["failed", "finished", "running"]
    assert f"log: {statuses['failed']}/train.log" in command.log.read_text()

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in statuses["finished"].rglob("*")}

    before = get_modification_times()
    disarm_trap()
    assert "3 jobs, 1 already done" in finish_command(
        *parse_printed_command(command.log.read_text())
    )
    assert get_modification_times() == before
    assert read_outcome(Path("out")) == uninterrupted(*arguments)
