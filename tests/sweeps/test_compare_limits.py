"""`compare.half_width` and `compare.max_time`, through the real command."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import make_prose, read_table

from gptlab.sweeps import progress
from gptlab.sweeps.compare_policy import ComparePolicy

pytestmark = pytest.mark.usefixtures("no_figures")

ARMS = ["data=text", "data.path=text.txt", "data.block_size=8", "data.batch_size=16", "model=mlp"]
ARMS += ["model.n_embd=4", "model.n_hidden=16", "trainer.max_steps=15", "model.window=1,4"]


@pytest.mark.slow
def test_half_width_continues_a_resolved_comparison(gptlab):
    def measure_half_width(*overrides):
        gptlab("compare", *ARMS, "optim.lr=0.1", "compare.min_seeds=3", "out=c", *overrides)
        row = read_table("c/summary.csv")[1]
        assert row["verdict"] == "better"
        return (float(row["ci_high"]) - float(row["ci_low"])) / 2

    Path("text.txt").write_text(make_prose(1500))
    target = 0.7 * measure_half_width()
    assert measure_half_width(f"compare.half_width={target}") <= target


@pytest.mark.slow
def test_a_time_limit_during_tuning_prints_provisional_losses(gptlab, monkeypatch):
    Path("text.txt").write_text(make_prose(1500))
    monkeypatch.setattr(ComparePolicy, "is_overdue", lambda self: len(self.procedure.observations))
    printed = gptlab("compare", *ARMS, "compare.max_time=600", "out=c").out
    baseline, arm = (f"{float(row['val_loss']):.4f}" for row in read_table("c/runs.csv"))
    assert f"tuning, provisional loss {arm} against {baseline}" in re.sub(r"\s+", " ", printed)


@pytest.mark.parametrize(
    ("deadline", "expected"), [(math.inf, "1:39:00"), (300, "4:00"), (1, "0:00")]
)
def test_the_time_left_is_within_the_limit(capsys, monkeypatch, deadline, expected):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 60]).__next__))
    view = progress.ProgressView()
    view.ends["finished"] = 1
    view.refresh_view([], 99, [], deadline)
    assert f"; {expected} left" in capsys.readouterr().out
