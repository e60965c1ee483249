"""The process of a run group. It can train further groups, since starting CUDA takes seconds."""

import multiprocessing.connection
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from gptlab.execution.job import ResolvedJob
from gptlab.execution.processes import ChildProcess
from gptlab.execution.ranks import check_code_unchanged
from gptlab.signals import StopRequest


class GroupProcess:
    def __init__(self, stop: StopRequest, gpu: int = 0) -> None:
        self.stop, self.gpu = stop, gpu
        self.child: ChildProcess | None = None
        self.cancelled = False
        """Another thread sets it to kill the process."""

    def train_group(self, jobs: list[ResolvedJob], on_start: Callable[[], None]) -> str | None:
        """Wait until the group has ended. Return the error, if it failed."""
        if self.child is None:
            receiver, self.tasks = multiprocessing.Pipe(duplex=False)
            with receiver:
                self.child = ChildProcess(_serve_groups, receiver, self.gpu)
        child, has_exited = self.child, False
        with suppress(BrokenPipeError):  # the loop reports why it has exited
            self.tasks.send(jobs)
        while not (has_exited or self.stop.urgent or self.cancelled):
            multiprocessing.connection.wait([child.pipe, child.process.sentinel], 0.05)
            has_exited = child.poll()
            if child.messages.pop("started", False):
                on_start()
            if child.messages.pop("ended", False):
                return None
            if self.stop.signal:
                child.request_stop()
        failure = child.get_failure() if has_exited else None
        self.close()
        return failure[0] if failure else None

    def close(self) -> None:
        if self.child:
            self.child.close()
            self.tasks.close()
            self.child = None


def _serve_groups(
    stop: StopRequest, send: Callable[[Any], None], tasks: Connection, gpu: int
) -> None:
    from gptlab.execution.group_worker import train_group

    # Lightning exits on a SIGTERM before the first step.
    with suppress(SystemExit, EOFError):
        while not stop.signal:
            jobs = tasks.recv()
            with jobs[0].snapshot.activate():
                check_code_unchanged(jobs[0])
                train_group(jobs, gpu, stop, lambda: send({"started": True}))
            send({"ended": True})
