"""Runs untrusted Python in Monty, an interpreter with no files, environment or network."""

import builtins
import contextlib
import dataclasses
import functools
import importlib
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm.auto import tqdm

from sflm_jax.errors import UserError

MEMORY_BYTES = 64 * 2**20
PRINTED_BYTES = 2**20
ERROR_CHARACTERS = 200
MAX_WORKERS = 8

_REAL_MODULES = {*sys.stdlib_module_names, "numpy", "pandas", "scipy", "sympy"}
# The modules that Monty has in part and that arithmetic is likely to use, and their types.
_PARTIAL = "builtins collections datetime decimal functools itertools math statistics"
_MODULES = {name: importlib.import_module(name) for name in _PARTIAL.split()}
_TYPES = {name: kind for module in _MODULES.values() for name, kind in vars(module).items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    value: object = None  # Of the script's last expression.
    printed: str = ""
    error: str | None = None
    unsupported: bool = False  # Whether the error is for something that Python has and Monty lacks.


def run(scripts: Sequence[str], *, seconds: float) -> list[Outcome]:
    """Runs each script in a fresh interpreter in a worker process, for at most `seconds`."""
    import pydantic_monty as monty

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


def _run_one(pool: Any, seconds: float, script: str) -> Outcome:
    import pydantic_monty as monty

    printed = monty.CollectString(PRINTED_BYTES)
    try:
        with pool.checkout(
            limits={"max_feed_duration_secs": seconds, "max_memory": MEMORY_BYTES},
            # Sleep would not count towards the time limit, and randomness would change verdicts.
            os_policy={"sleep": "zero", "random_start": {"seed": 0}},
        ) as session:
            value = session.feed_run(script, print_callback=printed)
    except monty.MontyError as error:
        cause = error.exception()
        message = f"{type(cause).__name__}: {cause}"[:ERROR_CHARACTERS]
        return Outcome(error=message, unsupported=_python_has_it(message))
    return Outcome(value=value, printed=printed.output)


def _python_has_it(error: str) -> bool:
    """Whether Python has what Monty's error says is missing. Names are looked up, never run."""
    kind, names = error.partition(":")[0], re.findall(r"'([\w.]+)'", error)
    match kind, names:
        case "NotImplementedError", _:
            return "support" in error
        case "NameError", [name]:
            return hasattr(builtins, name)
        case "ModuleNotFoundError", [module]:
            return module.partition(".")[0] in _REAL_MODULES
        case ("AttributeError", [owner, name]) | ("ImportError", [name, owner]):
            owners = (_TYPES.get(owner.rpartition(".")[2]), _MODULES.get(owner))
            return any(found is not None and name in dir(found) for found in owners)
    return False
