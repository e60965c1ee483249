"""Reads pre-tokenized files: nanoGPT's .bin, llm.c's shards and NumPy's .npy."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gptlab.config.identity import compute_digest
from gptlab.config.schema import DataConfig
from gptlab.data import splitting
from gptlab.data.corpus import TRAIN, VALIDATION, Corpus, compute_files_key, find_corpus_files
from gptlab.data.encoding import Counts, choose_token_dtype
from gptlab.data.sources.selection import (
    describe_selection,
    find_named_splits,
    group_files,
    select_splits,
)
from gptlab.data.sources.unpacking import File, open_file
from gptlab.data.token_cache import compute_file_digest, get_or_build_entry
from gptlab.data.tokenizers import Tokenizer
from gptlab.errors import GptlabError

TEST = "test"
SHARD_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the magic number of llm.c's header
SHARD_HEADER_BYTES = 1024  # int32 values: the magic number, a version, the token count, padding
CHUNK_TOKENS = 2**20


def prepare_token_files(
    config: DataConfig, tokenizer: Tokenizer
) -> tuple[Corpus, dict[str, Counts]]:
    """Validate the files of `config` and concatenate each split, unless the cache has them."""
    paths = find_corpus_files(config)
    key = [list(map(compute_files_key, paths)), tokenizer.hash]
    build = functools.partial(_build_splits, config, tokenizer, *paths)
    directory, (metadata, counts) = get_or_build_entry("token-files", key, build)
    return Corpus(directory, lines=False, **metadata), counts


def _build_splits(
    config: DataConfig,
    tokenizer: Tokenizer,
    paths: list[Path],
    val_paths: list[Path],
    directory: Path,
) -> list[dict[str, Any]]:
    source = f"data.path={config.path}"
    selection = select_splits(functools.partial(_select_files, config), paths, val_paths, source)
    arrays = {
        name: [(file.path, _map_tokens(file.path, tokenizer)) for file in selection.get(split, [])]
        for name, split in ((TRAIN, "train"), (VALIDATION, "validation"), (TEST, "test"))
    }
    if not arrays[VALIDATION]:  # the end of the training tokens, as with data.split=tail
        total = sum(len(array) for _, array in arrays[TRAIN])
        start = total - splitting.compute_validation_size(total, source, "tokens")
        for index, (path, array) in enumerate(arrays[TRAIN]):
            arrays[TRAIN][index] = path, array[: max(0, start)]
            arrays[VALIDATION].append((path, array[max(0, start) :]))
            start -= len(array)
    counts = {
        name: _write_split(parts, tokenizer, directory / name)
        for name, parts in arrays.items()
        if parts
    }
    validation_hash = compute_digest(["tokens", compute_file_digest(directory / VALIDATION)])
    metadata = {
        "hash": compute_digest([compute_file_digest(directory / TRAIN), validation_hash]),
        "held_out_hash": validation_hash,
        "documents": len(selection["train"] + selection.get("validation", [])),
        "notes": describe_selection(selection, ["train", "validation"]),
    }
    return [metadata, counts]


def _select_files(config: DataConfig, paths: list[Path]) -> dict[str, list[File]]:
    files = [open_file(path, config) for path in paths]
    others = {file: "not token ids" for file in files if file.path.suffix not in (".bin", ".npy")}
    if len(others) == len(files):
        raise GptlabError(f"{paths[0]} is not a .bin or .npy file: for text, use data=text.")
    return group_files(files, others | find_named_splits([f for f in files if f not in others]))


def _map_tokens(path: Path, tokenizer: Tokenizer) -> np.ndarray:
    if path.suffix == ".npy":
        try:
            array = np.load(path, mmap_mode="r")
        except (ValueError, EOFError):
            raise GptlabError(
                f"{path} is truncated or not a NumPy array: fetch it again or, if it has no "
                "header, rename it to .bin."
            ) from None
        if array.dtype.kind not in "iu":
            raise GptlabError(f"{path} has values of type {array.dtype}: token ids are integers.")
        return array.reshape(-1)
    size, header = path.stat().st_size, np.fromfile(path, "<i4", 3).tolist()
    if len(header) == 3 and header[0] in SHARD_DTYPES:
        dtype, offset, count = np.dtype(SHARD_DTYPES[header[0]]), SHARD_HEADER_BYTES, header[2]
    else:
        dtype, offset = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4"), 0
        count = max(1, -(-size // dtype.itemsize))
    if size != (expected := offset + count * dtype.itemsize):
        raise GptlabError(
            f"{path} is truncated or damaged: it has {size:,} bytes, and {count:,} tokens of "
            f"{dtype} need {expected:,}. Fetch or write it again."
        )
    array = np.memmap(path, dtype, "r", offset, count)
    if not offset and count > 100 and not array[1:10_000:2].any():
        raise GptlabError(
            f"{path} seems to have wider integers than {dtype}, since every second one is 0: "
            "save it as .npy, which records the type."
        )
    return array


def _write_split(
    parts: list[tuple[Path, np.ndarray]], tokenizer: Tokenizer, output: Path
) -> Counts:
    frequencies, first_token = np.zeros(tokenizer.vocab_size, np.int64), None
    with output.open("wb") as file:
        for chunk in _read_valid_chunks(parts, tokenizer.vocab_size):
            first_token = chunk[0] if first_token is None else first_token
            frequencies += np.bincount(chunk, minlength=tokenizer.vocab_size)
            file.write(chunk.astype(choose_token_dtype(tokenizer)).data)
    if frequencies.sum() < 2:
        raise GptlabError(f"{parts[0][0]} is too short: each split needs at least 2 tokens.")
    frequencies[first_token] -= 1  # it is no target
    tokens = np.flatnonzero(frequencies).tolist() if tokenizer.has_text else []
    byte_count = sum(int(frequencies[t]) * _get_byte_length(t, tokenizer) for t in tokens)
    return Counts(n_targets=int(frequencies.sum()), n_bytes=byte_count, longest=0)


def _read_valid_chunks(parts: list[tuple[Path, np.ndarray]], size: int) -> Iterator[np.ndarray]:
    for path, array in parts:
        for start in range(0, len(array), CHUNK_TOKENS):
            chunk = array[start : start + CHUNK_TOKENS].astype(np.int64)
            if chunk.min() < 0 or chunk.max() >= size:
                token = array.min() if chunk.min() < 0 else array.max()
                raise GptlabError(
                    f"{path} has the token id {token}, outside the vocabulary of {size:,}: "
                    "set data.vocab_size, or the tokenizer, to the one that wrote the file."
                )
            yield chunk


def _get_byte_length(token: int, tokenizer: Tokenizer) -> int:
    """Return the UTF-8 size of `token` inside a text. A special token counts as one byte."""
    # SentencePiece drops the leading space of a text's first token, so decode a second one.
    once, twice = tokenizer.decode([token]), tokenizer.decode([token, token])
    if "\ufffd" in once:
        return tokenizer.get_byte_length(token)
    return max(1, len(twice.encode()) - len(once.encode()))
