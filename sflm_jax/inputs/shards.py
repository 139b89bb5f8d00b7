"""A shard: a folder of flat, append-only arrays with a manifest that says how much is valid."""

import contextlib
import errno
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
from zlib_ng.zlib_ng import crc32  # The same CRC as zlib's, several times as fast.

from sflm_jax.errors import UserError

FORMAT = 1
_READ_BYTES = 2**18


class Shard:
    """When writing resumes, anything appended after the last `commit` is dropped."""

    def __init__(self, directory: Path, *, verify: bool = True) -> None:
        """A damaged shard opens as an empty one, so that it is made again."""
        self.directory = directory
        self._manifest = directory / "manifest.json"
        self._files: dict[str, BinaryIO] = {}
        try:
            manifest = json.loads(self._manifest.read_text())
            version = manifest["format"]
            if version == FORMAT:
                self.arrays: dict[str, dict[str, Any]] = manifest["arrays"]
                self.progress: dict[str, Any] = manifest["progress"]  # Set by the writer.
                self.complete: bool = manifest["complete"]
                intact = not verify or all(map(self._is_intact, self.arrays))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            version, intact = FORMAT, False
        if version != FORMAT:
            raise UserError(
                f"{directory} has format {version}, and this version of sflm-jax reads "
                f"format {FORMAT}. Upgrade sflm-jax, or set data.cache_dir to another folder."
            )
        if not intact:
            self.arrays, self.progress, self.complete = {}, {}, False

    def __getitem__(self, name: str) -> np.ndarray:
        if not self.count(name):
            return np.zeros(0, np.int64)
        dtype = self.arrays[name]["dtype"]
        return np.asarray(np.memmap(self._path(name), dtype, "r", shape=self.count(name)))

    def count(self, name: str) -> int:
        return self.arrays[name]["count"] if name in self.arrays else 0

    def append(self, name: str, values: np.ndarray) -> None:
        entry = self.arrays.setdefault(name, {"dtype": values.dtype.str, "count": 0, "crc32": 0})
        if name not in self._files:
            if not entry["count"]:  # Truncating would crash a job that has the old file mapped.
                self._path(name).unlink(missing_ok=True)
            self._files[name] = self._path(name).open("ab")
            self._files[name].truncate(entry["count"] * values.itemsize)
        self._files[name].write(values.data)
        entry["count"] += values.size
        entry["crc32"] = crc32(values.data, entry["crc32"])

    def commit(self, *, complete: bool = False) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        self.complete = complete
        state = {"complete": complete, "arrays": self.arrays, "progress": self.progress}
        draft = self._manifest.with_suffix(".tmp")
        draft.write_text(json.dumps({"format": FORMAT, **state}, indent=1))
        draft.replace(self._manifest)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _path(self, name: str) -> Path:
        return self.directory / f"{name}.bin"

    def _is_intact(self, name: str) -> bool:
        entry, crc = self.arrays[name], 0
        left = entry["count"] * np.dtype(entry["dtype"]).itemsize
        with self._path(name).open("rb") as file:
            while block := file.read(min(left, _READ_BYTES)):
                crc, left = crc32(block, crc), left - len(block)
        return not left and crc == entry["crc32"]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def complete_shards(cache: Path, task: str) -> Iterator[Shard]:
    """The cache's complete shards for a task. Their checksums are not verified."""
    for directory in sorted(cache.glob(f"{task}-v{FORMAT}-*")):
        with contextlib.suppress(OSError, UserError):  # Unreadable, or of a newer format.
            if (shard := Shard(directory, verify=False)).complete:
                yield shard


def cached(cache: Path, task: str, recipe: Any, build: Callable[[Shard], None]) -> Shard:
    """The shard for a recipe, which `build` writes or resumes unless it is complete."""
    directory = cache / f"{task}-v{FORMAT}-{digest(recipe)}"
    try:
        # A complete shard needs no lock, so a cache may be read-only.
        if (shard := Shard(directory)).complete:
            return shard
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory / "lock")
        try:
            held = lock.acquire(timeout=0)
        except filelock.Timeout:
            logging.getLogger(__name__).warning("Waiting for another job to prepare %s", directory)
            held = lock.acquire()
        with held, contextlib.closing(Shard(directory)) as shard:
            if not shard.complete:
                build(shard)
                shard.commit(complete=True)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise UserError(
            f"Cannot write the prepared data to {directory}: {error.strerror or error}. "
            + ("Free some space and run again to resume, or set" if full else "Set")
            + " data.cache_dir to another folder."
        ) from error
    return shard
