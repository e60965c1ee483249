"""Loads the parent model that `init_from` names: a gptlab run or a GPT-2 checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from gptlab.config.parsing import find_targets, to_primitives
from gptlab.config.schema import Config, CustomModelConfig, DataConfig, GPTConfig, ModelConfig
from gptlab.data.token_cache import compute_file_digest
from gptlab.data.tokenizers import Tokenizer
from gptlab.errors import GptlabError
from gptlab.huggingface.gpt2 import find_shape_mismatches, load_gpt2
from gptlab.inference.resize_embeddings import resize_embeddings
from gptlab.inference.trained import TrainedModel
from gptlab.models.build import build_model
from gptlab.models.checks import locate_user_errors
from gptlab.store.run import find_checkpoint

POSITION_WEIGHT = "position.weight"


@dataclass(frozen=True)
class Parent:
    model: ModelConfig
    block_size: int
    tokenizer: Tokenizer
    weights: dict[str, Tensor]
    hash: str
    """The SHA-256 of the weights file."""
    data: DataConfig | None = None
    """None for a GPT-2 checkpoint."""

    def adapt_weights(
        self, model: nn.Module, vocab_size: int, block_size: int
    ) -> dict[str, Tensor]:
        """Return the weights for `model`. Added tokens keep their initial embedding rows."""
        added = vocab_size - self.tokenizer.vocab_size
        return resize_embeddings(self.truncate_positions(block_size), model.state_dict(), added)

    def truncate_positions(self, block_size: int) -> dict[str, Tensor]:
        """Return the weights, with any position embedding truncated to `block_size` rows."""
        if block_size == self.block_size or POSITION_WEIGHT not in self.weights:
            return self.weights
        return self.weights | {POSITION_WEIGHT: self.weights[POSITION_WEIGHT][:block_size]}


def load_parent(config: Config) -> Parent:
    path = Path(name := str(config.init_from))
    if path.exists() and not (path / "config.json").exists():
        file = find_checkpoint(path)
        trust, accept = config.trust_code, config.accept_code_change
        run = TrainedModel.from_checkpoint(file, trust, "cpu", accept)
        parts = run.config.model, run.block_size, run.tokenizer, run.model.state_dict()
        return Parent(*parts, compute_file_digest(file), run.config.data)
    gpt2 = load_gpt2(name)
    digest = compute_file_digest(gpt2.file)
    return Parent(gpt2.config, gpt2.block_size, gpt2.tokenizer, gpt2.weights, digest)


def inherit_config(config: Config, parent: Parent) -> Config:
    """Return `config` with the parent's architecture and tokenizer, but its own dropout rates."""
    dropouts = {
        key: value
        for key, value in vars(config.model).items()
        if key.endswith("dropout") and hasattr(parent.model, key)
    }
    data = replace(config.data, tokenizer=parent.tokenizer.get_state()["kind"])
    if parent.data is None:
        data = replace(data, tokenizer_name=config.init_from)
    else:
        name, size = parent.data.tokenizer_name, parent.data.vocab_size
        data = replace(data, tokenizer_name=name, vocab_size=size)
        # With data.lines, `auto` fits the longest line, which a custom model may not support.
        keeps_context = not data.lines or isinstance(parent.model, CustomModelConfig)
        if data.block_size == "auto" and keeps_context:
            data = replace(data, block_size=parent.block_size)
    if data.block_size not in ("auto", parent.block_size):
        _check_block_size(parent, int(data.block_size))
    return replace(config, model=replace(parent.model, **dropouts), data=data)


def extend_vocabulary(config: Config, parent: Parent, vocab_size: int) -> Config:
    """Return `config` for a larger vocabulary. Raise if a custom model cannot be resized."""
    model = config.model
    if isinstance(model, GPTConfig) and model.ngram_rows and not model.ngram_vocab:
        model = replace(model, ngram_vocab=parent.tokenizer.vocab_size)  # old n-grams keep rows
    if any(find_targets(to_primitives(model))):
        shape = vocab_size, parent.block_size
        with locate_user_errors():
            parent.adapt_weights(build_model(model, *shape), *shape)
    return replace(config, model=model)


def _check_block_size(parent: Parent, block_size: int) -> None:
    if block_size > parent.block_size and POSITION_WEIGHT in parent.weights:
        raise GptlabError(
            f"data.block_size={block_size} is longer than the context of init_from's model: "
            f"use at most {parent.block_size}."
        )
    if isinstance(parent.model, CustomModelConfig):
        model = build_model(parent.model, parent.tokenizer.vocab_size, block_size)
        if mismatches := find_shape_mismatches(parent.truncate_positions(block_size), model):
            raise GptlabError(
                f"data.block_size={block_size} changes the size of {mismatches[0]} in init_from's "
                f"model: use {parent.block_size}."
            )
