"""Each task's metric: a model's samples, scored."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sflm_jax import data
from sflm_jax.errors import UserError
from sflm_jax.evaluation import gsm8k, intervals, perplexity
from sflm_jax.model import LanguageModel
from sflm_jax.samples import SampleOptions

_HEADLINES = {
    "accuracy": ".1%",
    "validity": ".1%",
    "generative_perplexity": ".1f",
    "entropy": ".3f",
    "perplexity": ".2f",
    "perplexity_bound": ".2f",
    "validation_loss": ".4f",
    "loss": ".4f",
}


class Result(NamedTuple):
    metrics: dict[str, Any]
    samples: list[dict[str, Any]]


def summary(metrics: dict[str, Any]) -> str:
    """The headline figures on one line, each with its 95% interval if it has one."""
    parts = []
    for name, style in _HEADLINES.items():
        if metrics.get(name) is not None:
            parts.append(f"{name.replace('_', ' ')} {metrics[name]:{style}}")
        if f"{name}_low" in metrics:
            parts[-1] += f" ({metrics[f'{name}_low']:{style}} to {metrics[f'{name}_high']:{style}})"
    return ", ".join(parts)


def sudoku(lm: LanguageModel, puzzles: Sequence[tuple[str, str]], options: SampleOptions) -> Result:
    """One try at each (puzzle, solution): exact match, and validity under the rules."""
    assert isinstance(lm.codec, data.SudokuCodec)
    out = lm.generate([puzzle for puzzle, _ in puzzles], **dataclasses.asdict(options))
    grids = (np.stack([_digits(pair[i]) for pair in puzzles]) for i in (0, 1))
    # Every token counts, as in the paper: a wrong row separator spoils a right grid.
    exact = (out.tokens == lm.codec.examples(*grids)[0]).all(1).tolist()
    samples = [
        {"puzzle": p, "solution": s, "output": o, "correct": e, "valid": data.is_valid(p, o)}
        for (p, s), o, e in zip(puzzles, out.text, exact, strict=True)
    ]
    valid = float(np.mean([sample["valid"] for sample in samples]))
    return Result({**_accuracy(exact), "validity": valid, "passes": out.passes.mean()}, samples)


def word_problems(
    lm: LanguageModel, problems: Sequence[tuple[str, ...]], options: SampleOptions
) -> Result:
    """One program for each (question, answer). A question that leaves no room counts as wrong."""
    length = options.length or lm.codec.length
    prompts = [lm.codec.encode_prompt(question)[:length] for question, _ in problems]
    tokens = lm.generate(prompts, **dataclasses.asdict(options)).tokens
    programs = [lm.codec.decode(row[len(p) :]) for row, p in zip(tokens, prompts, strict=True)]
    verdicts = gsm8k.grade(programs, [answer for _, answer in problems])
    samples = [
        {"question": question, "answer": answer, "output": program, **dataclasses.asdict(verdict)}
        for (question, answer), program, verdict in zip(problems, programs, verdicts, strict=True)
    ]
    metrics = _accuracy([verdict.correct for verdict in verdicts])
    return Result({**metrics, "too_long": sum(len(p) == length for p in prompts)}, samples)


def free_text(
    lm: LanguageModel, judge: perplexity.Judge, count: int, options: SampleOptions
) -> Result:
    """Generative perplexity and entropy of unconditional samples."""
    out = lm.generate([[]] * count, **dataclasses.asdict(options))
    tokens = out.tokens
    texts = [lm.codec.decode(row, special=True) for row in tokens]
    scores = judge.score(texts)
    # A model that writes only EOS has no perplexity, which must not end its training.
    metrics = perplexity.summarise(scores, tokens) if scores.targets.any() else {"judged_tokens": 0}
    return Result(metrics | {"passes": out.passes.mean()}, [{"output": text} for text in texts])


def solved_puzzles(path: str, size: int) -> list[tuple[str, str]]:
    """A file's puzzles, with the exact solver's answer where the file gives none."""
    pairs = []
    for puzzle, given in data.read_puzzles(path, size):
        if (solution := given or data.solve(puzzle)) is None:
            raise UserError(f"{path}: the puzzle {puzzle} has no solution. Mend or remove it.")
        pairs.append((puzzle, solution))
    return pairs


def _digits(grid: str) -> np.ndarray:
    return np.array(list(grid), np.uint8)


def _accuracy(correct: Sequence[bool]) -> dict[str, float]:
    low, high = intervals.bootstrap(correct)
    accuracy = float(np.mean(correct))
    return {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high, "tried": len(correct)}
