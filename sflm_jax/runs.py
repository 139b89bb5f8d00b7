"""The modes of the command line, as Python functions."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath
from jaxtyping import Int

from sflm_jax import data, devices, parsing, paths
from sflm_jax.config import Config
from sflm_jax.errors import UserError
from sflm_jax.evaluation.evaluator import Evaluator, needs_data, save_result
from sflm_jax.evaluation.tasks import summary
from sflm_jax.evaluation.validation import example_losses, spread
from sflm_jax.jobs import Job, Overrides, held_out
from sflm_jax.model import LanguageModel
from sflm_jax.samples import Samples
from sflm_jax.storage import exports
from sflm_jax.tokens import FREE
from sflm_jax.training import tracker
from sflm_jax.training import workdir as folder
from sflm_jax.training.finetune import source_model
from sflm_jax.training.logs import read_metrics
from sflm_jax.training.settings import Settings

if TYPE_CHECKING:
    from sflm_jax.training.loop import Run

_REPORTED_EXAMPLES = 512


def train(
    config: Config | None = None,
    workdir: paths.PathLike | None = None,
    overrides: Overrides | None = None,
    *,
    profile: bool = False,
) -> LanguageModel:
    """Prepares the data if needed, trains or resumes, prints samples, and returns the model.

    `profile` records a few steps for TensorBoard's profiler and Perfetto.
    """
    from sflm_jax.storage import checkpoints  # Orbax takes seconds to import.
    from sflm_jax.training.loop import Run

    job = Job(config=config, workdir=workdir, overrides=overrides or {})
    settings, workdir = job.settings(), job.folder
    devices.cache_compilations()
    if settings.train.wandb_project:
        tracker.check_installed()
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
        say(
            f"{'Resuming' if checkpoint else 'Training'} {settings.method_name} in {workdir} from "
            f"step {run.done}: {run.spec.network.size():,} parameters, "
            f"{len(prepared.train):,} examples, {run.plan.mesh.size} x {devices.platform()}."
        )
        run.train(profile=profile)
    return _conclude(run)


def _conclude(run: "Run") -> LanguageModel:
    lm, settings, split = run.model(), run.settings, run.data.validation
    options, reporting = settings.sample.options(), settings.train.report
    samples = lm.fill(example_rows(split, settings.sample.count), options, trajectory=reporting)
    say("\n\n".join(describe(samples)))
    if devices.is_leader():
        say(f"\nStep {run.done}: {summary(read_metrics(run.workdir)[-1])}")
    if reporting:
        from sflm_jax import report  # Matplotlib is slow to import.

        count = min(settings.eval.examples or _REPORTED_EXAMPLES, _REPORTED_EXAMPLES)
        size, losses = options.batch_size, None
        if lm.net.network.wiring.conditioned:
            losses = example_losses(lm, split, examples=count, seed=0, batch_size=size)
        if devices.is_leader():
            say(f"Curves and samples are in {report.write(run.workdir, lm, losses, samples)}")
    return lm


def is_finished(config: Config, workdir: epath.Path, overrides: Overrides) -> bool:
    """Whether the folder holds this very run, trained to its last step."""
    from sflm_jax.storage import checkpoints

    settings = Job(config=config, workdir=workdir, overrides=overrides).settings()
    if (checkpoint := checkpoints.newest(workdir)) is None:
        return False
    about, logged = checkpoints.read_about(checkpoint), read_metrics(workdir)
    ends = {about["step"], logged[-1]["step"] if logged else 0}
    return ends == {settings.train.steps} and Settings.from_dict(about["settings"]) == settings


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
    split = held_out(lm, settings) if needs_data(settings.eval, lm.codec.task) else None
    evaluator = Evaluator(settings.eval, settings.sample.options(), lm.codec, split)
    devices.wait_for_hosts()
    result = evaluator(lm)
    if not result.metrics:
        raise UserError(
            "There is nothing to evaluate. Set eval.validation, eval.gsm8k or eval.judge."
        )
    if devices.is_leader():
        context = settings.to_dict() | ({"source": str(model)} if model else {})
        path = save_result(folder_ / "eval", result, lm, context)
        say(f"{lm}\n{summary(result.metrics)}\nSaved with its samples in {path}")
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


def example_rows(split: data.Split, count: int) -> Int[np.ndarray, "b l"]:
    """Templates for a few samples to show: with held-out prompts if the task has them."""
    batch = split.take(spread(len(split), count))
    return np.where(batch.mask, FREE, batch.tokens)


def describe(samples: Samples) -> list[str]:
    """Text as it is; a Sudoku beside its puzzle."""
    if not isinstance(codec := samples.codec, data.SudokuCodec):
        return samples.text
    return list(map(_side_by_side, map(codec.puzzle, samples.templates), samples.text))


def _side_by_side(puzzle: str, grid: str) -> str:
    pairs = zip(*(data.format_grid(digits).splitlines() for digits in (puzzle, grid)), strict=True)
    title = f"A held-out puzzle, {'solved' if data.is_valid(puzzle, grid) else 'not solved'}:"
    return "\n".join([title, *(f"{left}     {right}" for left, right in pairs)])


def say(text: str, *, to_stderr: bool = False) -> None:
    if devices.is_leader():
        print(text, file=sys.stderr if to_stderr else sys.stdout, flush=True)
