"""From settings to a training and a validation split, by way of the cache."""

import dataclasses
import logging
import os
from pathlib import Path

from sflm_jax.data import corpus, generator
from sflm_jax.data.codecs import Codec, PairsCodec, SudokuCodec, TextCodec, make_codec
from sflm_jax.data.settings import DataSettings
from sflm_jax.data.shards import Shard, cached, digest
from sflm_jax.data.sources import Source, find_sources
from sflm_jax.data.splits import PairsSplit, Split, SudokuSplit, TextSplit
from sflm_jax.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreparedData:
    codec: Codec
    train: Split
    validation: Split
    fingerprint: str  # Of the examples themselves, wherever they came from.
    directory: Path
    prompt_rate: float  # `train_batches` applies it; the splits do not.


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
    first_held_out = validation.take([0]).tokens.tolist()  # Pins where the splits part.
    examples = [
        shard.arrays,
        len(train),
        len(validation),
        first_held_out,
        settings.prompt_rate + 0.0,
    ]
    return PreparedData(
        codec=codec,
        train=train,
        validation=validation,
        fingerprint=digest([examples, dataclasses.astuple(codec.vocabulary)]),
        directory=shard.directory,
        prompt_rate=settings.prompt_rate,
    )


def _prepare_text(settings: DataSettings, codec: TextCodec) -> tuple[Shard, Split, Split]:
    sources = _sources(settings)
    recipe = [
        [source.identity for source in sources],
        [codec.tokenizer.json, settings.text_column, settings.max_documents],
    ]
    shard = cached(
        _cache(settings),
        "text",
        recipe,
        lambda new: corpus.write_text(new, sources, codec, settings),
    )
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
    sources = _sources(settings)
    recipe = [
        [source.identity for source in sources],
        [codec.to_dict(), settings.prompt_column, settings.answer_column, settings.max_documents],
        [settings.validation_share, settings.seed],
    ]
    shard = cached(
        _cache(settings),
        "pairs",
        recipe,
        lambda new: corpus.write_pairs(new, sources, codec, settings),
    )
    train, validation = (
        PairsSplit(codec, shard[f"{name}.tokens"], shard[f"{name}.ends"])
        for name in ("train", "validation")
    )
    read, kept = shard.progress.get("documents", 0), len(train) + len(validation)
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
        logging.getLogger(__name__).warning("%s; the others are left out.", fitting)
    return shard, train, validation


def _prepare_sudoku(settings: DataSettings, codec: SudokuCodec) -> tuple[Shard, Split, Split]:
    if settings.path:
        raise UserError(f"Sudoku puzzles are generated, not read. Unset data.path={settings.path}.")
    sudoku = settings.sudoku
    shard = cached(
        _cache(settings),
        "sudoku",
        [
            sudoku.size,
            sudoku.clues,
            sudoku.train_puzzles + sudoku.validation_puzzles,
            settings.seed,
        ],
        lambda new: new.append("grids", generator.generate(sudoku, settings.seed)),
    )
    grids, cut = shard["grids"].reshape(-1, 2, sudoku.size**2), sudoku.train_puzzles
    return shard, SudokuSplit(codec, grids[:cut]), SudokuSplit(codec, grids[cut:])


def _sources(settings: DataSettings) -> list[Source]:
    if not settings.path:
        raise UserError("There is no data to read. Name it with --config.data.path=FILE_OR_FOLDER.")
    return find_sources(settings.path)


def _cache(settings: DataSettings) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sflm_jax"
    default = Path(os.environ.get("SFLM_JAX_CACHE") or user_cache) / "data"
    return Path(settings.cache_dir or default).expanduser()
