"""Reading a GPT-2 checkpoint of `transformers` as a gptlab GPT."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from gptlab.config.identity import find_differing_keys, format_value
from gptlab.config.schema import GPTConfig
from gptlab.data.hub import find_file
from gptlab.data.tokenizers import Tokenizer
from gptlab.errors import GptlabError
from gptlab.huggingface.architectures import ACTIVATIONS, Weights, list_gpt2_layers
from gptlab.huggingface.tokenizer import read_tokenizer
from gptlab.models.gpt import GPT
from gptlab.models.layers import NORM_EPS

GPTLAB_ACTIVATIONS = {theirs: ours for ours, theirs in ACTIVATIONS.items()}
GPTLAB_ACTIVATIONS |= {"gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
SUPPORTED: dict[str, list[Any]] = {
    "activation_function": [*GPTLAB_ACTIVATIONS],
    "layer_norm_epsilon": [NORM_EPS],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
}
# The values that `transformers` uses for keys that config.json omits.
SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_layer": 12, "n_head": 12, "n_embd": 768}
DEFAULTS = {key: values[0] for key, values in SUPPORTED.items()} | SIZES
DEFAULTS |= {"n_inner": None, "tie_word_embeddings": True}


@dataclass(frozen=True)
class Checkpoint:
    config: GPTConfig
    block_size: int
    tokenizer: Tokenizer
    weights: Weights
    file: Path


def load_gpt2(source: str) -> Checkpoint:
    """Load a directory or a Hugging Face repository. The large weights file is fetched last."""
    settings = _read_settings(source)
    config = _make_model_config(settings)
    tokenizer = read_tokenizer(source, settings)
    if tokenizer.vocab_size > settings["vocab_size"]:
        raise GptlabError(
            f"the tokenizer of init_from={source} has {tokenizer.vocab_size:,} tokens, and its "
            f"model only {settings['vocab_size']:,}: restore the tokenizer that trained it."
        )
    file = find_file(source, "model.safetensors")
    if file is None:
        raise GptlabError(
            f"cannot get a model.safetensors from init_from={source}, and pickles and shards are "
            "not read:\ncheck the network, or save the model as one file with `transformers`."
        )
    weights = _read_weights(file, config, tokenizer.vocab_size)
    with torch.device("meta"):
        model = GPT(config, tokenizer.vocab_size, settings["n_positions"])
    if mismatches := find_shape_mismatches(weights, model):
        raise GptlabError(
            f"{file} does not have the sizes that its config.json states "
            f"({mismatches[0]}): restore the files that were saved together."
        )
    return Checkpoint(config, settings["n_positions"], tokenizer, weights, file)


def _read_settings(source: str) -> dict[str, Any]:
    file = find_file(source, "config.json")
    if file is None:
        raise GptlabError(
            f"init_from={source} is not on disk, and no config.json could be fetched from a "
            "Hugging Face repository of that name: check the path, or the name and the network."
        )
    try:
        settings = DEFAULTS | json.loads(file.read_bytes())
    except (ValueError, TypeError):
        raise GptlabError(f"{file} is damaged: restore it.") from None
    if settings.get("model_type") != "gpt2":
        raise GptlabError(
            f"init_from={source} has model_type {format_value(settings.get('model_type'))}, "
            "not gpt2: give a GPT-2 checkpoint or a gptlab run directory."
        )
    for key, values in SUPPORTED.items():
        if settings[key] not in values:
            raise GptlabError(
                f"init_from={source} has {key}={format_value(settings[key])}, which gptlab's GPT "
                "cannot reproduce: give a checkpoint "
                f"with {' or '.join(map(format_value, values))}."
            )
    for key in (*SIZES, "n_inner"):
        if key == "n_inner" and settings[key] is None:
            settings[key] = 4 * settings["n_embd"]
        if type(settings[key]) is not int or settings[key] < 1:
            value = format_value(settings[key])
            raise GptlabError(f"{file} has {key}={value}: it must be a positive integer.")
    if settings["n_embd"] % settings["n_head"]:
        raise GptlabError(f"{file} has an n_head that does not divide its n_embd: restore it.")
    return settings


def _make_model_config(settings: dict[str, Any]) -> GPTConfig:
    activation: Any = GPTLAB_ACTIVATIONS[settings["activation_function"]]
    return GPTConfig(
        name="gpt",
        n_layer=settings["n_layer"],
        n_head=settings["n_head"],
        n_embd=settings["n_embd"],
        mlp_ratio=settings["n_inner"] / settings["n_embd"],
        dropout=0.0,
        attention_dropout=0.0,
        bias=True,
        tie_weights=bool(settings["tie_word_embeddings"]),
        norm="layernorm",
        norm_gain=True,
        final_norm=True,
        activation=activation,
        position="learned",
        qk_norm=False,
        init="gpt2",
        init_std=0.02,
        embedding_std=0.02,
        zero_init=False,
        ngram_rows=(),
        ngram_dropout=0.0,
    )


def _read_weights(file: Path, config: GPTConfig, vocab_size: int) -> Weights:
    """Return the weights under gptlab's names, in float32, without vocabulary padding rows."""
    try:
        theirs = {name.removeprefix("transformer."): w for name, w in load_file(file).items()}
        weights = {
            "token.weight": theirs["wte.weight"][:vocab_size],
            "position.weight": theirs["wpe.weight"],
        }
        if not config.tie_weights:
            weights["head.weight"] = theirs["lm_head.weight"][:vocab_size]
        for ours, layer in list_gpt2_layers(config.n_layer):
            weights[f"{ours}.weight"] = theirs[f"{layer}.weight"].t()
            weights[f"{ours}.bias"] = theirs[f"{layer}.bias"]
    except SafetensorError:
        raise GptlabError(f"{file} is truncated or damaged: fetch or save it again.") from None
    except KeyError as name:
        raise GptlabError(f"{file} lacks {name}: give a whole GPT-2 language model.") from None
    return {name: weight.float() for name, weight in weights.items()}


def find_shape_mismatches(weights: Weights, model: torch.nn.Module) -> list[str]:
    """Return the names that are not in both `weights` and `model` with the same shape."""
    sizes = [{name: w.shape for name, w in each.items()} for each in (weights, model.state_dict())]
    return find_differing_keys(*sizes)
