"""Streams the records of a JSON file: the elements of an array, or concatenated values.

ijson cannot replace this: it rejects NaN, rewrites numbers and turns lone surrogates into "?".
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from gptlab.data.sources.records import MAX_ROW
from gptlab.data.sources.text_files import decode_file
from gptlab.data.sources.unpacking import File
from gptlab.data.text import CHUNK_SIZE
from gptlab.errors import GptlabError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
NEXT_TOKEN = re.compile(r"[^\s\ufeff]|\Z")  # concatenated files keep their BOMs
LOOKAHEAD = 32  # within this many characters of the buffer's end, a value may be truncated
TRANSITIONS = {"top[": "element", "element]": "top", "comma,": "element", "comma]": "top"}


def read_json_records(file: File, split_arrays: bool) -> Iterator[tuple[int, Any]]:
    """Yield each record's line number and value. `split_arrays` streams top-level arrays."""
    chunks = decode_file(file)
    buffer, index, line, state = "", 0, 1, "top"
    while token := NEXT_TOKEN.search(buffer, index):
        line += buffer.count("\n", index, token.start())
        index = end = token.start()
        if split_arrays and state + token[0] in TRANSITIONS:
            state, index = TRANSITIONS[state + token[0]], index + 1
            continue
        problem = "Expecting ',' or ']'" if state == "comma" else None
        try:
            record, end = (None, end) if problem else DECODER.raw_decode(buffer, index)
        except json.JSONDecodeError as error:
            end = len(buffer) if error.msg.startswith("Unterminated") else error.pos
            problem = error.msg.removesuffix(" at")
        except RecursionError:
            problem = "it is nested too deeply"
        if len(buffer) - end < LOOKAHEAD:
            if (length := len(buffer) - index) > MAX_ROW:
                raise GptlabError(
                    f"{file.path}, line {line}, starts a record over the limit of {MAX_ROW:,} "
                    "characters: save its rows as JSON Lines, or as an array at the top level."
                )
            # Doubling the buffer keeps the time for a long record linear.
            if more := "".join(islice(chunks, min(length, MAX_ROW - length) // CHUNK_SIZE + 1)):
                buffer, index = buffer[index:] + more, 0
                continue
        if state == "top" and not token[0]:
            return
        if problem:
            raise GptlabError(
                f"{file.path}, line {line}, is not JSON ({problem}): "
                "correct or remove the record that starts there."
            )
        yield line, record
        line += buffer.count("\n", index, end)
        index, state = end, "top" if state == "top" else "comma"
