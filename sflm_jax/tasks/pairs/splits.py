"""Lays out prompts and answers from a shard's arrays."""

import numpy as np

from sflm_jax.inputs.seen import Hashes, hash_spans
from sflm_jax.inputs.splits import Batch, Indices, Split
from sflm_jax.tasks.pairs.codec import PairsCodec


class PairsSplit(Split):
    def __init__(self, codec: PairsCodec, stream: np.ndarray, ends: np.ndarray) -> None:
        self._codec, self._stream, self._ends = codec, stream, ends.reshape(-1, 2)
        self._separator = np.array(codec.encode(codec.separator), np.int32)

    def __len__(self) -> int:
        return len(self._ends)

    def take(self, indices: Indices) -> Batch:
        indices = np.asarray(indices, int)
        middles, ends = self._ends[indices].T
        starts = np.where(indices % len(self), self._ends[indices % len(self) - 1, 1], 0)
        tokenizer, length = self._codec.tokenizer, self._codec.length
        tokens = np.full((len(indices), length), tokenizer.pad, np.int32)
        boundary = np.array([tokenizer.boundary])
        for row, start, middle, end in zip(tokens, starts, middles, ends, strict=True):
            prompt, answer = self._stream[start:middle], self._stream[middle:end]
            ids = np.concatenate([boundary, prompt, self._separator, answer, boundary])
            row[: len(ids)] = ids
        prompt_lengths = 1 + middles - starts + len(self._separator)
        return Batch(tokens, np.arange(length) >= prompt_lengths[:, None])

    def hashes(self) -> Hashes:
        """Of the prompts."""
        starts = np.append(0, self._ends[:, 1])[:-1]
        return hash_spans(self._stream, starts, self._ends[:, 0])
