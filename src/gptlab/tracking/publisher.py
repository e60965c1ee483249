"""The process that tails a command's run directories and publishes them."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from gptlab.config.parsing import parse_value
from gptlab.config.schema import LoggerConfig, WandbConfig
from gptlab.tracking.process import Channel, kill_with_children

POLL_SECONDS = 0.1
UPDATE_SECONDS = 2.0
ORPHAN_SECONDS = 5.0  # the timeout for finishing the runs after the command has been killed


class View(Protocol):
    def publish_updates(self) -> bool:
        """Publish the next rows of the run, and return whether there were any."""

    def close(self) -> None:
        """Publish the run's final status."""


class Logger(Protocol):
    def create_run_view(self, path: Path, sweep: str | None, arm: str | None) -> View | None: ...

    def publish_summary(self, path: Path) -> None: ...

    def close(self) -> str:
        """Return a line that tells the user where the runs are."""


class Publisher:
    def __init__(self, logger: Logger, replies: Channel) -> None:
        self._logger, self._replies = logger, replies
        self._views: dict[Path, View] = {}
        self._closing: dict[Path, Future[None]] = {}
        self._closers = ThreadPoolExecutor(4)  # closing a view waits for its uploads
        self._first_error = ""

    def serve_requests(self, requests: Channel, orphaned: threading.Event) -> None:
        ended, updated = False, time.monotonic()
        while not ended:
            ended = orphaned.wait(POLL_SECONDS)
            for kind, fields in requests.receive_messages():
                if kind == "end":
                    ended = True
                else:
                    self._try_action(getattr(self, kind), Path(fields.pop("path")), **fields)
            if not ended and time.monotonic() > updated + UPDATE_SECONDS:
                for view in self._views.values():
                    self._try_action(view.publish_updates)
                updated = time.monotonic()

        for directory in list(self._views):
            self.release_run(directory)
        self._closers.shutdown()
        line = self._logger.close()
        self._replies.send_message("done", error=self._first_error, line=line)

    def follow_run(self, directory: Path, sweep: str | None, arm: str | None) -> None:
        if directory not in self._views:
            if closing := self._closing.pop(directory, None):
                closing.result()
            if view := self._logger.create_run_view(directory, sweep, arm):
                self._views[directory] = view

    def release_run(self, directory: Path) -> None:
        if view := self._views.pop(directory, None):
            closing = self._closers.submit(self._try_action, self._close_view, view)
            self._closing[directory] = closing

    def summarise_sweep(self, directory: Path) -> None:
        self._logger.publish_summary(directory)
        self._replies.send_message("progress")

    def _close_view(self, view: View) -> None:
        while view.publish_updates():
            self._replies.send_message("progress")
        view.close()
        self._replies.send_message("progress")

    def _try_action(self, action: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """Call `action` and record any exception, so that other directories are still published."""
        try:
            action(*arguments, **options)
        except Exception as error:
            message = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            self._first_error = self._first_error or message


def _make_logger(config: LoggerConfig) -> Logger:
    if isinstance(config, WandbConfig):
        from gptlab.tracking.wandb_views import WandbLogger

        return WandbLogger(config)
    from gptlab.tracking.tensorboard_views import TensorBoardLogger

    return TensorBoardLogger()


def _watch_parent(parent: int, orphaned: threading.Event) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    orphaned.set()
    time.sleep(ORPHAN_SECONDS)
    kill_with_children(os.getpid())


def main() -> None:
    config, parent, requests, replies = json.loads(sys.argv[1])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process
    orphaned = threading.Event()
    threading.Thread(target=_watch_parent, args=(parent, orphaned), daemon=True).start()
    logger = _make_logger(parse_value(LoggerConfig, config, "logger"))
    Publisher(logger, Channel(replies)).serve_requests(Channel(requests), orphaned)


if __name__ == "__main__":
    main()
