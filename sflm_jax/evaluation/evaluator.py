"""Runs the metrics that the settings ask for, and keeps each result with what produced it."""

import dataclasses
import json
from typing import Any

from etils import epath

from sflm_jax import data, paths
from sflm_jax.data.shards import digest
from sflm_jax.data.splits import SudokuSplit
from sflm_jax.errors import UserError
from sflm_jax.evaluation import gsm8k, perplexity, tasks
from sflm_jax.evaluation.tasks import Result
from sflm_jax.evaluation.validation import spread, validation_loss
from sflm_jax.fields import NonNegativeFloat, Positive
from sflm_jax.model import LanguageModel
from sflm_jax.samples import SampleOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalSettings:
    every: Positive | None = None  # Steps between evaluations. There is always one at the end.
    examples: Positive | None = None  # At most this many examples, puzzles or questions.
    validation: bool = True  # Whether to compute the loss on the held-out data.
    puzzles: str | None = None  # Sudoku: a file to solve in place of the held-out puzzles.
    gsm8k: str | None = None  # Pairs: a source with GSM8K's `question` and `answer` columns.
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
        held_out: data.Split | None,
    ) -> None:
        self.settings, self.options, self._held_out = settings, options, held_out
        for key, task in {"puzzles": "sudoku", "gsm8k": "pairs", "judge": "text"}.items():
            if getattr(settings, key) and codec.task != task:
                raise UserError(f"eval.{key} is for the {task} task, not {codec.task}. Unset it.")
        if (settings.temperatures or settings.steps) and not settings.judge:
            raise UserError(
                "The frontier needs a judge: --config.eval.judge=openai-community/gpt2."
            )
        if options.length and codec.task == "sudoku":
            raise UserError("sample.length cannot shorten a Sudoku. Unset it.")

        problems: list[Any] = []
        if isinstance(codec, data.SudokuCodec) and settings.puzzles:
            problems = tasks.solved_puzzles(settings.puzzles, codec.size)
        elif isinstance(held_out, SudokuSplit):
            problems = held_out.pairs()
        elif settings.gsm8k:
            problems = list(data.read_records(settings.gsm8k, ("question", "answer")))
            if not problems:
                raise UserError(f"eval.gsm8k={settings.gsm8k} holds no questions.")
            gsm8k.grade([""] * len(problems), [answer for _, answer in problems])
        elif settings.judge:
            perplexity.Judge(settings.judge)  # Not kept: training needs the device's memory.
        self._problems = [problems[i] for i in spread(len(problems), settings.examples)]

    def __call__(self, lm: LanguageModel) -> Result:
        result = self._sample_and_score(lm)
        if self.settings.validation and self._held_out is not None:
            result.metrics.update(
                validation_loss(
                    lm,
                    self._held_out,
                    examples=self.settings.examples,
                    seed=self.options.seed,
                    batch_size=self.options.batch_size,
                )
            )
        return result

    def _sample_and_score(self, lm: LanguageModel) -> Result:
        settings, options = self.settings, self.options
        if self._problems:
            score = tasks.sudoku if lm.codec.task == "sudoku" else tasks.word_problems
            return score(lm, self._problems, options)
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


def save_result(
    folder: epath.Path, result: Result, lm: LanguageModel, context: dict[str, Any]
) -> epath.Path:
    """Writes `step-N-ID.json`, and the frontier's plot beside it. Other settings get another ID."""
    record = {
        "step": lm.step,
        "weights": lm.weights,
        "precision": lm.spec.model.dtype.name,
        "draws": "nested Gumbel races, float32 logits, 64 random bits",
        **context,
    }
    identity = digest(record)[:8]
    path = folder / f"step-{lm.step}-{identity}.json"
    record = {"metrics": result.metrics, **record, "samples": result.samples}
    paths.write_atomically(path, json.dumps(record, indent=1))
    if points := [p for p in result.metrics.get("frontier", []) if p["judged_tokens"]]:
        from sflm_jax import plots  # Matplotlib is slow to import.

        paths.write_atomically(path.with_suffix(".png"), plots.frontier(points).png())
    return path
