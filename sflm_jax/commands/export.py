"""`--mode=export`: a trained model as a self-contained folder."""

import dataclasses

from sflm_jax.commands.jobs import Job, Overrides
from sflm_jax.commands.output import say
from sflm_jax.commands.trained import Trained
from sflm_jax.errors import UserError
from sflm_jax.runtime import paths
from sflm_jax.storage import exports, read_model


def export(
    source: paths.PathLike, destination: paths.PathLike, overrides: Overrides | None = None
) -> None:
    """Writes any model that loads as a self-contained folder."""
    export_job(Job(overrides=overrides or {}), source, destination)


def export_job(job: Job, model: paths.PathLike | None, destination: paths.PathLike) -> None:
    trained = Trained(job, model, ema=True)
    trained.refuse_unread(["sample.", "data.cache_dir"], ["sample.ema"])
    ema, raw = trained.stored, read_model(trained.source, ema=False)
    if ema.step != raw.step:
        raise UserError("The run saved a checkpoint while it was being exported. Try again.")
    provenance = ema.provenance.recovered(ema.spec.codec, trained.settings.task.cache_dir)
    if ema.provenance.unhashed and not provenance.seen:
        say(
            "The training data was not found, so the export cannot tell what is held out. "
            "To mend that, export where the data or its cache is.",
            to_stderr=True,
        )
    exports.write(paths.resolve(destination), dataclasses.replace(ema, provenance=provenance), raw)
