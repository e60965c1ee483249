"""Starting the publisher process, exchanging messages with it and stopping it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import psutil

from gptlab.config.parsing import to_primitives
from gptlab.config.schema import LoggerConfig

RECEIPT = "wandb/published.json"  # in a run or sweep directory: the version that W&B has


class Channel:
    """JSON lines in a file that two processes share. Unlike a pipe, it never blocks."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._offset = descriptor, 0

    def send_message(self, kind: str, **fields: Any) -> None:
        os.write(self._descriptor, json.dumps([kind, fields]).encode() + b"\n")

    def receive_messages(self) -> list[tuple[str, dict[str, Any]]]:
        """Return the complete messages that have arrived since the last call."""
        size = os.fstat(self._descriptor).st_size - self._offset
        lines = os.pread(self._descriptor, size, self._offset).split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        return list(map(json.loads, lines))


class PublisherProcess:
    def __init__(self, logger: LoggerConfig, single_run: bool) -> None:
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        descriptors = [file.fileno() for file in self._files]
        self.requests, self._replies = map(Channel, descriptors)
        arguments = json.dumps([to_primitives(logger), os.getpid(), *descriptors])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gptlab.tracking.publisher", arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=_make_environment(single_run),
            pass_fds=descriptors,
            start_new_session=True,  # so that it does not receive the terminal's SIGINT
        )

    def wait_for_completion(self, timeout: float) -> tuple[bool, str]:
        """Return whether everything was published, and a line with its location or the error."""
        try:
            self.requests.send_message("end")
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                alive = self._process.poll() is None
                for kind, fields in self._replies.receive_messages():
                    if kind == "done":
                        with suppress(subprocess.TimeoutExpired):
                            self._process.wait(2)  # while it removes its temporary files
                        return not fields["error"], fields["error"] or fields["line"]
                    deadline = time.monotonic() + timeout
                if not alive:
                    return False, "the publisher ended early"
                time.sleep(0.02)
            return False, f"no progress for {timeout:g} s"
        finally:
            if self._process.poll() is None:
                kill_with_children(self._process.pid)
            self._process.wait()
            for file in self._files:
                file.close()


def _make_environment(single_run: bool) -> dict[str, str]:
    """Return `os.environ` without what makes W&B query Kubernetes or join another process's run.

    A sweep agent's variables are kept only for a `single_run`, as the agent expects one run.
    """
    excluded = ["KUBERNETES_SERVICE_HOST", "WANDB_SERVICE", "WANDB_RESUME"]
    excluded += [] if single_run else ["WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH"]
    kept = {name: value for name, value in os.environ.items() if name not in excluded}
    return kept | {"WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}


def kill_with_children(pid: int) -> None:
    """Kill a publisher and its descendants, as W&B's service runs in a separate session."""
    with suppress(psutil.NoSuchProcess):
        publisher = psutil.Process(pid)
        for process in [*publisher.children(recursive=True), publisher]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
