"""Cuts long documents into pieces whose ids, in order, are those of the whole document."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from sflm_jax.inputs.records import Fragment, Record
from sflm_jax.inputs.tokenizer import Tokenizer

_PIECE = 2**16  # Characters.
_CONTEXT = 2**9  # Characters on each side of a cut. Text further away is assumed not to matter.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


def pieces(tokenizer: Tokenizer, records: Iterable[Record]) -> Iterator[Record]:
    """Pieces to tokenise. All but the last piece of each document are Fragments."""
    rest, inside_document = "", False
    for (text,) in records:
        rest = rest if inside_document else tokenizer.lead
        inside_document = isinstance(text, Fragment)
        for start in range(0, len(text), _PIECE):
            rest += text[start : start + _PIECE]
            while len(rest) > _PIECE + _CONTEXT:
                cut = _find_cut(tokenizer, rest)
                yield (Fragment(rest[:cut]),)
                rest = rest[cut:]
        if not inside_document:
            yield (rest,)


def _find_cut(tokenizer: Tokenizer, text: str) -> int:
    """A place near _PIECE where the two sides, tokenised apart, give the ids of both together."""
    # The tokens of a run such as 1111... depend on where it begins, so start between words.
    start, end = _last_word_end(text, _PIECE - _CONTEXT), _PIECE + _CONTEXT
    (whole,) = tokenizer.encode_batch([text[start:end]])
    nearby = range(_PIECE, _PIECE - _CONTEXT, -1)
    word_end = _last_word_end(text, _PIECE)
    for cut in [word_end, *nearby] if word_end in nearby else nearby:
        (right,) = tokenizer.encode_batch([text[cut:end]])
        left = whole[: len(whole) - len(right)]
        if np.array_equal(whole[len(left) :], right) and np.array_equal(
            left, tokenizer.encode_batch([text[start:cut]])[0]
        ):
            return cut
    # No cut is safe, as inside a huge token or an unknown word. `losses` reports any damage.
    return _PIECE


def _last_word_end(text: str, limit: int) -> int:
    match = _UP_TO_LAST_WORD_END.match(text, 0, limit)
    return match.end() if match else 0
