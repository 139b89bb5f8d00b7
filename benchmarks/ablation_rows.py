"""The rows of `benchmarks.ablation`. docs/ablation.md says how their settings were chosen."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from sflm_jax.options.recipes import ODE, RECIPES, expand

Changes = dict[str, Any]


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


_SHORT_RUN = RECIPES["paper"] | {"method.sflm.adapt_after": 20, "optimizer.warmup_steps": 20}
_MUON = {"optimizer.name": "muon"}
_SELF_CONDITIONING = expand({"recipe": "best"}, only="method.")
_RUNS: dict[str, Changes] = {
    "plain": {"method.sflm.truncation": None, "method.sflm.adaptive": False},
    "truncated": {"method.sflm.adaptive": False},
    "paper": {},
    "sarch": {"model.backbone": "sarch"},
    "muon": _MUON,
    "carry": _SELF_CONDITIONING,
    "best": RECIPES["best"],
    "mdlm": _MUON | {"method.name": "mdlm"},
    "duo": _MUON | {"method.name": "duo"},
}
_BEST = expand({"recipe": "best"}, only="sample.")
_RENOISE, _COMMIT = {"sample.renoise": 1.0}, {"sample.commit": 0.99}
_SHARED = [
    Row("Paper's recipe", "paper", seeds=3),
    Row("Best recipe", "best", _BEST, seeds=3),
    Row("Best recipe", "best", _BEST, compute=0.25, seeds=3),
    Row("Paper's recipe", "paper", compute=0.25),
    Row("Duo with Muon", "duo", seeds=3),
    Row("MDLM with Muon", "mdlm"),
    Row("Ladder: plain", "plain"),
    Row("Ladder: truncated", "truncated"),
    Row("Ladder: S-arch", "sarch"),
    Row("Ladder: S-arch, top-1", "sarch", {"sample.top_k": 1}),
    Row("Paper's + Muon", "muon"),
    Row("Paper's + self-conditioning", "carry"),
    Row("Paper's + stochastic velocity", "paper", {"sample.velocity": "stochastic"}),
    Row("Paper's + re-noising", "paper", _RENOISE),
    Row("Paper's + committing", "paper", _COMMIT),
    Row("Best, with the ODE sampler", "best", ODE),
    Row("Best + committing", "best", _BEST | _COMMIT),
]

_PUZZLE_FIRST = {"data.sudoku.in_place": False}
_FEW_PUZZLES = RECIPES["best"] | {"data.sudoku.train_puzzles": 500}
_SUDOKU = Study(
    config="quickstart",
    score="Puzzles solved, %",
    base=_SHORT_RUN
    | {"data.sudoku.clues": 10, "model.width": 64, "model.heads": 4, "train.batch_size": 32}
    | {"optimizer.learning_rate": 1e-2, "train.steps": 2000},
    evaluation={"eval.examples": 500},
    runs=_RUNS
    | {
        "paper-apart": _PUZZLE_FIRST,
        "best-apart": _RUNS["best"] | _PUZZLE_FIRST,
        "half-apart": _RUNS["best"] | _PUZZLE_FIRST | {"method.sflm.self_conditioning": 0.5},
        "duo-apart": _RUNS["duo"] | _PUZZLE_FIRST | {"method.duo.mark_prompt": False},
        "best-few": _FEW_PUZZLES,
        "best-few-augmented": _FEW_PUZZLES | {"data.sudoku.augment": True},
    },
    rows=[
        *_SHARED,
        Row("Best recipe", "best", _BEST, compute=0.125),
        Row("Paper's recipe", "paper", passes=128, seeds=3),
        *(Row("Paper's recipe", "paper", passes=n) for n in (4, 8)),
        *(Row("Best recipe", "best", _BEST, passes=n, seeds=3 if n == 4 else 1) for n in (2, 4, 8)),
        *(
            Row("Paper's + both samplers", "paper", _RENOISE | _COMMIT, passes=n)
            for n in (4, 8, 32)
        ),
        Row("Paper's + a third re-noised", "paper", {"sample.renoise": 1 / 3}),
        Row("Best, not settling", "best", _BEST | {"sample.settle": None}),
        Row("Puzzle then solution: best", "best-apart", _BEST),
        Row("Puzzle then solution: best, at rate 0.5", "half-apart", _BEST),
        Row("Puzzle then solution: best + committing", "best-apart", _BEST | _COMMIT),
        Row("Puzzle then solution: paper's", "paper-apart"),
        Row("Puzzle then solution: Duo with Muon", "duo-apart", seeds=3),
        Row("500 puzzles: best", "best-few", _BEST, compute=0.5),
        Row("500 puzzles: best + symmetries", "best-few-augmented", _BEST, compute=0.5),
    ],
)

STUDIES = {"sudoku": _SUDOKU}
