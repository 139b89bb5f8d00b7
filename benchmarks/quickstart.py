"""Trains every method on the quickstart task with the same steps, data and optimiser.

python benchmarks/quickstart.py [--config.KEY=VALUE ...]
"""

import statistics
import subprocess
import sys
import tempfile
import time

from etils import epath

from sflm_jax.commands import config
from sflm_jax.main import read_overrides
from sflm_jax.methods import METHODS
from sflm_jax.training.logs import read_metrics


def row(method: str, flags: list[str]) -> str:
    flags = [f"--config.method.name={method}", *flags]
    settings = config.resolve(config.read_config("quickstart").all, read_overrides(flags))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sflm_jax.main", "--config=quickstart", *flags]
        start = time.perf_counter()
        subprocess.run([*command, f"--workdir={folder}"], check=True, capture_output=True)
        seconds = time.perf_counter() - start
        lines = read_metrics(epath.Path(folder))
    tokens = settings.train.batch_size * settings.task.codec().length
    step = 1000 * tokens / statistics.median(line["tokens_per_second"] for line in lines)
    score = "{accuracy:.1%} ({accuracy_low:.1%} to {accuracy_high:.1%})".format(**lines[-1])
    return f"| {method} | {score} | {step:.0f} ms | {seconds:.0f} s |"


if __name__ == "__main__":
    print("| method | solved (95% interval) | a step | the whole command |\n|---|---|---|---|")
    for name in METHODS:
        print(row(name, sys.argv[1:]), flush=True)
