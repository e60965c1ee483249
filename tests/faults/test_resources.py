"""The disk fills up, memory runs out, or a checkpoint is not what it should be."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from commands import mark_slow, read_result
from faults.process_control import (
    KINDS,
    TRAPPED,
    disarm_trap,
    fill_disk,
    finish_command,
    read_outcome,
    start_trapped_command,
)


@pytest.mark.parametrize("kind", ["single", mark_slow("two ranks"), mark_slow("sweep")])
@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(kind, disk, uninterrupted):
    arguments = [*KINDS[kind], *TRAPPED]
    command = start_trapped_command(*arguments, "out=disk/out", ranks=1 + (kind == "two ranks"))
    fill_disk(disk)
    disarm_trap()
    assert command.wait_for_exit() == 2
    printed = command.log.read_text()
    assert "cannot write" in printed and "No space left on device" in printed
    assert "Traceback" not in printed
    saved = [torch.load(path)["progress"]["step"] for path in disk.rglob("last.ckpt")]
    assert 6 in saved and not list(disk.rglob("*.partial"))
    (disk / "filler").unlink()
    finish_command(*arguments, "out=disk/out")
    assert read_outcome(disk / "out") == uninterrupted(*arguments)


def test_a_read_only_disk_is_named_and_a_finished_run_on_it_still_opens(gptlab, disk):
    gptlab("train", *TRAPPED, "out=disk/done")
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    error = gptlab("train", *TRAPPED, "out=disk/new", status=2).err
    assert f"cannot write {disk}/new: Read-only file system" in error
    assert "has already ended" in gptlab("train", *TRAPPED, "out=disk/done").out


@pytest.mark.parametrize("kind", ["single", "two ranks"])
def test_running_out_of_memory_names_what_to_lower(gptlab, kind):
    Path("hog").touch()
    error = gptlab("train", *KINDS[kind], *TRAPPED, "out=out", status=2).err
    assert error.startswith("error: out of memory: lower data.batch_size")
    assert read_result("out")["status"] == "failed"


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(gptlab):
    error = gptlab("train", *TRAPPED, "model.n_embd=1048576", "out=out", status=2).err
    assert "GB to train" in error and "lower model.n_embd" in error
    assert not Path("out").exists()


def test_a_sweep_past_the_limit_is_refused(gptlab):
    assert "limit of 10,000 jobs" in gptlab("train", "-m", "seed=range(10001)", status=2).err


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_cut_or_foreign_checkpoint_is_refused_and_runs_no_code(gptlab, uninterrupted):
    Path("hog").touch()
    gptlab("train", *TRAPPED, "out=out", status=2)
    disarm_trap()
    last = Path("out/checkpoints/last.ckpt")
    whole = last.read_bytes()
    damages = [
        lambda: last.write_bytes(whole[: len(whole) // 2]),
        lambda: torch.save({"state_dict": {}}, last),
        lambda: torch.save(Planted(), last),
    ]
    for damage in damages:
        damage()
        error = gptlab("train", *TRAPPED, "out=out", status=2).err
        assert "last.ckpt is cut short, damaged or not a gptlab checkpoint" in error
    assert not Path("ran").exists()
    last.write_bytes(whole)
    gptlab("train", *TRAPPED, "out=out")
    assert read_outcome(Path("out")) == uninterrupted(*TRAPPED)
