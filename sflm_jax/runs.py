"""The modes of the command line, as Python functions."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from sflm_jax import data, devices, parsing, paths
from sflm_jax.config import Config
from sflm_jax.data.splits import SudokuSplit
from sflm_jax.errors import UserError
from sflm_jax.evaluation.evaluator import Evaluator, needs_data, save_result
from sflm_jax.evaluation.tasks import summary
from sflm_jax.evaluation.validation import spread
from sflm_jax.jobs import Job, Overrides
from sflm_jax.model import LanguageModel
from sflm_jax.storage import exports
from sflm_jax.storage.spec import check_tokens
from sflm_jax.tokens import FREE
from sflm_jax.training import workdir as folder
from sflm_jax.training.finetune import source_model
from sflm_jax.training.logs import read_metrics
from sflm_jax.training.settings import Settings


def train(
    config: Config | None = None,
    workdir: paths.PathLike | None = None,
    overrides: Overrides | None = None,
) -> LanguageModel:
    """Prepares the data if needed, trains or resumes, prints samples, and returns the model."""
    from sflm_jax.storage import checkpoints  # Orbax takes seconds to import.
    from sflm_jax.training.loop import Run

    job = Job(config=config, workdir=workdir, overrides=overrides or {})
    settings, workdir = job.settings(), job.folder
    devices.cache_compilations()
    if checkpoint := checkpoints.newest(workdir):  # Before the data, which can take hours.
        folder.check_settings(workdir, checkpoints.read_about(checkpoint), settings)
    prepared = data.prepare(settings.data)
    with folder.claim(workdir):
        if checkpoint := checkpoints.newest(workdir):
            about = checkpoints.read_about(checkpoint)
            folder.check_settings(workdir, about, settings)
            folder.check_data(workdir, about, settings, prepared)
            if "train.keep_checkpoints" not in parsing.flatten(job.overrides):
                settings = folder.keeping_as_many(about, settings)
            (run := Run(settings, workdir, prepared)).resume(checkpoint, about)
        else:
            folder.check_restart(workdir, settings)
            source = source_model(settings, prepared.codec)
            (run := Run(settings, workdir, prepared)).start(source)
        _say(
            f"{'Resuming' if checkpoint else 'Training'} {settings.method_name} in {workdir} from "
            f"step {run.done}: {run.spec.network.size():,} parameters, "
            f"{len(prepared.train):,} examples, {run.plan.mesh.size} x {devices.platform()}."
        )
        run.train()
    lm = run.model()
    _say("\n\n".join(examples(lm, settings, prepared.validation)))
    if devices.is_leader():
        _say(f"\nStep {run.done}: {summary(read_metrics(workdir)[-1])}")
    return lm


def evaluate(
    workdir: paths.PathLike | None = None,
    overrides: Overrides | None = None,
    *,
    config: Config | None = None,
    model: paths.PathLike | None = None,
) -> dict[str, Any]:
    """The metrics of a run's newest checkpoint, or of `model` on a config's task.

    They are saved with their samples and settings under `eval/` in the work folder.
    """
    job = Job(config=config, workdir=workdir, overrides=overrides or {}, model=model)
    folder_, (lm, settings) = job.folder, job.open_model()
    held_out = _held_out(lm, settings) if needs_data(settings.eval, lm.codec.task) else None
    result = Evaluator(settings.eval, settings.sample.options(), lm.codec, held_out)(lm)
    if not result.metrics:
        raise UserError(
            "There is nothing to evaluate. Set eval.validation, eval.gsm8k or eval.judge."
        )
    if devices.is_leader():
        context = settings.to_dict() | ({"source": str(model)} if model else {})
        path = save_result(folder_ / "eval", result, lm, context)
        _say(f"{lm}\n{summary(result.metrics)}\nSaved with its samples in {path}")
    return result.metrics


def export(
    source: paths.PathLike, destination: paths.PathLike, overrides: Overrides | None = None
) -> None:
    """Writes any model that loads as a self-contained folder."""
    export_job(Job(model=source, overrides=overrides or {}), destination)


def export_job(job: Job, destination: paths.PathLike) -> None:
    ema, raw = (job.stored_model(ema)[0] for ema in (True, False))
    if ema.step != raw.step:
        raise UserError("The run saved a checkpoint while it was being exported. Try again.")
    exports.write(paths.resolve(destination), ema, raw)


def sample(job: Job, prompts: Sequence[str]) -> None:
    lm, settings = job.open_model()
    _say(str(lm), to_stderr=True)
    if prompts or lm.codec.task == "text":
        options = dataclasses.asdict(settings.sample.options())
        texts = lm.generate(prompts or [""] * settings.sample.count, **options).text
    else:
        texts = examples(lm, settings, _held_out(lm, settings))
    _say("\n\n".join(texts))


def examples(lm: LanguageModel, settings: Settings, held_out: data.Split) -> list[str]:
    """A few samples to show: from held-out prompts if the task has them."""
    indices = spread(len(held_out), settings.sample.count)
    batch = held_out.take(indices)
    tokens = lm.fill(np.where(batch.mask, FREE, batch.tokens), settings.sample.options())
    texts = [lm.codec.decode(row) for row in tokens]
    if not isinstance(held_out, SudokuSplit):
        return texts
    grids = held_out.grids[indices, 0]
    return [_side_by_side("".join(map(str, g)), t) for g, t in zip(grids, texts, strict=True)]


def _side_by_side(puzzle: str, grid: str) -> str:
    pairs = zip(*(data.format_grid(digits).splitlines() for digits in (puzzle, grid)), strict=True)
    title = f"A held-out puzzle, {'solved' if data.is_valid(puzzle, grid) else 'not solved'}:"
    return "\n".join([title, *(f"{left}     {right}" for left, right in pairs)])


def _held_out(lm: LanguageModel, settings: Settings) -> data.Split:
    if settings.data.task != lm.codec.task or not (settings.data.path or lm.codec.task == "sudoku"):
        raise UserError(
            f"This needs the model's {lm.codec.task} data. Name it with --config and "
            "--config.data.path, or give a --prompt to sample."
        )
    prepared = data.prepare(settings.data)
    check_tokens(lm.codec, prepared.codec, "The model")
    layouts = [codec.to_dict() | {"tokenizer": None} for codec in (lm.codec, prepared.codec)]
    for key, value in layouts[0].items():
        if layouts[1][key] != value:
            raise UserError(f"The model has {key}={value!r}, but the data has {layouts[1][key]!r}.")
    return prepared.validation


def _say(text: str, *, to_stderr: bool = False) -> None:
    if devices.is_leader():
        print(text, file=sys.stderr if to_stderr else sys.stdout, flush=True)
