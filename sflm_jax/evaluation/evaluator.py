"""Runs the metrics that the settings ask for, on data that the model was not trained on."""

import dataclasses
import itertools
from typing import Any

from sflm_jax import data
from sflm_jax.data.puzzles import read_solved_puzzles
from sflm_jax.inputs.shards import digest
from sflm_jax.data.splits import SudokuSplit
from sflm_jax.errors import UserError
from sflm_jax.evaluation import gsm8k, perplexity, tasks
from sflm_jax.evaluation.scored import Scored
from sflm_jax.evaluation.tasks import Result
from sflm_jax.evaluation.validation import spread, validation_loss
from sflm_jax.options.ranges import NonNegativeFloat, Positive
from sflm_jax.model import LanguageModel
from sflm_jax.samples import SampleOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalSettings:
    every: Positive | None = None  # Steps between evaluations. There is always one at the end.
    examples: Positive | None = None  # At most this many examples, puzzles or questions.
    validation: bool = True  # Whether to compute the loss on the held-out data.
    puzzles: str | None = None  # Sudoku: a file to solve in place of the held-out puzzles.
    gsm8k: str | None = None  # Pairs: a source with GSM8K's `question` and `answer` columns.
    prose: bool = True  # Pairs: whether answers in prose count, or only programs, as in the paper.
    judge: str | None = None  # Text: the GPT-2 model that gives the generative perplexity.
    samples: Positive = 32  # Text: how many the judge scores.
    temperatures: tuple[NonNegativeFloat, ...] = ()  # Text: with `steps`, the frontier's grid.
    steps: tuple[Positive, ...] = ()


def needs_data(settings: EvalSettings, task: str) -> bool:
    return settings.validation or (task == "sudoku" and not settings.puzzles)


class Evaluator:
    """Reads its inputs at once, so that a wrong path shows before training and not after it."""

    def __init__(
        self,
        settings: EvalSettings,
        options: SampleOptions,
        codec: data.Codec,
        provenance: data.Provenance,
        held_out: data.HeldOut | None,
    ) -> None:
        self.settings, self.options = settings, options
        for key, task in {"puzzles": "sudoku", "gsm8k": "pairs", "judge": "text"}.items():
            if getattr(settings, key) and codec.task != task:
                raise UserError(f"eval.{key} is for the {task} task, not {codec.task}. Unset it.")
        if (settings.temperatures or settings.steps) and not settings.judge:
            raise UserError(
                "The frontier needs a judge: --config.eval.judge=openai-community/gpt2."
            )
        if options.length and codec.task == "sudoku":
            raise UserError("sample.length cannot shorten a Sudoku. Unset it.")

        self.scored: list[Scored] = []
        self._validation: data.Split | None = None
        if held_out is not None and needs_data(settings, codec.task):
            whose = "" if held_out.own or not provenance.name else " (not the model's own data)"
            self.scored.append(
                Scored(
                    name=f"the validation split of {held_out.name}{whose}",
                    fingerprint=held_out.fingerprint,
                    examples=len(spread(len(held_out.split), settings.examples)),
                    left_out=held_out.left_out,
                    held_out=provenance.complete,
                )
            )
            self._validation = held_out.split if settings.validation else None
        self._problems: list[Any] = []
        if path := settings.puzzles or settings.gsm8k:
            self._problems = self._read_problems(path, codec, provenance)
            if settings.gsm8k:
                tasks.word_problem_prompts(codec, self._problems, options)
        elif held_out is not None and isinstance(held_out.split, SudokuSplit):
            self._problems = self._some(held_out.split.pairs())
        elif settings.judge:
            perplexity.Judge(settings.judge)  # Not kept: training needs the device's memory.

    def _read_problems(
        self, path: str, codec: data.Codec, provenance: data.Provenance
    ) -> list[Any]:
        problems: list[Any]
        if isinstance(codec, data.SudokuCodec):
            problems = read_solved_puzzles(path, codec.size)
        else:
            problems = list(data.read_records(path, ("question", "answer")))
            if not problems:
                raise UserError(f"eval.gsm8k={path} holds no questions.")
            for number, problem in enumerate(problems, 1):
                if not all(map(str.strip, problem)):
                    raise UserError(f"{path}, record {number} lacks its question or its answer.")
            gsm8k.grade([], [])  # Starts the sandbox.
        new = list(itertools.compress(problems, ~provenance.has_problems(codec, problems)))
        if not new:
            raise UserError(
                f"All of {path} is in the model's training data. Name other problems, or none."
            )
        chosen = self._some(new)
        self.scored.append(
            Scored(
                name=path,
                fingerprint=digest(problems),
                examples=len(chosen),
                left_out=len(problems) - len(new),
                held_out=provenance.complete,
            )
        )
        return chosen

    def _some(self, problems: list[Any]) -> list[Any]:
        return [problems[i] for i in spread(len(problems), self.settings.examples)]

    def __call__(self, lm: LanguageModel) -> Result:
        result = self._sample_and_score(lm)
        if self._problems and self.scored[-1].left_out:
            result.metrics["left_out"] = self.scored[-1].left_out
        if self._validation and self.scored[0].left_out:
            result.metrics["validation_left_out"] = self.scored[0].left_out
        if self._validation:
            result.metrics.update(
                validation_loss(
                    lm,
                    self._validation,
                    examples=self.settings.examples,
                    seed=self.options.seed,
                    batch_size=self.options.batch_size,
                )
            )
        return result

    def _sample_and_score(self, lm: LanguageModel) -> Result:
        settings, options = self.settings, self.options
        if settings.gsm8k:
            return tasks.word_problems(lm, self._problems, options, prose=settings.prose)
        if self._problems:
            return tasks.sudoku(lm, self._problems, options)
        if not settings.judge:
            return Result({}, [])
        judge, own = perplexity.Judge(settings.judge), (options.steps, options.temperature)
        grid = [(s, t) for s in settings.steps or own[:1] for t in settings.temperatures or own[1:]]
        results, samples = {}, []
        for steps, temperature in dict.fromkeys([own, *grid]):
            point = {"steps": steps, "temperature": temperature}
            varied = dataclasses.replace(options, steps=steps, temperature=temperature)
            results[steps, temperature] = result = tasks.free_text(
                lm, judge, settings.samples, varied
            )
            samples += [point | sample for sample in result.samples]
        frontier = [{"steps": s, "temperature": t, **results[s, t].metrics} for s, t in grid]
        return Result(
            results[own].metrics | ({"frontier": frontier} if grid != [own] else {}), samples
        )
