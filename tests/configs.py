"""Configs and models for tests, composed as the command composes them."""

import functools
from dataclasses import replace
from importlib import resources
from pathlib import Path

import torch

from gptlab.config.compose import Composer
from gptlab.models.build import build_model

VOCAB, BLOCK = 11, 8


def list_options(group):
    directory = Path(str(resources.files("gptlab.conf")), group)
    return sorted(path.stem for path in directory.glob("*.yaml"))


@functools.cache
def compose_config(*overrides):
    with Composer().initialize_hydra() as composer:
        return composer.compose_config(overrides)


def make_small_config(name, **changes):
    """A model's config, shrunk."""
    config = compose_config(f"model={name}").model
    sizes = {"n_embd": 8, "n_hidden": 8, "window": 3}
    return replace(config, **{k: v for k, v in sizes.items() if hasattr(config, k)} | changes)


GPT_SWITCHES = [
    {"norm": "layernorm", "bias": True, "norm_gain": True, "position": "learned"},
    {"norm": "none", "position": "none", "activation": "gelu", "final_norm": False},
    {"activation": "swiglu", "tie_weights": True, "qk_norm": True, "norm_gain": True},
    {"activation": "relu", "ngram_rows": (200, 50, 30), "init": "torch"},
]
VARIANTS = [(name, {}) for name in list_options("model")] + [("gpt", s) for s in GPT_SWITCHES]


def make_random_model(name, changes):
    """In float64, with no weight left at zero or one."""
    model = build_model(make_small_config(name, **changes), VOCAB, BLOCK).double().eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    return model


def make_random_tokens(rows=2, length=BLOCK, seed=0):
    return torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))
