import json
import re
import shutil
import sys

import pytest
import torch
from commands import TINY, read_result
from hypothesis import example, given
from hypothesis import strategies as st

from gptlab import api
from gptlab.store.samples import from_line, to_line

ITEMS = [a + b + c for a in "bdkmt" for b in "aeiou" for c in ("", "n", "ra")]


@pytest.fixture
def lines_run(gptlab, tmp_path):
    (tmp_path / "items.txt").write_text("\n".join(ITEMS))
    gptlab("train", *TINY[2:], "data=lines", "data.path=items.txt", "out=run")
    return tmp_path / "run"


def test_a_lone_checkpoint_scores_and_samples_as_its_directory_does(gptlab, tmp_path):
    gptlab("train", *TINY, "out=run")
    shutil.copy("run/checkpoints/last.ckpt", "lone.ckpt")
    metrics = json.loads(gptlab("evaluate", "lone.ckpt", "--json").out)
    for key in ("val_loss", "val_bpb", "val_tokens"):
        assert metrics[key] == pytest.approx(read_result("run")[key], rel=1e-6)
    flags = ["--prompt", "ROMEO: O, speak!", "--max-tokens", 40, "--num-samples", 2, "--seed", 3]
    text = gptlab("sample", "run", *flags).out
    assert text == gptlab("sample", "lone.ckpt", *flags).out
    assert text.count("ROMEO: O, speak!") == 2

    (tmp_path / "other.txt").write_bytes(b"\xef\xbb\xbfone line\r\nand another")
    metrics = json.loads(gptlab("evaluate", "run", "--text", "other.txt", "--json").out)
    assert metrics["val_tokens"] == len("one line\nand another") - 1
    assert metrics["val_loss"] == pytest.approx(api.load("run").score("one line\nand another").loss)
    assert "'漢'" in gptlab("sample", "run", "--prompt", "漢", status=2).err


def test_lines_are_bare_in_a_file_and_marked_on_a_terminal(gptlab, lines_run, monkeypatch):
    many = "sample", lines_run, "--num-samples", 60
    items = gptlab(*many).out.splitlines()
    assert items == api.load(lines_run).generate(num_samples=60)
    records = json.loads(gptlab(*many, "--json").out)
    assert [record["text"] for record in records] == items
    assert all(record["new"] or record["text"] in ITEMS for record in records)
    new = gptlab(*many, "--only-new").out.splitlines()
    assert len(set(new) - {"", *ITEMS}) == len(new) == 60
    greedy = gptlab(*many, "--only-new", "--temperature", 0)
    assert len(greedy.out.splitlines()) <= 1
    assert "a higher --temperature" in greedy.err

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    marks = [row.split("\t")[1] for row in gptlab(*many).out.splitlines()]
    assert marks == ["new" if record["new"] else "seen in training" for record in records]
    assert len(set(marks)) == 2

    (lines_run.parent / "items.txt").write_text("\n".join(ITEMS[30:]))
    assert "\t" not in gptlab("sample", lines_run).out
    assert "as it was in training" in gptlab("sample", lines_run, "--only-new", status=2).err
    assert "--text" in gptlab("evaluate", lines_run, status=2).err
    assert "nats" in gptlab("evaluate", lines_run, "--text", "items.txt").out


def test_items_with_line_breaks_stay_apart(gptlab, tmp_path):
    (tmp_path / "poems.json").write_text(json.dumps([f"{item}\n{item}" for item in ITEMS]))
    gptlab("train", *TINY[2:], "data=lines", "data.path=poems.json", "out=run")
    drawn = api.load("run").generate(num_samples=10, max_tokens=250, seed=1)
    assert any("\n" in item for item in drawn)
    rows = (tmp_path / "run/samples.txt").read_text().splitlines()
    assert [json.loads(row) if row.startswith('"') else row for row in rows] == drawn
    assert gptlab("sample", "run", "--max-tokens", 250, "--seed", 1).out.splitlines() == rows


@given(st.text('"\\\nna'))
@example(r'"a\n"')
def test_any_item_round_trips_through_a_line(item):
    assert "\n" not in to_line(item)
    assert from_line(to_line(item)) == item


def test_stories_end_at_their_token_or_at_a_stop_text(gptlab, tmp_path):
    stories = [f"the {item} ran." for item in ITEMS]
    (tmp_path / "stories.txt").write_text("\n<|endoftext|>\n".join(stories))
    data = "data=text", "data.path=stories.txt", "data.end_of_text=true", "data.overlap=keep"
    printed = gptlab(
        "train", *TINY[1:-1], *data, "trainer.max_steps=60", "optim.lr=0.03", "out=run"
    )
    assert "75 documents" in printed.out
    (story,) = json.loads(gptlab("sample", "run", "--json", "--temperature", 0).out)
    assert re.fullmatch(r"the \w+ ran\.", story["text"])

    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfthe ")
    flags = "--prompt-file", "prompt.txt", "--temperature", 0, "--stop", "ran", "--stop", " "
    assert gptlab("sample", "run", *flags).out == story["text"].removesuffix(" ran.") + "\n"
    assert "a list" in gptlab("sample", "run", "--only-new", status=2).err


def test_a_checkpoint_cannot_name_code_to_run(gptlab, lines_run, tmp_path):
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    content = torch.load(lines_run / "checkpoints/last.ckpt", weights_only=True)
    content["config"]["model"]["activation"] = "planted.Anything"
    torch.save(content, "short.ckpt")
    content["config"]["model"]["activation"] = {"_target_": "planted.Anything"}
    torch.save(content, "long.ckpt")
    for name in ("short.ckpt", "long.ckpt"):
        assert "--trust-code" in gptlab("sample", name, status=2).err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["nowhere"], "nowhere"), (["."], "not a run directory"), ([".", "--top-p", "2"], "--top-p")],
)
def test_invalid_arguments_are_named(gptlab, arguments, named):
    assert named in gptlab("sample", *arguments, status=2).err


def test_the_python_api(gptlab, capsys):
    sweep = api.train("-m", *TINY, "seed=1,2")
    assert "2 jobs" in capsys.readouterr().out
    runs = api.read_runs(sweep)
    assert runs["seed"].tolist() == [1, 2]
    model = api.load(next(sweep.glob("*seed-2*")), "best")
    assert model.evaluate().loss == pytest.approx(runs["best_val_loss"][1])
    assert [len(text) for text in model.generate("The", max_tokens=5, num_samples=2)] == [8, 8]
    with pytest.raises(api.GptlabError, match=r"^model\.norm=batch"):
        api.train("model.norm=batch")
