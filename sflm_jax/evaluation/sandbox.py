"""Runs untrusted Python in Monty, an interpreter with no files, environment or network."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import pydantic_monty as monty
from tqdm.auto import tqdm

from sflm_jax.errors import UserError

MEMORY_BYTES = 64 * 2**20
PRINTED_BYTES = 2**20
ERROR_CHARACTERS = 200
MAX_WORKERS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    value: object = None  # Of the script's last expression.
    printed: str = ""
    error: str | None = None


def run(scripts: Sequence[str], *, seconds: float) -> list[Outcome]:
    """Runs each script in a fresh interpreter in a worker process, for at most `seconds`."""
    if not 0 < seconds < float("inf"):
        raise UserError(f"The time limit is {seconds} seconds. Give a positive, finite number.")
    workers = min(os.cpu_count() or 1, MAX_WORKERS)
    with contextlib.ExitStack() as stack:
        try:
            pool = stack.enter_context(monty.Monty(max_processes=workers))
        except (FileNotFoundError, RuntimeError) as error:
            raise UserError(
                f"The sandbox cannot start: {error}. Reinstall pydantic-monty, or point "
                "MONTY_BIN at its `monty` program."
            ) from error
        threads = stack.enter_context(ThreadPoolExecutor(workers))
        outcomes = threads.map(functools.partial(_run_one, pool, seconds), scripts)
        return list(tqdm(outcomes, "Running programs", len(scripts), leave=False, delay=1))


def _run_one(pool: monty.Monty, seconds: float, script: str) -> Outcome:
    printed = monty.CollectString(PRINTED_BYTES)
    try:
        with pool.checkout(
            limits={"max_feed_duration_secs": seconds, "max_memory": MEMORY_BYTES},
            # Sleep would not count towards the time limit, and chance would change verdicts.
            os_policy={"sleep": "zero", "random_start": {"seed": 0}},
        ) as session:
            value = session.feed_run(script, print_callback=printed)
    except monty.MontyError as error:
        cause = error.exception()
        return Outcome(error=f"{type(cause).__name__}: {cause}"[:ERROR_CHARACTERS])
    return Outcome(value=value, printed=printed.output)
