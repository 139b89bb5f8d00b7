"""Measures what checking stored weights and tokens costs: python benchmarks/checksums.py"""

import pathlib
import tempfile
import timeit
from collections.abc import Callable

import jax
import numpy as np
import xxhash
from etils import epath

from sflm_jax import storage
from sflm_jax.commands import config
from sflm_jax.inputs.shards import Shard, cached, crc32
from sflm_jax.storage import checkpoints, exports
from sflm_jax.storage.checksums import checksum
from sflm_jax.tasks.provenance import Provenance


def report(label: str, check: Callable[[], object], load: Callable[[], object]) -> None:
    checking, loading = (min(timeit.repeat(call, number=1, repeat=3)) for call in (check, load))
    print(f"{label}: {checking:.2f} s to check, {loading:.2f} s to load")


def main(folder: epath.Path) -> None:
    settings, rng = config.resolve(config.read_config("owt").all), np.random.default_rng(0)
    spec = settings.spec(settings.task.codec())
    params = jax.tree.map(lambda x: rng.random(x.shape, np.float32), spec.network.param_shapes())
    items = {"ema": params, "schedule": spec.method.adaptive_schedule(spec.network, 512)}
    with checkpoints.Checkpoints(folder, None, Provenance()) as saver:
        saver.save(1, items, {"step": 1, "spec": spec.to_dict(), "settings": settings.to_dict()})
    report("checkpoint", lambda: checksum(params), lambda: storage.read_model(folder))

    stored, export = storage.read_model(folder), folder / "export"
    exports.write(export, stored, stored)
    content = (export / "ema.safetensors").read_bytes()
    report("export", lambda: xxhash.xxh3_64(content), lambda: storage.read_model(export))

    tokens = rng.integers(50_000, size=500_000_000, dtype="<u2")
    shard = cached(pathlib.Path(folder), "text", None, lambda new: new.append("tokens", tokens))
    report("1 GB of tokens", lambda: crc32(tokens.data), lambda: Shard(shard.directory))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(epath.Path(name))
