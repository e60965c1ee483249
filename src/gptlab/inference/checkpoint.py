"""Checkpoints: tensors and plain values only, so that opening one runs no code."""

import warnings
from pathlib import Path
from typing import Any

import torch

from gptlab.errors import GptlabError
from gptlab.store.files import FORMAT, check_format, open_atomically, translate_write_errors
from gptlab.store.migration import migrate_checkpoint, relocate_paths

REQUIRED = {"config", "tokenizer", "data_hash", "held_out_hash", "progress", "model"}


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    with translate_write_errors(path):
        path.parent.mkdir(exist_ok=True)
    with open_atomically(path) as file:
        try:
            torch.save({"format": FORMAT} | content, file)
        except RuntimeError as error:  # torch wraps the OSError of a full disk
            raise error.__context__ or error from None


def load_checkpoint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # each kind of damage has its own exception
            content = None
    if not isinstance(content, dict) or not content.keys() >= REQUIRED:
        raise GptlabError(
            f"{path} is cut short, damaged or not a gptlab checkpoint: restore it from a copy."
        )
    content = migrate_checkpoint(check_format(content, path))
    return content | {"config": relocate_paths(content["config"], path.absolute().parent.parent)}
