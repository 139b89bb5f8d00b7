"""Lays out examples from a shard's memory-mapped arrays."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sflm_jax.data.codecs import PairsCodec, SudokuCodec, TextCodec
from sflm_jax.data.sudoku import apply_symmetries

Indices = Sequence[int] | np.ndarray


class Batch(NamedTuple):
    tokens: np.ndarray  # int32 [batch, length].
    mask: np.ndarray  # bool [batch, length]. True: generate and score. False: prompt.


class Split(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: Indices) -> Batch: ...


class TextSplit:
    def __init__(self, codec: TextCodec, stream: np.ndarray) -> None:
        width = codec.length - 2
        self._pieces = stream[: len(stream) // width * width].reshape(-1, width)
        self._codec = codec

    def __len__(self) -> int:
        return len(self._pieces)

    def take(self, indices: Indices) -> Batch:
        tokens = np.full((len(indices), self._codec.length), self._codec.vocabulary.bos, np.int32)
        tokens[:, 1:-1] = self._pieces[np.asarray(indices, int)]
        return Batch(tokens, np.ones(tokens.shape, bool))


class PairsSplit:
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


@dataclasses.dataclass(frozen=True)
class SudokuSplit:
    codec: SudokuCodec
    grids: np.ndarray  # Puzzles and their solutions, [count, 2, cells].

    def __len__(self) -> int:
        return len(self.grids)

    def take(self, indices: Indices, symmetries: np.ndarray | None = None) -> Batch:
        grids = self.grids[np.asarray(indices, int)]
        if symmetries is not None:
            grids = apply_symmetries(grids, symmetries)
        return Batch(*self.codec.examples(grids[:, 0], grids[:, 1]))

    def pairs(self) -> list[tuple[str, ...]]:
        """Puzzles and their solutions, as strings of digits."""
        return [tuple("".join(map(str, grid)) for grid in pair) for pair in self.grids]
