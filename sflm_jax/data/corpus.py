"""Tokenises documents or pairs into a shard, a block at a time, resuming where it stopped."""

import itertools
import logging
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from sflm_jax.inputs import cutting
from sflm_jax.data.codecs import PairsCodec, TextCodec
from sflm_jax.inputs.formats import Fragment, Record, Source
from sflm_jax.data.settings import DataSettings
from sflm_jax.inputs.shards import Shard
from sflm_jax.inputs.tokenizer import Tokenizer
from sflm_jax.errors import UserError

_BLOCK_CHARACTERS = 2**21
_COMMIT_SECONDS = 5.0


class Position(NamedTuple):
    """How far reading has come. A shard keeps it as its `progress`."""

    source: int = 0
    records: int = 0  # Pairs, or pieces of documents, read from that source.
    documents: int = 0
    empty: int = 0  # Records left out for want of text.


class Block(NamedTuple):
    texts: list[str]
    places: list[tuple[str, int]]  # Each text's source, and the number of its record there.
    next: Position


def write_text(
    codec: TextCodec, settings: DataSettings, sources: list[Source], shard: Shard
) -> None:
    """Writes `tokens`, every document with an EOS after it, and `ends`, where each one ends."""
    tokenizer, eos = codec.tokenizer, np.array([codec.tokenizer.boundary])

    def read(source: Source) -> Iterator[Record]:
        return cutting.pieces(tokenizer, source.read([settings.text_column]))

    blocks = _read_blocks(sources, read, settings.max_documents, Position(**shard.progress))
    for texts, encoded in _tokenised(shard, tokenizer, blocks, len(sources)):
        parts, ends, end = [], [], shard.count("tokens")
        for text, ids in zip(texts, encoded, strict=True):
            parts.append(ids)
            end += len(ids)
            if not isinstance(text, Fragment):
                parts.append(eos)
                ends.append(end := end + 1)
        shard.append("tokens", tokenizer.pack(parts))
        shard.append("ends", np.array(ends, "<i8"))


def write_pairs(
    codec: PairsCodec, settings: DataSettings, sources: list[Source], shard: Shard
) -> None:
    """Writes each split's `tokens`, prompts and answers in turn, and `ends`, where each ends."""
    tokenizer, columns = codec.tokenizer, [settings.prompt_column, settings.answer_column]
    room = codec.length - len(codec.encode_prompt("")) - 1

    def laid_out(block: Block) -> Block:
        texts: list[str] = []
        for parts in map(codec.parts, block.texts[::2], block.texts[1::2]):
            # Tokenising takes much memory, so a pair that cannot possibly fit is made blank.
            texts += parts if len(parts[0]) + len(parts[1]) <= most_characters else ("", "")
        return block._replace(texts=texts)

    most_characters, start = room * tokenizer.longest, Position(**shard.progress)
    blocks = _read_blocks(sources, lambda file: file.read(columns), settings.max_documents, start)
    blocks, skip = map(laid_out, blocks), settings.skip_unspellable
    for texts, ids in _tokenised(shard, tokenizer, blocks, len(sources), skip):
        lengths = np.fromiter(map(len, ids), "<i8")
        fits = (lengths[::2] > 0) & (lengths[1::2] > 0) & (lengths[::2] + lengths[1::2] <= room)
        # A hash of the prompt sends all its repeats the same way, with nothing to remember.
        lots = np.array([zlib.crc32(text.strip().encode(), settings.seed) for text in texts[::2]])
        held_out = lots / 2**32 < settings.validation_share
        for split, chosen in [("train", ~held_out), ("validation", held_out)]:
            kept = np.repeat(chosen & fits, 2)
            shard.append(f"{split}.ends", lengths[kept].cumsum() + shard.count(f"{split}.tokens"))
            shard.append(f"{split}.tokens", tokenizer.pack(list(itertools.compress(ids, kept))))


def _tokenised(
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


def _read_blocks(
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
