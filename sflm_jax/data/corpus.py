"""Tokenises documents or pairs into a shard, a block at a time, resuming where it stopped."""

import itertools
import time
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm.auto import tqdm

from sflm_jax.data.codecs import PairsCodec, TextCodec
from sflm_jax.data.formats import Fragment, Record
from sflm_jax.data.settings import DataSettings
from sflm_jax.data.shards import Shard
from sflm_jax.data.sources import Source

_BLOCK_CHARACTERS = 2**21
_COMMIT_SECONDS = 5.0


def write_text(
    shard: Shard, sources: list[Source], codec: TextCodec, settings: DataSettings
) -> None:
    """Writes `tokens`, every document with an EOS after it, and `ends`, where each one ends."""
    tokenizer = codec.tokenizer
    eos = np.array([tokenizer.boundary])
    for block in _blocks(shard, sources, [settings.text_column], settings.max_documents):
        texts = [text for (text,) in block]
        parts, ends, position = [], [], shard.count("tokens")
        for text, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
            parts.append(ids)
            position += len(ids)
            if not isinstance(text, Fragment):
                parts.append(eos)
                ends.append(position := position + 1)
        shard.append("tokens", np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe"))
        shard.append("ends", np.array(ends, "<i8"))


def write_pairs(
    shard: Shard, sources: list[Source], codec: PairsCodec, settings: DataSettings
) -> None:
    """Writes each split's `tokens`, prompts and answers in turn, and `ends`, where each ends."""
    tokenizer = codec.tokenizer
    room = codec.length - len(codec.encode_prompt("")) - 1
    columns = [settings.prompt_column, settings.answer_column]
    for block in _blocks(shard, sources, columns, settings.max_documents):
        texts = [text.strip() for pair in block for text in pair]
        ids = tokenizer.encode_batch(texts)
        splits: dict[str, list[np.ndarray]] = {"train": [], "validation": []}
        for text, prompt, answer in zip(texts[::2], ids[::2], ids[1::2], strict=True):
            if len(prompt) + len(answer) <= room:
                held_out = (
                    zlib.crc32(text.encode(), settings.seed) < settings.validation_share * 2**32
                )
                splits["validation" if held_out else "train"] += prompt, answer
        for split, parts in splits.items():
            if parts:
                ends = shard.count(f"{split}.tokens") + np.cumsum([len(part) for part in parts])
                tokens = np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe")
                shard.append(f"{split}.ends", ends.astype("<i8"))
                shard.append(f"{split}.tokens", tokens)


def _blocks(
    shard: Shard, sources: list[Source], columns: Sequence[str], limit: int | None
) -> Iterator[list[Record]]:
    """The records still to do. A block counts as written once the next is asked for."""
    start = {"source": 0, "record": 0, "documents": 0, "continued": False} | shard.progress
    committed = time.monotonic()
    with tqdm(
        desc="Tokenising", total=limit, initial=start["documents"], unit=" documents", disable=None
    ) as bar:
        for block, shard.progress in _read(sources, columns, limit, **start):
            if block:
                yield block
            bar.set_postfix_str(f"file {shard.progress['source'] + 1}/{len(sources)}", False)
            bar.update(shard.progress["documents"] - bar.n)
            if time.monotonic() - committed >= _COMMIT_SECONDS:
                shard.commit()
                committed = time.monotonic()


def _read(
    sources: list[Source],
    columns: Sequence[str],
    limit: int | None,
    *,
    source: int,
    record: int,
    documents: int,
    continued: bool,
) -> Iterator[tuple[list[Record], dict[str, int]]]:
    """Blocks of records from the given position on, each with the position that follows it."""
    records = (
        (index, number, row)
        for index in range(source, len(sources))
        for number, row in itertools.islice(
            enumerate(sources[index].read(columns), 1), record if index == source else 0, None
        )
    )
    done = documents == limit
    while not done:
        block, characters, done = [], 0, True
        for index, number, row in records:
            if not continued and not any(text and not text.isspace() for text in row):
                continue
            block.append(row)
            continued = isinstance(row[0], Fragment)
            documents += not continued
            characters += sum(map(len, row))
            if documents == limit or characters >= _BLOCK_CHARACTERS:
                done = documents == limit
                break
        if block:
            yield block, dict(source=index, record=number, documents=documents, continued=continued)
