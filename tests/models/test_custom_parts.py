"""A part loses only for what it changes, however it is written."""

import pytest
import torch
from commands import make_prose, read_result
from configs import BLOCK, VOCAB, compose_config

from gptlab.models.build import build_model

PARTS = """
import torch
import torch.nn.functional as F
from torch import nn
from gptlab.models import MLP, Attention, add_loss, rotate

class Wrapped(MLP):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.down = nn.Sequential(self.down, nn.Dropout(0.0))

class Gated(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(16, 64), nn.Linear(64, 16), nn.Linear(16, 16)

class OwnBlock(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.mixer, self.skip = Attention(config, layer), nn.Linear(32, 16)
        self.ffn = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))

class Scaled(MLP):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.up.weight.data[8:] *= 2
        self.down.weight.data *= 2

class Unordered(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, context):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, 2, 8).permute(2, 0, 3, 1, 4)
        q, k = self.place(q, context), self.place(k, context)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def place(self, x, context):
        return x

class Rotary(Unordered):
    def place(self, x, context):
        return rotate(x, context.rotation)

class Keeping(MLP):
    name = "size"

    def forward(self, x):
        if self.training:
            self.kept = {"size": self.up(x).square().mean()}
            add_loss(self.name, self.kept["size"])
        return super().forward(x)

class Clashing(Keeping):
    name = "loss"
"""
MODEL = ["model.n_embd=16", "model.n_head=2", "model.n_layer=1"]
RUN = ["data=text", "data.path=text.txt", "data.block_size=8", "trainer.max_steps=2", *MODEL]


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    (tmp_path / "own_parts.py").write_text(PARTS)
    (tmp_path / "text.txt").write_text(make_prose(500))
    monkeypatch.syspath_prepend(tmp_path)


def build_first_block(*overrides):
    return build_model(compose_config(*MODEL, *overrides).model, VOCAB, BLOCK).blocks[0]


@pytest.mark.parametrize(
    ("part", "zeroed"),
    [
        ("model.mlp=own_parts.Wrapped", {"attention.out", "mlp.down.0"}),
        ("model.mlp=own_parts.Gated", {"attention.out", "mlp.down"}),
        ("model.block=own_parts.OwnBlock", {"mixer.out", "ffn.2"}),
    ],
)
def test_the_layers_that_write_to_the_stream_start_at_zero(part, zeroed):
    layers = build_first_block(part).named_modules()
    assert {n for n, m in layers if isinstance(m, torch.nn.Linear) and not m.weight.any()} == zeroed


def test_an_edit_in_place_applies_to_the_baselines_weights():
    ours, reference = build_first_block("model.mlp=own_parts.Scaled").mlp, build_first_block().mlp
    assert ours.up.weight.equal(torch.cat([reference.up.weight[:8], 2 * reference.up.weight[8:]]))
    assert not ours.down.weight.any()


def test_an_attention_that_drops_the_rotary_positions_is_refused(gptlab):
    unordered = [*RUN, "model.attention=own_parts.Unordered"]
    assert "Unordered cannot tell the order" in gptlab("train", *unordered, status=2).err
    gptlab("train", *unordered, "model.position=learned")
    gptlab("train", *RUN, "model.attention=own_parts.Rotary")


def test_a_part_may_keep_a_tensor_of_its_last_step(gptlab):
    gptlab("train", *RUN, "model.mlp=own_parts.Keeping", "out=run")
    assert read_result("run")["status"] == "finished"


def test_a_figure_cannot_take_the_name_of_a_built_in_one(gptlab):
    assert "named 'loss'" in gptlab("train", *RUN, "model.mlp=own_parts.Clashing", status=2).err
