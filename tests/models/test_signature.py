"""A run's identity covers the values that custom code reads from elsewhere."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from commands import TINY, read_result

PARTS = """
import contextlib, json, os, pathlib, sqlite3
from gptlab.models import MLP

class FromVariable(MLP):
    def forward(self, x):
        return super().forward(x) * float(os.getenv("MLP_GAIN", 1))

class FromFile(MLP):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.up.weight.data *= json.loads(pathlib.Path("gain.json").read_text())

class FromDatabase(MLP):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        with contextlib.closing(sqlite3.connect("gain.db")) as database:
            (self.gain,) = database.execute("pragma user_version").fetchone()
    def forward(self, x):
        return super().forward(x) * self.gain
"""


@pytest.mark.parametrize(
    ("part", "named"),
    [("FromVariable", "env:MLP_GAIN"), ("FromFile", "file:gain.json"), ("FromDatabase", "trace:")],
)
def test_a_changed_constant_is_refused_by_name(gptlab, monkeypatch, part, named):
    def set_gain(gain):
        monkeypatch.setenv("MLP_GAIN", str(gain))
        Path("gain.json").write_text(str(gain))
        with closing(sqlite3.connect("gain.db")) as database:
            database.execute(f"pragma user_version = {gain}")

    Path("gains.py").write_text(PARTS)
    monkeypatch.delitem(sys.modules, "gains", raising=False)
    arguments = [*TINY, "trainer.max_steps=2", f"model.mlp=gains.{part}", "out=run"]
    set_gain(1)
    gptlab("train", *arguments)
    assert "already ended" in gptlab("train", *arguments).out
    set_gain(2)
    assert named in gptlab("train", *arguments, status=2).err
    assert read_result("run")["status"] == "finished"
    if part != "FromDatabase":
        assert named in gptlab("evaluate", "run", "--trust-code", status=2).err
