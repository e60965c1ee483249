"""The launcher that `hydra/launcher` names."""

from pathlib import Path

from hydra.types import HydraContext
from omegaconf import DictConfig

from gptlab.config.parsing import parse_value
from gptlab.config.schema import Auto, Count
from gptlab.execution.launchers.base import Launcher
from gptlab.execution.launchers.local import LocalLauncher
from gptlab.execution.launchers.plugin import PluginLauncher
from gptlab.signals import StopRequest


def create_launcher(
    master: DictConfig, context: HydraContext, directory: Path, stop: StopRequest
) -> Launcher:
    """Hydra's launchers take a batch and block. Two are driven directly, to keep slots full."""
    settings = master.hydra.launcher
    if settings._target_.endswith(".SlotLauncher"):
        shares = parse_value(Count | Auto, settings.jobs_per_gpu, "hydra.launcher.jobs_per_gpu")
        size = parse_value(Count | Auto, settings.group_size, "hydra.launcher.group_size")
        return LocalLauncher(shares, size, stop)
    if settings._target_.startswith("hydra_plugins.hydra_submitit_launcher"):
        from gptlab.execution.launchers.cluster import ClusterLauncher

        return ClusterLauncher(master, directory, stop)
    return PluginLauncher(master, context, directory, stop)
