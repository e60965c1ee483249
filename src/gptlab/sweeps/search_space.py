"""The axes that `compare` tunes, and an arm's config at a point on them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from gptlab.analysis.axes import LEARNING_RATE_KEY, Axis
from gptlab.config.command_line import get_override_key
from gptlab.config.compose import to_config, translate_hydra_errors
from gptlab.config.parsing import to_primitives
from gptlab.errors import GptlabError
from gptlab.execution.job import plan_job
from gptlab.sweeps.arms import Arm
from gptlab.sweeps.plan import PlannedArm

MAX_INTERVALS = 4
_TUNABLE = ("optim.", "model.", "callbacks.", "trainer.gradient_clip_val")
_SIZES = ("model.n_", "model.window", "model.mlp_ratio")


def extract_intervals(arms: Sequence[Arm], pinned: bool) -> tuple[list[Arm], list[Axis]]:
    """Return `arms` without their `interval(...)` overrides, and the axes, learning rate first."""
    found = [[o for o in arm.overrides if _is_interval(o)] for arm in arms]
    if any(set(intervals) != set(found[0]) for intervals in found):
        raise GptlabError("every arm is tuned alike: move interval(...) to the shared settings.")
    axes = sorted(map(_parse_axis, found[0]), key=lambda axis: axis.key != LEARNING_RATE_KEY)
    if not pinned and LEARNING_RATE_KEY not in [axis.key for axis in axes]:
        axes.insert(0, Axis(LEARNING_RATE_KEY))
    if sum(axis.key != LEARNING_RATE_KEY for axis in axes) > MAX_INTERVALS:
        raise GptlabError(f"at most {MAX_INTERVALS} keys are tuned beside the rate: fix the rest.")
    # Each starts as one end of its interval, so that the usual checks see its key.
    ends = {o: f"{o.partition('=')[0]}={_parse_axis(o).high:g}" for o in found[0]}
    return [replace(arm, overrides=[ends.get(o, o) for o in arm.overrides]) for arm in arms], axes


def infer_axis_types(arms: Sequence[PlannedArm], axes: Sequence[Axis]) -> list[Axis]:
    """Return `axes` with `integer` set from the schema, and validate their lower bounds."""
    axes = [
        replace(axis, integer=axis.integer or _is_integer_setting(arms[0], axis.key))
        for axis in axes
    ]
    for arm in arms if axes else ():
        to_config(_merge_settings(arm, {a.key: a.low for a in axes if a.low is not None}))
    return axes


def get_starting_point(arm: PlannedArm, axes: Sequence[Axis]) -> tuple[float, ...]:
    """Return the configured learning rate, and the midpoint of each interval."""
    config = arm.job.config
    return tuple(config.optim.lr if a.low is None else a.to_value(sum(a.bounds) / 2) for a in axes)


def apply_point(arm: PlannedArm, axes: Sequence[Axis], point: Sequence[float]) -> PlannedArm:
    tuned = {axis.key: value for axis, value in zip(axes, point, strict=True)}
    return replace(apply_settings(arm, tuned), axes=arm.axes | tuned)


def apply_settings(arm: PlannedArm, settings: dict[str, Any]) -> PlannedArm:
    """Return `arm` with `settings` applied. They must not change the model's size."""
    values = _merge_settings(arm, settings)
    job = plan_job(to_config(values), arm.job.command, checked=arm.job)
    strided = arm.job.config.trainer.strided_score
    return replace(arm, values=values, job=job.replace_trainer(strided_score=strided))


def _is_interval(override: str) -> bool:
    value = override.partition("=")[2]
    return "interval(" in value and value[0] not in "'\""


def _parse_axis(override: str) -> Axis:
    with translate_hydra_errors():
        sweep: Any = OverridesParser.create().parse_override(override).value()
    key = get_override_key(override)
    low, high = getattr(sweep, "start", 0), getattr(sweep, "end", 0)
    if not low < high:
        raise GptlabError(f"{override} is not a range: write interval(LOW,HIGH).")
    if not key.startswith(_TUNABLE) or key.startswith(_SIZES):
        raise GptlabError(f"{key} changes the size or the task, so it is not tuned: list values.")
    log = "log" in sweep.tags or key == LEARNING_RATE_KEY or 0 < low <= high / 10
    if log and low <= 0:
        raise GptlabError(f"{override} is searched on a log scale: start it above 0.")
    return Axis(key, low, high, log, integer=isinstance(low, int))


def _is_integer_setting(arm: PlannedArm, key: str) -> bool:
    settings = to_primitives(arm.job.config)
    built_in = "_target_" not in settings[key.split(".")[0]] or key == "optim.warmup_steps"
    value = OmegaConf.select(OmegaConf.create(settings), key)
    return built_in and key.count(".") == 1 and type(value) is int


def _merge_settings(arm: PlannedArm, tuned: dict[str, Any]) -> dict[str, Any]:
    values = copy.deepcopy(arm.values)
    for key, value in tuned.items():
        *sections, name = key.split(".")
        node = values
        for section in sections:
            node = node[section]
        node[name] = value
    return values
