"""Expansion of a command line and an experiment file into a sweep's arms and seeds."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser

from gptlab.config.command_line import (
    TEXT_KEYS,
    get_override_key,
    get_override_section,
    quote_value,
)
from gptlab.config.compose import translate_hydra_errors
from gptlab.config.experiment import Experiment
from gptlab.config.identity import format_value
from gptlab.errors import GptlabError

MAX_JOBS = 10_000
_UNSWEEPABLE = ("out", "logger", "experiment", "debug", "hydra", "accept_code_change", "trust_code")

Choices = dict[str, list[str]]
"""For each key, the overrides to choose from; a key with more than one is swept."""


@dataclass(frozen=True)
class Arm:
    name: str | None
    overrides: list[str]
    swept: list[str]
    """The keys that a grid varies."""


def expand_arms(overrides: Sequence[str], experiment: Experiment) -> tuple[list[Arm], list[str]]:
    """Return the arms in their listed order, and the seed overrides.

    Precedence: an arm's settings, then the command line, then the experiment's settings and grid.
    """
    typed = _parse_command_choices(overrides)
    shared = _make_file_choices(experiment.settings | {"grid": experiment.grid})
    shared = {key: options for key, options in shared.items() if key not in typed} | typed
    seeds = shared.pop("seed", [])
    arm_choices: dict[str | None, Choices] = {
        name: _make_file_choices(arm or {}) for name, arm in experiment.arms.items()
    } or {None: {}}
    for key in typed:
        if all(key in choices for choices in arm_choices.values()):
            raise GptlabError(f"every arm of the experiment sets {key}: change it in its file.")
    if any("seed" in choices for choices in arm_choices.values()):
        raise GptlabError("arms are compared seed by seed: set seed in the experiment's grid.")

    grids = {name: shared | choices for name, choices in arm_choices.items()}
    count = sum(math.prod(map(len, grid.values())) for grid in grids.values()) * max(1, len(seeds))
    if count > MAX_JOBS:
        raise GptlabError(f"the sweep exceeds the limit of {MAX_JOBS:,} jobs: split it.")
    arms = []
    for name, grid in grids.items():
        axes = [key for key, options in grid.items() if len(options) > 1]
        for key in axes:
            if get_override_section(key) in _UNSWEEPABLE:
                raise GptlabError(f"{key} applies to the whole sweep: give it one value.")
        arms += [Arm(name, list(chosen), axes) for chosen in itertools.product(*grid.values())]
    return arms, seeds


def _parse_command_choices(overrides: Sequence[str]) -> Choices:
    choices = {}
    with translate_hydra_errors():
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        for override in parser.parse_overrides(list(overrides)):
            line, key = str(override.input_line), override.get_key_element()
            options = [line]
            if override.is_sweep_override() and not override.is_interval_sweep():
                values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
                options = [f"{key}={value}" for value in values]
            if not options:
                raise GptlabError(f"{line} has no values: give it at least one.")
            choices[get_override_key(line)] = options
    return choices


def _make_file_choices(settings: Mapping[str, Any]) -> Choices:
    """Return the choices for an experiment file's `settings`, whose `grid` key lists values."""
    lists = {k: [v] for k, v in settings.items() if k != "grid"} | settings.get("grid", {})
    return {get_override_key(k): [_format_override(k, v) for v in lists[k]] for k in lists}


def _format_override(key: str, value: Any) -> str:
    text = key in TEXT_KEYS and isinstance(value, str)
    return f"{key}={quote_value(value) if text else format_value(value)}"
