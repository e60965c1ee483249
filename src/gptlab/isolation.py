"""Calling functions in forked copies of this process, so that their side effects are discarded."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import IO

from gptlab.errors import GptlabError, explain_error


def call_in_forks[T](functions: Iterable[Callable[[], T]], width: int = 1) -> list[T]:
    """Return the functions' results. At most `width` run at once, each on one CPU thread."""
    running, results = deque[tuple[int, IO[bytes]]](), list[T]()
    try:
        for function in functions:
            if len(running) == width:
                results.append(_receive_result(*running.popleft()))
            running.append(_start_fork(function))
        while running:
            results.append(_receive_result(*running.popleft()))
    finally:
        for pid, pipe in running:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            pipe.close()
    return results


def call_in_fork[T](function: Callable[[], T]) -> T:
    return call_in_forks([function])[0]


def call_with_autograd[T](functions: Sequence[Callable[[], T]], width: int = 1) -> list[T]:
    """Return `call_in_forks(functions, width)` for picklable functions that run backward passes.

    On a machine with a GPU, autograd refuses a fork of a process that has already used it.
    """
    if call_in_fork(_can_run_backward):
        return call_in_forks(functions, width)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(call_in_forks, functions, width).result()


def _can_run_backward() -> bool:
    import torch

    with suppress(RuntimeError):
        torch.ones((), requires_grad=True).backward()
        return True
    return False


def _start_fork(function: Callable[[], object]) -> tuple[int, IO[bytes]]:
    import torch

    sys.stdout.flush()
    read_end, write_end = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
        pid = os.fork()
    if pid:
        os.close(write_end)
        return pid, os.fdopen(read_end, "rb")
    try:
        # Neither the parent's OpenMP threads nor its CUDA context survive a fork.
        gc.freeze()  # collecting the parent's garbage could call CUDA
        torch.set_num_threads(1)
        torch.cuda.is_available = torch.accelerator.is_available = lambda: False
        try:
            message = function(), None
        except Exception as error:
            message = None, explain_error(error)  # type: ignore[assignment]
        with os.fdopen(write_end, "wb") as pipe:
            pickle.dump(message, pipe)
        sys.stdout.flush()
    finally:
        os._exit(0)


def _receive_result[T](pid: int, pipe: IO[bytes]) -> T:  # type: ignore[type-var]
    with pipe:
        message = pipe.read()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not message:
        raise GptlabError(f"the process that checks the model ended with exit code {exit_code}.")
    result, failure = pickle.loads(message)
    if failure:
        print(failure[1], end="", file=sys.stderr)
        raise GptlabError(failure[0])
    return result
