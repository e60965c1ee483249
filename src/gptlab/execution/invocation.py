"""Parses a command line, and rewrites it as Hydra's arguments."""

__lazy_modules__ = ["gptlab.store.run"]

import argparse
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from gptlab.config.command_line import (
    DIRECTORY_KEYS,
    escape_override,
    force_neutral_keys,
    force_override,
    format_command,
    get_override_key,
)
from gptlab.errors import GptlabError
from gptlab.store.run import RunDirectory

_VALUE_FLAGS = ("--config-dir -cd", "--config-path -cp", "--config-name -cn", "--package -p")
_SUBMITIT = ("slurm", "submitit_slurm", "submitit_local")
_GROUP_SIZE = "hydra.launcher.group_size="


@dataclass(frozen=True)
class Invocation:
    command: str
    """The command that reproduces the work in a new directory."""
    flags: list[str]
    """`--config-dir`, `--config-path` and `--config-name`."""
    overrides: list[str]
    hydra_arguments: list[str]
    show: argparse.Namespace | None
    """For `--cfg job`: `package` and `resolve`."""

    @classmethod
    def from_arguments(cls, program: str, arguments: Sequence[str]) -> "Invocation":
        parser = argparse.ArgumentParser(f"gptlab {program}", add_help=False, allow_abbrev=False)
        for names in (*_VALUE_FLAGS, "--cfg -c"):
            parser.add_argument(*names.split())
        parser.add_argument("--info", "-i", nargs="?", const="all")
        parser.add_argument("--multirun", "-m", action="store_true")
        parser.add_argument("--resolve", action="store_true")
        options, rest = parser.parse_known_args(arguments)
        overrides = [_normalise_override(word) for word in rest if not word.startswith("-")]
        keys = set(map(get_override_key, overrides))
        if "ckpt_path" in keys:
            raise GptlabError(
                "ckpt_path is not a setting: to continue a run, give its directory as out=RUN. "
                "To start a new run from its weights, use init_from=RUN."
            )
        sweep = options.multirun or "hydra.mode=MULTIRUN" in overrides
        sweep |= program == "compare" or "experiment" in keys
        if not sweep and (key := next((k for k in keys if k.startswith("compare.")), None)):
            raise GptlabError(f"{key} is for a comparison: use python -m gptlab.compare.")
        if sweep and options.cfg == "job":
            raise GptlabError("--cfg job shows one run: use train, without -m and experiment=.")
        if not sweep and not options.cfg and keys & {"hydra/launcher", "hydra/sweeper"}:
            raise GptlabError("hydra/launcher and hydra/sweeper run a sweep: add -m.")

        given = force_neutral_keys(overrides)
        if sweep and "hydra/sweeper" not in keys:  # a key may belong to a swept group's options
            given = [
                o if get_override_key(o).startswith("compare.") else force_override(o)
                for o in overrides
            ]
            if any(o.removeprefix("hydra/launcher=") in _SUBMITIT for o in overrides):
                # submitit's config has no such key, and cannot be given one in a preset.
                given = [f"++{o}" if o.startswith(_GROUP_SIZE) else o for o in given]
            given += ["hydra/sweeper=compare"] * (program == "compare")
        flags = [argument for argument in rest if argument.startswith("-")] + ["--multirun"] * sweep
        flags += [f"--info={options.info}"] * bool(options.info)
        if options.cfg != "job":  # `Task` prints that one, after the override rules
            flags += [f"--{k}={v}" for k in ("cfg", "package") if (v := getattr(options, k))]
            flags += ["--resolve"] * options.resolve
        config_flags = [
            f"--{name.replace('_', '-')}={value}"
            for name in ("config_dir", "config_path", "config_name")
            if (value := getattr(options, name))
        ]
        show = options if options.cfg == "job" else None
        hydra_arguments = [*given, *_make_config_arguments(options, keys), *flags]
        return cls(
            format_command(program, arguments), config_flags, overrides, hydra_arguments, show
        )


def _normalise_override(override: str) -> str:
    key, _, value = override.partition("=")
    if get_override_key(key) in DIRECTORY_KEYS[1:]:
        return f"out={value}" if "${" in value else escape_override(f"out={value}")
    if key == "hydra/launcher" and value in _SUBMITIT:
        if not importlib.util.find_spec("hydra_plugins.hydra_submitit_launcher"):
            raise GptlabError(f"{override} needs its extra: pip install 'gptlab[slurm]'.")
        return override.replace("submitit_slurm", "slurm")  # our preset cannot share the name
    return escape_override(override)


def _make_config_arguments(options: argparse.Namespace, keys: set[str]) -> list[str]:
    """Return the config search flags, with absolute paths and with gptlab's configs included."""
    arguments, name = [], options.config_name
    if options.config_dir:
        arguments.append(f"--config-dir={_resolve_directory('--config-dir', options.config_dir)}")
    if options.config_path:
        directory = _resolve_directory("--config-path", options.config_path)
        if RunDirectory(directory).exists() and name in (None, "config", "config.yaml"):
            name = _store_saved_run(RunDirectory(directory))
        else:
            search = ["hydra.searchpath=[pkg://gptlab.conf]"] * ("hydra.searchpath" not in keys)
            arguments = [*search, *arguments, f"--config-path={directory}"]
    return arguments + [f"--config-name={name}"] * bool(name)


def _resolve_directory(flag: str, path: str) -> Path:
    directory = Path(path).expanduser().absolute()
    if not directory.is_dir():
        raise GptlabError(f"{flag} {path} is not a directory.")
    return directory


def _store_saved_run(run: RunDirectory) -> str:
    """Register a run's config.yaml, without `out`, as a primary config. Return its name."""
    groups = [{group: None} for group in ("logger", "callbacks", "debug")]
    config = _escape_interpolations(run.read_config())
    config.update(out=None, accept_code_change=False, defaults=["_self_", *groups, "application"])
    ConfigStore.instance().store("saved_run", config)
    return "saved_run"


def _escape_interpolations(value: Any) -> Any:
    """Escape each `${`, which is literal text in a saved, resolved config."""
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    return value.replace("${", r"\${") if isinstance(value, str) else value
