"""Comparisons within sizes, at equal cost and on other text, through the real commands."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from commands import list_runs, make_prose, read_result, read_table

from gptlab import api
from gptlab.inference.differences import compute_loss_differences

TINY = ["data=text", "data.path=text.txt", "data.block_size=8", "data.batch_size=4"]
TINY += ["model.n_head=1", "compare.max_seeds=3", "compile=false"]
QUICK = [*TINY, "optim.lr=0.01", "model.n_layer=1"]


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "text.txt").write_text(make_prose(1500))


@pytest.mark.slow
def test_equal_flops_and_then_the_verdict_on_another_text(gptlab):
    spec = [*QUICK, "model.n_embd=12,8", "trainer.max_steps=20", "compare.equal=flops"]
    gptlab("compare", *spec, "out=sweep")
    wide, narrow = read_table("sweep/summary.csv")
    formula = 6 * (12 * 12**2 + 12 * read_result(list_runs("sweep")[0])["vocab_size"]) + 12 * 12 * 8
    assert float(wide["flops"]) == pytest.approx(20 * 4 * 8 * formula, rel=0.05)
    assert float(narrow["flops"]) == pytest.approx(float(wide["flops"]), rel=0.03)
    assert "unequal size" in narrow["flags"] and "unequal cost" not in narrow["flags"]
    assert "Where the difference is" in Path("sweep/report.html").read_text()
    assert "compare.equal" in gptlab("compare", *spec[:-1], "out=sweep", status=2).err

    curves = api.read_curves("sweep")
    last = curves[curves["arm"] == wide["arm"]].groupby("seed")["val_loss"].last()
    assert last.mean() == pytest.approx(float(wide["mean"]), abs=1e-4)

    ours, theirs = (sorted(Path("sweep").glob(f"n_embd-{width}_*")) for width in (8, 12))
    passage = compute_loss_differences([(ours[0], theirs[0])], trust_code=False)["passage"]
    words = Path("text.txt").read_text()
    assert "".join(token for token, _ in passage[:40]) in words

    Path("other.txt").write_text(make_prose(200, ("tie", "the", "onion\n")))
    gptlab("report", "sweep", "--text", "other.txt")
    there = read_table("sweep/on-other.txt/summary.csv")[1]
    scores = [[api.load(r).score_file(Path("other.txt")).loss for r in s] for s in (ours, theirs)]
    assert float(there["delta"]) == pytest.approx(np.subtract(*scores).mean(), abs=1e-6)
    assert there["text"] == "other.txt" and there["verdict"] and there["delta"] != narrow["delta"]
    assert read_table("sweep/summary.csv") == [wide, narrow]


@pytest.mark.slow
def test_equal_seconds_are_timed_once_and_stored_as_steps(gptlab):
    spec = [*QUICK, "model.n_embd=8,128", "trainer.max_steps=60", "compare.equal=seconds"]
    first = gptlab("compare", *spec, "out=sweep").out
    timings = json.loads(Path("sweep/sweep.json").read_text())["compare"]["step_seconds"]
    narrow, wide = (quartiles[1] for quartiles in timings.values())
    assert {read_result(run)["steps"] for run in list_runs("sweep")} == {
        60,
        round(60 * narrow / wide),
    }
    before = read_table("sweep/runs.csv")
    again = gptlab("compare", *spec, "out=sweep").out
    assert [len(re.findall("^timing ", out, re.M)) for out in (first, again)] == [2, 0]
    assert "quartiles" in again and read_table("sweep/runs.csv") == before


@pytest.mark.slow
def test_a_ladder_is_tuned_at_each_size_and_judged_on_another_text(gptlab):
    spec = [*TINY, "size=cpu1,cpu2", "model.position=rope,none", "trainer.max_steps=10"]
    printed = gptlab("compare", *spec, "compare.within=size", "compare.margin=1", "out=s").out
    rows = read_table("s/summary.csv")
    assert [row["verdict"] == "baseline" for row in rows] == [True, False] * 2
    assert float(rows[2]["params"]) > 4 * float(rows[0]["params"])
    assert "From size=cpu1 to cpu2, the gain of model.position=none" in " ".join(printed.split())

    Path("other.txt").write_text(make_prose(200, ("tie", "the", "onion\n")))
    gptlab("report", "s", "--text", "other.txt")
    there = read_table("s/on-other.txt/summary.csv")
    assert [row["optim.lr"] for row in there] == [row["optim.lr"] for row in rows]
    assert all(a["mean"] != b["mean"] for a, b in zip(rows, there, strict=True))


def test_within_needs_a_swept_key_and_something_to_compare(gptlab):
    for within, words in (("model.n_head", "is not swept"), ("model.n_embd", "nothing to compare")):
        spec = [*QUICK, "model.n_embd=8,16", f"compare.within={within}"]
        assert words in gptlab("compare", *spec, status=2).err


OPAQUE = """
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


class Opaque(torch.nn.Module):
    def forward(self, x):
        if is_in_torch_dispatch_mode():
            raise NotImplementedError("a kernel that takes no dispatch mode")
        return x.relu()
"""


@pytest.mark.slow
def test_a_model_that_cannot_be_counted_trains_but_gets_no_equal_flops(gptlab):
    Path("opaque.py").write_text(OPAQUE)
    settings = [*(s for s in QUICK if not s.startswith("compare")), "trainer.max_steps=3"]
    gptlab("train", *settings, "model.activation=opaque.Opaque", "out=run")
    assert (read_result("run")["status"], read_result("run")["flops"]) == ("finished", None)
    spec = ["model.activation=relu,opaque.Opaque", "compare.equal=flops"]
    assert "has no counted FLOPs" in gptlab("compare", *settings, *spec, status=2).err
