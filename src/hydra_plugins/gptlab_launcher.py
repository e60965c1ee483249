"""`hydra/launcher=slots`. Every Hydra application imports this file, so it imports little."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class SlotLauncher(Launcher):
    """Runs each job in a fresh process, on a GPU or core of this machine that is free."""

    def __init__(self, jobs_per_gpu: int | str, group_size: int | str) -> None:
        """`group_size` is read from the config by gptlab's sweepers."""
        self.jobs_per_gpu = jobs_per_gpu

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.context, self.task_function, self.config = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from gptlab.execution.launchers.any_task import launch_jobs

        return launch_jobs(self, job_overrides, initial_job_idx)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="slots",
    node={"_target_": f"{__name__}.SlotLauncher", "jobs_per_gpu": "auto", "group_size": "auto"},
    provider="gptlab",
)
