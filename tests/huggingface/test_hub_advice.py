"""The errors for an incompatible checkpoint or export, and that following their advice works."""

import re
from pathlib import Path

import pytest
from commands import apply_changes, read_result

BASE = {
    "data": "text",
    "data.path": "text.txt",
    "data.batch_size": 2,
    "data.block_size": 8,
    "optim": "adamw",
    "trainer.max_steps": 1,
    "out": "run",
}
SMALL = "model.n_layer=1 model.n_embd=8 model.n_head=2"
PRETRAINED = f"{SMALL} data.tokenizer=pretrained"

# A mistake, the words of its advice, and what they tell the user to change.
ADVICE = [
    ("init_from=./gpt3", "give a path that does", "init_from=./gpt2"),
    ("init_from=gpt2 data.block_size=49", "use at most 48", "data.block_size=48"),
    ("init_from=gpt2 data.tokenizer=byte", "remove one of the two", "-data.tokenizer"),
    (PRETRAINED, "needs data.tokenizer_name=", "data.tokenizer_name=gpt2"),
    (
        f"{PRETRAINED} data.tokenizer_name=gpt2/vocab.json",
        "give a tokenizer.json",
        "data.tokenizer_name=gpt2/tokenizer.json",
    ),
]


@pytest.fixture
def train(gptlab, text):
    return lambda changes, status=0: gptlab("train", *apply_changes(BASE, changes), status=status)


@pytest.mark.parametrize(("mistake", "advice", "change"), ADVICE, ids=[row[1] for row in ADVICE])
def test_following_the_advice_trains(train, tiny_gpt2, mistake, advice, change):
    tiny_gpt2()
    assert advice in train(mistake, status=2).err
    train(f"{mistake} {change}")
    assert read_result("run")["vocab_size"] == 280


def test_shards_are_saved_again_as_one_file(train, tiny_gpt2):
    model = tiny_gpt2()
    Path("gpt2/model.safetensors").unlink()
    model.save_pretrained("gpt2", max_shard_size="20KB")
    assert "save the model as one file" in train("init_from=gpt2", status=2).err
    model.save_pretrained("gpt2")
    assert "validation loss" in train("init_from=gpt2").out


@pytest.mark.parametrize("shape", ["GPT-2", "Llama"])
def test_the_settings_that_an_export_asks_for_give_its_shape(train, gptlab, shape):
    odd = f"{SMALL} model.norm=none model.qk_norm=true model.ngram_rows=[9]"
    train(odd)
    assert "choose a new directory" in gptlab("export", "run", ".", status=2).err
    obstacles = re.search(f"Not {shape}-shaped: .*", gptlab("export", "run", "export").out)[0]
    needs = re.findall(r"(model\.\w+)=\S+ \(needs ([^ )]+)", obstacles)
    train(f"{odd} out=shaped {' '.join(map('='.join, needs))}")
    assert f"loads as a {shape} model" in gptlab("export", "shaped", "export").out
