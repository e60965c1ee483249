"""Counting documents, and ending each in a token."""

import json

import pytest
from commands import make_prose

from gptlab.data.corpus import load_corpus
from gptlab.data.tokens import prepare_dataset

STORIES = ["Once <upon>\n\n a time.", "Zoë ran.", "The end is near."]
MARKED = "<|endoftext|>\n" + " \n<|endoftext|>\n".join(STORIES) + "<|endoftext|>\n"


def test_marked_stories_are_counted_and_stay_as_written(
    save_file, load_splits, data_config, tiny_chunks
):
    assert load_corpus(data_config("text", save_file(MARKED))).documents == 3
    assert "".join(load_splits("text", save_file(MARKED))) == MARKED


def test_stories_rows_and_files_end_alike(save_file, load_splits, data_config, tiny_chunks):
    files = [save_file(f"{story}\n", f"stories/{n}.txt") for n, story in enumerate(STORIES)]
    for path in (save_file(MARKED), save_file(json.dumps(STORIES), "a.json"), files[0].parent):
        assert "".join(load_splits("text", path, end_of_text=True)) == "\0".join([*STORIES, ""])
        corpus = load_corpus(data_config("text", path, end_of_text=True))
        assert (corpus.documents, corpus.find_seen_lines(["Zoë ran.", "Zoë"])) == (3, {"Zoë ran."})


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_each_document_is_followed_by_one_eos(tokenizer, save_file, data_config):
    path = save_file(MARKED)
    settings = {
        "tokenizer": tokenizer,
        "val_path": save_file(MARKED, "val.txt"),
        "end_of_text": True,
    }
    data = prepare_dataset(data_config("text", path, **settings))
    encode, eos = data.tokenizer.encode, data.tokenizer.eos
    expected = [token for story in STORIES for token in [*encode(story), eos]]
    assert data.validation.tokens.tolist() == expected
    assert data.validation.n_bytes == sum(map(len, (s.encode() for s in STORIES))) + 3 - len(
        data.tokenizer.decode(expected[:1])
    )


def test_a_run_of_short_documents_is_not_both_validation_and_trained_on(save_file, load_splits):
    shared = [make_prose(5, seed=seed).strip() for seed in range(12)]
    others = [make_prose(5, ["cat", "dog", "owl"], seed) for seed in range(40)]
    val = save_file(json.dumps(shared), "val.json")
    train, _ = load_splits(
        "text", save_file(json.dumps(shared + others), "a.json"), val_path=val, end_of_text=True
    )
    assert train.split("\0")[:-1] == others
