"""Each command is refused with advice, and succeeds once the advice is followed."""

import json
import re
from pathlib import Path

import pytest
from commands import apply_changes, make_prose, read_result

BASE = {
    "data": "text",
    "data.path": "a.txt",
    "data.block_size": 8,
    "data.batch_size": 4,
    "model.n_layer": 1,
    "model.n_embd": 8,
    "optim": "adamw",
    "trainer.max_steps": 1,
    "out": "run",
}
FROM_PARENT = "-model.n_layer -model.n_embd"
TEMPLATE = "".join(f"{n} {make_prose(60, ['dear', 'sir', 'madam'])}\n" for n in range(30))
FILES = {
    "a.txt": make_prose(200).encode(),
    "latin.txt": make_prose(200, ["café", "au", "lait"]).encode("cp1252"),
    "wide.txt": make_prose(200).encode("utf-16-le"),
    "same.txt": b"the same again\n" * 300,
    "template.txt": TEMPLATE.encode(),
    "long.txt": make_prose(50_000, ["a", "b", "c", "d", "é"]).encode() + b" and more",
}

# A mistake, the words of its advice, and what they tell the user to add to the command.
# A word with a minus takes a key away.
ADVICE = [
    ("data.path=latin.txt", "data.encoding=cp1252", "data.encoding=cp1252"),
    ("data.path=wide.txt", "data.encoding=utf-16-le", "data.encoding=utf-16-le"),
    ("data.path=same.txt", "add data.overlap=keep", "data.overlap=keep"),
    ("data=lines data.path=template.txt", "add data.overlap=keep", "data.overlap=keep"),
    ("data=lines data.path=long.txt", "with data=text", "data=text"),
    ("data=pydoc", "add data=text", "data=text"),
    ("data=lines data.end_of_text=true", "without data=text", "data=text"),
    ("data.split=hash", "spread or tail", "data.split=tail"),
    ("data.block_size=5000", "lower data.block_size", "data.block_size=50"),
    ("data.vocab_size=256", "without data.tokenizer=bpe", "data.tokenizer=bpe"),
    ("data.tokenizer=bpe data.vocab_size=9 data=lines", "at least 258", "data.vocab_size=258"),
    ("trainer.accumulate_grad_batches=3", "such as 6", "data.batch_size=6"),
    ("model.n_head=3", "model.n_head=1, 2, 4", "model.n_head=4"),
    ("trainer.max_tokens=64", "give one budget", "-trainer.max_steps"),
    ("trainer.precision=16-mixed trainer.accelerator=cpu", "32-true", "trainer.precision=32-true"),
    ("optim.learning_rate=0.1", "lr", "-optim.learning_rate optim.lr=0.1"),
    ("logger=wandb logger.project=team/lab", "logger.entity", "-logger -logger.project"),
    (f"logger=wandb logger.project={'p' * 129}", "at most 128", "-logger -logger.project"),
    ("out=.", "choose a new directory", "out=new"),
]


@pytest.fixture
def train(gptlab):
    """Trains with some changes to `BASE`."""
    for name, content in FILES.items():
        Path(name).write_bytes(content)

    def call_train(changes="", status=0):
        return gptlab("train", *apply_changes(BASE, changes), status=status)

    return call_train


@pytest.mark.parametrize(("mistake", "advice", "change"), ADVICE, ids=[row[0] for row in ADVICE])
def test_following_the_advice_trains(train, mistake, advice, change):
    assert advice in train(mistake, status=2).err
    assert "validation loss" in train(f"{mistake} {change}").out


def test_a_finished_run_is_trained_further(train):
    train()
    message = train("trainer.max_steps=2", status=2).err
    parent = re.search(r"set (init_from=\S+) and a new out, and leave out the model", message)[1]
    train(f"trainer.max_steps=2 {parent} out=more {FROM_PARENT}")
    assert read_result("more")["parent_hash"]

    for key in ("ckpt_path", "+ckpt_path"):
        message = train(f"-out {key}=run/checkpoints/last.ckpt", status=2).err
        assert re.search("out=RUN.*init_from=RUN", message)
    assert "already ended" in train("out=run").out


def test_a_diverged_run_is_trained_again_more_gently(train, gptlab):
    train("optim.lr=1e30 trainer.max_steps=3", status=1)
    assert "another out, with a lower optim.lr" in gptlab("sample", "run", status=2).err
    train("optim.lr=0.01 trainer.max_steps=3 out=gentle")
    assert "data.tokenizer=byte" in gptlab("sample", "gentle", "--prompt", "é", status=2).err
    train("data.tokenizer=byte out=bytes")
    (sample,) = json.loads(gptlab("sample", "bytes", "--prompt=é", "--max-tokens=1", "--json").out)
    assert sample["text"].startswith("é")


def test_evaluate_advises_its_own_flags(train, gptlab):
    train("data.tokenizer=byte")
    Path("a.csv").write_bytes("word\ncafé\nau lait\n".encode("cp1252"))
    command = "evaluate", "run", "--text", "a.csv"
    assert "--column=NAME" in gptlab(*command, status=2).err
    assert "--encoding=cp1252" in gptlab(*command, "--column=word", status=2).err
    assert "over 12 tokens" in gptlab(*command, "--column=word", "--encoding=cp1252").out
