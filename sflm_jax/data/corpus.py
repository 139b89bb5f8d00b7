"""Tokenises documents or pairs into a shard, a block at a time, resuming where it stopped."""

import itertools
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from sflm_jax.data.codecs import PairsCodec, TextCodec
from sflm_jax.data.formats import Fragment, Source
from sflm_jax.data.settings import DataSettings
from sflm_jax.data.shards import Shard
from sflm_jax.data.tokenizer import Tokenizer

_BLOCK_CHARACTERS = 2**21
_COMMIT_SECONDS = 5.0


class Position(NamedTuple):
    """How far reading has come. A shard keeps it as its `progress`."""

    source: int = 0
    records: int = 0  # Read from that source.
    documents: int = 0
    empty: int = 0  # Records left out for want of text.
    inside_document: bool = False


def write_text(
    codec: TextCodec, settings: DataSettings, sources: list[Source], shard: Shard
) -> None:
    """Writes `tokens`, every document with an EOS after it, and `ends`, where each one ends."""
    tokenizer, columns = codec.tokenizer, [settings.text_column]
    eos = np.array([tokenizer.boundary])
    blocks = _read_blocks(sources, columns, settings.max_documents, Position(**shard.progress))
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
    blocks = _read_blocks(sources, columns, settings.max_documents, Position(**shard.progress))
    stripped = (([text.strip() for text in texts], position) for texts, position in blocks)
    for texts, ids in _tokenised(shard, tokenizer, stripped, len(sources)):
        lengths = np.fromiter(map(len, ids), "<i8")
        fits = lengths[::2] + lengths[1::2] <= room
        # A hash of the prompt sends all its repeats the same way, with nothing to remember.
        lots = np.array([zlib.crc32(prompt.encode(), settings.seed) for prompt in texts[::2]])
        held_out = lots / 2**32 < settings.validation_share
        for split, chosen in [("train", ~held_out), ("validation", held_out)]:
            kept = np.repeat(chosen & fits, 2)
            shard.append(f"{split}.ends", lengths[kept].cumsum() + shard.count(f"{split}.tokens"))
            shard.append(f"{split}.tokens", tokenizer.pack(list(itertools.compress(ids, kept))))


def _tokenised(
    shard: Shard, tokenizer: Tokenizer, blocks: Iterator[tuple[list[str], Position]], files: int
) -> Iterator[tuple[list[str], list[np.ndarray]]]:
    """Each block's texts and ids. A block counts as written once the next is asked for."""
    committed, done = time.monotonic(), Position(**shard.progress).documents
    with (
        tqdm(desc="Tokenising", initial=done, unit=" documents", disable=None) as bar,
        ThreadPoolExecutor(1) as pool,
    ):
        jobs = ((texts, at, pool.submit(tokenizer.encode_batch, texts)) for texts, at in blocks)
        # Looking one job ahead keeps the tokenizer's threads busy while this one reads and writes.
        job = next(jobs, None)
        while job:
            (texts, position, encoded), job = job, next(jobs, None)
            yield texts, encoded.result()
            shard.progress = position._asdict()
            bar.set_postfix_str(f"file {position.source + 1} of {files}", refresh=False)
            bar.update(position.documents - bar.n)
            if time.monotonic() - committed >= _COMMIT_SECONDS:
                shard.commit()
                committed = time.monotonic()


def _read_blocks(
    sources: list[Source], columns: Sequence[str], limit: int | None, start: Position
) -> Iterator[tuple[list[str], Position]]:
    """The records' texts from `start` on, in blocks, each with the position that follows it."""
    first, records, documents, empty, inside_document = start
    if documents == limit:
        return
    texts: list[str] = []
    characters = 0
    for source in range(first, len(sources)):
        records = records if source == first else 0
        for record in itertools.islice(sources[source].read(columns), records, None):
            records += 1
            if not inside_document and not all(map(str.strip, record)):
                empty += 1
                continue
            texts += record
            characters += sum(map(len, record))
            inside_document = isinstance(record[0], Fragment)
            documents += not inside_document
            if characters >= _BLOCK_CHARACTERS or documents == limit:
                yield texts, Position(source, records, documents, empty, inside_document)
                texts, characters = [], 0
                if documents == limit:
                    return
    yield texts, Position(len(sources) - 1, records, documents, empty)
