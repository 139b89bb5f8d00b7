"""From raw files to batches of token ids, and from ids back to text."""

from sflm_jax.inputs.batches import train_batches
from sflm_jax.data.codecs import (
    Codec,
    PairsCodec,
    SudokuCodec,
    TextCodec,
    codec_from_dict,
    make_codec,
)
from sflm_jax.data.preparation import PreparedData, find_prepared, prepare
from sflm_jax.data.provenance import HeldOut, Provenance, held_out
from sflm_jax.data.puzzles import format_grid, parse_puzzle, read_puzzles
from sflm_jax.inputs.selection import NotData
from sflm_jax.data.settings import DataSettings, SudokuSettings
from sflm_jax.inputs.sources import read_records
from sflm_jax.data.splits import Batch, Split
from sflm_jax.data.sudoku import is_valid, solve

__all__ = [
    "Batch",
    "Codec",
    "DataSettings",
    "HeldOut",
    "NotData",
    "PairsCodec",
    "PreparedData",
    "Provenance",
    "Split",
    "SudokuCodec",
    "SudokuSettings",
    "TextCodec",
    "codec_from_dict",
    "find_prepared",
    "format_grid",
    "held_out",
    "is_valid",
    "make_codec",
    "parse_puzzle",
    "prepare",
    "read_puzzles",
    "read_records",
    "solve",
    "train_batches",
]
