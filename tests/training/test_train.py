"""`gptlab.train` for one run."""

import math
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from commands import (
    TINY,
    has_same_weights,
    load_weights,
    make_prose,
    mark_slow,
    read_result,
    read_table,
    run_command,
)
from configs import compose_config, list_options
from stopping import stop_after_step

from gptlab.data.sampler import WindowSampler
from gptlab.data.tokens import prepare_dataset
from gptlab.models.build import build_model

DROPOUT = [*TINY, "model.dropout=0.2", "model.ngram_rows=[99]", "model.ngram_dropout=0.2"]


def read_metrics(directory, *without):
    rows = read_table(Path(directory, "metrics.csv"))
    return [{k: v for k, v in row.items() if k not in ("seconds", *without)} for row in rows]


def test_an_overfit_run_points_to_its_best_checkpoint(gptlab):
    Path("short.txt").write_text(" ".join(str(n**5 % 997) for n in range(100)))
    short = [*TINY[1:], "data=text", "data.path=short.txt", "trainer.max_steps=150"]
    printed = gptlab("train", *short, "out=run").out
    assert read_result("run")["val_loss"] > read_result("run")["best_val_loss"] + 0.1
    assert f"try trainer.max_steps={read_result('run')['best_step']}\n" in printed
    assert printed.endswith("gptlab.sample run --checkpoint best\n")


def test_what_the_user_sees_and_gets(tmp_path):
    done = run_command("train", *TINY, cwd=tmp_path)
    (directory,) = (tmp_path / "outputs").iterdir()
    result = read_result(directory)
    assert done.stderr == ""
    for words in (
        f"vocabulary {result['vocab_size']}",
        f"{result['params']:,} parameters",
        "1 document",
        "tokens/s",
        "Before training",
        "After training",
        f"{result['val_loss']:.4f} nats per token, {result['val_bpb']:.4f} bits per byte",
        f"python -m gptlab.sample outputs/{directory.name}\n",
    ):
        assert words in done.stdout
    files = {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("[!.]*") if p.is_file()}
    names = ["config.yaml", "metrics.csv", "result.json", "samples.txt"]
    names += ["checkpoints/last.ckpt", "checkpoints/best.ckpt"]
    assert files == {f"outputs/{directory.name}/{name}" for name in names}
    lines = (directory / "config.yaml").read_text().splitlines()
    assert [line.strip() for line in lines if "auto" in line] == ["quoting: auto", "strategy: auto"]
    assert (result["status"], result["steps"], result["tokens"]) == ("finished", 20, 20 * 8 * 16)


def test_training_equals_a_loop_written_out(gptlab, tmp_path):
    """Lines of unequal length, some beyond the context, with clipping and accumulation."""
    (tmp_path / "items.txt").write_text(
        "\n".join("abcab"[: 1 + n % 5] * (1 + n % 3) + "de"[n % 2] for n in range(90))
    )
    overrides = [
        *("data=lines", "data.path=items.txt", "data.block_size=8", "data.batch_size=16"),
        *("model.n_embd=8", "model.zero_init=false", "optim=adamw", "optim.warmup_steps=0"),
        *("optim.schedule=linear", "optim.decay_vectors=true", "trainer.gradient_clip_val=0.5"),
        *(
            "trainer.max_steps=5",
            "trainer.accumulate_grad_batches=2",
            "trainer.log_every_n_steps=1",
        ),
    ]
    gptlab("train", *overrides, "out=run")
    config = compose_config.__wrapped__(*overrides)
    dataset = prepare_dataset(config.data)
    model = build_model(config.model, dataset.tokenizer.vocab_size, 8, seed=1)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0.1)
    tokens, order = (
        torch.from_numpy(dataset.train.tokens).long(),
        WindowSampler(dataset.train, 8, 16, 1),
    )
    for step, row in enumerate(read_metrics("run")):
        windows, _ = order.sample_step(step)
        pieces = [
            tokens[start : start + n + 1]
            for start, n in zip(windows.starts, windows.lengths, strict=True)
        ]
        logits = torch.cat([model(piece[None, :-1])[0] for piece in pieces])
        loss = F.cross_entropy(logits, torch.cat([piece[1:] for piece in pieces]))
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        lr = optimizer.param_groups[0]["lr"] = config.optim.lr * (1 - step / 5)
        optimizer.step()
        actual = [float(row[key]) for key in ("train_loss", "grad_norm", "lr")]
        assert actual == pytest.approx([loss.item(), norm.item(), lr], rel=1e-4)
    torch.testing.assert_close(load_weights("run"), model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("data", "val_tokens"), [mark_slow("shakespeare", 111_539), ("names", 22_652)]
)
def test_devices_and_accumulation_change_only_rounding(gptlab, corpora, data, val_tokens):
    base = [*TINY[1:], f"data={data}", "data.batch_size=16", "trainer.max_steps=30"]
    variants = ["trainer.devices=1", "trainer.devices=2", "trainer.accumulate_grad_batches=2"]
    for index, variant in enumerate(variants):
        gptlab("train", *base, variant, f"out={index}")
    results = [read_result(str(index)) for index in range(3)]
    losses = [result["val_loss"] for result in results]
    assert max(losses) - min(losses) < 1e-3
    assert {result["val_tokens"] for result in results} == {val_tokens}
    assert [result["hardware"]["ranks"] for result in results] == [1, 2, 1]


