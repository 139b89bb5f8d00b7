"""Measures the time that a run spends between its steps, and how long commands take to start.

    python -m benchmarks.overhead [--config.KEY=VALUE ...]

It trains the quickstart, whose short steps make overheads as large as they get.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
from etils import epath

from sflm_jax.commands.jobs import Job
from sflm_jax.main import read_overrides
from sflm_jax.runtime import paths
from sflm_jax.tasks.provenance import Provenance
from sflm_jax.training.loop import Run


def time_between_steps(folder: str, overrides: dict[str, Any]) -> str:
    """Waiting for each step removes all overlap with the host, so the share is an upper bound."""
    settings = Job(config="quickstart", overrides=overrides).settings()
    run = Run(settings, epath.Path(folder), settings.task.prepare(), Provenance())
    step, spans = run._step, []

    def timed_step(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(step(*arguments))
        spans.append((start, time.perf_counter()))
        return result

    run._step = timed_step
    run.start(None, None)
    run.train(save_result=lambda *_: None)
    whole, seconds = spans[-1][1] - spans[0][0], [end - start for start, end in spans]
    median = statistics.median(seconds)
    return (
        f"{len(spans)} steps of {1000 * median:.0f} ms. Between steps: "
        f"{1 - sum(seconds) / whole:.1%} of the run. With all that steps took beyond the median, "
        f"as while a checkpoint is written: {1 - len(spans) * median / whole:.1%}."
    )


def seconds_of(*arguments: str, **environment: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(run := f"{folder}/run")
        print(time_between_steps(run, read_overrides(sys.argv[1:])))
        print(f"import sflm_jax: {seconds_of('-c', 'import sflm_jax'):.2f} s")
        print(f"--help: {seconds_of('-m', 'sflm_jax.main', '--help'):.2f} s")
        brief = ["-m", "sflm_jax.main", "--config=quickstart", "--config.train.steps=1"]
        brief += ["--config.eval.examples=1"]
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        # The puzzles stay in the usual cache, so the two starts differ only by compiling.
        brief += [f"--config.data.cache_dir={paths.cache_root() / 'data'}"]
        for start in ("first", "second"):
            taken = seconds_of(
                *brief, f"--workdir={folder}/{start}", SFLM_JAX_CACHE=f"{folder}/cache"
            )
            print(f"A run of one step, {start} start: {taken:.0f} s")
