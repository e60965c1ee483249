"""Counted FLOPs against the formulas: two for a multiply-add, and three passes' worth."""

import pytest
import torch
from configs import compose_config

from gptlab.models.build import build_model
from gptlab.models.flops import count_flops_per_token

VOCAB = 65


@pytest.mark.parametrize(("width", "layers", "context"), [(16, 1, 256), (64, 3, 32)])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_gpt_takes_what_the_formula_says_with_its_attention(width, layers, context, device):
    config = compose_config(f"model.n_embd={width}", f"model.n_layer={layers}").model
    model = build_model(config, VOCAB, context).to(device)
    weights = 12 * layers * width**2 + width * VOCAB
    formula = 6 * weights + 12 * layers * width * context  # PaLM's
    assert count_flops_per_token(model, VOCAB, context) == pytest.approx(formula, rel=0.05)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCAB, 8)
        self.lstm, self.dropout = torch.nn.LSTM(8, 32, batch_first=True), torch.nn.Dropout()

    def forward(self, tokens):
        return self.dropout(self.lstm(self.embedding(tokens))[0])


def test_an_own_model_is_counted_and_draws_no_random_numbers():
    model = Recurrent()
    state = torch.get_rng_state()
    assert count_flops_per_token(model, VOCAB, 64) == pytest.approx(6 * 4 * 32 * (8 + 32), rel=0.05)
    assert torch.get_rng_state().equal(state)
