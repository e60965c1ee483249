"""The interface for commands. It only sends paths, so no logger can fail or block training."""

__lazy_modules__ = ["gptlab.tracking.process"]  # logger=none starts no publisher

import importlib.util
from importlib import resources
from pathlib import Path
from typing import Any, Self

from omegaconf import OmegaConf

from gptlab.config.parsing import parse_config
from gptlab.config.schema import LoggerConfig, WandbConfig
from gptlab.errors import GptlabError
from gptlab.store.run import RunDirectory
from gptlab.store.sweep import SweepDirectory
from gptlab.terminal import print_line
from gptlab.tracking.process import RECEIPT, PublisherProcess

GRACE_SECONDS = 20.0  # added to `logger.timeout`, for imports and for switching to offline mode


class Tracker:
    """Publishes run directories to the configured logger. Only `__exit__` blocks."""

    def __init__(self, logger: LoggerConfig, single_run: bool = False) -> None:
        if logger.kind == "tensorboard" and not importlib.util.find_spec("tensorboard"):
            raise GptlabError("logger=tensorboard needs: pip install 'gptlab[tensorboard]'.")
        self._logger, self._single_run = logger, single_run
        self._publisher: PublisherProcess | None = None
        self._problem: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if problem := self._finish_publishing():
            print_line(problem)

    def follow_run(
        self, run: RunDirectory, sweep: str | None = None, arm: str | None = None
    ) -> None:
        """Publish `run` as it grows. Call this after writing its config and truncating its rows."""
        self._send_request("follow_run", run.path, sweep=sweep, arm=arm)

    def release_run(self, run: RunDirectory) -> None:
        """Finish publishing `run`, whose result.json has its final status."""
        self._send_request("release_run", run.path)

    def summarise_sweep(self, sweep: SweepDirectory) -> None:
        """Publish the table in summary.csv and the figure in report.png."""
        self._send_request("summarise_sweep", sweep.path)

    def _send_request(self, kind: str, path: Path, **fields: Any) -> None:
        if self._logger.kind == "none" or self._problem:
            return
        try:
            self._publisher = self._publisher or PublisherProcess(self._logger, self._single_run)
            self._publisher.requests.send_message(kind, path=str(path.absolute()), **fields)
        except OSError as error:
            self._problem = str(error)

    def _finish_publishing(self) -> str | None:
        """Wait for the publisher. Print the runs' location, or return an error message."""
        if self._publisher:
            timeout = getattr(self._logger, "timeout", 0) + GRACE_SECONDS
            try:
                complete, line = self._publisher.wait_for_completion(timeout)
            except OSError as error:
                complete, line = False, str(error)
            if complete and not self._problem:
                print_line(line)
                return None
            self._problem = self._problem or line
        kind = self._logger.kind
        remedy = "; `gptlab report DIRECTORY --wandb` publishes them" * (kind == "wandb")
        advice = f"The run directories have everything{remedy}."
        return self._problem and f"logger={kind} is incomplete ({self._problem}). {advice}"


def publish_directory(directory: Path) -> None:
    """Publish a run or a sweep to W&B after it has ended, whichever logger it had."""
    is_sweep = SweepDirectory(directory).exists()
    sweep = SweepDirectory(directory if is_sweep else directory.resolve().parent)
    labels: dict[RunDirectory, tuple[str, ...]] = {}
    if sweep.exists():
        record = sweep.read_record()
        for job in record.jobs:
            group = record.get_group_name(job.seed in record.tuning_seeds)
            labels[sweep.get_run_directory(job)] = group, job.format_arm_label()
    runs = list(labels) if is_sweep else [RunDirectory(directory.resolve())]
    ended = [run for run in runs if run.has_config() and run.read_result().status != "running"]
    if not ended:
        raise GptlabError(f"{directory} has no run that has ended: finish one, then publish it.")

    tracker = Tracker(_make_wandb_config(ended[0]))
    (directory / RECEIPT).unlink(missing_ok=True)
    for run in ended:
        (run.path / RECEIPT).unlink(missing_ok=True)
        tracker.follow_run(run, *labels.get(run, ()))
        tracker.release_run(run)
    if is_sweep and (directory / "summary.csv").exists():
        tracker.summarise_sweep(sweep)
    if problem := tracker._finish_publishing():
        raise GptlabError(problem)


def _make_wandb_config(run: RunDirectory) -> WandbConfig:
    """Return the default W&B config, with the project, entity, name and tags of `run`."""
    text = resources.files("gptlab.conf").joinpath("logger/wandb.yaml").read_text()
    defaults: Any = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    logger = run.read_config()["logger"]
    chosen = {key: logger[key] for key in ("project", "entity", "name", "tags") if key in logger}
    return parse_config(WandbConfig, defaults | chosen, "logger.")
