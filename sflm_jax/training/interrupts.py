"""SIGTERM and Ctrl-C: training checkpoints and stops, and all other work stops at once."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from sflm_jax.errors import Interrupted

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_UNWIND_SECONDS = 2


class Stopped(KeyboardInterrupt):
    """A signal ended work that had nothing to save."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raises Stopped on a signal, and exits the process if that exception gets lost.

    Python drops an exception that is raised in a garbage collector's callback, which JAX has.
    Imports turn it into ImportError, and some libraries catch everything.
    """
    received: list[int] = []
    timer = threading.Timer(_UNWIND_SECONDS, lambda: os._exit(128 + received[0]))
    previous_hook = sys.unraisablehook

    def stop(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            timer.start()
        raise Stopped(number)

    def exit_if_dropped(event: Any) -> None:
        if isinstance(event.exc_value, Stopped):
            os._exit(128 + event.exc_value.signal)
        previous_hook(event)

    sys.unraisablehook = exit_if_dropped
    try:
        with _handling(stop):
            yield
    finally:
        sys.unraisablehook = previous_hook
        timer.cancel()
        if received:
            # JAX's own clean-up crashes if a compilation is still running.
            atexit.register(os._exit, 128 + received[0])
            raise Stopped(received[0])


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


class StopRequest(contextlib.ExitStack):
    """Records a signal, so that the train loop can save a checkpoint before it stops."""

    def __init__(self) -> None:
        super().__init__()
        self.signal: int | None = None
        self._saved_step: int | None = None

    def __enter__(self) -> Self:
        self.enter_context(_handling(self._handle))
        return self

    @contextlib.contextmanager
    def stopping_at_once(self, saved_step: int) -> Iterator[None]:
        """Inside this block a signal stops the work at once, since `saved_step` is saved."""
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
