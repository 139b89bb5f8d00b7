"""Lays out examples from a shard's memory-mapped arrays."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sflm_jax.data.codecs import PairsCodec, SudokuCodec, TextCodec
from sflm_jax.inputs.seen import Seen, has_examples, has_passages, hash_spans, of_text
from sflm_jax.data.sudoku import apply_symmetries

Indices = Sequence[int] | np.ndarray

_SHORTEST_LINE = 20  # Characters. Shorter lines, such as a speaker's name, recur by chance.
_MOST_WITH_LINES = 2**26  # Tokens. A larger corpus has too many lines to keep their hashes.
_BLOCK = 2**16
_LINE_MARGIN = 2**10  # Tokens, within which a line that crosses a split's edge may end.


class Batch(NamedTuple):
    tokens: np.ndarray  # int32 [batch, length].
    mask: np.ndarray  # bool [batch, length]. True: generate and score. False: prompt.


class Split(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: Indices) -> Batch: ...


class Part(Split, Protocol):
    """A split that can be compared with what a model was trained on."""

    def seen(self) -> Seen:
        """What a model sees by training on it."""

    def without(self, seen: Sequence[Seen]) -> Split:
        """The examples that are new to a model."""


@dataclasses.dataclass(frozen=True)
class Subset:
    split: Split
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, indices: Indices) -> Batch:
        return self.split.take(self.indices[np.asarray(indices, int)])


class PackedText:
    def __init__(self, codec: TextCodec, stream: np.ndarray) -> None:
        self._pieces, self._codec = _rows(stream, codec.length - 2), codec

    def __len__(self) -> int:
        return len(self._pieces)

    def take(self, indices: Indices) -> Batch:
        tokens = np.full((len(indices), self._codec.length), self._codec.vocabulary.bos, np.int32)
        tokens[:, 1:-1] = self._pieces[np.asarray(indices, int)]
        return Batch(tokens, np.ones(tokens.shape, bool))


class TextSplit(PackedText):
    """tokens[start:stop] of a corpus whose documents end at `ends`."""

    def __init__(
        self, codec: TextCodec, tokens: np.ndarray, ends: np.ndarray, start: int, stop: int
    ) -> None:
        super().__init__(codec, tokens[start:stop])
        self.tokens, self.ends, self.start, self.stop = tokens, ends, start, stop

    def between(self, start: int, stop: int) -> "TextSplit":
        return TextSplit(self._codec, self.tokens, self.ends, start, stop)

    def seen(self) -> Seen:
        starts, ends = self._documents()
        whole = (starts >= self.start) & (ends <= self.stop)
        documents = hash_spans(self.tokens, starts[whole], ends[whole])
        tokens = self.tokens[self.start : self.stop]
        lined = tokens if len(tokens) <= _MOST_WITH_LINES else tokens[:0]
        return of_text(documents, hash_spans(lined, *self._lines(lined)), tokens)

    def overlap(self, seen: Sequence[Seen]) -> tuple[np.ndarray, np.ndarray]:
        """For each token, whether its document was seen, and whether its line or passage was."""
        starts, ends = self._documents()
        lengths = np.minimum(ends, self.stop) - np.maximum(starts, self.start)
        documents = has_examples(seen, hash_spans(self.tokens, starts, ends))
        passages = has_passages(seen, self.tokens, self.start, self.stop)
        before = min(self.start, _LINE_MARGIN)
        tokens = self.tokens[self.start - before : self.stop + _LINE_MARGIN]
        lines = self._lines(tokens)
        found = has_examples(seen, hash_spans(tokens, *lines))
        for start, end in lines.T[found] - before:
            passages[max(start, 0) : max(end + 1, 0)] = True
        return documents.repeat(lengths), passages

    def without(self, seen: Sequence[Seen]) -> Split:
        """Drops the seen documents, and then each example of which half was seen elsewhere."""
        in_document, in_passage = self.overlap(seen)
        packed = PackedText(self._codec, self.tokens[self.start : self.stop][~in_document])
        shares = _rows(in_passage[~in_document], self._codec.length - 2).mean(1)
        return Subset(packed, np.flatnonzero(shares < 0.5))

    def _lines(self, tokens: np.ndarray) -> np.ndarray:
        """The starts and ends of the lines that are not short, without their line breaks."""
        tokenizer = self._codec.tokenizer
        is_break = np.array(["\n" in spelling for spelling in tokenizer.spellings])
        is_break[tokenizer.boundary] = True
        lengths = np.fromiter(map(len, tokenizer.spellings), int)
        blocks = range(0, len(tokens) + 1, _BLOCK)
        ends = np.concatenate(
            [i + np.flatnonzero(is_break[tokens[i : i + _BLOCK]]) for i in blocks]
        )
        lines = np.stack([np.append(0, ends + 1)[:-1], ends])
        # A line's first tokens suffice to tell, since each spells at least one character.
        characters = np.zeros(len(ends), int)
        for offset in range(_SHORTEST_LINE):
            at = lines[0] + offset
            characters += lengths[tokens[np.minimum(at, ends)]] * (at < ends)
        return lines[:, characters >= _SHORTEST_LINE]

    def _documents(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and ends of those that lie in this split, if only in part."""
        first, last = np.searchsorted(self.ends, [self.start + 1, self.stop])
        ends = self.ends[first : last + 1]
        return np.append(self.ends[first - 1] if first else 0, ends[:-1]), ends


def _rows(stream: np.ndarray, width: int) -> np.ndarray:
    return stream[: len(stream) // width * width].reshape(-1, width)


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

    def seen(self) -> Seen:
        return Seen(examples=np.unique(self._prompts()))

    def without(self, seen: Sequence[Seen]) -> Split:
        return Subset(self, np.flatnonzero(~has_examples(seen, self._prompts())))

    def _prompts(self) -> np.ndarray:
        starts = np.append(0, self._ends[:, 1])[:-1]
        return hash_spans(self._stream, starts, self._ends[:, 0])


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

    def seen(self) -> Seen:
        return Seen(examples=np.unique(hash_solutions(self.grids[:, 1])))

    def without(self, seen: Sequence[Seen]) -> "SudokuSplit":
        fresh = ~has_examples(seen, hash_solutions(self.grids[:, 1]))
        return SudokuSplit(self.codec, self.grids[fresh])

    def pairs(self) -> list[tuple[str, ...]]:
        """Puzzles and their solutions, as strings of digits."""
        return [tuple("".join(map(str, grid)) for grid in pair) for pair in self.grids]


def hash_solutions(solutions: np.ndarray) -> np.ndarray:
    """For uint8 digits of shape [count, cells]."""
    starts = np.arange(len(solutions)) * solutions.shape[1]
    return hash_spans(solutions.ravel(), starts, starts + solutions.shape[1])
