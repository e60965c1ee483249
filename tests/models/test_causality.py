import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from configs import BLOCK, VARIANTS, VOCAB, make_small_config
from torch import nn

from gptlab.errors import GptlabError
from gptlab.models.build import build_model
from gptlab.models.checks import check_causal

TEXT = np.arange(500) ** 2 // 7 % VOCAB


class Mixer(nn.Module):
    """Mixes tokens behind a projection that starts at zero."""

    def __init__(self, mix):
        super().__init__()
        self.mix = mix
        self.token, self.out = nn.Embedding(VOCAB, VOCAB), nn.Linear(VOCAB, VOCAB)
        nn.init.zeros_(self.out.weight)

    def forward(self, tokens):
        x = self.token(tokens)
        return x + self.out(self.mix(x, self.training))


LEAKS = {
    "unmasked attention": lambda x, _: F.scaled_dot_product_attention(x, x, x),
    "one token ahead": lambda x, _: x.roll(-1, 1),
    "a mean over time": lambda x, _: x - x.mean(1, keepdim=True),
    "only in training": lambda x, training: x.flip(1) if training else x,
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_leak_behind_a_zero_projection_is_found_once_randomised(leak):
    model = Mixer(LEAKS[leak])
    check_causal(model, VOCAB, 64, TEXT, randomise=False)
    with pytest.raises(GptlabError, match="looks ahead"):
        check_causal(model, VOCAB, 64, TEXT, randomise=True)
    assert not model.out.weight.any()


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_honest_models_pass_with_dropout_and_leave_the_random_state_alone(name, changes):
    dropout = {"dropout": 0.3} if hasattr(make_small_config(name), "dropout") else {}
    model = build_model(make_small_config(name, **changes, **dropout), VOCAB, BLOCK)
    state = torch.get_rng_state()
    check_causal(model, VOCAB, BLOCK, TEXT, randomise=True)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("ban", [-torch.inf, -1e9])
def test_a_banned_token_does_not_hide_a_leak(ban):
    class Banning(Mixer):
        def forward(self, tokens):
            return super().forward(tokens).index_fill(-1, torch.tensor([0]), ban)

    with pytest.raises(GptlabError, match="looks ahead"):
        check_causal(Banning(LEAKS["unmasked attention"]), VOCAB, BLOCK, TEXT, randomise=True)


def test_logits_of_the_wrong_shape_are_named():
    with pytest.raises(GptlabError, match=r"returned \(21, 8, 5\).*\(21, 8, 11\)"):
        check_causal(nn.Embedding(VOCAB, 5), VOCAB, BLOCK, TEXT, randomise=True)


class Retriever(nn.Module):
    """Predicts the token after another occurrence of the last four: random rows have none."""

    def __init__(self, sees_future):
        super().__init__()
        self.token, self.sees_future = nn.Embedding(500, 500), sees_future

    def forward(self, tokens):
        logits = self.token(tokens)
        for row_index, row in enumerate(tokens.tolist()):
            for end, other in itertools.permutations(range(4, len(row)), 2):
                if row[end - 4 : end] == row[other - 4 : other] and (
                    other < end or self.sees_future
                ):
                    logits[row_index, end - 1, row[other]] += 1
        return logits


def test_a_leak_that_needs_a_repeated_ngram_is_found():
    check_causal(Retriever(sees_future=False), 500, 16, np.arange(500), randomise=True)
    with pytest.raises(GptlabError, match="looks ahead"):
        check_causal(Retriever(sees_future=True), 500, 16, np.arange(500), randomise=True)


@pytest.mark.parametrize(
    "draw_scale",
    [itertools.count(1).__next__, random.random, random.SystemRandom().random],
    ids=["counter", "seeded", "unseeded"],
)
def test_state_and_python_randomness_are_no_leak(draw_scale):
    check_causal(Mixer(lambda x, _: x * draw_scale()), VOCAB, BLOCK, TEXT, randomise=True)


def test_a_counter_does_not_hide_a_leak():
    counter = itertools.count(1)
    with pytest.raises(GptlabError, match="looks ahead"):
        check_causal(Mixer(lambda x, _: x.flip(1) * next(counter)), VOCAB, 8, TEXT, randomise=True)
