"""Turns SIGTERM and Ctrl-C into a request to checkpoint and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from sflm_jax.errors import Interrupted

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._saved_step: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def at_once(self, saved_step: int) -> Iterator[None]:
        """For long work after a checkpoint, which a signal may cut short."""
        self._saved_step = saved_step
        try:
            if self.signal:
                raise Interrupted(saved_step, self.signal)
            yield
        finally:
            self._saved_step = None

    def _handle(self, number: int, _: object) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self.signal = number
        if self._saved_step is not None:
            raise Interrupted(self._saved_step, number)
