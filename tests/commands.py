"""Running gptlab's commands as a user does, and reading what they leave."""

import csv
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

TINY = [
    "data=pydoc",
    "data.block_size=16",
    "data.batch_size=8",
    "model.n_layer=1",
    "model.n_embd=16",
    "trainer.max_steps=20",
]
"""A GPT that trains in a blink, on a corpus that every machine has."""


def mark_slow(*values):
    """A case of a parametrised test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def make_command_line(command, *arguments):
    return [sys.executable, "-m", f"gptlab.{command}", *map(str, arguments)]


def run_command(command, *arguments, cwd=None, env=None, status=0):
    """Run a command in a new process, which costs some seconds of imports."""
    done = subprocess.run(
        make_command_line(command, *arguments),
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def read_result(directory):
    return json.loads(Path(directory, "result.json").read_text())


def read_table(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def list_runs(sweep):
    return sorted(path.parent for path in Path(sweep).glob("*/result.json"))


def load_weights(directory):
    import torch

    return torch.load(Path(directory, "checkpoints/last.ckpt"), weights_only=True)["model"]


def has_same_weights(one, other):
    ours, theirs = load_weights(one), load_weights(other)
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


def make_prose(size, words=("to", "be", "or", "not", "that", "is", "the", "question\n"), seed=0):
    """Some words in a random order, so that no passage repeats."""
    return " ".join(random.Random(seed).choices(words, k=size))


def apply_changes(settings, changes):
    """Settings as overrides, after some words of `key=value`. A `-key` takes that key away."""
    settings = dict(settings)
    for key, _, value in (change.partition("=") for change in changes.split()):
        if key.startswith("-"):
            del settings[key[1:]]
        else:
            settings[key] = value
    return [f"{key}={value}" for key, value in settings.items()]
