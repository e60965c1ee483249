import math
import pickle
import random
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from gptlab.data.corpus import load_scored_text
from gptlab.data.tokenizers import CharTokenizer
from gptlab.data.tokens import encode_scored_text, encode_texts, prepare_dataset
from gptlab.errors import GptlabError

WORDS = ["".join(random.Random(seed).choices("abcé", k=1 + seed % 6)) for seed in range(200)]


def list_items(split):
    return [split.tokens[start:end].tolist() for start, end in pairwise(split.offsets)]


def test_shakespeare_matches_the_reference_values(corpora, data_config):
    data = prepare_dataset(data_config("shakespeare"))
    assert (data.tokenizer.vocab_size, data.tokenizer.decode([0])) == (65, "\n")
    assert (len(data.train.tokens), len(data.validation.tokens)) == (1_003_854, 111_540)
    assert (data.validation.n_targets, data.validation.n_bytes, data.longest) == (
        111_539,
        111_539,
        0,
    )
    assert data.bigram_loss == pytest.approx(2.4819, abs=5e-5)


def test_names_matches_the_reference_values(corpora, data_config):
    data = prepare_dataset(data_config("names"))
    assert (data.tokenizer.vocab_size, data.corpus.documents, data.longest) == (28, 32_033, 16)
    assert (len(list_items(data.train)), len(list_items(data.validation))) == (28_855, 3_178)
    assert list_items(data.train)[0] == [0, 6, 14, 14, 2, 1]
    assert data.validation.n_targets == 22_652
    assert data.bigram_loss == pytest.approx(2.4603, abs=5e-5)


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_items_are_framed_and_counted(tokenizer, save_file, data_config, load_splits, tiny_chunks):
    path = save_file("\n".join(WORDS))
    data = prepare_dataset(data_config("lines", path, tokenizer=tokenizer))
    for split, words in zip((data.train, data.validation), load_splits("lines", path), strict=True):
        expected = [[0, *data.tokenizer.encode(word), 1] for word in words]
        assert list_items(split) == expected
        assert split.n_targets == sum(len(item) - 1 for item in expected)
        assert split.n_bytes == sum(len(word.encode()) + 1 for word in words)
    assert data.longest == max(len(data.tokenizer.encode(word)) for word in WORDS) + 1
    assert (data.bigram_loss is None) == (tokenizer != "char")


def test_the_bigram_loss_is_that_of_counting(save_file, data_config, load_splits):
    path = save_file(" ".join(WORDS) + "!")
    train, validation = load_splits("text", path)
    pairs, starts = Counter(pairwise(train)), Counter(train[:-1])
    losses = [-math.log((pairs[a, b] + 1) / (starts[a] + 6)) for a, b in pairwise(validation)]
    assert prepare_dataset(data_config("text", path)).bigram_loss == pytest.approx(np.mean(losses))


@pytest.mark.parametrize(
    ("size", "dtype"), [(256, "uint8"), (257, "int16"), (32_768, "int16"), (32_769, "int32")]
)
def test_tokens_take_the_narrowest_type_that_holds_them(size, dtype, save_file, data_config):
    data = prepare_dataset(
        data_config("text", save_file("".join(chr(0x20000 + i) for i in range(size))), split="tail")
    )
    assert data.train.tokens.dtype == dtype
    assert [*data.train.tokens, *data.validation.tokens] == list(range(size))


def test_a_dataset_is_pickled_without_its_arrays(save_file, data_config):
    path = save_file("abcdefghij" * 10_000)
    data = prepare_dataset(data_config("text", path, overlap="keep"))
    tokens = data.train.tokens
    sent = pickle.dumps(data)
    path.unlink()
    assert len(sent) < 2_000
    assert np.array_equal(pickle.loads(sent).train.tokens, tokens)
    assert isinstance(tokens, np.memmap) and tokens.flags.writeable


def test_the_cache_is_keyed_by_content(save_file, data_config):
    first = prepare_dataset(data_config("text", save_file("abcdefghijkl\n")))
    assert (
        prepare_dataset(data_config("text", save_file("abcdefghijkl\r\n", "b.txt"))).directory
        == first.directory
    )
    assert prepare_dataset(data_config("text", save_file("bacdefghijkl\n"))).train.tokens[
        :2
    ].tolist() == [2, 1]


def test_a_parent_tokenizer_is_extended_with_new_characters(save_file, data_config):
    parent = CharTokenizer("\nabcd", lines=False)
    assert prepare_dataset(data_config("text", save_file("dc" * 9)), parent).train.tokens[
        :2
    ].tolist() == [4, 3]
    grown = prepare_dataset(data_config("text", save_file("éa!" + "ab" * 9)), parent)
    assert grown.train.tokens[:3].tolist() == [6, 1, 5]
    with pytest.raises(GptlabError, match="no BOS and EOS"):
        prepare_dataset(data_config("lines", save_file("ab\ncd\n")), parent)


def test_a_file_is_scored_whole(save_file, data_config):
    tokenizer = CharTokenizer("\nabé", lines=True)
    path = save_file("id;word\r\n1;é\r\n2;ab\r\n".encode("cp1252"), "words.csv")
    settings = {"column": "word", "encoding": "cp1252"}
    items, text = (
        encode_scored_text(load_scored_text(data_config(name, **settings), path, None), tokenizer)
        for name in ("names", "text")
    )
    assert (list_items(items), items.n_targets, items.n_bytes) == ([[0, 5, 1], [0, 3, 4, 1]], 5, 6)
    assert (text.tokens.tolist(), text.offsets, text.n_bytes) == ([5, 2, 3, 4], None, 3)


@pytest.mark.parametrize(("texts", "lines"), [([], False), (["a"], False), ([" "], True)])
def test_nothing_to_score_is_refused(texts, lines):
    with pytest.raises(GptlabError, match="too short to score"):
        encode_texts(texts, CharTokenizer("a", lines), lines)


def test_preparing_characters_imports_no_heavy_library(data_config):
    script = (
        "import sys; from gptlab.data.tokens import DataConfig, prepare_dataset\n"
        f"prepare_dataset({data_config('pydoc')!r})\n"
        "print(*{'torch', 'pooch', 'pandas', 'tokenizers', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
