"""The settings that a built-in recipe and its config group options imply."""

import functools
from collections.abc import Mapping
from importlib import resources
from typing import Any

import yaml

from gptlab.config.parsing import flatten_config

GROUPS = ("model", "data", "optim")


def find_discarded_groups(recipe: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """Return the groups whose recipe values do not apply, because `options` selects another option.

    Every corpus has the same keys, so a recipe's `data` values always apply.
    """
    return [group for group in ("model", "optim") if options[group] != recipe.get(group)]


@functools.cache
def get_implied_settings(recipe: str | None, *options: str | None) -> dict[str, Any]:
    """Return the flat settings of a command with only `recipe` and an option of each group."""
    values, pinned = _load_preset("config"), _load_preset(f"recipe/{recipe}")
    for group, option in zip(GROUPS, options, strict=True):
        values = values | flatten_config({group: _load_preset(f"{group}/{option}")})
    defaults = [item for item in pinned.get("defaults", ()) if isinstance(item, dict)]
    recipe_options = {k.removeprefix("override /"): v for item in defaults for k, v in item.items()}
    discarded = find_discarded_groups(recipe_options, dict(zip(GROUPS, options, strict=True)))
    pinned = {key: value for key, value in pinned.items() if key.split(".")[0] not in discarded}
    return values | pinned


@functools.cache
def _load_preset(name: str) -> dict[str, Any]:
    """Return a built-in config file under flat keys, or {} for a custom one."""
    file = resources.files("gptlab.conf").joinpath(f"{name}.yaml")
    return flatten_config(yaml.load(file.read_bytes(), yaml.CSafeLoader)) if file.is_file() else {}
