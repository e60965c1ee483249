"""Publishing to W&B: online while the service responds, and otherwise offline."""

import json
import os
import shlex
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import quote

import wandb

from gptlab.config.identity import compute_digest
from gptlab.config.privacy import redact_paths
from gptlab.config.schema import WandbConfig
from gptlab.store.files import write_json
from gptlab.store.sweep import SweepDirectory
from gptlab.tracking.process import RECEIPT
from gptlab.tracking.wandb_content import RunContent, SummaryContent

OFFLINE_RUNS = "wandb/offline-run-*"
Content = RunContent | SummaryContent


def _make_settings(logger: WandbConfig) -> wandb.Settings:
    """Return settings that disable automatic collection and console output, and set timeouts."""
    return wandb.Settings(
        x_disable_stats=True,
        x_disable_meta=True,
        x_disable_machine_info=True,
        x_disable_viewer=True,
        x_save_requirements=False,
        disable_code=True,
        save_code=False,
        disable_git=True,
        sagemaker_disable=True,
        label_disable=True,
        host="",
        program="gptlab",
        console="off",
        silent=True,
        symlink=False,
        reinit="create_new",
        init_timeout=logger.timeout,
        finish_timeout=logger.timeout,
        finish_timeout_raises=True,
    )


class WandbLogger:
    """One command's W&B session. After the service has failed once, later runs are offline."""

    def __init__(self, logger: WandbConfig) -> None:
        self.config = logger
        self.addresses: dict[Path, str] = {}
        settings = _make_settings(logger)
        if logger.mode != "auto":
            settings.mode = logger.mode
        self._mode = wandb.setup(settings).settings.mode
        self.offline_reason = self._find_offline_reason()

    def create_run_view(self, path: Path, sweep: str | None, arm: str | None) -> "WandbView | None":
        return None if self._mode == "disabled" else WandbView(self, RunContent(path, sweep, arm))

    def publish_summary(self, path: Path) -> None:
        if self._mode != "disabled":
            WandbView(self, SummaryContent(path)).close()

    def open_run(self, content: Content) -> wandb.Run:
        arguments = content.get_init_arguments()
        if name := self.config.name:
            arguments["name"] = f"{name} {arguments['name']}" if arguments["group"] else name
        if "WANDB_SWEEP_ID" in os.environ:  # a sweep agent has created the run, and waits for it
            arguments["id"] = os.environ.get("WANDB_RUN_ID", arguments["id"])
        if not self.offline_reason:
            try:
                return self._init_run(content.path, arguments, online=True)
            except (wandb.Error, TimeoutError) as error:
                self.switch_to_offline(error)
                # A failed `wandb.init` keeps the run's id in use.
                wandb.setup().assert_service().inform_finish(arguments["id"])
        return self._init_run(content.path, arguments, online=False)

    def switch_to_offline(self, error: Exception) -> None:
        message = " ".join(str(error).split())[:120].rstrip(".")
        self.offline_reason = self.offline_reason or f"the service failed: {message}"

    def close(self) -> str:
        """Stop W&B's service, and return a line with the runs' URLs or the upload command."""
        wandb.teardown()
        if self._mode == "disabled":
            return "W&B: disabled by WANDB_MODE or `wandb disabled`, so nothing was recorded."
        offline = [directory for directory, address in self.addresses.items() if not address]
        if not offline:
            return f"W&B: {' '.join(sorted(set(self.addresses.values())))}"
        reason = self.offline_reason or "by an earlier command"
        patterns = " ".join(sorted({_make_sync_pattern(directory) for directory in offline}))
        return f"W&B: recorded offline ({reason}). To upload: wandb sync {patterns}"

    def _find_offline_reason(self) -> str | None:
        if self._mode not in ("online", "run", "shared"):
            return "as asked"
        try:
            return None if wandb.login(prompt=False, verify=False) else "not logged in"
        except wandb.Error:
            return "the API key is not valid"

    def _init_run(self, path: Path, arguments: dict[str, Any], online: bool) -> wandb.Run:
        for earlier in path.glob(OFFLINE_RUNS):  # an offline run cannot be resumed, only replaced
            shutil.rmtree(earlier)
        return wandb.init(
            dir=path,
            project=self.config.project,
            entity=self.config.entity,
            mode="online" if online else "offline",
            resume="allow" if online else None,
            tags=self.config.tags or None,
            **redact_paths(arguments),
        )


class WandbView:
    """Publishes one directory. Its `RECEIPT` keeps an unchanged one from being published again."""

    def __init__(self, logger: WandbLogger, content: Content) -> None:
        self._logger, self._content = logger, content
        self._receipt = content.path / RECEIPT
        self._target: wandb.Run | None = None

    def publish_updates(self) -> bool:
        """Publish the next rows of a run, and return whether there were any."""
        assert isinstance(self._content, RunContent)
        published = not self._target and self._read_address() is not None
        return not published and self._content.send_rows(self._open_run())

    def close(self) -> None:
        if (address := self._read_address()) is None:
            version = self._compute_version()
            try:
                address = self._finish_run()
            except TimeoutError as error:
                self._logger.switch_to_offline(error)
                address = self._finish_run()
            write_json(self._receipt, {"version": version, "address": address})
        self._logger.addresses[self._content.path] = address

    def _compute_version(self) -> str:
        config = self._logger.config
        return compute_digest([self._content.compute_version(), config.project, config.entity])

    def _read_address(self) -> str | None:
        """Return the URL of this version: empty if it is offline, None if it is unpublished."""
        try:
            receipt = json.loads(self._receipt.read_bytes())
        except (OSError, ValueError):
            return None
        return receipt["address"] if receipt["version"] == self._compute_version() else None

    def _open_run(self) -> wandb.Run:
        if self._target is None:
            self._receipt.unlink(missing_ok=True)
            self._target = self._logger.open_run(self._content)
            if isinstance(self._content, RunContent):
                self._content.begin_run(self._target)
        return self._target

    def _finish_run(self) -> str:
        """Send the rest and finish the W&B run. Return its URL, which is empty if offline."""
        run, self._target, exit_code = self._open_run(), None, 1
        address = ""
        if not run.offline:
            address = f"{run.project_url}/groups/{quote(run.group)}" if run.group else str(run.url)
        try:
            exit_code = self._content.end_run(run)
        finally:
            run.finish(exit_code)
        return address


def _make_sync_pattern(directory: Path) -> str:
    """Return a shell pattern for the offline run in `directory`, or for all runs of its sweep."""
    if SweepDirectory(directory.parent).exists():
        return f"{shlex.quote(str(directory.parent))}/*/{OFFLINE_RUNS}"
    return f"{shlex.quote(str(directory))}/{OFFLINE_RUNS}"
