from collections import Counter
from itertools import product

import pytest
import torch
from configs import BLOCK, list_options, make_random_model

from gptlab.config.sampling import Sampling
from gptlab.data.tokenizers import CharTokenizer, train_bpe_tokenizer
from gptlab.inference.generation import generate_samples, sample_next_token

TEXT = CharTokenizer("\nabcdefghij", lines=False)
LINES = CharTokenizer("abcdefghi", lines=True)


@pytest.mark.parametrize("name", list_options("model"))
@pytest.mark.parametrize("prompt", ["ab", "abcdefghijabc"])
def test_greedy_text_follows_the_half_window_rule(name, prompt):
    model = make_random_model(name, {})
    tokens = TEXT.encode(prompt).tolist()
    window = tokens[-BLOCK:]
    for _ in range(25):
        window = window[-BLOCK // 2 :] if len(window) > BLOCK else window
        tokens.append(model(torch.tensor([window]))[0, -1].argmax().item())
        window = [*window, tokens[-1]]
    sampling = Sampling(max_tokens=25, temperature=0, num_samples=2)
    assert (
        generate_samples(model, TEXT, BLOCK, False, sampling, prompt) == [TEXT.decode(tokens)] * 2
    )


def test_lines_stop_at_their_end_and_seeds_repeat():
    model = make_random_model("bigram", {})

    def draw_samples(seed):
        sampling = Sampling(num_samples=300, seed=seed, max_tokens=1000)
        return generate_samples(model, LINES, BLOCK, True, sampling, "a")

    assert draw_samples(1) == draw_samples(1) != draw_samples(2)
    assert len(draw_samples(1)) == 300
    assert all(line.startswith("a") and len(line) < 300 for line in draw_samples(1))


def test_a_stop_text_ends_the_work_and_changes_nothing_before_it():
    model = make_random_model("bigram", {})
    whole = generate_samples(
        model, TEXT, BLOCK, False, Sampling(num_samples=3, max_tokens=200), "a"
    )
    endless = Sampling(num_samples=3, max_tokens=10**9, stop="a")
    cut = generate_samples(model, TEXT, BLOCK, False, endless, "a")
    assert cut == [text[: text.index("a", 1)] for text in whole]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"top_k": 99}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_p": 0.8}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_tokens_are_sampled_with_the_expected_probabilities(options, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4)
    drawn = sample_next_token(logits, Sampling(**options), torch.Generator().manual_seed(0))
    shares = (drawn.flatten().bincount(minlength=4) / 20_000).tolist()
    assert shares == pytest.approx([odds / sum(expected) for odds in expected], abs=0.012)
    assert [share == 0 for share in shares] == [odds == 0 for odds in expected]


class TableModel(torch.nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = torch.nn.Parameter(logits)

    def forward(self, tokens):
        return self.logits[tokens]


SUBWORDS = train_bpe_tokenizer(["the lantern the ladder the lantern"] * 9, 300, lines=False)


@pytest.mark.parametrize("prompt", ["the ", "the lan", "the lante", "the lantern", "th"])
def test_a_prompt_may_end_in_a_space_or_inside_a_word(prompt):
    tokens = SUBWORDS.encode("\nthe lantern the").tolist()
    logits = torch.zeros(SUBWORDS.vocab_size, SUBWORDS.vocab_size)
    logits[tokens[:-1], tokens[1:]] = 20

    def generate_text(**options):
        sampling = Sampling(temperature=0, max_tokens=3, **options)
        return generate_samples(TableModel(logits), SUBWORDS, BLOCK, False, sampling, prompt)[0]

    assert generate_text().startswith("the lantern the")
    assert generate_text(heal=False).startswith("the lantern the") == (prompt == "the lantern")


def test_healing_samples_from_the_model_conditioned_on_the_prompt():
    tokenizer = train_bpe_tokenizer(["abc", "bc", "bc", "bd"] * 9, 270, lines=False)
    size = tokenizer.vocab_size
    logits = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    texts, probabilities = [tokenizer.decode([token]) for token in range(size)], logits.softmax(-1)
    prompt = tokenizer.encode("xab").tolist()
    expected = Counter()
    for length, token in product(range(1, len(prompt)), range(size)):
        tokens = [*prompt[:length], token]
        if (text := "".join(texts[each] for each in tokens)).startswith("xab"):
            expected[text] += float(probabilities[tokens[:-1], tokens[1:]].prod())
    assert expected.keys() == {"xab", "xabc", "xabd"}
    sampling = Sampling(max_tokens=0, num_samples=3000)
    samples = generate_samples(TableModel(logits), tokenizer, BLOCK, False, sampling, "xab")
    shares = {text: count / 3000 for text, count in Counter(samples).items()}
    assert shares == pytest.approx({k: v / expected.total() for k, v in expected.items()}, abs=0.03)
