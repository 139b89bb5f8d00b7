"""What methods need to know of a tokenizer."""

import dataclasses

from sflm_jax.errors import UserError

FREE = -1
"""In a template (a row of token ids), marks a position that is to be generated."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int  # Counts every special token.
    bos: int
    stop: int | None = None  # Ends an answer, so a left-to-right sampler may stop at it.
    pad: int | None = None  # Follows `stop`.
    last_is_spare: bool = False  # No example holds the last id, so it can serve as a mask.

    def __post_init__(self) -> None:
        # JAX clamps an out-of-range lookup silently, so this is the only place it would show.
        for name in ("bos", "stop", "pad"):
            if (token := getattr(self, name)) is not None and not 0 <= token < self.size:
                raise UserError(f"The {name} id {token} is outside the vocabulary of {self.size}.")
