"""data=tokens: nanoGPT's .bin files, llm.c's shards and NumPy arrays."""

import io
import json
import struct

import numpy as np
import pytest
from commands import TINY, make_prose, read_result

from gptlab.data.tokens import prepare_dataset
from gptlab.errors import GptlabError

IDS = np.random.default_rng(0).integers(1, 300, 200)


def make_shard(ids, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0")
    return header + ids.astype(dtype).tobytes()


def make_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture
def load_tokens(data_config):
    return lambda path, **settings: prepare_dataset(
        data_config("tokens", path, **{"tokenizer": "none", "split": "tail"} | settings)
    )


FORMATS = {
    "plain.bin": IDS.astype("<u2").tobytes(),
    "gpt2.bin": make_shard(IDS),
    "llama.bin": make_shard(IDS, 20240801, 7, "<u4"),
    "rows.npy": make_npy(IDS.reshape(20, 10)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_ids_with_the_last_tenth_held_out(name, save_file, load_tokens):
    data = load_tokens(save_file(FORMATS[name], name))
    assert data.train.tokens.tolist() == IDS[:180].tolist()
    assert data.validation.tokens.tolist() == IDS[180:].tolist()
    assert isinstance(data.train.tokens, np.memmap)


def test_shards_are_concatenated_in_order_by_split(save_file, load_tokens, tmp_path):
    parts = {"train_2": IDS[:90], "train_10": IDS[90:100], "val_0": IDS[100:150], "test": IDS[150:]}
    for name, ids in parts.items():
        save_file(make_shard(ids), f"web_{name}.bin")
    save_file(b"anything", "meta.pkl")
    data = load_tokens(tmp_path)
    for name, expected in (("train", IDS[:100]), ("held_out", IDS[100:150]), ("test", IDS[150:])):
        assert data.open_split(name).tokens.tolist() == expected.tolist()
    save_file(make_shard(IDS[100:105]), "web_train_11.bin")
    assert load_tokens(tmp_path / "*train*").validation.tokens.tolist() == IDS[94:105].tolist()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", make_shard(IDS)[:-2], "truncated.* 1,422 bytes, and 200 tokens"),
        ("a.bin", IDS.astype("<u2").tobytes()[:-1], "truncated"),
        ("a.bin", b"", "truncated"),
        ("a.bin", IDS.astype("<i4").tobytes(), "wider integers"),
        ("a.npy", make_npy(IDS)[:-8], "truncated"),
        ("a.npy", make_npy(IDS / 2), "float64"),
        ("a.npy", make_npy(np.append(IDS, 300)), "id 300, outside .*data.vocab_size"),
        ("a.npy", make_npy(np.append(IDS, -100)), "id -100"),
        ("a.txt", "1 2 3", "use data=text"),
    ],
    ids=range(9),
)
def test_an_invalid_file_is_refused(name, content, message, save_file, load_tokens):
    with pytest.raises(GptlabError, match=f"{name} .*{message}"):
        load_tokens(save_file(content, name))


def test_the_vocabulary_size_is_required_and_must_match_the_tokenizer(save_file, load_tokens):
    path = save_file(FORMATS["plain.bin"], "a.bin")
    with pytest.raises(GptlabError, match=r"needs data\.vocab_size"):
        load_tokens(path, vocab_size=None)
    with pytest.raises(GptlabError, match="differs from the tokenizer's 256"):
        load_tokens(path, tokenizer="byte")


def test_a_subword_tokenizer_counts_the_bytes_that_text_does(save_file, load_tokens, data_config):
    path = save_file(make_prose(400, ["the", "café", "漢字", "ran", "𝄞"]))
    text = prepare_dataset(data_config("text", path, tokenizer="bpe", vocab_size=265))
    definition = save_file(text.tokenizer.definition, "tokenizer.json")
    ids = save_file(make_npy(text.train.tokens), "a.npy")
    validation = save_file(make_npy(text.validation.tokens), "b.npy")
    settings = {"tokenizer": "pretrained", "tokenizer_name": str(definition), "vocab_size": None}
    assert load_tokens(ids, val_path=validation, **settings).counts == text.counts


def test_tokens_give_the_loss_of_the_text_that_they_encode(gptlab, save_file):
    for seed, name in enumerate(["train", "val"]):
        text = make_prose(400, seed=seed).encode()
        save_file(text, f"text/{name}.txt")
        save_file(np.frombuffer(text, np.uint8).astype("<u2").tobytes(), f"ids/{name}.bin")
    gptlab("train", *TINY[1:], "data=text", "data.path=text", "data.tokenizer=byte", "out=a")
    gptlab("train", *TINY[1:], "data=tokens", "data.path=ids", "data.tokenizer=byte", "out=b")
    gptlab("train", *TINY[1:], "data=tokens", "data.path=ids", "data.vocab_size=256", "out=c")
    text, with_tokenizer, without_tokenizer = map(read_result, "abc")
    assert text["val_loss"] == with_tokenizer["val_loss"] == without_tokenizer["val_loss"]
    assert (with_tokenizer["val_bpb"], without_tokenizer["val_bpb"]) == (text["val_bpb"], None)

    score = json.loads(gptlab("evaluate", "c", "--json").out)
    assert (score["val_loss"], score["val_bpb"]) == (pytest.approx(text["val_loss"]), None)
    flags = "--max-tokens", 5, "--temperature", 0, "--prompt"
    ids = gptlab("sample", "c", *flags, "116 104").out.split()
    assert bytes(map(int, ids)).decode() + "\n" == gptlab("sample", "a", *flags, "th").out
    assert "give token ids" in gptlab("sample", "c", *flags, "th", status=2).err
