"""Turns users' prompts into templates: rows of token ids, with FREE where the model writes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from sflm_jax.data import Codec
from sflm_jax.errors import UserError
from sflm_jax.tokens import FREE

Prompt = str | Sequence[int | str | None] | np.ndarray
"""Text; or a sequence of ids, pieces of text, and None for each position to fill in."""


def templates(
    codec: Codec,
    prompts: Iterable[Prompt],
    length: int,
    *,
    infills: bool,
    names: Sequence[str] | None = None,
) -> Int[np.ndarray, "b l"]:
    """An error about a prompt starts with its name, or else with its index."""
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise UserError(f"prompts must be a list, such as [{prompts!r:.40}].")
    prompts = list(prompts)
    filled = np.full((len(prompts), length), FREE, np.int32)
    for number, prompt in enumerate(prompts):
        name = names[number] if names else f"Prompt {number}"
        row = _ids(codec, prompt, name)
        if len(row) > length:
            raise UserError(
                f"{name} has {len(row)} tokens, but a sample has only {length} positions. "
                "Shorten it."
            )
        filled[number, : len(row)] = row
        if not infills and (np.diff((filled[number] != FREE).astype(int)) > 0).any():
            raise UserError(
                f"{name} has a gap, but this method writes from left to right and can only "
                "continue a prefix."
            )
    return filled


def _ids(codec: Codec, prompt: Any, name: str) -> list[int]:
    if isinstance(prompt, str):
        return codec.encode_prompt(prompt) if prompt else []
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(items, Sequence):
        raise UserError(f"{name} is {prompt!r:.40}. Give a list of strings or of lists of ids.")
    ids: list[int] = []
    for place, item in enumerate(items):
        if item is None:
            ids.append(FREE)
        elif isinstance(item, str):
            ids += codec.encode(item) if place else codec.encode_prompt(item)
        elif isinstance(item, int | np.integer) and 0 <= item < codec.vocabulary.size:
            ids.append(int(item))
        else:
            raise UserError(
                f"{name} holds {item!r:.40}, which is not a token id from 0 to "
                f"{codec.vocabulary.size - 1}, text, or None for a gap."
            )
    return ids
