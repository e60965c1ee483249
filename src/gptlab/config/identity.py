"""A run's identity, which decides resuming, directory names and the grouping into arms."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from gptlab.config.parsing import (
    find_section_class,
    flatten_config,
    get_neutral_values,
    get_section_classes,
)
from gptlab.config.schema import Config


def get_identity_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `config` that affect its result, under flat keys."""
    flat: dict[str, Any] = {}
    for name, value in _select_essential_values(Config, config).items():
        if isinstance(value, Mapping) and name != "objective":
            kind = find_section_class(get_section_classes().get(name, ()), value)
            flat |= flatten_config({name: _select_essential_values(kind, value)})
        else:
            flat[name] = value
    if flat.get("data.tokenizer") != "bpe":
        flat.pop("data.vocab_size", None)
    if config.get("callbacks"):  # a callback may act on each validation
        flat["trainer.val_check_interval"] = config["trainer"]["val_check_interval"]
    return flat


def _select_essential_values(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `values` that are neither incidental nor neutral in the schema class `kind`."""
    if kind is None:
        return dict(values)
    neutral = get_neutral_values(kind)
    incidental = {field.name for field in fields(kind) if field.metadata.get("incidental")}
    return {k: v for k, v in values.items() if k not in incidental and v != neutral.get(k, MISSING)}


def compute_digest(value: Any) -> str:
    """Return the SHA-256 of a JSON value, independent of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def find_differing_keys(*mappings: Mapping[str, Any]) -> list[str]:
    """Return the keys, in order, whose value is not the same in all `mappings`."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(m.get(key) != mappings[0].get(key) for m in mappings)]


def format_value(value: Any) -> str:
    """Format `value` in the syntax of a command-line override."""
    if isinstance(value, Mapping):
        if list(value) == ["_target_"]:
            return str(value["_target_"])
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(format_value, value)) + "]"
    return value if isinstance(value, str) else json.dumps(value)
