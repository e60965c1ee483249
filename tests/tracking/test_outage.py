import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from commands import mark_slow
from tracking.directories import OFFLINE, make_run
from tracking.service import BrokenService
from wandb_reader import read_offline_runs

from gptlab.tracking import client
from gptlab.tracking.client import Tracker

AUTO = replace(OFFLINE, mode="auto", timeout=1)
COMMAND = """
import pathlib, signal, sys, time
from tracking.directories import OFFLINE, make_run, append_training_rows
from gptlab.tracking.client import Tracker

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
run = make_run(pathlib.Path(sys.argv[1]), "running")
with Tracker(OFFLINE) as tracker:
    tracker.follow_run(run)
    try:
        time.sleep(120)
    except KeyboardInterrupt:
        append_training_rows(run, 40, "interrupted")
        tracker.release_run(run)
"""


def track_run(service, run, monkeypatch, key="k" * 40):
    monkeypatch.setenv("WANDB_BASE_URL", service.url)
    monkeypatch.delenv("WANDB_MODE")
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    with service, Tracker(AUTO) as tracker:
        tracker.follow_run(run)
        tracker.release_run(run)
    [seen] = read_offline_runs(run.path)
    assert [step for step, _ in seen.get_curve("lr")] == [10, 20, 30, 40]
    assert seen.exit_code == 0


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_without_credentials_nothing_is_sent(tmp_path, monkeypatch, capfd):
    service = BrokenService(hangs=False)
    track_run(service, make_run(tmp_path / "run", steps=40), monkeypatch, key=None)
    assert service.requests == []
    assert "offline (not logged in)" in capfd.readouterr().out


@pytest.mark.parametrize("hangs", [False, mark_slow(True)])
def test_a_run_is_recorded_offline_if_the_service_is_down(tmp_path, monkeypatch, capfd, hangs):
    track_run(BrokenService(hangs), make_run(tmp_path / "run", steps=40), monkeypatch)
    out, err = capfd.readouterr()
    assert "the service failed" in out and out.count("\n") == 1 and err == ""


@pytest.mark.slow
def test_a_resumed_run_sends_the_rest_and_outlives_a_later_outage(tmp_path, monkeypatch):
    service = BrokenService(hangs=True, last_step=20)
    track_run(service, make_run(tmp_path / "run", steps=40), monkeypatch)
    assert service.get_received_steps() == [30, 40]
    assert str(tmp_path) not in str(service.requests)


def test_a_publisher_that_makes_no_progress_is_ended(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(client, "GRACE_SECONDS", 0)
    run, before = make_run(tmp_path / "run"), set(psutil.Process().children())
    with Tracker(replace(OFFLINE, timeout=0.1)) as tracker:
        tracker.follow_run(run)
        [publisher] = set(psutil.Process().children()) - before
        publisher.suspend()
        for _ in range(2000):  # more than a pipe would take
            tracker.release_run(run)
    assert has_ended(publisher)
    assert "no progress" in capsys.readouterr().out


@pytest.mark.parametrize(("stop", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, 1)])
@pytest.mark.slow
def test_a_stopped_command_leaves_an_ended_run_and_no_process(tmp_path, stop, exit_code):
    command = subprocess.Popen(
        [sys.executable, "-c", COMMAND, tmp_path / "run"],
        cwd=Path(__file__).parents[1],
        start_new_session=True,
    )
    try:
        wait_until(lambda: list(tmp_path.rglob("*.wandb")))  # opened while the run is going
        descendants = psutil.Process(command.pid).children(recursive=True)
    finally:
        os.killpg(command.pid, stop)
        command.wait()
    wait_until(lambda: all(map(has_ended, descendants)))

    assert len(descendants) >= 2  # the publisher and W&B's service
    assert [run.exit_code for run in read_offline_runs(tmp_path)] == [exit_code]
