"""Adapts trained weights to a vocabulary with appended tokens."""

from torch import Tensor

from gptlab.errors import GptlabError


def resize_embeddings(
    weights: dict[str, Tensor], fresh: dict[str, Tensor], added: int
) -> dict[str, Tensor]:
    """Return `weights` with rows from the `fresh` weights for the `added` tokens."""
    result = dict(weights)
    for name, old in weights.items():
        if not added or name not in fresh or fresh[name].shape == old.shape:
            continue
        growth = {new - size for new, size in zip(fresh[name].shape, old.shape, strict=True)}
        if growth - {0, added}:
            raise GptlabError(
                f"the text has characters that init_from's model lacks, and its {name} cannot gain "
                "a row for each: leave them out, or train that model with data.tokenizer=byte."
            )
        result[name] = fresh[name].clone()
        result[name][tuple(map(slice, old.shape))] = old
    return result
