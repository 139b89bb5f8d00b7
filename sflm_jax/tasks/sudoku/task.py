"""The task of Sudoku: generated puzzles, scored by exact match."""

import dataclasses
from typing import Any, ClassVar, Literal

import numpy as np

from sflm_jax.errors import UserError
from sflm_jax.inputs.seen import Hashes, Seen, hash_spans
from sflm_jax.inputs.shards import Shard, cached
from sflm_jax.inputs.splits import Batch, Indices, Split, Subset
from sflm_jax.options.parts import Unused, option
from sflm_jax.options.ranges import Positive, Seed
from sflm_jax.tasks import figures
from sflm_jax.tasks.base import Evaluation, Folders, Result, Task
from sflm_jax.tasks.prepared import PreparedData
from sflm_jax.tasks.sudoku import generator, rules
from sflm_jax.tasks.sudoku.codec import SudokuCodec
from sflm_jax.tasks.sudoku.puzzles import read_solved_puzzles


class SudokuSplit(Split):
    def __init__(self, codec: SudokuCodec, grids: np.ndarray, augment: bool = False) -> None:
        self.codec, self.grids = codec, grids.reshape(-1, 2, codec.size**2)  # Puzzle and solution.
        if augment:
            self.draws, self.augmentation = rules.symmetry_draws(codec.size), (0.0, "augmented")

    def __len__(self) -> int:
        return len(self.grids)

    def take(self, indices: Indices) -> Batch:
        return self._batch(self.grids[np.asarray(indices, int)])

    def augmented(self, indices: Indices, draws: np.ndarray) -> Batch:
        return self._batch(rules.apply_symmetries(self.grids[indices], draws))

    def hashes(self) -> Hashes:
        """Only solutions are hashed: other clues do not make a solution new."""
        starts = np.arange(len(self)) * self.codec.size**2
        return hash_spans(self.grids[:, 1].ravel(), starts, starts + self.codec.size**2)

    def _batch(self, grids: np.ndarray) -> Batch:
        return Batch(*self.codec.examples(grids[:, 0], grids[:, 1]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sudoku(Task):
    codec_class: ClassVar[type[SudokuCodec]] = SudokuCodec

    size: Literal[4, 6, 9] = 9  # Cells in a row.
    clues: Positive = 30  # A puzzle keeps more if removing another would allow a second solution.
    train_puzzles: Positive = 48_000  # No two puzzles share a solution, in or across the splits.
    validation_puzzles: Positive = 2_000
    in_place: bool = False  # One grid with the clues kept clean, not puzzle then solution.
    augment: bool = False  # Trains on a random symmetry of each puzzle.
    seed: Seed = option(42, "data.seed")
    puzzles: str | None = option(None, "eval.puzzles")  # A file to solve in place of the held-out.

    def codec(self) -> SudokuCodec:
        return self.codec_class(size=self.size, in_place=self.in_place)

    @property
    def name(self) -> str:
        return f"{self.size}x{self.size} Sudoku with {self.clues} clues and seed {self.seed}"

    def for_prefixes(self) -> dict[str, Any]:
        return {"in_place": False}  # The model would never see the clues that follow a blank.

    def unused(self, training: bool) -> Unused:
        return {} if training else {"augment": "it is for training"}

    def shard(self, codec: SudokuCodec, not_data: Folders) -> Shard:
        recipe = [self.size, self.clues, self.train_puzzles + self.validation_puzzles, self.seed]

        def write(shard: Shard) -> None:
            shard.append("grids", generator.generate(*recipe))

        return cached(self.cache, codec.task, recipe, write)

    def splits(self, codec: SudokuCodec, shard: Shard) -> tuple[Split, Split]:
        train, reserved = np.split(shard["grids"], [self.train_puzzles * 2 * codec.size**2])
        if not len(reserved):
            raise UserError(f"{shard.directory} holds too few puzzles.")
        return SudokuSplit(codec, train, self.augment), SudokuSplit(codec, reserved)

    def may_leak(self, prepared: PreparedData) -> bool:
        """Small grids are so few that symmetries of the training solutions reach the others."""
        return self.augment and self.size < 9

    def replenish(self, codec: SudokuCodec, unseen: Subset, seen: list[Seen]) -> Split:
        """Generates as many more puzzles as the model has seen, so enough of them must be new."""
        wanted, known = self.validation_puzzles, sum(len(part.examples) for part in seen)
        spare = min(known, generator.GRID_COUNTS.get(self.size, known + wanted) - wanted)
        more = dataclasses.replace(self, train_puzzles=spare).shard(codec, ())
        pool = SudokuSplit(codec, more["grids"]).without(seen)
        return Subset(pool.split, pool.indices[:wanted])

    @property
    def scores_held_out(self) -> bool:
        return not self.puzzles

    @property
    def problem_file(self) -> str | None:
        return self.puzzles

    def read_problems(self, codec: SudokuCodec) -> tuple[list[Any], Hashes]:
        problems = read_solved_puzzles(self.puzzles or "", codec.size)
        return problems, _as_split(codec, problems).hashes()

    def score(self, evaluation: Evaluation) -> Result:
        """One try at each puzzle: exact match, and validity under the rules."""
        codec = evaluation.codec
        if evaluation.problems:
            examples = _as_split(codec, evaluation.problems).spread(None).all()
            out = evaluation.lm.fill(examples.prompts, evaluation.options)
        elif evaluation.held_out:
            examples, out = evaluation.examples, evaluation.completions
        else:
            return Result({})
        # Every token counts, as in the paper: a wrong row separator spoils a right grid.
        exact = (out.tokens == examples.tokens).all(1).tolist()
        puzzles = map(codec.prompt_text, out.templates)
        solutions = map(codec.decode, examples.tokens)
        samples = [
            {"puzzle": p, "solution": s, "output": o, "correct": e, "valid": rules.is_valid(p, o)}
            for p, s, o, e in zip(puzzles, solutions, out.text, exact, strict=True)
        ]
        others = {"validity": np.mean([x["valid"] for x in samples]), "passes": out.passes.mean()}
        return Result(figures.accuracy(exact) | others, samples)


def _as_split(codec: SudokuCodec, problems: Any) -> SudokuSplit:
    return SudokuSplit(codec, np.array([list(map(rules.to_array, pair)) for pair in problems]))
