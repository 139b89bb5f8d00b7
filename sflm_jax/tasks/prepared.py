"""A task's data once it is in the cache: its splits, its fingerprint and its hashes."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np

from sflm_jax.inputs.seen import Seen
from sflm_jax.inputs.shards import Shard, cached, digest
from sflm_jax.inputs.splits import Split, Subset
from sflm_jax.tasks.codec import Codec

READER_VERSION = 2  # Raise it when the same files come to give other tokens.
_MOST_UNCACHED = 2**22  # Tokens. The hashes of a larger training split are cached.


@dataclasses.dataclass(frozen=True)
class PreparedData:
    codec: Codec
    shard: Shard
    train: Split
    reserved: Split  # For validation, though training may repeat some of it.
    separate: bool = False  # Whether `reserved` comes from files of its own, and not from `shard`.

    @functools.cached_property
    def validation(self) -> Subset:
        """The reserved examples that do not occur in training."""
        return self.reserved.without([self.seen_by_validation])

    @functools.cached_property
    def seen_by_validation(self) -> Seen:
        return self.seen if self.separate else self.reserved.comparable(self.seen)

    @functools.cached_property
    def seen(self) -> Seen:
        """The hashes of the training split."""
        cache = self.directory.parent
        if len(self.train) * self.codec.length <= _MOST_UNCACHED or not os.access(cache, os.W_OK):
            return self.train.seen()

        def write(shard: Shard) -> None:
            seen = self.train.seen()
            shard.progress = {"limit": seen.limit}
            for name in Seen.ARRAYS:
                shard.append(name, getattr(seen, name))

        shard = cached(cache, "seen", self.fingerprint, write)
        arrays = {name: shard[name].view(np.uint64) for name in Seen.ARRAYS}
        return Seen(**arrays, limit=shard.progress["limit"])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the examples. Checkpoints hold it, so its formula must never change."""
        # The arrays' checksums stand for the content, and one finished example for the layout.
        # A separate validation file is no part of it, so that a run resumes when that changes.
        reserved, example = (
            (0, self.train) if self.separate else (len(self.reserved), self.reserved)
        )
        content = [self.shard.arrays, len(self.train), reserved, *self.train.augmentation]
        layout = [example.take([0]).tokens.tolist(), self.codec.vocabulary.size]
        return digest([content, layout])

    @property
    def directory(self) -> Path:
        return self.shard.directory

    @property
    def by_older_reader(self) -> bool:
        """Whether an earlier release made it, and may have read the files in another way."""
        return self.shard.progress.get("reader", 1) < READER_VERSION
