"""Scores a model of pairs by whether it writes the held-out answers exactly."""

import numpy as np

from sflm_jax.tasks import figures
from sflm_jax.tasks.base import Evaluation, Result
from sflm_jax.tasks.codec import Template
from sflm_jax.tokens import FREE

DEFAULT_PROMPTS = 1000
_EXAMPLES_AT_ONCE = 1024

figures.NOTES.append(
    lambda metrics: (
        [f"prompts tried for exact match: {tried:,.0f}"]
        if (tried := metrics.get("exact_match_tried"))
        else []
    )
)


def score(evaluation: Evaluation, most: int) -> Result:
    """One try at each of at most `most` distinct prompts. Any held-out answer to it is right."""
    if not (evaluation.held_out and most):
        return Result({})
    codec, split = evaluation.codec, evaluation.held_out.split
    prompts = {row.tobytes(): row for row in evaluation.held_out.spread(most).all().prompts}
    answers: dict[bytes, dict[str, None]] = {key: {} for key in prompts}
    # The whole split is searched, since eval.examples may leave out a prompt's other answers.
    for start in range(0, len(split), _EXAMPLES_AT_ONCE):
        batch = split.take(np.arange(start, min(start + _EXAMPLES_AT_ONCE, len(split))))
        for row, tokens in zip(batch.prompts, batch.tokens, strict=True):
            if (key := row.tobytes()) in answers:
                answers[key][codec.completion(Template(row), tokens).strip()] = None

    rows, options = np.array([*prompts.values()]), evaluation.options
    out = evaluation.lm.fill(rows[:, : options.length], options)
    ends = np.isin(out.tokens, [codec.tokenizer.boundary, codec.tokenizer.pad])
    finished = (ends & (out.templates == FREE)).any(1).tolist()
    samples = [
        {
            "prompt": codec.prompt_text(row).removesuffix(codec.separator),
            "answers": list(references),
            "completion": completion,
            "cut_off": not ended,
            "exact_match": ended and completion.strip() in references,
        }
        for row, references, completion, ended in zip(
            rows, answers.values(), out.completion, finished, strict=True
        )
    ]
    share = figures.accuracy([sample["exact_match"] for sample in samples])
    names = {"tried": "exact_match_tried"}
    metrics = {names.get(k, k.replace("accuracy", "exact_match")): x for k, x in share.items()}
    return Result(metrics, samples)
