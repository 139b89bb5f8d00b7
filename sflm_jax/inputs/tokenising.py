"""Reads and tokenises records for a shard, a block at a time, resuming where it stopped."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from sflm_jax.errors import UserError
from sflm_jax.inputs.formats import Fragment, Record, Source
from sflm_jax.inputs.shards import Shard
from sflm_jax.inputs.tokenizer import Tokenizer

_BLOCK_CHARACTERS = 2**21
_COMMIT_SECONDS = 5.0


class Position(NamedTuple):
    """How far reading has come. A shard keeps it as its `progress`."""

    source: int = 0
    records: int = 0  # Records, or fragments of long ones, read from that source.
    documents: int = 0
    empty: int = 0  # Records left out for want of text.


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
                loss = (
                    f"{name}, record {number}: {tokenizer.describe_loss(texts[first], ids[first])}"
                )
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
    sources: list[Source],
    read: Callable[[Source], Iterator[Record]],
    limit: int | None,
    start: Position,
) -> Iterator[Block]:
    """The records from `start` on, in blocks."""
    first, done, documents, empty = start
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
