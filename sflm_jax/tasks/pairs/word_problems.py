"""Scores a model on word problems in GSM8K's format."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from sflm_jax.errors import UserError
from sflm_jax.inputs.seen import Hashes, hash_spans
from sflm_jax.inputs.sources import read_records
from sflm_jax.inputs.tokenizer import Tokenizer
from sflm_jax.tasks import figures
from sflm_jax.tasks.base import Evaluation, Result
from sflm_jax.tasks.pairs import gsm8k
from sflm_jax.tasks.pairs.codec import PairsCodec

# Counts of answers that were marked wrong for another reason than their content.
_CAUSES = {
    "too_long": "questions too long for the model",
    "cut_off": "answers cut off by the model's length",
    "unsupported": "programs that the sandbox cannot run",
    "barred": "programs with an import or builtin that the paper's rules bar",
}
figures.NOTES.append(
    lambda metrics: [f"{why}: {metrics[k]:,.0f}" for k, why in _CAUSES.items() if metrics.get(k)]
)


def read(path: str, codec: PairsCodec) -> tuple[list[tuple[str, ...]], Hashes]:
    """Each (question, answer), and the hashes of the questions."""
    problems = list(read_records(path, ("question", "answer")))
    if not problems:
        raise UserError(f"eval.gsm8k={path} holds no questions.")
    for number, problem in enumerate(problems, 1):
        if not all(map(str.strip, problem)):
            raise UserError(f"{path}, record {number} lacks its question or its answer.")
    gsm8k.grade([], [])  # Starts the sandbox, so that a fault in it shows before training.
    questions = codec.tokenizer.encode_batch([codec.parts(q, "")[0] for q, _ in problems])
    bounds = np.cumsum([0, *map(len, questions)])
    return problems, hash_spans(codec.tokenizer.pack(questions), bounds[:-1], bounds[1:])


def prompts(codec: PairsCodec, problems: Sequence[tuple[str, ...]], length: int) -> list[list[int]]:
    """Each question's ids, cut to a sample's length. Refuses problems that cannot be scored."""
    rows = []
    for question, answer in problems:
        gsm8k.gold(answer)
        try:
            rows.append(codec.encode_prompt(question))
        except UserError as error:
            raise UserError(f"The question that begins {question[:50]!r}: {error}") from None
    if (shortest := min(map(len, rows))) >= length:
        remedy = "Raise sample.length" if length < codec.length else "Train with more data.length"
        raise UserError(
            f"Every question is too long for the model: the shortest takes {shortest} tokens, and "
            f"a sample has only {length} for the question and its answer. {remedy}, or give "
            "shorter questions."
        )
    return [row[:length] for row in rows]


def score(evaluation: Evaluation, *, prose: bool = True) -> Result:
    """One try at each (question, answer). A question that leaves no room counts as wrong.

    Unless `prose`, only programs count, as in the paper.
    """
    problems, tokenizer = evaluation.problems, evaluation.codec.tokenizer
    questions = prompts(
        evaluation.codec, problems, evaluation.options.length or evaluation.codec.length
    )
    tokens = evaluation.generate(questions).tokens
    rows = [row[len(ids) :].tolist() for row, ids in zip(tokens, questions, strict=True)]
    outputs = [_answer_text(tokenizer, row) for row in rows]
    verdicts = gsm8k.grade(outputs, [answer for _, answer in problems], prose=prose)

    samples, tries = [], zip(problems, rows, outputs, verdicts, strict=True)
    for (question, answer), row, output, verdict in tries:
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
    return Result(figures.accuracy([bool(x["correct"]) for x in samples]) | causes, samples)


def _answer_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """An answer ends at its EOS, except that the paper's programs run on past it."""
    whole = tokenizer.decode(ids, special=False, boundary="")
    if gsm8k.FUNCTION in whole or tokenizer.boundary not in ids:
        return whole
    return tokenizer.decode(ids[: ids.index(tokenizer.boundary)], special=False, boundary="")
