"""Kills a training run at random moments, and checks that it ends exactly as an unbroken one.

    python benchmarks/kills.py --kills 50

Every other kill is aimed at a checkpoint that is being written.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from sflm_jax import storage

SETTINGS = {
    "data.length": 16,
    "model.width": 32,
    "model.depth": 2,
    "model.heads": 2,
    "model.dropout": 0.1,
    "model.block": None,  # Every restart traces the step again, and blocks double that.
    "model.mixing": 0,
    "method.sflm.posterior_input": False,
    "method.sflm.adapt_after": 0,
    "method.sflm.adapt_every": 4,
    "train.batch_size": 8,
    "train.log_every": 3,
    "train.checkpoint_every": 10,
    "eval.every": 40,
    "eval.examples": 8,
    "eval.draws": 0,
    "sample.steps": 2,
}
STEPS_FOR_EACH_KILL = 30


def start(folder: Path, name: str, steps: int) -> subprocess.Popen[bytes]:
    settings = SETTINGS | {"train.steps": steps, "data.path": folder / "corpus.txt"}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "sflm_jax.main", "--config=text", f"--workdir={folder / name}"]
    with (folder / f"{name}.log").open("ab") as log:
        return subprocess.Popen([*command, *flags], stdout=log, stderr=log)


def unfinished_saves(run: Path) -> set[Path]:
    return set(run.glob("checkpoints/*tmp*"))


def kill_once(folder: Path, steps: int, rng: random.Random, during_save: bool) -> tuple[bool, bool]:
    """Returns whether the job was still running, and whether it left half a checkpoint."""
    run, began = folder / "broken", time.time()
    stale = unfinished_saves(run)
    process = start(folder, "broken", steps)

    def wait_until(condition: object) -> None:
        while process.poll() is None and not condition():  # type: ignore[operator]
            time.sleep(0.002)

    # The job rewrites run.json just before it touches the logs and checkpoints.
    settings = run / "run.json"
    wait_until(lambda: settings.exists() and settings.stat().st_mtime > began)
    if during_save:
        wait_until(lambda: not stale & unfinished_saves(run))
        wait_until(lambda: unfinished_saves(run))
    time.sleep(rng.uniform(0, 0.15 if during_save else 1.5))
    process.kill()
    status = process.wait()
    if status not in (0, -9):
        sys.exit((folder / "broken.log").read_text())
    return status == -9, bool(unfinished_saves(run))


def outcome(run: Path) -> tuple[list[np.ndarray], list[dict[str, float]]]:
    models = [storage.read_model(run, ema=ema) for ema in (True, False)]
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    arrays = jax.tree.leaves([(model.params, model.schedule_table) for model in models])
    return arrays, [line | {"tokens_per_second": 0} for line in lines]


def main(kills: int, seed: int) -> None:
    rng, steps = random.Random(seed), STEPS_FOR_EACH_KILL * (kills + 3)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "corpus.txt").write_text("".join(rng.choices("abc de", k=3000)))
        start(folder, "whole", steps).wait()
        results = [kill_once(folder, steps, rng, during_save=n % 2 == 1) for n in range(kills)]
        if start(folder, "broken", steps).wait():
            sys.exit((folder / "broken.log").read_text())
        (weights, lines), (our_weights, our_lines) = (
            outcome(folder / n) for n in ("whole", "broken")
        )
    killed, torn = np.sum(results, 0)
    print(f"{killed} kills, of which {torn} left half a checkpoint, in a run of {steps} steps.")
    if not all(map(np.array_equal, weights, our_weights)) or lines != our_lines:
        sys.exit("The weights or the logs differ from those of an unbroken run.")
    if killed < kills:
        sys.exit("The run ended before the last kill.")
    print(f"Weights, EMA, schedule and all {len(lines)} log lines equal the unbroken run's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
