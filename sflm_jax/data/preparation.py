"""From settings to a training and a validation split, by way of the cache."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from sflm_jax.data import corpus, generator
from sflm_jax.data.codecs import Codec, PairsCodec, SudokuCodec, TextCodec, make_codec
from sflm_jax.inputs.seen import PASSAGE, Seen
from sflm_jax.inputs.selection import NotData, training_sources
from sflm_jax.data.settings import DataSettings
from sflm_jax.inputs.shards import Shard, cached, complete_shards, digest
from sflm_jax.data.splits import PairsSplit, Part, Split, SudokuSplit, TextSplit
from sflm_jax.errors import UserError
from sflm_jax.runtime.paths import cache_root, is_remote

_log = logging.getLogger(__name__)

_READER_VERSION = 2  # Raise it when the same files come to give other tokens.
_HASHED_AFRESH = 2**22  # Tokens. The hashes of more are cached.
_FILTERED_AT_ONCE = 2**24  # Tokens.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreparedData:
    settings: DataSettings
    codec: Codec
    shard: Shard
    train: Part
    reserved: Part  # For validation, though training may repeat some of it.

    @functools.cached_property
    def validation(self) -> Split:
        """The reserved examples that do not occur in training."""
        return self.reserved.without([self.seen_by_validation])

    @functools.cached_property
    def seen_by_validation(self) -> Seen:
        """Boilerplate is excused, unless the validation text has nothing else."""
        if isinstance(self.reserved, TextSplit) and len(self.seen.boilerplate):
            new = ~self.reserved.overlap([self.seen])[1][:-1]  # Without the corpus's last EOS.
            if not (new.any() or self.is_one_phrase):
                return self.seen
        return self.seen.excusing_boilerplate()

    @property
    def is_one_phrase(self) -> bool:
        """Whether it only repeats a few words, as text made to try out a command does."""
        return len(self.seen.boilerplate) > 0 and 0 < len(self.seen.passages) <= 2 * PASSAGE

    @functools.cached_property
    def seen(self) -> Seen:
        """What a model sees by training on this."""
        cache = self.directory.parent
        if len(self.train) * self.codec.length <= _HASHED_AFRESH or not os.access(cache, os.W_OK):
            return self.train.seen()

        def write(shard: Shard) -> None:
            seen = self.train.seen()
            shard.progress = {"limit": seen.limit}
            for name in Seen.ARRAYS:
                shard.append(name, getattr(seen, name))

        shard = cached(cache, "seen", self.fingerprint, write)
        arrays = {name: shard[name].view(np.uint64) for name in Seen.ARRAYS}
        return Seen(**arrays, limit=shard.progress["limit"])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the examples themselves, wherever they came from. Checkpoints hold it."""
        # The arrays' checksums stand for the content, and one finished example for the layout.
        sizes = [len(self.train), len(self.reserved), float(self.settings.prompt_rate)]
        layout = [self.reserved.take([0]).tokens.tolist(), self.codec.vocabulary.size]
        return digest([[self.shard.arrays, *sizes, *["augmented"] * self.augment], layout])

    @property
    def directory(self) -> Path:
        return self.shard.directory

    @property
    def augment(self) -> bool:
        return self.settings.task == "sudoku" and self.settings.sudoku.augment

    @property
    def by_older_reader(self) -> bool:
        """Whether an earlier release made it, and may have read the files in another way."""
        return self.shard.progress.get("reader", 1) < _READER_VERSION


def prepare(
    settings: DataSettings, not_data: NotData | None = None, codec: Codec | None = None
) -> PreparedData:
    """Makes the examples, or finds them in the cache. `codec` is for a trained model's own."""
    if settings.prompt_rate and settings.task != "text":
        raise UserError(f"data.prompt_rate is for text; {settings.task} has prompts. Set it to 0.")
    if settings.skip_unspellable and settings.task != "pairs":
        raise UserError(f"data.skip_unspellable is for pairs, not {settings.task}. Unset it.")
    codec = codec or make_codec(settings)
    if isinstance(codec, SudokuCodec):
        return _split(settings, codec, _sudoku_shard(settings))
    shard = _corpus_shard(settings, codec, not_data or NotData())
    prepared = _split(settings, codec, shard)
    if empty := shard.progress.get("empty"):
        _log.warning("Leaving out %d record(s) of %s that lack text.", empty, settings.path)
    if isinstance(codec, TextCodec):
        return _with_enough_validation(prepared)
    if len(prepared.train) + len(prepared.reserved) < shard.progress["documents"]:
        _log.warning("%s; the others are left out.", _fitting(settings, shard))
    return prepared


def find_prepared(settings: DataSettings, codec: Codec, fingerprint: str) -> PreparedData | None:
    """The data with this fingerprint if the cache has it, whatever has become of its files."""

    def has_fingerprint(shard: Shard) -> bool:
        with contextlib.suppress(UserError, OSError, ValueError):  # It does not suit the settings.
            return _split(settings, codec, shard).fingerprint == fingerprint
        return False

    for candidate in filter(has_fingerprint, complete_shards(_cache(settings), settings.task)):
        if (shard := Shard(candidate.directory)).complete:
            return _split(settings, codec, shard)
    return None


def _split(settings: DataSettings, codec: Codec, shard: Shard) -> PreparedData:
    train: Part
    reserved: Part
    if isinstance(codec, SudokuCodec):
        grids, cut = shard["grids"].reshape(-1, 2, codec.size**2), settings.sudoku.train_puzzles
        if len(grids) <= cut:
            raise UserError(f"{shard.directory} holds too few puzzles.")
        train, reserved = SudokuSplit(codec, grids[:cut]), SudokuSplit(codec, grids[cut:])
    elif isinstance(codec, PairsCodec):
        train, reserved = _split_pairs(settings, codec, shard)
    else:
        train, reserved = _split_text(settings, codec, shard)
    return PreparedData(settings=settings, codec=codec, shard=shard, train=train, reserved=reserved)


