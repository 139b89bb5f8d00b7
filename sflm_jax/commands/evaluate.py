"""`--mode=eval`: the metrics of a trained model."""

import errno
from typing import Any

from sflm_jax.commands.config import Config
from sflm_jax.commands.jobs import Job, Overrides
from sflm_jax.commands.output import save_result, say
from sflm_jax.commands.trained import Trained
from sflm_jax.errors import UserError
from sflm_jax.evaluation.evaluator import Evaluator
from sflm_jax.runtime import devices, hosts, paths
from sflm_jax.tasks.figures import summary

UNREAD = ("sample.count", "eval.every")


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
    job = Job(config=config, workdir=workdir, overrides=overrides or {})
    folder, trained = job.folder, Trained(job, model)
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
    evaluator = Evaluator(settings.eval, task, settings.sample, lm.codec, lm.provenance, held_out)
    hosts.wait_for_hosts()
    result, scored = evaluator(lm), evaluator.scored
    if not result.metrics:
        raise UserError(
            f"{scored[0]} Name other data with --config.data.path."
            if scored
            else "There is nothing to evaluate. Set eval.validation, or another key under eval."
        )
    say("\n".join(map(str, [lm, *scored, summary(result.metrics)])))
    if devices.is_leader():
        context = settings.to_dict() | ({"source": str(model)} if model else {})
        try:
            say(f"Saved with its samples in {save_result(folder, context, result, scored, lm)}")
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            say(
                f"The result was not saved ({error}). To keep it, name the run with --model and "
                "a folder of your own with --workdir.",
                to_stderr=True,
            )
    return result.metrics
