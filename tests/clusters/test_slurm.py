"""Against a real SLURM. These submit jobs, so they run only with GPTLAB_TEST_SLURM=1.

They expect one node with two CPUs, which is this machine.
"""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from commands import list_runs, make_command_line, read_result
from faults.process_control import (
    KINDS,
    TRAPPED,
    disarm_trap,
    finish_command,
    list_trapped_pids,
    parse_printed_command,
    read_outcome,
    start_process_group,
    start_trapped_command,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("tests_on_python_path"),
    pytest.mark.skipif("GPTLAB_TEST_SLURM" not in os.environ, reason="set GPTLAB_TEST_SLURM=1"),
]
SLURM = "hydra/launcher=submitit_slurm"


def get_slurm_job_id(rank):
    return psutil.Process(rank).environ()["SLURM_JOB_ID"]


def test_srun_gives_what_two_devices_do(uninterrupted):
    with start_process_group(
        ["srun", "-n2", *make_command_line("train", *TRAPPED, "out=out")], "log"
    ) as srun:
        assert srun.wait() == 0, Path("log").read_text()
    assert read_outcome(Path("out")) == uninterrupted("trainer.devices=2", *TRAPPED)


def test_warned_and_requeued_jobs_resume(uninterrupted):
    arguments = [*KINDS["sweep"], *TRAPPED]
    command = start_trapped_command(*arguments, SLURM, "out=out", ranks=2)
    warned, requeued = map(get_slurm_job_id, list_trapped_pids())
    Path("hold").unlink()
    subprocess.run(["scancel", "--signal=USR2", warned], check=True)
    subprocess.run(["scontrol", "requeue", requeued], check=True)
    assert command.wait_for_exit() == 0, command.log.read_text()
    logs = [(run / "train.log").read_text() for run in list_runs("out")]
    assert sum("resuming after step 10" in log for log in logs) == 2
    assert read_outcome(Path("out")) == uninterrupted(*arguments)


def test_a_job_that_runs_out_of_time_resumes(uninterrupted):
    arguments = ["-m", *KINDS["two ranks"], *TRAPPED]
    limit = ["hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=45"]
    command = start_trapped_command(*arguments, SLURM, *limit, "out=out", ranks=2)
    Path("hold").unlink()
    assert command.wait_for_exit() == 0, command.log.read_text()
    assert "resuming after step 10" in (list_runs("out")[0] / "train.log").read_text()
    assert read_outcome(Path("out")) == uninterrupted(*arguments)


def test_ctrl_c_cancels_and_nothing_is_submitted_twice(gptlab, uninterrupted):
    arguments = [*KINDS["sweep"], *TRAPPED]
    command = start_trapped_command(*arguments, SLURM, "out=out", ranks=2)
    assert "still with SLURM" in gptlab("train", *arguments, SLURM, "out=out", status=2).err
    os.kill(command.process.pid, signal.SIGINT)
    assert command.wait_for_exit() == 130
    assert [read_result(run)["status"] for run in list_runs("out")] == ["interrupted"] * 2
    disarm_trap()
    finish_command(*parse_printed_command(command.log.read_text()))
    assert read_outcome(Path("out")) == uninterrupted(*arguments)


def test_a_refused_submission_gives_slurms_reason(gptlab):
    error = gptlab("train", "-m", *TRAPPED, SLURM, "hydra.launcher.partition=none", status=2).err
    assert "partition" in error and "hydra.launcher" in error
