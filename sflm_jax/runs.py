"""The modes of the command line, as Python functions."""

import dataclasses
import errno
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath
from jaxtyping import Int

from sflm_jax import data
from sflm_jax.config import Config
from sflm_jax.errors import UserError
from sflm_jax.evaluation.evaluator import Evaluator, needs_data
from sflm_jax.evaluation.scored import save_result
from sflm_jax.evaluation.tasks import summary
from sflm_jax.evaluation.validation import example_losses, spread
from sflm_jax.jobs import Job, Overrides
from sflm_jax.model import LanguageModel
from sflm_jax.options import parsing
from sflm_jax.runtime import devices, hosts, paths, platforms
from sflm_jax.samples import Samples
from sflm_jax.storage import exports
from sflm_jax.tokens import FREE
from sflm_jax.training import tracker
from sflm_jax.training import workdir as folder
from sflm_jax.training.finetune import source_model
from sflm_jax.training.logs import read_metrics
from sflm_jax.training.optimizer import Rewarm, rewarm_at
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
    if checkpoint := checkpoints.newest(workdir):
        about = checkpoints.read_about(checkpoint)
        folder.check_settings(workdir, about, settings)  # Before the data, which can take hours.
        prepared = folder.resumed_data(workdir, about, settings)
    else:
        prepared = job.prepare(settings)
    with folder.claim(workdir):
        if checkpoint := checkpoints.newest(workdir):
            about = checkpoints.read_about(checkpoint)
            folder.check_settings(workdir, about, settings)
            if about["data"] != prepared.fingerprint:  # Another job got here first.
                prepared = folder.resumed_data(workdir, about, settings)
            if "train.keep_checkpoints" not in parsing.flatten(job.overrides):
                settings = folder.keeping_as_many(workdir, settings)
            provenance = checkpoints.read_provenance(checkpoint, about)
            run = Run(settings, workdir, prepared, provenance, _rewarm(about, settings))
            run.resume(checkpoint, about)
        else:
            folder.check_restart(workdir, settings)
            provenance = data.Provenance(complete=True)
            if source := source_model(settings, prepared.codec):
                provenance = source.provenance
            (run := Run(settings, workdir, prepared, provenance)).start(source)
        say(
            f"{'Resuming' if checkpoint else 'Training'} {settings.method_name} in {workdir} from "
            f"step {run.done}: {run.spec.network.size():,} parameters, "
            f"{len(prepared.train):,} examples, {run.plan.mesh.size} x {platforms.current().name}."
        )
        for scored in run.evaluator.scored:
            if not scored.examples:
                say(f"No validation figures: {scored.name} repeats the training data.")
        run.train(profile=profile)
    return _conclude(run)


def _rewarm(about: dict[str, Any], settings: Settings) -> Rewarm | None:
    earlier = Rewarm(*about["rewarm"]) if about.get("rewarm") else None
    steps = (about["settings"]["train"]["steps"], settings.train.steps)
    if (rewarm := rewarm_at(about["step"], settings.optimizer, steps, earlier)) != earlier:
        assert rewarm
        say(f"The learning rate had fallen to {rewarm.first_rate:.2g}, so it warms up again.")
    return rewarm


def _conclude(run: "Run") -> LanguageModel:
    lm, settings, split = run.model(), run.settings, run.held_out.split
    options, reporting = settings.sample.options(), settings.train.report
    if lm.codec.task == "text":
        rows = lm.templates([[]] * settings.sample.count, options)
    else:
        rows = example_rows(split, settings.sample.count)
    samples = lm.fill(rows, options, trajectory=reporting and len(rows) > 0)
    say("\n\n".join(describe(samples, lm)))
    lines = [str(scored) for scored in run.evaluator.scored]
    if devices.is_leader():
        figures = {"loss": read_metrics(run.workdir)[-1]["loss"], **(run.metrics or {})}
        lines.append(f"Step {run.done}: {summary(figures)}")
    say("\n".join(["", *lines]))
    if reporting:
        from sflm_jax import report  # Matplotlib is slow to import.

        count = min(settings.eval.examples or _REPORTED_EXAMPLES, _REPORTED_EXAMPLES)
        size, losses = options.batch_size, None
        if lm.net.network.wiring.conditioned and split:
            losses = example_losses(lm, split, examples=count, seed=0, batch_size=size)
        if devices.is_leader():
            page = report.write(run.workdir, lm, lines, options, losses, samples)
            say(f"Curves and samples are in {page}")
    return lm


