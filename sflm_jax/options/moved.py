"""Defaults that have moved. A run keeps those that it began with, so its command resumes it."""

from collections.abc import Collection, Mapping
from typing import Any

# Each entry is one release's moves, as (old, new). Add one whenever a shipped default changes.
_MOVES: list[dict[str, tuple[Any, Any]]] = [
    {  # 0.5.0: the recipe "best" on text, and the config `text`.
        "model.block": (None, 4),
        "model.mixing": (0, 2),
        "model.unigram_start": (False, True),
        "method.sflm.self_conditioning": (0.9, 0.0),
        "method.sflm.noise_logits": (False, True),
        "method.sflm.posterior_input": (False, True),
        "method.sflm.stagger": (0.0, 2.0),
        "sample.settle": (0.99, None),
        "model.width": (256, 128),
        "model.condition_width": (128, 32),
        "optimizer.learning_rate": (3e-3, 6e-3),
        "train.steps": (5000, 1500),
    },
]
DEFAULTS_VERSION = len(_MOVES) + 1


def former_defaults(
    version: int, saved: Mapping[str, Any], now: Mapping[str, Any], named: Collection[str]
) -> dict[str, Any]:
    """The `saved` values of a run of that version, where only a move makes `now` differ."""
    then = dict(now)
    for moves in reversed(_MOVES[version - 1 :]):
        then |= {key: old for key, (old, new) in moves.items() if then.get(key) == new}
    return {
        key: value
        for key, value in then.items()
        if value != now[key] and key not in named and saved.get(key, value) == value
    }
