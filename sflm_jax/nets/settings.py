"""What decides a network's shape: the user's settings and the method's needs."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from sflm_jax.errors import UserError
from sflm_jax.options.ranges import BelowOne, NonNegative, Positive
from sflm_jax.runtime import platforms

Precision = Literal["auto", "float32", "bfloat16"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings:
    width: Positive = 768
    depth: Positive = 12
    heads: Positive = 12
    condition_width: Positive = 128  # Of the noise level's embedding.
    dropout: BelowOne = 0.1
    learned_positions: bool = False  # Adds a vector for each position, beside the rotary ones.
    mixing: NonNegative = 0  # Before each layer, a convolution over this many neighbours a side.
    block: Positive | None = None  # Text is written this many tokens at a time; None is all.
    unigram_start: bool = False  # The head starts at the training data's token frequencies.
    precision: Precision = "auto"  # Of matrix products; auto is bfloat16 on accelerators.

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise UserError(
                f"model.width={self.width} must be a multiple of twice model.heads={self.heads}, "
                "because each head's channels are rotated in pairs."
            )

    @property
    def dtype(self) -> jnp.dtype:
        automatic = platforms.current().dtype
        return jnp.dtype(automatic if self.precision == "auto" else self.precision)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wiring:
    rows: int  # Of the embedding table, and columns of the head.
    outputs: int | None = None  # Only this many first ids can be predicted; None is all.
    causal: bool = False
    conditioned: bool = True  # Whether the network is told the noise level.
    carries: bool = False  # Whether the input has a second part, for self-conditioning.
    attention_cap: float | None = None
    block: int | None = None  # A row of the input is one block, and a cache holds the clean text.
    learns_prompts: bool = False  # Under `block`: a prompt is text like any other, so it is scored.
    reads_table: bool = False  # The head takes a second vector, to dot with the unit embeddings.
    isolated: bool = False  # Each position attends only to itself: the weak side of guidance.
    table_init: Literal["normal", "uniform"] = "uniform"
