import hashlib
import random

import pytest

from gptlab.data.corpus import load_corpus
from gptlab.errors import GptlabError


@pytest.mark.parametrize(("size", "held"), [(11, 2), (20, 2), (21, 3), (999, 100)])
def test_a_text_holds_out_its_last_tenth_in_characters(size, held, save_file, load_splits):
    text = "".join(random.Random(size).choices("aé漢𝄞\n", k=size))
    assert load_splits("text", save_file(text), split="tail") == [text[:-held], text[-held:]]


def test_a_long_text_holds_out_no_more_than_the_cap(save_file, load_splits, monkeypatch):
    monkeypatch.setattr("gptlab.data.splitting.MAX_VALIDATION_SIZE", 3)
    assert load_splits("text", save_file("é" * 100 + "end")) == ["é" * 100, "end"]


@pytest.mark.parametrize("count", [3, 19, 500])
def test_lines_hold_out_the_lowest_hashes_with_their_repeats(
    count, save_file, load_splits, tiny_chunks
):
    items = [f"é{number}" for number in range(count)] * 2
    random.Random(0).shuffle(items)
    ranked = sorted(set(items), key=lambda item: hashlib.sha256(item.encode()).hexdigest())
    held = ranked[: max(1, count // 10)]
    assert load_splits("lines", save_file("\n".join(items))) == [
        [item for item in items if item not in held],
        [item for item in items if item in held],
    ]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("text", "", "is empty.* 11 characters"),
        ("text", " \n" * 20, "is empty"),
        ("text", "ten chars.", "at least 11 characters, and has 10"),
        ("lines", "\ufeff\n \n", "is empty.* 2 different lines"),
        ("lines", "same\nsame\n", "at least 2 different lines, not 1"),
    ],
)
def test_a_short_corpus_is_rejected_with_the_minimum_size(
    kind, content, message, save_file, load_splits
):
    with pytest.raises(GptlabError, match=f"corpus.txt .*{message}"):
        load_splits(kind, save_file(content))


def test_each_file_starts_on_a_new_line(save_file, load_splits, data_config, tmp_path):
    for name, content in {"a": "first", "b": "", "c": "\ufeffsecond\n", "d": "third"}.items():
        save_file(content, name)
    assert "".join(load_splits("text", tmp_path)) == "first\nsecond\nthird"
    assert load_corpus(data_config("text", tmp_path)).documents == 3
    assert load_corpus(data_config("lines", tmp_path)).documents == 3


def test_val_path_is_held_out_entirely(save_file, load_splits, tmp_path):
    save_file("a\nb\n", "train.txt")
    val = save_file("c\nd\n", "val.txt")
    assert load_splits("text", tmp_path, val_path=val) == ["a\nb\n", "c\nd\n"]
    assert load_splits("lines", tmp_path, val_path=val) == [["a", "b"], ["c", "d"]]
    with pytest.raises(GptlabError, match="val_path takes every file"):
        load_splits("text", val, val_path=val)


def test_hashes_depend_on_each_split_and_the_data_kind(save_file, data_config):
    def load_test_corpus(kind, train, val):
        return load_corpus(data_config(kind, save_file(train), val_path=save_file(val, "val.txt")))

    first, retrained = load_test_corpus("text", "ab", "cd"), load_test_corpus("text", "ba", "cd")
    others = [
        load_test_corpus("text", "ab", "dc"),
        load_test_corpus("text", "a", "bcd"),
        load_test_corpus("lines", "ab", "cd"),
    ]
    assert len({corpus.hash for corpus in [first, retrained, *others]}) == 5
    assert first.held_out_hash == retrained.held_out_hash
    assert len({corpus.held_out_hash for corpus in [first, *others]}) == 4


@pytest.mark.parametrize("kind", ["text", "lines"])
def test_seen_finds_whole_training_lines_only(kind, save_file, data_config, tiny_chunks):
    train = save_file("emma\nZoë\nthe longest line ends in ava\nlast")
    corpus = load_corpus(data_config(kind, train, val_path=save_file("mia\n", "val.txt")))
    known = {"emma", "Zoe\u0308", "last"}
    assert corpus.find_seen_lines([*known, "em", "ava", "the l", "mia", ""]) == known
    assert corpus.find_seen_lines([]) == set()
