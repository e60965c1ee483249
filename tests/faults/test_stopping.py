import os
from contextlib import suppress
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
from commands import make_command_line, mark_slow, read_result
from faults.process_control import (
    KINDS,
    NO_DROPOUT,
    TRAPPED,
    disarm_trap,
    finish_command,
    list_group_members,
    list_trapped_pids,
    parse_printed_command,
    read_outcome,
    start_process_group,
    start_trapped_command,
    wait_for,
)

RANKS = {"single": 1, "two ranks": 2, "sweep": 1}


def check_interrupted(printed, kind, uninterrupted):
    assert "Interrupted. Continue with:" in printed and "Traceback" not in printed
    results = [read_result(path.parent) for path in Path("out").rglob("result.json")]
    assert {one["status"] for one in results} == {"interrupted"}
    assert max(one["steps"] for one in results) == 10
    disarm_trap()
    finish_command(*parse_printed_command(printed))
    assert read_outcome(Path("out")) == uninterrupted(*KINDS[kind], *TRAPPED)


@pytest.mark.parametrize(
    ("kind", "number"),
    [
        ("single", SIGINT),
        mark_slow("single", SIGTERM),
        mark_slow("two ranks", SIGINT),
        ("two ranks", SIGTERM),
        mark_slow("sweep", SIGINT),
        mark_slow("sweep", SIGTERM),
    ],
)
def test_a_signal_finishes_the_step_and_the_printed_command_goes_on(kind, number, uninterrupted):
    command = start_trapped_command(*KINDS[kind], *TRAPPED, "out=out", ranks=RANKS[kind])
    os.kill(command.process.pid, number)
    assert command.wait_for_exit() == 128 + number
    check_interrupted(command.log.read_text(), kind, uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
def test_a_signal_to_the_whole_group_does_the_same(kind, number, uninterrupted):
    Path("hold").touch()
    with start_process_group(
        make_command_line("train", *KINDS[kind], *TRAPPED, "out=out"), "log"
    ) as process:
        wait_for(lambda: len(list_trapped_pids()) >= RANKS[kind] or process.poll() is not None)
        os.killpg(process.pid, number)
        assert process.wait() == 128 + number, Path("log").read_text()
        wait_for(lambda: not list_group_members(process))
    check_interrupted(Path("log").read_text(), kind, uninterrupted)


@pytest.mark.parametrize("kind", ["single", mark_slow("two ranks"), "sweep"])
def test_a_second_ctrl_c_does_not_wait_for_the_step(kind):
    command = start_trapped_command(
        *KINDS[kind], *TRAPPED, "out=out", trap="hang", ranks=RANKS[kind]
    )

    def send_second_interrupt():
        """Repeat until one counts as the second: pending signals are merged."""
        if "Interrupted" in command.log.read_text():
            return True
        with suppress(ProcessLookupError):
            os.kill(command.process.pid, SIGINT)

    command.wait_until(send_second_interrupt, poll_seconds=0.2)
    # A later signal may arrive while Python shuts down.
    assert command.wait_for_exit() in (130, -SIGINT)
    assert "Interrupted. Continue with:" in command.log.read_text()
    statuses = {read_result(path.parent)["status"] for path in Path("out").rglob("result.json")}
    assert statuses == {"interrupted"}


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_a_run_continues_on_another_number_of_devices(before, after, uninterrupted):
    command = start_trapped_command(
        *NO_DROPOUT, f"trainer.devices={before}", "out=out", ranks=before
    )
    command.process.terminate()
    assert command.wait_for_exit() == 143
    disarm_trap()
    finish_command(*NO_DROPOUT, f"trainer.devices={after}", "out=out")
    assert read_result("out")["hardware"]["ranks"] == after
    expected = uninterrupted(*NO_DROPOUT)["./val_loss"]
    assert read_result("out")["val_loss"] == pytest.approx(expected, abs=1e-3)
