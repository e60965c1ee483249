"""`init_from=RUN`, as a user meets it."""

import hashlib
from pathlib import Path

import pytest
import torch
import yaml
from commands import has_same_weights, list_runs, load_weights, make_prose, read_result
from stopping import stop_after_step

from gptlab import api

WORDS = ["quick", "brown", "lazy", "the", "fox", "jumps", "over", "dog\n"]
DATA = ["data=text", "data.batch_size=4", "optim=adamw"]
CHILD = [*DATA, "data.path=child.txt", "init_from=parent", "trainer.max_steps=4"]
SMALL = ["model.n_layer=1", "model.n_embd=16", "model.position=learned"]
OWN_MODEL = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, vocab_size, block_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)
        self.places = nn.Parameter(torch.zeros(block_size, vocab_size))

    def forward(self, tokens):
        return self.table(tokens) + self.places[: tokens.size(1)]
"""


@pytest.fixture
def parent(gptlab):
    Path("parent.txt").write_text(make_prose(400, WORDS))
    Path("child.txt").write_text(make_prose(300, WORDS[3:]))

    def train_parent(*overrides):
        settings = "data.path=parent.txt", "data.block_size=80", "trainer.max_steps=3"
        gptlab("train", *DATA, *settings, *overrides, "out=parent")

    return train_parent


def read_config(directory):
    return yaml.safe_load(Path(directory, "config.yaml").read_text())


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_a_child_starts_as_its_parent(gptlab, parent, tokenizer):
    parent(*SMALL, f"data.tokenizer={tokenizer}", *["data.vocab_size=260"] * (tokenizer == "bpe"))
    gptlab("train", *CHILD, "optim.lr=1e-12", "model.dropout=0.1", "seed=2", "out=child")
    torch.testing.assert_close(load_weights("child"), load_weights("parent"), atol=1e-9, rtol=0)
    assert read_config("child")["model"] == read_config("parent")["model"] | {"dropout": 0.1}
    for key in ("tokenizer", "vocab_size", "block_size"):
        assert read_config("child")["data"][key] == read_config("parent")["data"][key]
    assert read_result("child")["tokenizer_hash"] == read_result("parent")["tokenizer_hash"]
    checkpoint = Path("parent/checkpoints/last.ckpt").read_bytes()
    assert read_result("child")["parent_hash"] == hashlib.sha256(checkpoint).hexdigest()


def test_mistakes_are_named_before_any_work(gptlab, parent):
    parent(*SMALL)
    for override, message in {
        "data.end_of_text=true": "leave out data.end_of_text",
        "data.block_size=81": "use at most 80",
        "model.n_layer=3": "comes from init_from's model",
        "data=lines": "cannot read lines",
    }.items():
        others = [item for item in CHILD if item.split("=")[0] != override.split("=")[0]]
        assert message in gptlab("train", *others, override, "out=child", status=2).err
    assert not Path("child").exists()


@pytest.mark.parametrize("model", [[*SMALL, "model.ngram_rows=[2000,50]"], ["model=bigram"]])
def test_new_characters_get_rows_and_the_old_ones_keep_their_logits(gptlab, parent, model):
    parent(*model)
    Path("child.txt").write_text(make_prose(200, ["the", "café!", "dog\n"]), encoding="utf-8")
    gptlab("train", *CHILD, "optim.lr=1e-12", "out=child")
    old, new = api.load("parent"), api.load("child")
    assert new.tokenizer.characters == old.tokenizer.characters + "!é"
    tokens = torch.from_numpy(old.tokenizer.encode("the lazy fox"))[None]
    torch.testing.assert_close(new.model(tokens)[..., :-2], old.model(tokens))
    assert new.generate("café!", max_tokens=3)[0].startswith("café!")


def test_a_shorter_context_keeps_the_first_positions(gptlab, parent):
    parent(*SMALL)
    gptlab("train", *CHILD, "data.block_size=8", "optim.lr=1e-12", "out=child")
    first = load_weights("parent")["position.weight"][:8]
    torch.testing.assert_close(load_weights("child")["position.weight"], first, atol=1e-9, rtol=0)


def test_a_child_resumes_from_its_own_weights_and_knows_its_parent(gptlab, parent, monkeypatch):
    parent(*SMALL)
    gptlab("train", *CHILD, "out=whole")
    with monkeypatch.context() as patch:
        stop_after_step(patch, 2)
        gptlab("train", *CHILD, "out=child", status=130)
    assert 0 < read_result("child")["steps"] < 4
    gptlab("train", *CHILD, "out=child")
    assert has_same_weights("child", "whole")

    Path("whole/checkpoints/last.ckpt").replace("parent/checkpoints/last.ckpt")
    assert "init_from has changed" in gptlab("train", *CHILD, "out=child", status=2).err


def test_an_own_class_needs_trust_and_keeps_its_context(gptlab, parent):
    Path("placed_table.py").write_text(OWN_MODEL)
    parent("model=bigram", "model.name=placed", "+model._target_=placed_table.Model")
    assert "trust_code=true" in gptlab("train", *CHILD, "out=child", status=2).err
    trusting = [*CHILD, "trust_code=true", "out=child"]
    shorter = gptlab("train", *trusting, "data.block_size=8", status=2)
    assert "places in init_from's model: use 80" in shorter.err
    gptlab("train", *trusting)
    assert read_result("child")["status"] == "finished"


def test_an_own_class_that_cannot_grow_is_refused_before_any_work(gptlab, parent):
    pairs = "self.pairs = nn.Parameter(torch.zeros(vocab_size**2))\n        self.places ="
    Path("pair_table.py").write_text(OWN_MODEL.replace("self.places =", pairs))
    parent("model=bigram", "model.name=pairs", "+model._target_=pair_table.Model")
    Path("child.txt").write_text(make_prose(200, ["the", "fox!", "dog\n"]))
    refused = gptlab("train", *CHILD, "trust_code=true", "out=child", status=2)
    assert "its pairs cannot gain a row" in refused.err
    assert not Path("child").exists()


@pytest.mark.slow
def test_a_sweep_from_a_parent_gives_what_each_job_would_alone(gptlab, parent):
    parent(*SMALL)
    gptlab("train", "-m", *CHILD, "seed=1,2", "out=sweep")
    gptlab("train", *CHILD, "seed=2", "out=alone")
    by_seed = {read_config(run)["seed"]: run for run in list_runs("sweep")}
    assert has_same_weights(by_seed[2], "alone")
    assert not has_same_weights(by_seed[1], "alone")
    assert read_result(by_seed[1])["parent_hash"] == read_result("alone")["parent_hash"]
