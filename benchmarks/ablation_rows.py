"""The rows of `benchmarks.ablation`. Learning rates and thresholds were chosen on other seeds."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from sflm_jax.recipes import RECIPES

Changes = dict[str, Any]


def _sampler(recipe: str) -> Changes:
    return {key: value for key, value in RECIPES[recipe].items() if key.startswith("sample.")}


@dataclasses.dataclass(frozen=True)
class Row:
    PASSES: ClassVar[int] = 32

    name: str
    run: str  # Rows with the same run and compute share their weights.
    sampler: Changes = dataclasses.field(default_factory=dict)
    compute: float = 1  # In units of the FLOPs of the paper's recipe.
    passes: int = PASSES
    seeds: int = 1


class Study(NamedTuple):
    config: str
    score: str
    base: Changes  # Its train.steps are those of the paper's recipe.
    evaluation: Changes
    runs: dict[str, Changes]
    rows: list[Row]


_SHORT = RECIPES["paper"] | {"method.sflm.adapt_after": 20, "optimizer.warmup_steps": 20}
_MUON = {"optimizer.name": "muon"}
_CARRY = {"method.sflm.self_conditioning": 0.5}
_RUNS: dict[str, Changes] = {
    "plain": {"method.sflm.truncation": None, "method.sflm.adaptive": False},
    "truncated": {"method.sflm.adaptive": False},
    "paper": {},
    "sarch": {"model.backbone": "sarch"},
    "muon": _MUON,
    "carry": _CARRY,
    "best": RECIPES["best"],
    "best-0.9": RECIPES["best"] | {"method.sflm.self_conditioning": 0.9},
    "best-spread": RECIPES["best"] | {"method.sflm.carry_spread": 3},
    "mdlm": _MUON | {"method.name": "mdlm"},
    "duo": _MUON | {"method.name": "duo"},
}
_BEST = _sampler("best")
_RENOISE = {"sample.velocity": "stochastic", "sample.renoise": 1.0}
_SHARED = [
    Row("Paper's recipe", "paper", seeds=3),
    Row("Best recipe", "best", _BEST, seeds=3),
    Row("Best recipe", "best", _BEST, compute=0.25, seeds=3),
    Row("Duo with Muon", "duo", seeds=3),
    Row("MDLM with Muon", "mdlm"),
    Row("Ladder: plain", "plain"),
    Row("Ladder: truncated", "truncated"),
    Row("Ladder: S-arch", "sarch"),
    Row("Ladder: S-arch, top-1", "sarch", {"sample.top_k": 1}),
    Row("Paper's + Muon", "muon"),
    Row("Paper's + self-conditioning", "carry"),
    Row("Paper's + re-noising", "paper", _RENOISE),
    Row("Paper's + committing at 0.99", "paper", {"sample.commit": 0.99}),
    Row("Best, with the ODE sampler", "best", _sampler("paper")),
    Row("Best, with a random carry temperature", "best-spread", _BEST),
    Row("Paper's recipe", "paper", compute=0.25),
]

_APART = {"data.sudoku.in_place": False}
_SUDOKU = Study(
    config="quickstart",
    score="Puzzles solved, %",
    base=_SHORT
    | {"data.sudoku.clues": 10, "model.width": 64, "model.heads": 4, "train.batch_size": 32}
    | {"optimizer.learning_rate": 1e-2, "train.steps": 2000},
    evaluation={"eval.examples": 500},
    runs=_RUNS
    | {
        "duo": _RUNS["duo"] | _APART,  # In place, it cannot tell the clues from noise.
        "paper-apart": _APART,
        "best-apart": _RUNS["best"] | _APART,
        "best-augmented": _RUNS["best"] | {"data.sudoku.augment": True},
    },
    rows=[
        *_SHARED,
        Row("Best recipe", "best", _BEST, compute=0.125),
        Row("Paper's recipe", "paper", passes=128, seeds=3),
        *(Row("Paper's recipe", "paper", passes=n) for n in (4, 8, 16)),
        *(Row("Best recipe", "best", _BEST, passes=n, seeds=3 if n == 4 else 1) for n in (2, 4, 8)),
        *(Row("Paper's weights, best sampler", "paper", _BEST, passes=n) for n in (4, 8, 32, 128)),
        Row("Paper's + a third re-noised", "paper", _RENOISE | {"sample.renoise": 1 / 3}),
        Row("Best, not committing", "best", _BEST | {"sample.commit": None}),
        Row(
            "Best, settling instead", "best", _BEST | {"sample.commit": None, "sample.settle": 0.99}
        ),
        Row("Best, with rate 0.9", "best-0.9", _BEST),
        Row("Protocol: puzzle then solution, paper's", "paper-apart"),
        Row("Protocol: puzzle then solution, best", "best-apart", _BEST),
        Row("Protocol: symmetries, best", "best-augmented", _BEST),
    ],
)

_TEXT = Study(
    config="text",
    score="Generative perplexity at the data's entropy",
    base=_SHORT
    | {"data.length": 64, "data.prompt_rate": 0, "eval.every": None}
    | {"model.width": 96, "model.depth": 3, "model.condition_width": 32}
    | {"optimizer.learning_rate": 5e-3, "train.steps": 1200, "train.checkpoint_every": 1000},
    evaluation={"eval.judge": "distilbert/distilgpt2", "eval.samples": 64}
    | {"eval.temperatures": (0.85, 1.0, 1.15)},
    runs=_RUNS,
    rows=[
        *_SHARED,
        Row("Paper's recipe", "paper", passes=4),
        Row("Best recipe", "best", _BEST, passes=4),
    ],
)

STUDIES = {"sudoku": _SUDOKU, "text": _TEXT}
