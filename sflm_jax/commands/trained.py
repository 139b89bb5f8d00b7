"""Opens a trained model to sample, evaluate or export it, with the settings that apply."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

from sflm_jax import storage
from sflm_jax.commands import unused
from sflm_jax.commands.config import merge
from sflm_jax.commands.jobs import Job
from sflm_jax.errors import UserError
from sflm_jax.methods import METHODS
from sflm_jax.model import LanguageModel
from sflm_jax.nets import BACKBONES
from sflm_jax.options import parsing, recipes
from sflm_jax.options.parts import refuse_unused
from sflm_jax.runtime import devices, hosts, paths
from sflm_jax.runtime.sharding import MeshSettings
from sflm_jax.samplers import SAMPLERS
from sflm_jax.schedules import SCHEDULES
from sflm_jax.storage.spec import GROUPS, check_tokens
from sflm_jax.tasks import TASKS, Codec
from sflm_jax.tasks.provenance import HeldOut, held_out
from sflm_jax.training.settings import Settings
from sflm_jax.training.workdir import saved_settings

_log = logging.getLogger(__name__)


class Trained:
    """The model of `--model`, or else the newest checkpoint of the job's run.

    Its settings are those of its run, then the config's `sample` and `eval`, then the flags. For a
    `--model`, the config also supplies the data and may name a subclass of its method or backbone.
    """

    def __init__(self, job: Job, model: paths.PathLike | None, ema: bool | None = None) -> None:
        self.job, self.model, self.source = job, model, model or job.folder
        configured, named = job.configured
        latest = parsing.flatten({} if model else saved_settings(job.folder) or {})
        if not model:
            configured = {k: x for k, x in configured.items() if k.startswith(("sample.", "eval."))}
        flags = recipes.expand(job.flags, only="sample.")  # The weights are trained already.
        if ema is None:
            wanted = (latest | configured | flags).get("sample.ema", True)
            ema = parsing.convert(bool, wanted, "sample.ema")
        stored = storage.read_model(self.source, ema=ema)
        own, codec = stored.spec.values, stored.spec.codec
        self._known = (latest or stored.settings) | configured | flags

        parts = _other_parts(named, own) if model else {}
        earlier = [{"data.task": codec.task}, latest or stored.settings, configured, own]
        values = merge(*earlier, parts, flags)
        self.settings = settings = Settings(values)
        for kind in (METHODS, BACKBONES):
            if not kind.are_related(own[kind.key], name := settings.values[kind.key]):
                raise UserError(
                    f"{self.source} has {kind.key}={own[kind.key]}, which cannot change to {name}."
                )
        if settings.model.heads != (heads := stored.spec.model.heads):
            raise UserError(f"{self.source} has model.heads={heads}, which cannot change.")
        job.refuse_unused(values)
        for key in sorted(named.keys() & own.keys() - flags.keys()):
            if named[key] != (value := settings.values.get(key, own[key])):
                _log.warning(
                    "The model keeps its %s=%s, not the config's %s.", key, value, named[key]
                )

        # A flag that repeats what is true of the run is accepted, so that the command that trained
        # it serves in every mode. Only the keys that change must have an effect.
        names = {kind.key: settings.values[kind.key] for kind in (METHODS, BACKBONES, SAMPLERS)}
        same = {key: x for key, x in parts.items() if not key.startswith("schedule.")} | names
        self._before, run = (
            Settings(merge(*x, same)).values for x in (earlier, [*earlier[:2], own])
        )
        self.changed = [
            key
            for key, x in settings.values.items()
            if x not in (self._before.get(key, ...), run.get(key, ...))
        ]
        self.stored = dataclasses.replace(
            stored, spec=settings.spec(codec), settings=settings.values
        )

    def refuse_unread(self, read: Collection[str], unread: Collection[str] = ()) -> None:
        """The mode reads the model's keys and those that start as `read`, but not `unread`."""
        read = (*(f"{group}." for group in GROUPS), *read)
        ignored = [key for key in self.changed if not key.startswith(read) or key in unread]
        refuse_unused(ignored, dict.fromkeys(ignored, "this command does not use it"))
        task = self.settings.values[TASKS.key]
        refuse_unused(self.changed, TASKS.by_key(task, self.settings.task.unused(training=False)))

    def open(self) -> LanguageModel:
        devices.cache_compilations()
        hosts.wait_for_hosts()
        # Ignore the saved mesh: the devices may differ.
        return LanguageModel(self.stored, parsing.build(MeshSettings, self.job.flags, "mesh."))

    def refuse_idle_changes(self, lm: LanguageModel, *, samples: bool, loss: bool) -> None:
        changed = {key for key in self.changed if key.startswith(GROUPS)} - {"model.precision"}
        before = {key: self._before[key] for key in sorted(changed & self._before.keys())}
        unused.check_model_changes(lm, self.settings, before, samples=samples, loss=loss)

    def recover_hashes(self, lm: LanguageModel, prepared: Any = None) -> None:
        """Gives the model the hashes of its training data, if its file lacks them."""
        lm.provenance = lm.provenance.recovered(lm.codec, self.settings.task.cache_dir, prepared)

    def held_out(self, lm: LanguageModel) -> HeldOut:
        """The validation examples of the model's own run, or of the data that the job names."""
        job, task = self.job, self.settings.task
        if task.codec_class.task != lm.codec.task or not any(map(_names_data, self._known)):
            raise UserError(
                f"This needs the model's {lm.codec.task} data. Name it with --config and "
                "--config.data.path, or give a --prompt to sample."
            )
        if any(map(_names_data, job.flags)) or (self.model and job.config is not None):
            _check_layout(lm.codec, task.codec())
            prepared = job.prepare(self.settings, lm.codec)
        else:
            prepared = lm.provenance.own_data(task, lm.codec, job.not_data(self.settings))
        self.recover_hashes(lm, prepared)
        found = held_out(task, prepared, lm.provenance)
        hosts.wait_for_hosts()
        return found


def _other_parts(named: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The method, backbone and schedule that a config names, where the model has others."""
    found: dict[str, Any] = {}
    for kind in (METHODS, BACKBONES, SCHEDULES):
        if (name := named.get(kind.key)) not in (None, own[kind.key]):
            keys = [kind.key, *kind.option_keys(name).values()]
            found |= {key: named[key] for key in keys if key in named}
    return found


def _names_data(key: str) -> bool:
    return key.startswith("data.") and key != "data.cache_dir"


def _check_layout(model: Codec, data: Codec) -> None:
    check_tokens(model, data, "The model")
    given = data.to_dict()
    for key, value in model.to_dict().items():
        if key != "tokenizer" and given.get(key) != value:
            raise UserError(f"The model has {key}={value!r}, but the data has {given.get(key)!r}.")
