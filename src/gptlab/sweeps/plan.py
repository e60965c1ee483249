"""Planning of one job for each arm of a sweep."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gptlab.config.command_line import PATH_KEYS, get_override_key
from gptlab.config.compose import Composer, to_config
from gptlab.config.identity import compute_digest, format_value
from gptlab.config.parsing import flatten_config, parse_value, to_primitives
from gptlab.config.rules import reject_unused_overrides
from gptlab.config.schema import Natural
from gptlab.errors import GptlabError
from gptlab.execution.job import Job, plan_job
from gptlab.store.sweep import Entry
from gptlab.sweeps.arms import Arm


@dataclass(frozen=True)
class PlannedArm:
    """An arm's job, without its seed and directory."""

    name: str | None
    axes: dict[str, Any]
    job: Job
    values: dict[str, Any]
    """Its settings, with unresolved interpolations."""

    @property
    def label(self) -> str:
        return self.format_label()

    def format_label(self, without: Collection[str] = ()) -> str:
        return Entry(folder="", name=self.name, axes=self.axes, seed=0).format_arm_label(without)

    def make_entry(self, seed: int) -> Entry:
        """Return the entry for `seed`, in a directory named after its axes and identity."""
        words = [f"{key.split('.')[-1]}-{format_value(v)[-40:]}" for key, v in self.axes.items()]
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", "_".join([self.name or "", *words]))[:120]
        identity = self.job.replace_config(seed=seed).compute_identity()
        digest = compute_digest([identity, self.name, self.axes])[:8]
        directory = f"{name}_seed-{str(seed)[:20]}_{digest}".lstrip("._-")
        return Entry(folder=directory, name=self.name, axes=self.axes, seed=seed)


def plan_arms(
    composer: Composer, arms: Sequence[Arm], earlier_axes: Sequence[str], command: str
) -> list[PlannedArm]:
    """Validate every config before any data is read. Duplicate arms are planned once."""
    values = [_compose_values(composer, arm) for arm in arms]
    configs = list(map(to_config, values))
    reject_unused_overrides({get_override_key(o) for arm in arms for o in arm.overrides}, configs)
    keys = list(dict.fromkeys([*earlier_axes, *(key for arm in arms for key in arm.swept)]))
    planned: dict[str, PlannedArm] = {}
    for arm, arm_values, config in zip(arms, values, configs, strict=True):
        chosen = {get_override_key(o): o.partition("=")[2] for o in arm.overrides}
        axes = get_axis_values(keys, to_primitives(config), chosen)
        if (label := compute_digest([arm.name, axes])) not in planned:
            planned[label] = PlannedArm(arm.name, axes, plan_job(config, command), arm_values)
    return list(planned.values())


def parse_seeds(overrides: Sequence[str]) -> list[int]:
    values = [yaml.safe_load(override.partition("=")[2]) for override in overrides]
    return list(dict.fromkeys(parse_value(Natural, value, "seed") for value in values))


def get_axis_values(
    keys: Sequence[str], config: Mapping[str, Any], chosen: Mapping[str, str]
) -> dict[str, Any]:
    """Return the value of `config` for each of `keys`; for a config group, the option's name."""
    flat, values = flatten_config(config), {}
    for key in keys:
        if key in PATH_KEYS and flat[key] is not None and Path(flat[key]).is_absolute():
            values[key] = _format_path_label(Path(flat[key]))
        elif key in flat:
            values[key] = flat[key]
        elif key in chosen or f"{key}.name" in flat:
            values[key] = chosen.get(key) or flat[f"{key}.name"]
    return values


def _format_path_label(path: Path) -> str:
    """Return a label that is independent of the working directory, and hides directory names."""
    return f"{path.name}@{compute_digest(str(path.parent))[:4]}"


def _compose_values(composer: Composer, arm: Arm) -> dict[str, Any]:
    try:
        values = composer.compose_values(arm.overrides)
    except GptlabError as error:
        raise GptlabError(f"arm {arm.name}: {error}" if arm.name else str(error)) from None
    if "${seed}" in str(values):
        raise GptlabError("no setting of a sweep may refer to ${seed}: arms are paired by it.")
    return values
