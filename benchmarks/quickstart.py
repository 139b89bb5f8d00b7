"""Trains every method on the quickstart task with the same steps, data and optimiser.

python benchmarks/quickstart.py [--config.KEY=VALUE ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sflm_jax import data
from sflm_jax.commands.jobs import Job
from sflm_jax.main import read_overrides

METHODS = ("sflm", "ar", "mdlm", "duo", "flm", "candi")


def row(method: str, flags: list[str]) -> str:
    flags = [f"--config.method.name={method}", *flags]
    settings = Job(config="quickstart", overrides=read_overrides(flags)).settings()
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "sflm_jax.main",
            "--config=quickstart",
            f"--workdir={folder}",
        ]
        start = time.perf_counter()
        subprocess.run([*command, *flags], check=True, capture_output=True)
        seconds = time.perf_counter() - start
        lines = [json.loads(x) for x in Path(folder, "metrics.jsonl").read_text().splitlines()]
    tokens = settings.train.batch_size * data.make_codec(settings.data).length
    step = 1000 * tokens / statistics.median(line["tokens_per_second"] for line in lines)
    score = "{accuracy:.1%} ({accuracy_low:.1%} to {accuracy_high:.1%})".format(**lines[-1])
    return f"| {method} | {score} | {step:.0f} ms | {seconds:.0f} s |"


if __name__ == "__main__":
    print("| method | solved (95% interval) | a step | the whole command |\n|---|---|---|---|")
    for name in METHODS:
        print(row(name, sys.argv[1:]), flush=True)
