"""The settings under `--config.data`."""

import dataclasses
import os
from typing import Literal

from sflm_jax.options.ranges import BelowOne, Positive, Seed, Share


@dataclasses.dataclass(frozen=True, kw_only=True)
class SudokuSettings:
    size: Literal[4, 6, 9] = 9  # Cells in a row.
    clues: Positive = 30  # A puzzle keeps more if no further one can go without a second solution.
    train_puzzles: Positive = 48_000  # No two puzzles share a solution, in or across the splits.
    validation_puzzles: Positive = 2_000  # Held out.
    in_place: bool = False  # One grid with the clues kept clean, not puzzle then solution.
    augment: bool = False  # Trains on a random symmetry of each puzzle.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings:
    task: Literal["text", "pairs", "sudoku"] = "text"  # Decides how an example is laid out.
    path: str | None = None  # File, folder, glob, gs://..., hf://datasets/... or tfds://NAME.
    tokenizer: str = "bytes"  # "bytes", a hub name or a tokenizer.json.
    length: Positive = 128  # Tokens in an example. Sudoku's follows from its layout instead.
    text_column: str = "text"  # Text: the column that holds a document.
    prompt_column: str = "question"  # Pairs: the column that is given.
    answer_column: str = "answer"  # Pairs: the column that is generated.
    separator: str = "\n"  # Pairs: what stands between prompt and answer.
    skip_unspellable: bool = False  # Pairs: leave out those that the tokenizer would change.
    validation_share: BelowOne = 0.05  # Held out: this share of the tokens, or of the prompts.
    validation_documents: Positive | None = None  # Text: the last N documents, if that is less.
    max_documents: Positive | None = None  # Read only the first N documents or pairs.
    prompt_rate: Share = 0.0  # Text: the share of training examples that start with a clean prompt.
    seed: Seed = 42  # Draws the puzzles, and picks the held-out prompts.
    cache_dir: str | None = None  # None: $SFLM_JAX_CACHE/data, else ~/.cache/sflm_jax/data.
    sudoku: SudokuSettings = SudokuSettings()  # Read by the Sudoku task alone.

    def __post_init__(self) -> None:
        for name in ("path", "tokenizer", "cache_dir"):
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
