"""User errors, and how commands report errors."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from gptlab.terminal import escape_control_characters

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
OUT_OF_MEMORY_ADVICE = (
    "lower data.batch_size (or raise trainer.accumulate_grad_batches), data.block_size, "
    "model.n_embd or model.n_layer."
)


class GptlabError(Exception):
    """A user error. Its message names the key or file and the fix, in one or two lines."""


def describe_error(error: GptlabError | OSError) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


def explain_error(error: BaseException) -> tuple[str, str]:
    """Return a short message, and the traceback unless `error` is a user error."""
    if isinstance(error, GptlabError | OSError):
        return describe_error(error), ""
    if is_out_of_memory(error):
        return f"out of memory: {OUT_OF_MEMORY_ADVICE}", ""
    headline = traceback.format_exception_only(error)[-1].strip().splitlines()[0]
    return headline, "".join(traceback.format_exception(error))


@contextmanager
def exit_with_traceback() -> Iterator[None]:
    """Print an unexpected exception and exit with 1, before Hydra can reformat it."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        raise SystemExit(1) from None


@contextmanager
def handle_command_errors() -> Iterator[None]:
    """Convert a user error to a message and an exit status, without a traceback."""
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os._exit(141)
    except (GptlabError, OSError) as error:
        print(f"error: {escape_control_characters(describe_error(error))}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
