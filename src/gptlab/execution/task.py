"""Hydra's task function: one job from a composed config, which returns its validation loss."""

# `--help` and config errors need none of these.
__lazy_modules__ = [
    *("gptlab.execution", "gptlab.execution.job", "gptlab.execution.lifecycle"),
    *("gptlab.execution.ranks", "gptlab.execution.resume", "gptlab.execution.torchrun"),
    *("gptlab.runtime", "gptlab.store.files", "gptlab.store.run", "gptlab.tracking.client"),
]

import math
import shlex
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from gptlab.config.command_line import format_command, shorten_path
from gptlab.config.compose import Composer, build_single_config, to_config
from gptlab.config.parsing import to_primitives
from gptlab.config.schema import Config
from gptlab.errors import GptlabError, exit_with_traceback, handle_command_errors
from gptlab.execution import display
from gptlab.execution.invocation import Invocation
from gptlab.execution.job import plan_job
from gptlab.execution.lifecycle import run_job
from gptlab.execution.ranks import ChildRanks, InProcessRank
from gptlab.execution.resume import is_done, load_resumed_job
from gptlab.execution.torchrun import detect_external_launch, run_as_launched_rank
from gptlab.runtime import prepare_torch_import
from gptlab.signals import StopRequest
from gptlab.store.files import make_output_path
from gptlab.store.run import Result
from gptlab.terminal import print_line
from gptlab.tracking.client import Tracker


@dataclass
class Task:
    invocation: Invocation

    def __call__(self, composed: DictConfig) -> float | None:
        """Return the validation loss, or infinity for a sweeper's trial that diverged."""
        hydra = HydraConfig.get()
        if hydra.job.chdir:
            raise GptlabError("hydra.job.chdir would change relative paths: use out= instead.")
        if hydra.mode == RunMode.MULTIRUN:
            return self._run_trial(composed, hydra)
        with exit_with_traceback(), handle_command_errors():
            overrides = self.invocation.overrides
            values = _apply_override_rules(composed, hydra, overrides)
            config = build_single_config(values, overrides)
            if self.invocation.show:
                self._show_config(values, config)
                return None
            if config.out is None and hydra.run.dir != ".":
                config = replace(config, out=hydra.runtime.output_dir)
            return self._run_single_job(config)

    def preload(self) -> None:
        """Import torch. The `slots` launcher calls this once, before it forks the jobs."""
        with prepare_torch_import():
            import gptlab.execution.worker  # noqa: F401

    def _show_config(self, values: dict[str, Any], config: Config) -> None:
        options: Any = self.invocation.show
        shown = to_primitives(config)
        if not options.resolve:
            shown = OmegaConf.to_container(OmegaConf.merge(shown, values))
        for name in options.package.split(".") if options.package else ():
            if not isinstance(shown, dict) or name not in shown:
                raise GptlabError(f"--package {options.package} is not in the config.")
            shown = shown[name]
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")

    def _run_single_job(self, config: Config) -> float | None:
        launch, stop = detect_external_launch(), StopRequest()
        if launch and config.out is None:
            raise GptlabError("under torchrun or srun, all ranks need one directory: give out=.")
        with ExitStack() as stack:
            tracker = stack.enter_context(Tracker(config.logger, single_run=True))
            job = plan_job(config, self.invocation.command)
            if config.trainer.fast_dev_run:
                job = job.replace_config(out=stack.enter_context(TemporaryDirectory()))
            elif config.out is None:
                name = config.recipe or f"{job.config.model.name}-{config.data.name}"
                job = job.replace_config(out=str(make_output_path(name)))
            on_start = partial(tracker.follow_run, job.run)
            was_done = not launch and is_done(load_resumed_job(job))
            if launch:
                result = run_as_launched_rank(job, launch, stop, on_start)
            else:
                # One device needs no other process, so debuggers and profilers see the run.
                is_local = config.trainer.ranks == 1 and config.trainer.device_ids in ((), (0,))
                result = run_job(
                    job, InProcessRank(stop) if is_local else ChildRanks(stop), on_start
                )
            if was_done:
                print_line(f"{job.run.path} has already ended.")
            if not launch or launch.placement.rank == 0:
                tracker.release_run(job.run)
                display.show_result(job, result)
            stop.restore_sigint_handler()  # the logger may yet take a while
        return _get_loss_or_exit(result, config, stop)

    def _run_trial(self, composed: DictConfig, hydra: Any) -> float:
        """Run a third-party sweeper's job in the output directory that Hydra created."""
        overrides, stop = list(hydra.overrides.task), StopRequest()
        config = to_config(_apply_override_rules(composed, hydra, overrides))
        command = format_command("train", [*self.invocation.flags, *overrides])
        job = replace(plan_job(replace(config, out=hydra.runtime.output_dir), command), trial=True)
        # Only `slots` is known to have started a is_fresh process for this job.
        is_fresh = hydra.launcher._target_.endswith(".SlotLauncher") and config.trainer.ranks == 1
        ranks = InProcessRank(stop) if is_fresh else ChildRanks(stop, to_log=True)
        with Tracker(config.logger) as tracker:
            result = run_job(job, ranks, partial(tracker.follow_run, job.run))
            tracker.release_run(job.run)
        stop.restore_sigint_handler()
        directory = shlex.quote(str(shorten_path(job.run.path)))
        print_line(f"{directory}  {display.format_outcome(result)}")
        if result.status == "diverged":
            return math.inf
        return _get_loss_or_exit(result, config, stop) or math.inf


def _apply_override_rules(composed: DictConfig, hydra: Any, overrides: list[str]) -> dict[str, Any]:
    composer = Composer.from_hydra_settings(hydra)
    return composer.apply_override_rules(composed, hydra.runtime.choices, overrides)


def _get_loss_or_exit(result: Result, config: Config, stop: StopRequest) -> float | None:
    """Return a finished run's loss, or None at `trainer.max_time`. Otherwise exit."""
    if result.status == "failed":
        raise GptlabError(result.error)
    if result.status == "diverged":
        raise SystemExit(1)
    if result.status == "interrupted" and (stop.signal or not config.trainer.max_time):
        raise SystemExit(stop.exit_status)
    return result.val_loss
