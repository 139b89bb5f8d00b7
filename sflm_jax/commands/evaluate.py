"""`--mode=eval`: the metrics of a trained model."""

import errno
from typing import Any

from sflm_jax.commands.config import Config
from sflm_jax.commands.jobs import Job, Overrides
from sflm_jax.commands.output import save_result, say
from sflm_jax.commands.trained import Model, Trained
from sflm_jax.errors import UserError
from sflm_jax.evaluation.evaluator import Evaluator
from sflm_jax.runtime import devices, hosts, paths
from sflm_jax.tasks.figures import summary
from sflm_jax.tasks.provenance import validation_file

UNREAD = ("sample.count", "eval.every")


def evaluate(
    workdir: paths.PathLike | None = None,
    overrides: Overrides | None = None,
    *,
    config: Config | None = None,
    model: Model | None = None,
) -> dict[str, Any]:
    """The metrics of a run's newest checkpoint, or of `model`: a path, or a loaded model.

    If there is a work folder, they are saved there under `eval/`, with their samples and settings.
    """
    job = Job(config=config, workdir=workdir, overrides=overrides or {})
    trained = Trained(job, model)
    settings, task = trained.settings, trained.settings.task
    needs_data = settings.eval.needs_data(task)
    generates = task.generates or bool(settings.eval.metrics)
    read = ["eval.", "mesh.", "data." if needs_data else "data.cache_dir"]
    read += ["sample."] if generates else ["sample.seed", "sample.batch_size", "sample.ema"]
    trained.refuse_unread(read, UNREAD)
    lm = trained.open()
    trained.refuse_idle_changes(lm, samples=generates, loss=settings.eval.validation)
    held_out = trained.held_out(lm) if needs_data else None
    if task.problem_file:
        trained.recover_hashes(lm)
    evaluator = Evaluator(
        settings.eval, task, settings.sample, lm.codec, lm.provenance, held_out, lm.spec.extends
    )
    hosts.wait_for_hosts()
    result, scored = evaluator(lm), evaluator.scored
    if not result.metrics:
        other_data = "validation_path" if validation_file(task) else "path"
        raise UserError(
            f"{scored[0]} Name other data with --config.data.{other_data}."
            if scored
            else "There is nothing to evaluate. Set eval.validation, or another key under eval."
        )
    say("\n".join(map(str, [lm, *scored, summary(result.metrics)])))
    if not job.has_folder:
        say("The result was not saved. To keep it, name a folder with --workdir.", to_stderr=True)
    elif devices.is_leader():
        context: dict[str, Any] = settings.to_dict() | ({"source": str(model)} if model else {})
        if model and validation_file(task):  # The model's codec stood in for these settings.
            for name in lm.codec.to_dict():
                context["data"].pop(name, None)
        try:
            path = save_result(job.folder, context, result, scored, lm)
            say(f"Saved with its samples in {path}")
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            say(
                f"The result was not saved ({error}). To keep it, name the run with --model and "
                "a folder of your own with --workdir.",
                to_stderr=True,
            )
    return result.metrics
