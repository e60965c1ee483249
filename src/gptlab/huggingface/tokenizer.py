"""Converting tokenizers to and from the files that `transformers` reads."""

import json
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from gptlab.data import subwords
from gptlab.data.hub import find_file
from gptlab.data.tokenizers import CharTokenizer, SubwordTokenizer, Tokenizer, restore_tokenizer
from gptlab.errors import GptlabError

GPTLAB_STATE_KEY = "gptlab_tokenizer"  # in config.json, to restore a character or byte tokenizer


def read_tokenizer(source: str, settings: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer of the checkpoint `source`, whose config.json contains `settings`."""
    if GPTLAB_STATE_KEY in settings:
        return restore_tokenizer(settings[GPTLAB_STATE_KEY])
    file = find_file(source, "tokenizer.json")
    backend = subwords.load_pretrained(str(file)) if file else _load_from_merges(source)
    # A config often keeps GPT-2's own ids beside another vocabulary, where they are not special.
    special = [i for i, token in backend.get_added_tokens_decoder().items() if token.special]
    stated = (settings.get("bos_token_id"), settings.get("eos_token_id"))
    bos, eos = (i if i in special else subwords.find_end_of_text(backend) for i in stated)
    return SubwordTokenizer.from_backend("pretrained", backend, bos, eos)


def make_model_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the keys of config.json that describe `tokenizer`."""
    is_subword = isinstance(tokenizer, SubwordTokenizer)
    state = {} if is_subword else {GPTLAB_STATE_KEY: tokenizer.get_state()}
    ids = {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
    return {"vocab_size": tokenizer.vocab_size} | ids | state


def make_tokenizer_files(tokenizer: Tokenizer, lines: bool, block_size: int) -> dict[str, Any]:
    """Return JSON content by file name. It normalises like a corpus, and adds BOS for `lines`."""
    backend = _make_backend(tokenizer)
    steps = [normalizers.Replace(Regex("\r\n?"), "\n"), normalizers.NFC(), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    ids = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    markers = {role: backend.id_to_token(i) for role, i in ids.items() if i is not None}
    opening = [(markers["bos_token"], tokenizer.bos)] if lines else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*(token for token, _ in opening), "$A"], special_tokens=opening
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,  # "<|endoftext|>" in a text is text
        "clean_up_tokenization_spaces": False,
    }
    definition = json.loads(backend.to_str())
    return {"tokenizer.json": definition, "tokenizer_config.json": settings | markers}


def _make_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, SubwordTokenizer):
        return tokenizers.Tokenizer.from_str(tokenizer.definition)
    markers = [] if tokenizer.bos is None else ["<|bos|>", "<|eos|>"]
    if isinstance(tokenizer, CharTokenizer):
        # WordLevel fails on a character that it lacks, where BPE would silently drop it.
        vocabulary = _make_vocabulary([*markers, *tokenizer.characters])
        backend = tokenizers.Tokenizer(models.WordLevel(vocabulary))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
    else:
        vocabulary = _make_vocabulary([*markers, *_list_byte_letters()])
        backend = subwords.make_byte_level_tokenizer(models.BPE(vocabulary, []))
    backend.add_special_tokens(markers)
    return backend


def _load_from_merges(source: str) -> tokenizers.Tokenizer:
    """Load the vocab.json and merges.txt in which older checkpoints store the tokenizer."""
    files = [str(find_file(source, name) or "") for name in ("vocab.json", "merges.txt")]
    try:
        backend = subwords.make_byte_level_tokenizer(models.BPE.from_file(*files))
    except Exception:  # the library raises nothing more specific
        raise GptlabError(
            f"init_from={source} has no tokenizer.json, nor a readable vocab.json and merges.txt: "
            "save its tokenizer beside the model."
        ) from None
    if (end := subwords.find_end_of_text(backend)) is not None:
        backend.add_special_tokens([backend.id_to_token(end)])
    return backend


def _list_byte_letters() -> list[str]:
    """Return GPT-2's character for each byte: itself if printable, or else one from U+0100."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    substitutes = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]


def _make_vocabulary(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}