def _split_text(settings: DataSettings, codec: TextCodec, shard: Shard) -> tuple[Part, Part]:
    tokens, ends, width = shard["tokens"], shard["ends"], codec.length - 2
    if not len(tokens):
        raise UserError(f"{settings.path} holds no text. Point data.path at files that do.")
    held_out = round(len(tokens) * settings.validation_share)
    if settings.validation_documents and settings.validation_documents < len(ends):
        held_out = min(held_out, len(tokens) - int(ends[-settings.validation_documents - 1]))
    cut = shard.progress.get("cut", len(tokens) - max(held_out, width))
    if min(cut, len(tokens) - cut) < width:
        raise UserError(
            f"{settings.path} has {len(tokens):,} tokens, too few for a training and a validation "
            f"example of data.length={codec.length}. Add text, or lower data.length or "
            "data.validation_share."
        )
    train = TextSplit(codec, tokens, ends, 0, cut)
    return train, train.between(cut, len(tokens))


def _with_enough_validation(prepared: PreparedData) -> PreparedData:
    """If training repeats most of the validation text, takes the repeats out of training.

    A corpus that is nearly all repeats stays whole, and has little or nothing to validate on.
    """
    train, reserved, settings = prepared.train, prepared.reserved, prepared.settings
    assert isinstance(train, TextSplit) and isinstance(reserved, TextSplit)
    if 2 * len(prepared.validation) >= len(reserved):
        return prepared

    def write(shard: Shard) -> None:
        seen = [reserved.seen().excusing_boilerplate()]
        bounds = [*range(0, train.stop, _FILTERED_AT_ONCE), train.stop, reserved.stop]
        for start, stop in itertools.pairwise(bounds):
            shard.progress = {"reader": _READER_VERSION, "cut": shard.count("tokens")}
            repeats = train.between(start, stop).overlap(seen if start < train.stop else [])
            ends = train.ends[(start < train.ends) & (train.ends <= stop)] - start
            kept = ~np.logical_or(*repeats)
            ends = kept.cumsum(dtype="<i8")[ends - 1][kept[ends - 1]]
            shard.append("ends", ends + shard.count("tokens"))
            shard.append("tokens", train.tokens[start:stop][kept])

    shard = cached(prepared.directory.parent, "text", [prepared.fingerprint], write)
    left = shard.progress["cut"]
    if left < max(0.75 * train.stop, prepared.codec.length):
        return prepared
    _log.warning(
        "Not training on %d tokens of %s that repeat its validation text.",
        train.stop - left,
        settings.path,
    )
    return _split(settings, prepared.codec, shard)


def _split_pairs(settings: DataSettings, codec: PairsCodec, shard: Shard) -> tuple[Part, Part]:
    train, validation = (
        PairsSplit(codec, shard[f"{name}.tokens"], shard[f"{name}.ends"])
        for name in ("train", "validation")
    )
    if not shard.progress["documents"]:
        raise UserError(f"{settings.path} holds no pairs. Point data.path at files that do.")
    if not train and not validation:
        other = ", or change data.tokenizer" * settings.skip_unspellable
        raise UserError(f"{_fitting(settings, shard)}. Raise data.length{other}.")
    if not train or not validation:
        raise UserError(
            f"{_fitting(settings, shard)}, and data.validation_share={settings.validation_share} "
            f"holds out {'all' if validation else 'none'} of them. Change the share or add pairs."
        )
    return train, validation


def _fitting(settings: DataSettings, shard: Shard) -> str:
    kept = (shard.count("train.ends") + shard.count("validation.ends")) // 2
    return (
        f"{kept:,} of the {shard.progress['documents']:,} pairs in {settings.path} fit in "
        f"data.length={settings.length}{' and can be spelled' * settings.skip_unspellable}"
    )


def _sudoku_shard(settings: DataSettings) -> Shard:
    if settings.path:
        raise UserError(f"Sudoku puzzles are generated, not read. Unset data.path={settings.path}.")
    sudoku = settings.sudoku
    count = sudoku.train_puzzles + sudoku.validation_puzzles
    return cached(
        _cache(settings),
        "sudoku",
        [sudoku.size, sudoku.clues, count, settings.seed],
        lambda new: new.append("grids", generator.generate(sudoku, settings.seed)),
    )


def _corpus_shard(settings: DataSettings, codec: TextCodec | PairsCodec, other: NotData) -> Shard:
    if not settings.path:
        raise UserError("There is no data to read. Name it with --config.data.path=FILE_OR_FOLDER.")
    folders = [*other.folders, _cache(settings)]
    sources = training_sources(settings.path, dataclasses.replace(other, folders=folders))
    recipe: list[Any] = [_READER_VERSION, [source.identity for source in sources]]
    if isinstance(codec, TextCodec):
        recipe += [codec.tokenizer.json, settings.text_column]
        write = functools.partial(corpus.write_text, codec)
    else:
        recipe += [codec.to_dict(), settings.prompt_column, settings.answer_column]
        recipe += [settings.validation_share, settings.seed, settings.skip_unspellable]
        write = functools.partial(corpus.write_pairs, codec)

    def build(shard: Shard) -> None:
        write(settings, sources, shard)
        shard.progress["reader"] = _READER_VERSION

    return cached(_cache(settings), settings.task, [*recipe, settings.max_documents], build)


def _cache(settings: DataSettings) -> Path:
    if is_remote(cache := settings.cache_dir or cache_root() / "data"):
        raise UserError(f"data.cache_dir={cache} cannot be memory-mapped. Use a local folder.")
    return Path(cache).expanduser()
