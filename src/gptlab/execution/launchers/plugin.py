"""Runs a sweep's jobs through any Hydra launcher, such as joblib's, a batch at a time."""

from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from gptlab.config.command_line import quote_value
from gptlab.execution.job import Job
from gptlab.execution.launchers.base import Event, Launcher
from gptlab.execution.lifecycle import run_submitted_job
from gptlab.signals import StopRequest
from gptlab.store.run import Result


class PluginLauncher(Launcher):
    def __init__(
        self, master: DictConfig, context: HydraContext, directory: Path, stop: StopRequest
    ) -> None:
        self.master, self.context, self.stop = master, context, stop
        self.master.hydra.sweep.dir = str(directory).replace("${", r"\${")
        self.batch: list[Job] = []

    def start_jobs(self, jobs: list[Job]) -> list[list[Job]]:
        self.batch = jobs
        return [[job] for job in jobs]

    def wait_for_events(self) -> list[Event]:
        jobs, self.batch = self.batch, []
        task = _PlannedJobs({job.run.path.name: job for job in jobs})
        launcher = Plugins.instance().instantiate_launcher(self.context, task, self.master)
        directory = f"hydra.sweep.dir={quote_value(str(jobs[0].run.path.parent))}"
        overrides = [[directory, f"hydra.sweep.subdir={quote_value(name)}"] for name in task.jobs]
        with self.stop.abort_on_signal("any"):
            returns = launcher.launch(overrides, initial_job_idx=0)
        ended = [Event(job, r.return_value) for job, r in zip(jobs, returns, strict=True)]
        return [*map(Event, jobs), *ended]

    def close(self) -> None:
        """Do nothing: no job outlives `wait_for_events`."""


@dataclass
class _PlannedJobs:
    """The task function. It holds the planned jobs, and `hydra.sweep.subdir` selects one."""

    jobs: dict[str, Job]

    def __call__(self, _: DictConfig) -> Result:
        stop = StopRequest()
        result = run_submitted_job(self.jobs[HydraConfig.get().sweep.subdir], stop)
        stop.restore_sigint_handler()
        if stop.signal:
            raise KeyboardInterrupt  # so that the launcher starts no further job
        return result
