"""One measurement for `benchmarks.speed`, printed as JSON.

Peak memory is the device's on an accelerator. On a CPU it is the resident size of the whole
process after the first call, read from Linux's /proc.
"""

import json
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Case = dict[str, Any]
_OPTIONS = {"top1": {"top_k": 1}, "topk": {"top_k": 8}, "stochastic": {"velocity": "stochastic"}}


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    if "sflm_jax" in sys.modules:  # Its libraries may import PyTorch too.
        if stats := sys.modules["jax"].devices()[0].memory_stats():
            return stats["peak_bytes_in_use"]
    elif "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        return sys.modules["torch"].cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def timed(call: Callable[[], Any], repeats: int) -> dict[str, Any]:
    seconds = []
    for repeat in range(repeats + 1):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
        if repeat == 0:
            reset_peak()
    return {"first_call": seconds[0], "seconds": seconds[1:], "peak_bytes": peak_bytes()}


def matmul(repeats: int) -> dict[str, Any]:
    import jax

    device = jax.devices()[0]
    size, dtype = (3072, "float32") if device.platform == "cpu" else (8192, "bfloat16")
    x, square = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(lambda x: x @ x)
    best = min(timed(lambda: square(x).block_until_ready(), repeats)["seconds"])
    return {"device": device.device_kind, "dtype": dtype, "rate": 2 * size**3 / best}


def peer(form: Any, case: Case, repeats: int) -> dict[str, Any]:
    import torch

    from benchmarks.peer import make

    return timed(make(case, form, "cuda" if torch.cuda.is_available() else "cpu"), repeats)


def write_inputs(vocabulary: int, folder: str | Path) -> None:
    """A made-up tokenizer and corpus."""
    import tokenizers

    words = {f"w{i}": i for i in range(vocabulary - 2)}  # EOS and PAD are added.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    Path(folder, "tokenizer.json").write_text(tokenizer.to_str())
    Path(folder, "corpus.txt").write_text(" ".join(random.choices(list(words), k=200_000)))


def settings_for(case: Case, folder: Path) -> dict[str, Any]:
    """The paper's settings at the case's size."""
    write_inputs(case["vocabulary"], folder)
    return {
        "method": {"name": case["method"], case["method"]: case.get("options", {})},
        "model": {key: case[key] for key in ("backbone", "width", "depth", "heads")},
        "data.path": str(folder / "corpus.txt"),
        "data.tokenizer": str(folder / "tokenizer.json"),
        "data.length": case["length"],
        "data.cache_dir": str(folder),
        "train": {"batch_size": case["batch"], "log_every": case.get("log_every", 1)},
        "eval.judge": None,
    }


def our_training(case: Case, repeats: int, folder: Path) -> dict[str, Any]:
    """Reads the speed that a real run logs, input and logging included."""
    import sflm_jax

    settings, log, start = (
        settings_for(case, folder),
        folder / "run/metrics.jsonl",
        time.perf_counter(),
    )
    job = threading.Thread(
        target=sflm_jax.train, args=("owt", folder / "run", settings), daemon=True
    )
    job.start()

    def wait_for(count: int) -> list[str]:
        while len(lines := log.read_text().split("\n")[:-1] if log.exists() else []) < count:
            if not job.is_alive():
                sys.exit("Training stopped.")
            time.sleep(0.05)
        return lines[:count]

    wait_for(1)
    first_call = time.perf_counter() - start
    reset_peak()
    speeds = [json.loads(line)["tokens_per_second"] for line in wait_for(repeats + 1)[1:]]
    seconds = [case["batch"] * case["length"] / speed for speed in speeds]
    return {"first_call": first_call, "seconds": seconds, "peak_bytes": peak_bytes()}


def our_sampling(case: Case, repeats: int, folder: Path) -> dict[str, Any]:
    import jax
    import numpy as np

    from sflm_jax import LanguageModel, storage
    from sflm_jax.commands import config

    settings = config.resolve(settings_for(case, folder))
    spec, rng = settings.spec(settings.task.codec()), np.random.default_rng(0)
    shapes = spec.param_shapes()
    params = jax.tree.map(lambda x: 0.02 * rng.standard_normal(x.shape, np.float32), shapes)
    lm = LanguageModel(
        storage.StoredModel(spec=spec, params=params, schedule_table=None, weights="ema", step=0)
    )
    del params
    options = {
        "steps": case["steps"],
        "batch_size": case["batch"],
        **_OPTIONS.get(case["work"], {}),
    }
    return timed(lambda: lm.generate([""] * case["batch"], **options), repeats)


if __name__ == "__main__":
    contender, case, repeats = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        os.environ["SFLM_JAX_CACHE"] = name  # So that the first call compiles.
        if contender == "ours":
            ours = our_training if case["work"] == "train" else our_sampling
            result = ours(case, repeats, Path(name))
        else:
            result = matmul(repeats) if contender == "matmul" else peer(contender, case, repeats)
        print(json.dumps(result), flush=True)
    os._exit(0)  # The run is still training.
