"""Migration of configs and checkpoints from earlier formats."""

import os
import re
from pathlib import Path
from typing import Any

from gptlab.config.command_line import PATH_KEYS
from gptlab.config.parsing import find_section_class, get_neutral_values, get_section_classes
from gptlab.config.schema import Config


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config with the neutral value of each setting that it predates."""
    if "split" not in config["data"]:
        config = _migrate_format_1_config(config)
    config = config | {"data": {"reader": "legacy"} | config["data"]}
    filled = {
        name: get_neutral_values(kind) | config[name]
        for name, options in get_section_classes().items()
        if name in config and (kind := find_section_class(options, config[name]))
    }
    return get_neutral_values(Config) | config | filled


def relocate_paths(config: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Redirect each stored path that no longer exists, if it was moved with `run_directory`."""

    def exists(pattern: str) -> bool:
        """Return whether a path exists or, for a glob, the directory before its first wildcard."""
        return Path(pattern).exists() or Path(re.sub(r"[^/]*[*?[{].*", "", pattern)).exists()

    for section, _, name in (key.rpartition(".") for key in PATH_KEYS if key != "out"):
        values = config[section] if section else config
        if config["out"] and Path(path := values[name] or "").is_absolute() and not exists(path):
            relative = os.path.relpath(path, config["out"])
            if exists(moved := os.path.normpath(run_directory.absolute() / relative)):
                values[name] = moved
    return config


def _migrate_format_1_config(config: dict[str, Any]) -> dict[str, Any]:
    data, logger = config["data"], dict(config["logger"])
    split = "hash" if data["name"] in ("names", "lines") else "tail"
    logger["kind"] = logger.pop("name")
    return config | {"data": data | {"split": split, "overlap": "keep"}, "logger": logger}


def migrate_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Rename format 1's GPT projections, optimizer state and loss scale."""
    content = content | {"config": migrate_config(content["config"])}
    weights = content["model"]
    names = {n.replace("attention.qkv", "attention_out") for n in weights if "attention.qkv" in n}
    if content["format"] == 1 and names & weights.keys():
        content["model"] = {_rename_weight(name): weight for name, weight in weights.items()}
    if "optimizer" in content:
        content["optimizer_states"], content["lr_schedulers"] = [content.pop("optimizer")], []
        content["state_dict"] = {f"model.{name}": w for name, w in content["model"].items()}
        content["pytorch-lightning_version"] = "2.5.0"
        if scale := content.pop("loss_scale"):
            content["MixedPrecision"] = scale
    return content


def _rename_weight(weight: str) -> str:
    moved = {"attention_out": "attention.out", "mlp_in": "mlp.up", "mlp_out": "mlp.down"}
    moved["activation"] = "mlp.activation"
    return re.sub(r"\b(blocks\.\d+\.)(\w+)", lambda m: m[1] + moved.get(m[2], m[2]), weight)
