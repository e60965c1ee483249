"""The counting n-gram baseline."""

import numpy as np
import pytest
from configs import compose_config

from gptlab.data.kneser_ney import compute_kneser_ney_loss, compute_probabilities
from gptlab.data.tokens import Split, prepare_dataset

VOCAB, BOS, EOS = 6, 5, 4


def make_text_split(tokens):
    return Split(np.array(tokens), None, 0, 0)


def make_lines_split(items):
    tokens = [token for item in items for token in (BOS, *item)]
    return Split(np.array(tokens), np.cumsum([0, *(len(item) + 1 for item in items)]), 0, 0)


@pytest.mark.parametrize("order", [1, 3, 7])
@pytest.mark.parametrize("length", [0, 1, 2, 8])
def test_the_probabilities_sum_to_one_after_any_context(order, length):
    draw = np.random.default_rng(length)
    known = draw.choice(4, 400, p=[0.6, 0.25, 0.1, 0.05]).tolist()
    items = [[*known[at : at + 1 + at % 9], EOS] for at in range(0, 390, 5)]
    for context in (known[:length], draw.choice(4, length).tolist()):
        in_text = [
            compute_probabilities(
                make_text_split(known), make_text_split([0, *context, token]), VOCAB, order
            )[-1]
            for token in range(VOCAB)
        ]
        in_lines = [
            compute_probabilities(
                make_lines_split(items), make_lines_split([[*context, token]]), VOCAB, order
            )[-1]
            for token in range(BOS)
        ]
        assert (sum(in_text), sum(in_lines)) == pytest.approx((1, 1))
        assert min(in_text + in_lines) > 0


@pytest.mark.parametrize(
    ("data", "order", "reference"),
    [
        ("shakespeare", 3, 2.038),
        ("shakespeare", 7, 1.517),
        ("names", 4, 2.080),
        ("names", 6, 2.011),
    ],
)
def test_it_scores_what_another_implementation_does(corpora, data, order, reference):
    dataset = prepare_dataset(compose_config(f"data={data}").data)
    loss = compute_kneser_ney_loss(
        dataset.train, dataset.validation, dataset.tokenizer.vocab_size, order
    )
    assert loss == pytest.approx(reference, abs=0.01)