def is_finished(config: Config, workdir: epath.Path, overrides: Overrides) -> bool:
    """Whether the folder holds this very run, trained to its last step. Refuses changed data."""
    from sflm_jax.storage import checkpoints

    settings = Job(config=config, workdir=workdir, overrides=overrides).settings()
    if (checkpoint := checkpoints.newest(workdir)) is None:
        return False
    about, logged = checkpoints.read_about(checkpoint), read_metrics(workdir)
    ends = {about["step"], logged[-1]["step"] if logged else 0}
    trained = Settings.from_dict(about["settings"])
    trained = dataclasses.replace(trained, sample=settings.sample, eval=settings.eval)
    if ends != {settings.train.steps} or trained != settings:
        return False
    folder.resumed_data(workdir, about, settings)
    return True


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
    results, (lm, settings) = job.folder / "eval", job.open_model()
    held_out = job.held_out(lm, settings) if needs_data(settings.eval, lm.codec.task) else None
    reads_problems = settings.eval.puzzles or settings.eval.gsm8k
    provenance = job.provenance(lm, settings) if reads_problems else lm.provenance
    evaluator = Evaluator(settings.eval, settings.sample.options(), lm.codec, provenance, held_out)
    hosts.wait_for_hosts()
    result, scored = evaluator(lm), evaluator.scored
    if not result.metrics:
        raise UserError(
            f"{scored[0]} Name other data with --config.data.path."
            if scored
            else "There is nothing to evaluate. Set eval.validation, eval.gsm8k or eval.judge."
        )
    say("\n".join(map(str, [lm, *scored, summary(result.metrics)])))
    if devices.is_leader():
        context = settings.to_dict() | ({"source": str(model)} if model else {})
        try:
            say(f"Saved with its samples in {save_result(results, result, scored, lm, context)}")
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            say(
                f"The result was not saved ({error}). To keep it, name the run with --model and "
                "a folder of your own with --workdir.",
                to_stderr=True,
            )
    return result.metrics


def export(
    source: paths.PathLike, destination: paths.PathLike, overrides: Overrides | None = None
) -> None:
    """Writes any model that loads as a self-contained folder."""
    export_job(Job(model=source, overrides=overrides or {}), destination)


def export_job(job: Job, destination: paths.PathLike) -> None:
    (ema, settings), (raw, _) = map(job.stored_model, (True, False))
    if ema.step != raw.step:
        raise UserError("The run saved a checkpoint while it was being exported. Try again.")
    provenance = ema.provenance.recovered(ema.spec.codec, settings.data.cache_dir)
    if ema.provenance.unhashed and not provenance.seen:
        say(
            "The training data was not found, so the export cannot tell what is held out. "
            "To mend that, export where the data or its cache is.",
            to_stderr=True,
        )
    exports.write(paths.resolve(destination), dataclasses.replace(ema, provenance=provenance), raw)


def example_rows(split: data.Split, count: int) -> Int[np.ndarray, "b l"]:
    """Templates for a few samples to show: with held-out prompts if the task has them."""
    batch = split.take(spread(len(split), count))
    return np.where(batch.mask, FREE, batch.tokens)


def describe(samples: Samples, lm: LanguageModel) -> list[str]:
    """Text as it is; a Sudoku beside its puzzle."""
    if not isinstance(codec := samples.codec, data.SudokuCodec):
        return samples.text
    kind = "held-out" if lm.provenance.complete else "validation"
    pairs = zip(samples.templates, samples.text, strict=True)
    return [_side_by_side(kind, codec.puzzle(template), grid) for template, grid in pairs]


def _side_by_side(kind: str, puzzle: str, grid: str) -> str:
    pairs = zip(*(data.format_grid(digits).splitlines() for digits in (puzzle, grid)), strict=True)
    title = f"A {kind} puzzle, {'solved' if data.is_valid(puzzle, grid) else 'not solved'}:"
    return "\n".join([title, *(f"{left}     {right}" for left, right in pairs)])


def say(text: str, *, to_stderr: bool = False) -> None:
    if devices.is_leader():
        print(text, file=sys.stderr if to_stderr else sys.stdout, flush=True)
