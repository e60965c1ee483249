"""Checkpoints that `transformers` saved, read as gptlab GPTs."""

import hashlib
import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from commands import read_result
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from gptlab.config.sampling import Sampling
from gptlab.errors import GptlabError
from gptlab.huggingface.gpt2 import load_gpt2
from gptlab.inference.generation import generate_samples
from gptlab.inference.trained import TrainedModel
from gptlab.models.gpt import GPT

FINE_TUNE = ["recipe=finetune_gpt2", "data=text", "data.path=text.txt", "out=run"]


def import_model(source):
    checkpoint = load_gpt2(str(source))
    model = GPT(checkpoint.config, checkpoint.tokenizer.vocab_size, checkpoint.block_size)
    model.load_state_dict(checkpoint.weights)
    return model.eval(), checkpoint.tokenizer


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Mock the Hub, with the directory gpt2 as someone/tiny. Return the requested repositories."""
    asked = []

    def download_file(repository, name):
        asked.append(repository)
        if repository != "someone/tiny":
            raise OSError("404")
        return tmp_path / "gpt2" / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return asked


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation_function": "gelu", "n_inner": 23, "tie_word_embeddings": False},
        {"activation_function": "gelu_pytorch_tanh", "vocab_size": 320},
    ],
)
def test_logits_are_those_of_transformers(tiny_gpt2, tmp_path, changes):
    theirs = tiny_gpt2(**changes)
    ours, _ = import_model(tmp_path / "gpt2")
    tokens = torch.randint(280, (3, 48))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits[..., :280], atol=2e-5, rtol=0)


def test_the_older_layout_gives_the_same_model(tiny_gpt2, tmp_path, text):
    tiny_gpt2()
    directory = tmp_path / "gpt2"
    new, new_tokenizer = import_model(directory)
    (directory / "tokenizer.json").unlink()
    file = directory / "model.safetensors"
    bare = {name.removeprefix("transformer."): w.clone() for name, w in load_file(file).items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 48, 48)}, file)
    old, old_tokenizer = import_model(directory)
    torch.testing.assert_close(old.state_dict(), new.state_dict(), atol=0, rtol=0)
    assert old_tokenizer.encode(text).tolist() == new_tokenizer.encode(text).tolist()
    assert (old_tokenizer.bos, old_tokenizer.eos) == (0, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type bert, not gpt2"),
        ({"activation_function": "silu"}, "activation_function=silu"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=true"),
        ({"layer_norm_epsilon": 1e-12}, "layer_norm_epsilon"),
        ({"n_embd": "wide"}, "n_embd=wide"),
        ({"n_head": 3}, "does not divide"),
        ({"n_layer": 3}, "lacks 'h.2.ln_1.weight'"),
        ({"n_positions": 64}, "sizes that its config.json states"),
        ({"vocab_size": 100}, "has 280 tokens"),
    ],
)
def test_another_architecture_is_refused(tiny_gpt2, tmp_path, changes, message):
    tiny_gpt2()
    file = tmp_path / "gpt2/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(GptlabError, match=message):
        load_gpt2(str(file.parent))


def test_damaged_and_missing_files_are_named(tiny_gpt2, tmp_path):
    tiny_gpt2()
    directory = tmp_path / "gpt2"
    for damage, message in [
        (lambda: (directory / "model.safetensors").write_bytes(b"cut"), "safetensors is truncated"),
        ((directory / "model.safetensors").unlink, "pickles and shards are not read"),
        (
            lambda: [(directory / n).unlink() for n in ("tokenizer.json", "merges.txt")],
            "no tokenizer",
        ),
        (lambda: (directory / "config.json").write_text("[]"), "config.json is damaged"),
    ]:
        damage()
        with pytest.raises(GptlabError, match=message):
            load_gpt2(str(directory))


@pytest.mark.parametrize("path", ["./run", "/no/run", "~/no-run", "a/b/c", "outputs/x", "x.ckpt"])
def test_a_mistyped_path_causes_no_traffic(gptlab, hub, path):
    Path("outputs").mkdir()
    assert "does not exist" in gptlab("train", f"init_from={path}", status=2).err
    assert hub == []


def test_an_unknown_name_is_reported(gptlab, hub):
    assert "init_from=someone/tyni" in gptlab("train", "init_from=someone/tyni", status=2).err
    assert hub == ["someone/tyni"]


def test_the_recipe_fine_tunes_a_model_from_the_hub(gptlab, hub, tiny_gpt2, text):
    theirs = tiny_gpt2()
    overrides = "init_from=someone/tiny data.block_size=48 trainer.max_steps=1 optim.lr=1e-9"
    gptlab("train", *FINE_TUNE, *overrides.split())
    file = Path("gpt2/model.safetensors")
    assert read_result("run")["parent_hash"] == hashlib.sha256(file.read_bytes()).hexdigest()
    assert set(hub) == {"someone/tiny"}
    ours = TrainedModel.from_checkpoint(Path("run/checkpoints/last.ckpt"))
    tokens = torch.randint(280, (2, 48))
    torch.testing.assert_close(ours.model(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_distilgpt2(gptlab, corpora):
    name, prompt = "distilbert/distilgpt2", "ROMEO: O, speak again, bright angel! For thou"
    theirs, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    ours, our_tokenizer = import_model(name)
    text = (corpora / "tinyshakespeare.txt").read_text()[:20_000]
    tokens = tokenizer(text[-2000:], return_tensors="pt").input_ids
    assert our_tokenizer.encode(text[-2000:]).tolist() == tokens[0].tolist()
    gap = (ours(tokens[:, :128]) - theirs(tokens[:, :128]).logits).abs().max()
    assert gap < 1e-3

    ids = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20)
    greedy = Sampling(temperature=0, max_tokens=20, heal=False)
    assert generate_samples(
        ours, our_tokenizer, 1024, False, greedy, prompt
    ) == tokenizer.batch_decode(ids)

    windows = zip(tokens[0, :-1].split(64), tokens[0, 1:].split(64), strict=True)
    loss_sum = sum(
        F.cross_entropy(theirs(x[None]).logits[0], y, reduction="sum") for x, y in windows
    )
    before = loss_sum.item() / (tokens.numel() - 1)
    del ours, theirs
    Path("text.txt").write_text(text)
    short = "data.block_size=64 data.batch_size=2 trainer.max_steps=6 optim.warmup_steps=0"
    short += " data.split=tail"
    with torch.enable_grad():
        gptlab("train", *FINE_TUNE, f"init_from={name}", *short.split(), "trainer.threads=1")
    after = read_result("run")
    print(f"logits within {gap:.1e}; validation loss {before:.3f} to {after['val_loss']:.3f}")
    assert after["val_tokens"] == tokens.numel() - 1
    assert after["val_loss"] < before - 0.1
