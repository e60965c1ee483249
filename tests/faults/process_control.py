"""Starts commands, pauses them in the middle of a step, and compares their outputs."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS.parent))

from benchmarks.faults import (  # noqa: E402
    KINDS,
    SETTINGS,
    Command,
    read_outcome,
    run_kill_trial,
    wait_for,
    write_text,
)

__all__ = ["KINDS", "Command", "read_outcome", "run_kill_trial", "wait_for", "write_text"]

STEPS = 20
TRAPPED = [
    *(setting for setting in SETTINGS if not setting.startswith("trainer.")),
    *(f"trainer.max_steps={STEPS}", "trainer.val_check_interval=6", "trainer.log_every_n_steps=4"),
    *("trainer.accelerator=cpu", "model.activation={_target_:faults.trap.Trap}"),
]
"""A run with dropout that `trap.Trap` can catch in step 10, when its last save was at step 6."""
NO_DROPOUT = [setting for setting in TRAPPED if not setting.startswith("model.dropout")]
NO_DROPOUT.append("model.dropout=0")


def list_trapped_pids():
    """The processes that are in the trap."""
    return sorted(int(path.name.removeprefix("held-")) for path in Path().glob("held-*"))


def start_trapped_command(*arguments, trap="hold", ranks=1):
    """A command that has reached the trap."""
    Path(trap).touch()
    command = Command(*arguments)
    assert command.wait_until(lambda: len(list_trapped_pids()) >= ranks, 0.02), (
        command.log.read_text()
    )
    return command


def disarm_trap():
    for path in (*map(Path, ("hold", "hang", "hog", "fail")), *Path().glob("held-*")):
        path.unlink(missing_ok=True)


def find_task_process(rank):
    """The process that submitit started, above a rank's fork server."""
    return psutil.Process(rank).parent().parent()


def preempt_task(task):
    for process in (*task.children(recursive=True), task):  # as SLURM does
        process.send_signal(signal.SIGUSR2)


def fill_disk(disk):
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2**24))


def finish_command(*arguments, status=0):
    """Run a command to its end. Returns what it printed."""
    command = Command(*arguments)
    assert command.wait_for_exit() == status, command.log.read_text()
    return command.log.read_text()


def parse_printed_command(text):
    """The arguments of the last command that gptlab offered."""
    return shlex.split(text.rpartition("python -m gptlab.train ")[2].splitlines()[0])


@contextmanager
def start_process_group(arguments, log):
    """A real process that leads a process group, as in a shell. None of its own outlives this."""
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    with Path(log).open("w") as file:
        process = subprocess.Popen(
            list(map(str, arguments)),
            stdout=file,
            stderr=file,
            env=os.environ | {"PYTHONPATH": paths},
            start_new_session=True,
        )
    try:
        yield process
    finally:
        for member in list_group_members(process):
            with suppress(psutil.NoSuchProcess):
                for child in (*member.children(recursive=True), member):
                    child.kill()
        process.wait()


def list_group_members(leader):
    """The living processes of a group."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getpgid(process.pid) == leader.pid and process.status() != "zombie":
                found.append(process)
    return found
