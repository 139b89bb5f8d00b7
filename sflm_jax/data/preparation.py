"""From settings to a training and a validation split, by way of the cache."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sflm_jax.data import corpus, generator
from sflm_jax.data.codecs import Codec, PairsCodec, SudokuCodec, TextCodec, make_codec
from sflm_jax.data.formats import Source
from sflm_jax.data.settings import DataSettings
from sflm_jax.data.shards import Shard, cached, digest
from sflm_jax.data.sources import find_sources
from sflm_jax.data.splits import PairsSplit, Split, SudokuSplit, TextSplit
from sflm_jax.errors import UserError
from sflm_jax.paths import cache_root, is_remote

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreparedData:
    codec: Codec
    train: Split
    validation: Split
    fingerprint: str  # Of the examples themselves, wherever they came from.
    directory: Path
    prompt_rate: float  # `train_batches` applies it; the splits do not.
    augment: bool = False  # Likewise.


def prepare(settings: DataSettings) -> PreparedData:
    """Makes the examples, or finds them in the cache."""
    if settings.prompt_rate and settings.task != "text":
        raise UserError(f"data.prompt_rate is for text; {settings.task} has prompts. Set it to 0.")
    codec = make_codec(settings)
    if isinstance(codec, SudokuCodec):
        shard, train, validation = _prepare_sudoku(settings, codec)
    elif isinstance(codec, PairsCodec):
        shard, train, validation = _prepare_pairs(settings, codec)
    else:
        shard, train, validation = _prepare_text(settings, codec)
    # The arrays' checksums stand for the content, and one finished example for the layout.
    content = [shard.arrays, len(train), len(validation), float(settings.prompt_rate)]
    if augment := settings.task == "sudoku" and settings.sudoku.augment:
        content.append("augmented")
    layout = [validation.take([0]).tokens.tolist(), codec.vocabulary.size]
    if empty := shard.progress.get("empty"):
        _log.warning("Leaving out %d record(s) of %s that lack text.", empty, settings.path)
    return PreparedData(
        codec=codec,
        train=train,
        validation=validation,
        fingerprint=digest([content, layout]),
        directory=shard.directory,
        prompt_rate=settings.prompt_rate,
        augment=augment,
    )


def _prepare_text(settings: DataSettings, codec: TextCodec) -> tuple[Shard, Split, Split]:
    recipe = [[codec.tokenizer.json, settings.text_column, settings.max_documents]]
    shard = _corpus_shard(settings, recipe, functools.partial(corpus.write_text, codec, settings))
    tokens, ends, width = shard["tokens"], shard["ends"], codec.length - 2
    if not len(tokens):
        raise UserError(f"{settings.path} holds no text. Point data.path at files that do.")
    held_out = round(len(tokens) * settings.validation_share)
    if settings.validation_documents and settings.validation_documents < len(ends):
        held_out = min(held_out, len(tokens) - int(ends[-settings.validation_documents - 1]))
    cut = len(tokens) - max(held_out, width)
    if cut < width:
        raise UserError(
            f"{settings.path} has {len(tokens):,} tokens, too few for a training and a validation "
            f"example of data.length={codec.length}. Add text, or lower data.length or "
            "data.validation_share."
        )
    return shard, TextSplit(codec, tokens[:cut]), TextSplit(codec, tokens[cut:])


def _prepare_pairs(settings: DataSettings, codec: PairsCodec) -> tuple[Shard, Split, Split]:
    recipe: list[Any] = [
        [codec.to_dict(), settings.prompt_column, settings.answer_column, settings.max_documents],
        [settings.validation_share, settings.seed],
    ]
    shard = _corpus_shard(settings, recipe, functools.partial(corpus.write_pairs, codec, settings))
    train, validation = (
        PairsSplit(codec, shard[f"{name}.tokens"], shard[f"{name}.ends"])
        for name in ("train", "validation")
    )
    read, kept = shard.progress["documents"], len(train) + len(validation)
    if not read:
        raise UserError(f"{settings.path} holds no pairs. Point data.path at files that do.")
    fitting = f"{kept:,} of the {read:,} pairs in {settings.path} fit in data.length={codec.length}"
    if not kept:
        raise UserError(f"{fitting}. Raise it.")
    if not train or not validation:
        raise UserError(
            f"{fitting}, and data.validation_share={settings.validation_share} holds out "
            f"{'all' if validation else 'none'} of them. Change the share or add pairs."
        )
    if kept < read:
        _log.warning("%s; the others are left out.", fitting)
    return shard, train, validation


def _prepare_sudoku(settings: DataSettings, codec: SudokuCodec) -> tuple[Shard, Split, Split]:
    if settings.path:
        raise UserError(f"Sudoku puzzles are generated, not read. Unset data.path={settings.path}.")
    sudoku = settings.sudoku
    count = sudoku.train_puzzles + sudoku.validation_puzzles
    shard = cached(
        _cache(settings),
        "sudoku",
        [sudoku.size, sudoku.clues, count, settings.seed],
        lambda new: new.append("grids", generator.generate(sudoku, settings.seed)),
    )
    grids, cut = shard["grids"].reshape(-1, 2, sudoku.size**2), sudoku.train_puzzles
    return shard, SudokuSplit(codec, grids[:cut]), SudokuSplit(codec, grids[cut:])


def _corpus_shard(
    settings: DataSettings, recipe: list[Any], write: Callable[[list[Source], Shard], None]
) -> Shard:
    if not settings.path:
        raise UserError("There is no data to read. Name it with --config.data.path=FILE_OR_FOLDER.")
    sources = find_sources(settings.path)
    recipe = [[source.identity for source in sources], *recipe]
    return cached(_cache(settings), settings.task, recipe, functools.partial(write, sources))


def _cache(settings: DataSettings) -> Path:
    if is_remote(cache := settings.cache_dir or cache_root() / "data"):
        raise UserError(f"data.cache_dir={cache} cannot be memory-mapped. Use a local folder.")
    return Path(cache).expanduser()
