"""Records SIGINT and SIGTERM as a stop request, which training polls between steps."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Aborted(BaseException):
    """Raised to abandon work on a signal. Not a KeyboardInterrupt, on which Lightning exits."""


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self.urgent = False
        """Whether SIGINT followed an earlier request: stop without finishing the step."""
        self._abort_level: str | None = None

    def install_handlers(self) -> None:
        signal.signal(signal.SIGINT, self._handle_signal)
        signal.signal(signal.SIGTERM, self._handle_signal)

    @contextmanager
    def abort_on_signal(self, level: str) -> Iterator[None]:
        """Raise `Aborted` inside this block, at `any` request or only at an `urgent` one."""
        outer, self._abort_level = self._abort_level, level
        try:
            self.install_handlers()
            self._abort_if_requested()
            yield
        finally:
            self._abort_level = self._abort_level and outer

    def restore_sigint_handler(self) -> None:
        """Make SIGINT raise KeyboardInterrupt again, once nothing is left to save."""
        signal.signal(signal.SIGINT, signal.default_int_handler)

    @property
    def exit_status(self) -> int:
        return 128 + (self.signal or signal.SIGTERM)

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        self.urgent |= bool(self.signal) and number == signal.SIGINT
        self.signal = self.signal or number
        self._abort_if_requested()

    def _abort_if_requested(self) -> None:
        if {"any": self.signal, "urgent": self.urgent, None: False}[self._abort_level]:
            self._abort_level = None  # a further signal must not interrupt the cleanup
            raise Aborted
