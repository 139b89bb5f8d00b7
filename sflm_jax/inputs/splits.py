"""A split: the examples of a data set, laid out as tokens on demand."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sflm_jax.inputs.seen import Hashes, Seen, has_examples, hash_spans
from sflm_jax.tokens import FREE

Indices = Sequence[int] | np.ndarray


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "b l"]
    mask: Bool[np.ndarray, "b l"]  # True where the model writes and is scored; False on the prompt.

    @property
    def prompts(self) -> Int[np.ndarray, "b l"]:
        """The tokens, with FREE where the model writes."""
        return np.where(self.mask, FREE, self.tokens)


class Split:
    """Subclasses write `__len__`, `take` and `hashes`."""

    draws = 0  # How many random numbers `augmented` needs for an example. With 0 it is not called.
    augmentation: Sequence[Any] = (0.0,)  # The settings of `augmented`, for the data's fingerprint.

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, indices: Indices) -> Batch:
        raise NotImplementedError

    def augmented(self, indices: Indices, draws: Float[np.ndarray, "b draws"]) -> Batch:
        """The examples as training sees them. The draws are uniform on [0, 1)."""
        raise NotImplementedError

    def hashes(self) -> Hashes:
        """One for each example. An example is not held out if training has the same hash."""
        raise NotImplementedError

    def seen(self) -> Seen:
        """The hashes of this split, which a model trained on it keeps."""
        return Seen(examples=np.unique(self.hashes()))

    def without(self, seen: Sequence[Seen]) -> "Subset":
        """The examples that are new to a model."""
        return Subset(self, np.flatnonzero(~has_examples(seen, self.hashes())))

    def comparable(self, trained: Seen) -> Seen:
        """Of the training split's hashes, those that count as a leak into this split."""
        return trained

    def spread(self, most: int | None) -> "Subset":
        """At most this many examples, evenly spaced."""
        return Subset(self, spread(len(self), most))


@dataclasses.dataclass(frozen=True)
class Subset(Split):
    split: Split
    indices: Int[np.ndarray, " n"]

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, indices: Indices) -> Batch:
        return self.split.take(self.indices[np.asarray(indices, int)])

    def all(self) -> Batch:
        return self.split.take(self.indices)


@dataclasses.dataclass(frozen=True)
class ArraySplit(Split):
    """Examples that are laid out already."""

    tokens: Int[np.ndarray, "n l"]
    mask: Bool[np.ndarray, "n l"]

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, indices: Indices) -> Batch:
        return Batch(self.tokens[list(indices)], self.mask[list(indices)])

    def hashes(self) -> Hashes:
        ends = np.arange(len(self) + 1) * self.tokens.shape[1]
        return hash_spans(self.tokens.ravel(), ends[:-1], ends[1:])


def spread(count: int, most: int | None) -> Int[np.ndarray, " n"]:
    """At most `most` of `count` indices, evenly spaced."""
    chosen = min(count, most or count)
    return np.arange(chosen) * count // max(chosen, 1)
