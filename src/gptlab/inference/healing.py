"""Token healing: samples a prompt's last tokens again, constrained to the prompt's text.

"amber jun" is tokenized as no training text is, because "juniper" is one token there. So the
prompt's last tokens are removed, and each step may only emit the next of them, or a token that
starts with all of the remaining text.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gptlab.data.tokenizers import Tokenizer

MAX_HEALED_TOKENS = 16


class Constraint(NamedTuple):
    """One step: a row that emits `token` stays constrained. `bias` is added to its logits."""

    token: int
    bias: Tensor


def find_completions(tokenizer: Tokenizer, prompt: list[int], block_size: int) -> list[list[int]]:
    """Return, for each token to resample, the tokens that cover the rest of `prompt`."""
    tail = prompt[-min(MAX_HEALED_TOKENS, block_size) :]
    completions = [tokenizer.find_extensions(tail[index:]) for index in range(len(tail))]
    while completions and completions[0] in ([], tail[-1:]):
        del completions[0]
    return completions


def compute_constraints(
    model: nn.Module, tokens: Tensor, completions: list[list[int]], block_size: int
) -> list[Constraint]:
    """Return the steps that sample from the model, conditioned on the text of `tokens` (T,)."""
    if not completions:
        return []
    log_probabilities = model(tokens[None, :-1][:, -block_size:])[0].log_softmax(-1)
    constraints, log_mass = [], -math.inf
    for offset in range(1, len(completions) + 1):
        token, bias = int(tokens[-offset]), torch.full_like(log_probabilities[0], -math.inf)
        bias[token] = log_mass  # the probability that the later steps also match the text
        bias[completions[-offset]] = 0
        log_mass = float((log_probabilities[-offset] + bias).logsumexp(0))
        constraints.append(Constraint(token, bias))
    return constraints[::-1]