@pytest.mark.parametrize("optim", list_options("optim"))
def test_resuming_and_validating_change_nothing(gptlab, monkeypatch, optim):
    base = [*DROPOUT, f"optim={optim}"]
    gptlab("train", *base, "out=straight")
    gptlab("train", *base, "trainer.val_check_interval=7", "out=validated")
    stop_after_step(monkeypatch, 7)
    printed = gptlab("train", *base, "out=my run", status=130).out
    assert (read_result("my run")["status"], read_result("my run")["steps"]) == ("interrupted", 7)
    assert (
        "resuming after step 7" in gptlab("train", *shlex.split(printed.splitlines()[-1])[3:]).out
    )
    assert has_same_weights("straight", "my run")
    assert has_same_weights("straight", "validated")
    assert read_metrics("my run") == read_metrics("straight")
    assert [row["step"] for row in read_metrics("validated") if row["val_loss"]] == [
        "7",
        "14",
        "20",
    ]


def test_the_same_out_skips_finished_work_and_refuses_other_work(gptlab, tmp_path):
    gptlab("train", *TINY, "optim.lr=0.01", "out=run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    again = gptlab("train", "optim.lr=1e-2", *reversed(TINY), "trainer.devices=2", "out=run")
    assert "already ended" in again.out
    refusal = gptlab("train", *TINY, "optim.lr=0.02", "out=run", status=2).err
    assert "optim.lr was 0.01 and is now 0.02" in refusal
    assert "not a gptlab run" in gptlab("train", *TINY, "out=.", status=2).err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_changed_text_and_code_are_refused_and_code_can_be_accepted(gptlab, tmp_path, monkeypatch):
    text, helper = tmp_path / "text.txt", tmp_path / "edited_helper.py"
    text.write_text(make_prose(200))
    helper.write_text("from torch.nn import Tanh\n")
    (tmp_path / "edited.py").write_text("from edited_helper import Tanh\n")
    base = [*TINY[1:], "data=text", "data.path=text.txt", "model.activation=edited.Tanh", "out=run"]
    stop_after_step(monkeypatch, 3)
    gptlab("train", *base, status=130)

    text.write_text(make_prose(201))
    assert "the text has changed" in gptlab("train", *base, status=2).err
    text.write_text(make_prose(200))
    helper.write_text("from torch.nn import Sigmoid as Tanh\n")
    assert "edited_helper.py" in gptlab("train", *base, status=2).err
    gptlab("train", *base, "accept_code_change=true")
    (change,) = read_result("run")["code_changes"]
    assert (change["step"], change["files"]) == (3, ["edited_helper.py:Tanh"])


def test_a_loss_that_is_not_finite_ends_the_run(gptlab):
    unstable = ["optim=adamw", "optim.lr=1e30", "model.norm=none", "trainer.max_steps=1000"]
    assert "Diverged" in gptlab("train", *TINY, *unstable, "out=run", status=1).out
    result = read_result("run")
    assert (result["status"], result["val_loss"], result["steps"]) == ("diverged", None, 10)


def test_a_token_budget_sets_the_steps(gptlab):
    gptlab("train", *TINY[:-1], "trainer.max_tokens=1e3", "out=run")
    assert read_result("run")["steps"] == math.ceil(1000 / (8 * 16))


@pytest.mark.parametrize(
    "name",
    ["my files (copy 2)/a,b [1].txt", "тексты/日本=1.txt", "${oc.env:HOME}'s.txt", "~/home.txt"],
)
def test_paths_work_as_typed(gptlab, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = Path(name).expanduser().absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(make_prose(200))
    gptlab(
        "train",
        *TINY[1:-1],
        "trainer.max_steps=1",
        "data=text",
        f"data.path={name}",
        f"out={name}.run",
    )
    assert yaml.safe_load(Path(f"{path}.run", "config.yaml").read_text())["data"]["path"] == str(
        path
    )


def test_a_text_shorter_than_the_context_is_refused_with_the_size(gptlab, tmp_path):
    (tmp_path / "short.txt").write_text("abcdefghij" * 5)
    assert "needs 65" in gptlab("train", "data=text", "data.path=short.txt", status=2).err
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("model", list_options("model"))
@pytest.mark.parametrize("data", ["text", "lines"])
def test_every_model_learns_either_kind_of_corpus_with_its_defaults(gptlab, tmp_path, model, data):
    (tmp_path / "items.txt").write_text("\n".join(f"item {n}" for n in range(300)))
    gptlab(
        "train",
        f"model={model}",
        f"data={data}",
        "data.path=items.txt",
        "data.batch_size=8",
        "trainer.max_steps=25",
        "out=run",
    )
    assert read_result("run")["val_loss"] < math.log(read_result("run")["vocab_size"]) - 0.8


@pytest.mark.parametrize(
    "recipe",
    [
        mark_slow(n) if n.endswith(("_gpu", "_long")) else n
        for n in list_options("recipe")
        if n != "finetune_gpt2"
    ],
)
def test_every_recipe_takes_a_step(gptlab, tmp_path, recipe):
    (tmp_path / "text.txt").write_text("\n".join(f"line {n}" for n in range(100)))
    kind = "lines" if compose_config(f"recipe={recipe}").data.lines else "text"
    data = [f"data={kind}", "data.path=text.txt", "data.batch_size=2"]
    gptlab("train", f"recipe={recipe}", *data, "trainer.max_steps=1", "out=run")
    assert read_result("run")["status"] == "finished"


@pytest.mark.slow
def test_compiled_runs_resume_exactly_and_agree_with_eager_ones(gptlab, monkeypatch):
    for name, compiled in (("eager", "false"), ("compiled", "true")):
        gptlab("train", *TINY, f"compile={compiled}", f"out={name}")
    assert read_result("compiled")["val_loss"] == pytest.approx(
        read_result("eager")["val_loss"], abs=1e-3
    )
    gptlab("train", *TINY, "compile=true", "trainer.devices=2", "out=two")
    assert read_result("two")["val_loss"] == pytest.approx(
        read_result("eager")["val_loss"], abs=1e-3
    )
    Path("items.txt").write_text("\n".join(str(n**3) for n in range(300)))
    lines = [*TINY[3:], "data=lines", "data.path=items.txt"]  # their batches vary in shape
    for compiled in ("false", "true"):
        gptlab("train", *lines, f"compile={compiled}", f"out=lines-{compiled}")
    losses = [read_result(f"lines-{compiled}")["val_loss"] for compiled in ("false", "true")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    gptlab("train", *DROPOUT, "compile=true", "out=straight")
    stop_after_step(monkeypatch, 7)
    gptlab("train", *DROPOUT, "compile=true", "out=resumed", status=130)
    gptlab("train", *DROPOUT, "out=resumed")
    assert has_same_weights("straight", "resumed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "reference", "tolerance"),
    [
        ("bigram", 2.490, 0.03),
        ("single_head", 2.398, 0.03),
        ("multi_head", 2.270, 0.03),
        ("small_gpt", 2.077, 0.03),
        ("microgpt", 2.51, 0.07),
        ("nanogpt_cpu", 1.898, 0.03),
    ],
)
def test_the_classic_recipes_reproduce(gptlab, corpora, recipe, reference, tolerance):
    gptlab("train", f"recipe={recipe}", "out=run")
    assert read_result("run")["val_loss"] == pytest.approx(reference, abs=tolerance)


@pytest.mark.slow
def test_ranks_keep_to_their_threads_and_print_no_warnings(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (tmp_path / "counting.py").write_text(
        "import torch\n"
        "class Act(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        assert torch.get_num_threads() == 1 or len(x) < 4 or not x.requires_grad\n"
        "        return x\n"
    )
    two = ["trainer.devices=2", "trainer.threads=1", "model.activation=counting.Act"]
    assert run_command("train", *TINY, *two, cwd=tmp_path).stderr == ""
    assert len(list((tmp_path / "outputs").iterdir())) == 1


LEAKY = """
import torch
from torch import nn

class Unmasked(nn.Module):
    def __init__(self, vocab_size, block_size):
        super().__init__()
        self.token = nn.Embedding(vocab_size, vocab_size)
        self.out = nn.Linear(vocab_size, vocab_size)
        nn.init.zeros_(self.out.weight)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, tokens):
        x = self.token(tokens)
        mixed = nn.functional.scaled_dot_product_attention(x / 9, x / 9, x, is_causal=self.masked())
        return x + self.out(mixed)

    def masked(self):
        return False

class UnmaskedLater(Unmasked):
    def masked(self):
        self.steps += 1
        return bool(self.steps < 5)
"""


@pytest.mark.parametrize("name", ["Unmasked", "UnmaskedLater"])
def test_a_model_that_looks_ahead_gets_no_loss(gptlab, tmp_path, name):
    (tmp_path / "leaky.py").write_text(LEAKY)
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/leaky.yaml").write_text(f"_target_: leaky.{name}")
    arguments = ["--config-dir", "conf", "model=leaky", *TINY[:3], TINY[-1], "out=run"]
    assert "looks ahead" in gptlab("train", *arguments, status=2).err
    if name == "Unmasked":
        assert not (tmp_path / "run").exists()
    else:
        assert (read_result("run")["status"], read_result("run")["val_loss"]) == ("failed", None)
