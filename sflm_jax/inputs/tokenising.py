"""Reads and tokenises records for a shard, a block at a time, resuming where it stopped."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from sflm_jax.errors import UserError
from sflm_jax.inputs.records import Fragment, Record, Source
from sflm_jax.inputs.shards import Shard
from sflm_jax.inputs.tokenizer import Tokenizer

_BLOCK_CHARACTERS = 2**21
_COMMIT_SECONDS = 5.0
_PIECE = 2**16  # Characters. Longer documents are tokenised in pieces.
_CONTEXT = 2**9  # Characters on each side of a cut. Text further away is assumed not to matter.
_UP_TO_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


class Position(NamedTuple):
    """Where reading stopped. A shard keeps it as its `progress`."""

    source: int = 0
    records: int = 0  # Records, or fragments of long ones, read from that source.
    documents: int = 0
    empty: int = 0  # Records left out because they have no text.


class Block(NamedTuple):
    texts: list[str]
    places: list[tuple[str, int]]  # Each text's source, and the number of its record there.
    next: Position


def tokenised(
    shard: Shard, tokenizer: Tokenizer, blocks: Iterator[Block], files: int, skip: bool = False
) -> Iterator[tuple[list[str], list[np.ndarray]]]:
    """Each block's texts and ids. A block counts as written once the next is asked for.

    A text that its ids do not spell is refused, or with `skip` gets no ids.
    """
    committed, done = time.monotonic(), Position(**shard.progress).documents
    with (
        tqdm(desc="Tokenising", initial=done, unit=" documents", disable=None) as bar,
        ThreadPoolExecutor(1) as pool,
    ):
        jobs = ((block, pool.submit(tokenizer.encode_batch, block.texts)) for block in blocks)
        # Looking one job ahead keeps the tokenizer's threads busy while this one reads and writes.
        job = next(jobs, None)
        while job:
            ((texts, places, position), encoding), job = job, next(jobs, None)
            ids = encoding.result()
            if lost := list(tokenizer.losses(texts, ids)):
                name, number = places[first := lost[0]]
                reason = tokenizer.describe_loss(texts[first], ids[first])
                loss = f"{name}, record {number}: {reason}"
                if not skip:
                    raise UserError(loss)
                logging.getLogger(__name__).warning("Leaving out %d, such as %s", len(lost), loss)
                for index in lost:
                    ids[index] = ids[index][:0]
            yield texts, ids
            shard.progress = position._asdict()
            bar.set_postfix_str(f"file {min(position.source + 1, files)} of {files}", refresh=False)
            bar.update(position.documents - bar.n)
            if time.monotonic() - committed >= _COMMIT_SECONDS:
                shard.commit()
                committed = time.monotonic()


def read_blocks(
    shard: Shard,
    sources: list[Source],
    read: Callable[[Source], Iterator[Record]],
    limit: int | None,
) -> Iterator[Block]:
    """The records that the shard does not have yet, in blocks."""
    first, done, documents, empty = Position(**shard.progress)
    if documents == limit:
        return
    texts: list[str] = []
    places: list[tuple[str, int]] = []
    characters = records = 0
    for source in range(first, len(sources)):
        name, number, inside_document = sources[source].name, 0, False
        for records, record in enumerate(read(sources[source]), 1):
            whole, inside_document = not inside_document, isinstance(record[0], Fragment)
            number += whole
            if source == first and records <= done:
                continue
            if whole and not inside_document and not all(map(str.strip, record)):
                empty += 1
                continue
            texts += record
            places += [(name, number)] * len(record)
            characters += sum(map(len, record))
            documents += not inside_document
            if characters >= _BLOCK_CHARACTERS or documents == limit:
                yield Block(texts, places, Position(source, records, documents, empty))
                texts, places, characters = [], [], 0
                if documents == limit:
                    return
    yield Block(texts, places, Position(len(sources), 0, documents, empty))


def cut_documents(tokenizer: Tokenizer, records: Iterable[Record]) -> Iterator[Record]:
    """Cuts long documents into pieces whose ids, in order, are those of the whole document.

    All but the last piece of a document are Fragments.
    """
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
