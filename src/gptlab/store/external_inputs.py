"""The values that custom code reads from elsewhere, named `env:VARIABLE` or `file:PATH`."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gptlab.store.fingerprint import find_changed_code


def hash_external_input(name: str) -> str:
    kind, _, location = name.partition(":")
    if kind == "env" and location in os.environ:
        return hashlib.sha256(os.fsencode(os.environ[location])).hexdigest()[:16]
    if kind == "file" and (Path(location).is_file() or not Path(location).exists()):
        with suppress(FileNotFoundError), Path(location).open("rb") as file:  # a snapshot has it
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return "absent"


def find_changed_inputs(code: Mapping[str, str]) -> list[str]:
    """Return the external inputs in a run's `code_files` that no longer match their hashes."""
    names = (name for name in code if name.startswith(("env:", "file:")))
    return find_changed_code(code, {name: hash_external_input(name) for name in names})
