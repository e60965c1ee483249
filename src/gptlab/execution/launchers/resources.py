"""A job's resource request, from its config and the settings under `hydra.launcher`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gptlab.config.schema import Config
from gptlab.errors import GptlabError


class Request(NamedTuple):
    """A field is None if `hydra.launcher` already sets it, or if the job needs none."""

    cpus_per_task: int | None
    gpus_per_node: int | None


def make_resource_request(
    config: Config, settings: Mapping[str, Any], cluster_has_gpus: bool
) -> Request:
    trainer = config.trainer
    counts = {f"hydra.launcher.{key}": settings[key] for key in ("nodes", "tasks_per_node")}
    for key, count in (counts | {"trainer.num_nodes": trainer.num_nodes}).items():
        if count not in ("auto", 1):
            raise GptlabError(
                f"{key}={count} is not supported: a sweep's job is one task on one node. "
                "Use trainer.devices, or srun for a single run."
            )
    devices, threads = (1 if n == "auto" else n for n in (trainer.devices, trainer.threads))
    explicit = _get_requested_gpus(settings)
    gpus = devices * is_gpu_job(config, settings, cluster_has_gpus)
    for key, count in explicit.items():
        if count != gpus:
            raise GptlabError(
                f"hydra.launcher.{key} asks for {count} GPUs, and trainer.devices={devices} with "
                f"trainer.accelerator={trainer.accelerator} uses {gpus}: leave it out, or match it."
            )
    sets_cpus = settings["cpus_per_task"] or settings.get("cpus_per_gpu")
    return Request(None if sets_cpus else devices * threads, None if explicit else gpus or None)


def is_gpu_job(config: Config, settings: Mapping[str, Any], cluster_has_gpus: bool) -> bool:
    accelerator, explicit = config.trainer.accelerator, _get_requested_gpus(settings)
    return accelerator in ("cuda", "gpu") or (
        accelerator == "auto" and (any(explicit.values()) if explicit else cluster_has_gpus)
    )


def _get_requested_gpus(settings: Mapping[str, Any]) -> dict[str, int]:
    keys = ("gpus_per_node", "gpus_per_task")
    explicit = {key: settings[key] for key in keys if settings.get(key) is not None}
    if gres := re.search(r"\bgpu(?::[^,]*?)??(?::(\d+))?(?:,|$)", settings.get("gres") or ""):
        explicit["gres"] = int(gres[1] or 1)
    return explicit
