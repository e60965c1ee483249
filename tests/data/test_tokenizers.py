import json
import pickle
import unicodedata

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from gptlab.data.tokenizers import (
    ByteTokenizer,
    CharTokenizer,
    load_pretrained_tokenizer,
    restore_tokenizer,
    train_bpe_tokenizer,
)
from gptlab.data.tokens import encode_texts, prepare_dataset
from gptlab.errors import GptlabError

ALPHABET = "\n <>abefnotx|é漢𝄞"
SAMPLE = "the théâtre 漢字 of the absent, often 𝄞 bent\n" * 20
CODES = st.integers(1, 12) | st.integers(14, 127) | st.integers(128, 0xD7FF)
ANY_TEXT = st.lists((CODES | st.integers(0xE000, 0x10FFFF)).map(chr)).map("".join)


@pytest.fixture(scope="module")
def gpt2_like(tmp_path_factory):
    """A directory with a tokenizer.json that truncates and pads, as published ones may."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([SAMPLE], 280, show_progress=False)
    backend.add_special_tokens(["<|endoftext|>"])
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    directory = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(directory / "tokenizer.json"))
    return directory


@pytest.fixture(scope="module", params=["char", "byte", "bpe", "pretrained"])
def tokenizer(request, gpt2_like):
    return {
        "char": lambda: CharTokenizer(ALPHABET, lines=True),
        "byte": lambda: ByteTokenizer(lines=True),
        "bpe": lambda: train_bpe_tokenizer([SAMPLE], 280, lines=True),
        "pretrained": lambda: load_pretrained_tokenizer(gpt2_like),
    }[request.param]()


@given(data=st.data())
def test_text_in_the_alphabet_round_trips(tokenizer, data):
    text = data.draw(st.text(ALPHABET) if isinstance(tokenizer, CharTokenizer) else ANY_TEXT)
    ids = tokenizer.encode(text)
    assert all(0 <= token < tokenizer.vocab_size for token in ids)
    assert tokenizer.decode([tokenizer.bos, *ids, tokenizer.eos]) == unicodedata.normalize(
        "NFC", text
    )


def test_a_prompt_is_normalised_like_a_corpus(tokenizer):
    assert tokenizer.encode("e\u0301\r\na\r").tolist() == tokenizer.encode("é\na\n").tolist()


def test_a_tokenizer_survives_json_and_pickle(tokenizer):
    stored = restore_tokenizer(json.loads(json.dumps(tokenizer.get_state())))
    for copy in (stored, pickle.loads(pickle.dumps(tokenizer))):
        assert (copy.hash, copy.bos, copy.eos) == (tokenizer.hash, tokenizer.bos, tokenizer.eos)
        assert copy.encode("often 漢").tolist() == tokenizer.encode("often 漢").tolist()


@pytest.mark.parametrize("text", ["often bent", "é a", "漢 a", "𝄞𝄞 a", " a"])
def test_bytes_are_those_of_the_scored_tokens(tokenizer, text):
    split = encode_texts([text], tokenizer, lines=False)
    kind = tokenizer.get_state()["kind"]
    if kind == "char":
        expected = len(text[1:].encode())
    elif kind == "byte":
        expected = len(text.encode()) - 1
    else:  # a byte-level vocabulary spells each byte as one letter
        backend = tokenizers.Tokenizer.from_str(tokenizer.get_state()["definition"])
        expected = len("".join(backend.encode(text).tokens[1:]))
    assert (split.n_targets, split.n_bytes) == (len(split.tokens) - 1, expected)
    assert encode_texts([text, "a"], tokenizer, lines=True).n_bytes == len(
        f"{text.strip()}\na\n".encode()
    )


def test_missing_characters_are_named():
    with pytest.raises(GptlabError, match=r"lacks '\\t', 'c', '𝄞':"):
        CharTokenizer("abd", lines=False).encode("a𝄞c\tb")


def test_the_spelling_of_a_special_token_stays_text(gpt2_like):
    pretrained, bpe = (
        load_pretrained_tokenizer(gpt2_like),
        train_bpe_tokenizer(["<|eos|>"] * 9, 300, True),
    )
    assert pretrained.bos == pretrained.eos == pretrained.vocab_size - 1
    assert pretrained.eos not in pretrained.encode("a<|endoftext|>b")
    assert bpe.eos not in bpe.encode("a<|eos|>b")


def test_bpe_is_trained_on_the_training_split_only(save_file, data_config):
    train, val = save_file(SAMPLE), save_file("zzzzzzzz " * 500, "val.txt")
    bpe = prepare_dataset(data_config("text", train, val_path=val, tokenizer="bpe", vocab_size=270))
    assert bpe.tokenizer.vocab_size == 270
    assert len(bpe.tokenizer.encode("zzzzzzzz")) == 8
    assert len(bpe.tokenizer.encode(" the")) < 4


def test_cutting_a_text_into_chunks_changes_no_subword(save_file, data_config, monkeypatch):
    monkeypatch.setattr("gptlab.data.text.CHUNK_SIZE", 50)
    text = SAMPLE.replace("\n", "  \n\n")
    dataset = prepare_dataset(
        data_config("text", save_file(text), val_path=save_file(SAMPLE, "v"), tokenizer="bpe")
    )
    assert dataset.train.tokens.tolist() == dataset.tokenizer.encode(text).tolist()


@pytest.mark.parametrize(("size", "message"), [(257, "at least 258"), (10**9, "limit of 300,000")])
def test_a_vocabulary_out_of_range_is_refused(size, message):
    with pytest.raises(GptlabError, match=f"data.vocab_size={size} .*{message}"):
        train_bpe_tokenizer([SAMPLE], size, lines=True)


def test_a_tokenizer_that_loses_text_is_refused(save_file, data_config, tmp_path):
    backend = tokenizers.ByteLevelBPETokenizer(lowercase=True)
    backend.train_from_iterator([SAMPLE], 260, show_progress=False)
    backend.save(name := str(tmp_path / "uncased.json"))
    config = data_config(
        "text", save_file("An Apple" * 9), tokenizer="pretrained", tokenizer_name=name
    )
    with pytest.raises(GptlabError, match=r"lacks 'A'.*bits per byte"):
        prepare_dataset(config)


def test_a_sentencepiece_tokenizer_with_byte_fallback_is_counted(tmp_path):
    pieces = ["</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.add_special_tokens(["</s>"])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.save(str(tmp_path / "tokenizer.json"))
    llama_like = load_pretrained_tokenizer(tmp_path)
    assert llama_like.eos == 0
    assert [encode_texts([text], llama_like, False).n_bytes for text in ("漢 a", " a a")] == [4, 2]


def test_a_directory_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(GptlabError, match=r"data\.tokenizer_name=.* has no tokenizer\.json"):
        load_pretrained_tokenizer(tmp_path)


@pytest.mark.slow
def test_gpt2s_tokenizer_loads_by_name():
    gpt2 = load_pretrained_tokenizer("distilbert/distilgpt2")
    assert (gpt2.vocab_size, gpt2.bos, gpt2.eos) == (50257, 50256, 50256)
    assert gpt2.encode("Hello world").tolist() == [15496, 995]


def test_bpe_keeps_combining_marks_inside_words(save_file, data_config):
    path = save_file("किताब पानी दुनिया " * 50)

    def count_tokens(**settings):
        config = data_config("text", path, tokenizer="bpe", overlap="keep", **settings)
        return len(prepare_dataset(config).tokenizer.encode(" किताब पानी"))

    assert (count_tokens(), count_tokens(reader="legacy")) == (2, 9)
