"""Hashes of a model's training data, used to check other data for overlap with it.

Checkpoints and exports hold these hashes, so the way they are computed must never change.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from jaxtyping import Bool, Int, UInt64

Hashes = UInt64[np.ndarray, " n"]

PASSAGE = 64  # Tokens.
_MOST_PASSAGES = 2**19  # A larger corpus keeps a random sample of about this many.
_BOILERPLATE_COUNT = 16
_BLOCK = 2**15  # Passages hashed at once, so that the work stays in the CPU's cache.
_BASE = 0x9E3779B97F4A7C15


def _no_hashes() -> Hashes:
    return np.zeros(0, np.uint64)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Seen:
    """The hashes of one training set. The arrays are sorted."""

    examples: Hashes  # Of whole examples, or of the part that identifies each.
    passages: Hashes = dataclasses.field(default_factory=_no_hashes)
    boilerplate: Hashes = dataclasses.field(default_factory=_no_hashes)  # Frequent passages, lines.
    limit: int = 0  # Passages are sampled by keeping the hashes up to this value.
    excused: Hashes = dataclasses.field(default_factory=_no_hashes)  # Matches to ignore; not saved.

    ARRAYS = ("examples", "passages", "boilerplate")

    def excusing_boilerplate(self) -> "Seen":
        """Ignores boilerplate: headers recur in a corpus's validation split without any leak."""
        return dataclasses.replace(self, excused=self.boilerplate)


def hash_spans(tokens: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Hashes:
    """One hash for each tokens[start:end]."""
    view, spans = tokens.data, zip(map(int, starts), map(int, ends), strict=True)
    hashes = (xxhash.xxh3_64_intdigest(view[start:end]) for start, end in spans)
    return np.fromiter(hashes, np.uint64, len(starts))


def of_text(documents: Hashes, lines: Hashes, tokens: np.ndarray) -> Seen:
    limit = min(2**64 * _MOST_PASSAGES // len(tokens), 2**64 - 1)
    blocks = [np.unique_counts(found) for _, found in _passages(tokens, limit)]
    hashes, counts = map(np.concatenate, zip(np.unique_counts(_no_hashes()), *blocks, strict=True))
    passages, inverse = np.unique_inverse(hashes)
    frequent = passages[np.bincount(inverse, counts) >= _BOILERPLATE_COUNT]
    lines, counts = np.unique_counts(lines)
    return Seen(
        examples=np.union1d(documents, lines),
        passages=passages,
        boilerplate=np.union1d(frequent, lines[counts >= _BOILERPLATE_COUNT]),
        limit=limit,
    )


def has_examples(seen: Sequence[Seen], hashes: Hashes) -> Bool[np.ndarray, " n"]:
    found = np.zeros(len(hashes), bool)
    for part in seen:
        found |= _is_in(hashes, part.examples) & ~_is_in(hashes, part.excused)
    return found


def has_passages(
    seen: Sequence[Seen], tokens: np.ndarray, start: int, stop: int
) -> Bool[np.ndarray, " n"]:
    """For each of tokens[start:stop], whether it lies in a passage that was seen.

    Tokens between two sampled passages count as seen if either passage was.
    """
    found, before = np.zeros(stop - start, bool), min(start, PASSAGE - 1)
    tokens = tokens[start - before : stop + PASSAGE - 1]
    for part in seen:
        if len(part.passages) and len(tokens) >= PASSAGE:
            places, hashes = map(np.concatenate, zip(*_passages(tokens, part.limit), strict=True))
            is_excused = _is_in(hashes, part.excused)
            hits = _is_in(hashes, part.passages) & ~is_excused
            gaps = np.diff(places, prepend=0, append=len(tokens) - PASSAGE + 1)
            marks = np.zeros((2, len(tokens)), bool)
            marks[0, : 1 - PASSAGE] = (np.append(hits, False) | np.append(False, hits)).repeat(gaps)
            marks[:, places] = hits, is_excused
            # Extend each mark from a passage's first token to all its tokens.
            for shift in 2 ** np.arange(int(np.log2(PASSAGE))):
                marks[:, shift:] |= marks[:, :-shift]
            found |= (marks[0] & ~marks[1])[before:][: len(found)]
    return found


def _passages(tokens: np.ndarray, limit: int) -> Iterator[tuple[Int[np.ndarray, " n"], Hashes]]:
    """The starts and polynomial hashes of the passages whose hash is at most `limit`."""
    powers, inverses = (
        np.full(_BLOCK + PASSAGE, pow(_BASE, sign, 2**64), np.uint64).cumprod() for sign in (1, -1)
    )
    inverses *= np.uint64(_BASE)  # So that a passage's first token is scrambled too.
    for start in range(0, len(tokens) - PASSAGE + 1, _BLOCK):
        block = tokens[start : start + _BLOCK + PASSAGE - 1]
        sums = np.cumulative_sum(block * powers[: len(block)], include_initial=True)
        hashes = (sums[PASSAGE:] - sums[:-PASSAGE]) * inverses[: len(sums) - PASSAGE]
        (kept,) = np.nonzero(hashes <= np.uint64(limit))
        yield start + kept, hashes[kept]


def _is_in(hashes: Hashes, ordered: Hashes) -> Bool[np.ndarray, " n"]:
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes
