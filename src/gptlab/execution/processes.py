"""Fresh processes, forked from a server that has already imported torch. Does not import torch."""

import atexit
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from gptlab.errors import OUT_OF_MEMORY_ADVICE, GptlabError, explain_error
from gptlab.signals import StopRequest

# macOS may abort a forked child that touches Metal, so there each process starts anew.
_CONTEXT: Any = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "forkserver")
# Starting a process also collects the exit status of all others, which can be read only once.
_PROCESS_TABLE_LOCK = threading.Lock()


def start_server(*extra_modules: str) -> None:
    """Start the fork server, which imports its modules in the background."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # unknown to a fresh process
        multiprocessing.set_start_method(None, force=True)
    if _CONTEXT.get_start_method() == "forkserver":
        _CONTEXT.set_forkserver_preload(["gptlab.execution.preload", *extra_modules])
        multiprocessing.forkserver.ensure_running()


@atexit.register
def _kill_server() -> None:
    """Kill the fork server, which would hold stdout open until its imports finish."""
    server: Any = multiprocessing.forkserver._forkserver
    if server._forkserver_pid is not None:
        with suppress(ProcessLookupError):
            os.kill(server._forkserver_pid, signal.SIGKILL)


class ChildProcess:
    """A process that runs `work(stop, send, *args)`, and ends as soon as its parent does."""

    def __init__(self, work: Callable[..., None], *args: Any) -> None:
        self.pipe, child_pipe = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_run_child, args=(child_pipe, work, args))
        with child_pipe, _PROCESS_TABLE_LOCK:
            self.process.start()
        self.messages: dict[str, Any] = {}
        self.stop_requested = False

    def poll(self) -> bool:
        """Receive pending messages, and return whether the child has exited."""
        with _PROCESS_TABLE_LOCK:
            ended = not self.process.is_alive()
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                self.messages.update(self.pipe.recv())
        return ended

    def request_stop(self) -> None:
        if not self.stop_requested:
            self.stop_requested = True
            with suppress(OSError):
                self.pipe.send(signal.SIGTERM)

    def get_failure(self) -> tuple[str, str] | None:
        """Return an exited child's error message and traceback, or None if it succeeded."""
        code = self.process.exitcode
        if "error" in self.messages or not code:
            return self.messages.get("error")
        if code == -signal.SIGKILL:
            return f"the process was killed. If memory ran out, {OUT_OF_MEMORY_ADVICE}", ""
        return f"the process ended with {signal.Signals(-code).name if code < 0 else code}.", ""

    def close(self) -> None:
        with _PROCESS_TABLE_LOCK:
            self.process.kill()
            self.process.join()
            self.process.close()
        self.pipe.close()


def call_in_child[T](function: Callable[..., T], *args: Any) -> T:
    child = ChildProcess(_call_function, function, *args)
    try:
        while not child.poll():
            multiprocessing.connection.wait([child.pipe, child.process.sentinel])
        if failure := child.get_failure():
            print(failure[1], end="", file=sys.stderr)
            raise GptlabError(failure[0])
        return child.messages["value"]
    finally:
        child.close()


def _run_child(pipe: Connection, work: Callable[..., None], args: tuple[Any, ...]) -> None:
    stop = StopRequest()
    stop.install_handlers()

    def forward_parent_signals() -> None:
        with suppress(EOFError, OSError):
            while True:
                os.kill(os.getpid(), pipe.recv())
        os._exit(1)

    threading.Thread(target=forward_parent_signals, daemon=True).start()
    try:
        work(stop, pipe.send, *args)
    except Exception as error:
        pipe.send({"error": explain_error(error)})
        sys.stdout.flush()
        os._exit(1)  # without waiting for ranks that are waiting for this one


def _call_function(_: StopRequest, send: Callable[[Any], None], function: Any, *args: Any) -> None:
    send({"value": function(*args)})
