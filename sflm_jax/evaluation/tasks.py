"""Each task's metric: a model's samples, scored."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sflm_jax import data
from sflm_jax.inputs.tokenizer import Tokenizer
from sflm_jax.errors import UserError
from sflm_jax.evaluation import gsm8k, intervals, perplexity
from sflm_jax.model import LanguageModel
from sflm_jax.samples import SampleOptions

_SHARES = ("accuracy", "validity")
_DECIMALS = {
    "accuracy": 1,
    "validity": 1,
    "generative_perplexity": 1,
    "entropy": 3,
    "perplexity": 2,
    "perplexity_bound": 2,
    "validation_loss": 4,
    "loss": 4,
}
# Why answers were counted as wrong, other than for their reasoning.
_CAUSES = {
    "too_long": "questions too long for the model",
    "cut_off": "answers cut off by the model's length",
    "unsupported": "programs that the sandbox cannot run",
    "barred": "programs with an import or builtin that the paper's rules bar",
}


class Result(NamedTuple):
    metrics: dict[str, Any]
    samples: list[dict[str, Any]]


def summary(metrics: dict[str, Any]) -> str:
    """The headline figures on one line, with their 95% intervals and what held them down."""
    figures = ", ".join(
        f"{name.replace('_', ' ')} "
        + intervals.describe(metrics, name, decimals, percent=name in _SHARES)
        for name, decimals in _DECIMALS.items()
        if metrics.get(name) is not None
    )
    notes = [f"{cause}: {metrics[key]:,.0f}" for key, cause in _CAUSES.items() if metrics.get(key)]
    if metrics.get("judged_tokens") == 0:
        notes.append("no generative perplexity: the samples hold no text")
    return "; ".join(filter(None, [figures, *notes]))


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


def word_problem_prompts(
    codec: data.Codec, problems: Sequence[tuple[str, ...]], options: SampleOptions
) -> list[list[int]]:
    """Each question's ids, cut to a sample's length. Refuses problems that cannot be scored."""
    if not problems:
        raise UserError("There are no word problems to score. Give at least one.")
    for _, answer in problems:
        gsm8k.gold(answer)
    length = options.length or codec.length
    prompts = []
    for question, _ in problems:
        try:
            prompts.append(codec.encode_prompt(question))
        except UserError as error:
            raise UserError(f"The question that begins {question[:50]!r}: {error}") from None
    if (shortest := min(map(len, prompts))) >= length:
        remedy = "Raise sample.length" if length < codec.length else "Train with more data.length"
        raise UserError(
            f"Every question is too long for the model: the shortest takes {shortest} tokens, and "
            f"a sample has only {length} for the question and its answer. {remedy}, or give "
            "shorter questions."
        )
    return [prompt[:length] for prompt in prompts]


def word_problems(
    lm: LanguageModel,
    problems: Sequence[tuple[str, ...]],
    options: SampleOptions,
    *,
    prose: bool = True,
) -> Result:
    """One try at each (question, answer). A question that leaves no room counts as wrong.

    Unless `prose`, only programs count, as in the paper.
    """
    assert not isinstance(lm.codec, data.SudokuCodec)
    tokenizer = lm.codec.tokenizer
    prompts = word_problem_prompts(lm.codec, problems, options)
    tokens = lm.generate(prompts, **dataclasses.asdict(options)).tokens
    rows = [row[len(prompt) :].tolist() for row, prompt in zip(tokens, prompts, strict=True)]
    outputs = [_answer_text(tokenizer, row) for row in rows]
    verdicts = gsm8k.grade(outputs, [answer for _, answer in problems], prose=prose)

    samples = []
    for (question, answer), row, output, verdict in zip(
        problems, rows, outputs, verdicts, strict=True
    ):
        ended = tokenizer.boundary in row or tokenizer.pad in row
        if not (ended or gsm8k.is_program(output) or gsm8k.stated(output)):
            # The last number of unfinished prose is only a step on the way.
            error = "The answer was cut off." if row else "The question leaves no room to answer."
            verdict = gsm8k.Verdict(correct=False, value=None, error=error)
        samples.append(
            {"question": question, "answer": answer, "output": output}
            | dataclasses.asdict(verdict)
            | {"too_long": not row, "cut_off": bool(row) and not ended and verdict.value is None}
        )
    causes = {cause: sum(bool(sample[cause]) for sample in samples) for cause in _CAUSES}
    return Result(_accuracy([bool(sample["correct"]) for sample in samples]) | causes, samples)


def free_text(
    lm: LanguageModel, judge: perplexity.Judge, count: int, options: SampleOptions
) -> Result:
    """Generative perplexity and entropy of unconditional samples."""
    assert not isinstance(lm.codec, data.SudokuCodec)
    out = lm.generate([[]] * count, **dataclasses.asdict(options))
    tokens = out.tokens
    texts = [lm.codec.decode(row, special=True) for row in tokens]
    scores = judge.score([perplexity.judged_text(lm.codec.tokenizer, row) for row in tokens])
    # A model that writes only EOS has no perplexity, which must not end its training.
    metrics = perplexity.summarise(scores, tokens) if scores.targets.any() else {"judged_tokens": 0}
    return Result(metrics | {"passes": out.passes.mean()}, [{"output": text} for text in texts])


def _answer_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """An answer ends at its EOS, except that the paper's programs run on past it."""
    whole = tokenizer.decode(ids, special=False, boundary="")
    if gsm8k.FUNCTION in whole or tokenizer.boundary not in ids:
        return whole
    return tokenizer.decode(ids[: ids.index(tokenizer.boundary)], special=False, boundary="")


def _digits(grid: str) -> np.ndarray:
    return np.array(list(grid), np.uint8)


def _accuracy(correct: Sequence[bool]) -> dict[str, float]:
    low, high = intervals.wilson(sum(correct), len(correct))
    accuracy = float(np.mean(correct))
    return {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high, "tried": len(correct)}
