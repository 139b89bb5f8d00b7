"""Starts, synchronises and stops the processes of a run on several hosts.

They talk through JAX's coordinator. Unlike a collective, it has no time limit of its own, and it
knows which hosts are alive.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import ipaddress
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax._src.distributed import global_state  # JAX has no public API for its coordinator.

from sflm_jax.errors import TRY_AGAIN, TransientError, UserError, first_line

_JOIN_SECONDS = 3600  # Until a host has joined, nobody can tell whether it is slow or dead.
_FOREVER_MS = 2**31 - 1  # 24 days.
_GRACE_SECONDS = 2
_ENDED = "sflm_jax/ended"  # This key is set to "" on success, or says which host failed.
_barrier_numbers = itertools.count()
_exiting = threading.Lock()


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Joins a run of several processes. Without a coordinator JAX asks the TPU or Slurm cluster."""
    jax.config.update("jax_enable_preemption_service", False)  # The train loop handles SIGTERM.
    options: dict[str, Any] = {"initialization_timeout": _JOIN_SECONDS}
    if coordinator is not None:
        options["cluster_detection_method"] = "deactivate"
        options["coordinator_bind_address"] = coordinator if _is_loopback(coordinator) else None
    try:
        _wait_interruptibly(
            lambda: jax.distributed.initialize(coordinator, count, index, **options)
        )
    except ValueError as error:
        problem = "Cannot join" if coordinator else "--distributed found no TPU pod or Slurm job"
        raise UserError(
            f"{problem} ({error}). Name the hosts with --coordinator=HOST:PORT, --num_processes "
            "and --process_id."
        ) from error
    _watcher.start()
    jax.devices()  # The backend waits only two minutes for the others, so start it with them.


def wait_for_hosts() -> None:
    """A barrier. Call it after work that each host does alone, such as a download."""
    if jax.distributed.is_initialized():
        name = f"sflm_jax/meeting/{next(_barrier_numbers)}"
        _wait_interruptibly(lambda: _coordinator().wait_at_barrier(name, _FOREVER_MS))


def finish() -> None:
    """Waits for the others, since JAX gives them only five minutes once one host exits."""
    wait_for_hosts()
    _coordinator().key_value_set(_ENDED, "", allow_overwrite=True)
    _watcher.join()


def fail(status: int, message: str) -> NoReturn:
    """Exits at once and stops the other hosts. A normal exit would wait for them."""
    with _exiting:
        try:
            _on_abort(status)
            print(message, file=sys.stderr, flush=True)
            if _watcher.ident:
                # Only the first reason is kept, and setting a second raises.
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    reason = f"Host {global_state.process_id} stopped with status {status}."
                    _coordinator().key_value_set(_ENDED, reason)
                # Host 0 runs the coordinator, so it must stay until all hosts have the reason.
                _coordinator().wait_at_barrier("sflm_jax/leaving", 3000 * _GRACE_SECONDS)
        finally:
            os._exit(status)


def _watch() -> None:
    """Ends this host when another fails, even in the middle of a collective."""
    try:
        reason = _coordinator().blocking_key_value_get(_ENDED, 1000 * _FOREVER_MS)
    except jax.errors.JaxRuntimeError:
        fail(TRY_AGAIN, "This host lost contact with another. Run the same command to resume.")
    if reason:
        time.sleep(_GRACE_SECONDS)  # This host may be about to report the same cause itself.
        fail(TRY_AGAIN, f"{reason} See its output.")


_watcher = threading.Thread(target=_watch, daemon=True)


def _coordinator() -> Any:
    return global_state.client


def _is_loopback(address: str) -> bool:
    """Names are not looked up: Debian maps a host's own name to 127.0.1.1 on that host alone."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _wait_interruptibly(call: Callable[[], object]) -> None:
    """Blocks in another thread, so that this one can handle signals."""
    outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    _on_abort(TRY_AGAIN)
    threading.Thread(target=run, daemon=True).start()
    try:
        outcome.result()
    except jax.errors.JaxRuntimeError as error:
        raise TransientError(first_line(error)) from error
    if not _exiting.locked():
        _on_abort(None)


@functools.cache  # The cache keeps the callback from being garbage collected.
def _exit_handler(status: int) -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: os._exit(status))


def _on_abort(status: int | None) -> None:
    """JAX aborts the process when a host is lost. This exits with `status` instead.

    A handler from `signal.signal` would run too late, after the process has gone.
    """
    ctypes.CDLL(None).signal(signal.SIGABRT, None if status is None else _exit_handler(status))
