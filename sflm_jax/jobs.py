"""Resolves a command's arguments into settings, a model and its data."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import ml_collections
from etils import epath

from sflm_jax import config as configs
from sflm_jax import data
from sflm_jax.runtime import devices
from sflm_jax.runtime import hosts
from sflm_jax.options import parsing
from sflm_jax.runtime import paths
from sflm_jax import storage
from sflm_jax.config import Config
from sflm_jax.errors import UserError
from sflm_jax.model import LanguageModel
from sflm_jax.recipes import spelled_out
from sflm_jax.storage.spec import check_tokens
from sflm_jax.training.settings import Settings
from sflm_jax.training.workdir import saved_settings

Overrides = Mapping[str, Any]
"""Dotted keys and their values, as in {"train.steps": 100}."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    config: Config | None = None
    workdir: paths.PathLike | None = None
    overrides: Overrides = dataclasses.field(default_factory=dict)
    model: paths.PathLike | None = None  # In place of the run's newest checkpoint.

    @property
    def folder(self) -> epath.Path:
        if self.workdir is not None:
            return paths.resolve(self.workdir)
        if self.config is None or isinstance(self.config, ml_collections.ConfigDict):
            raise UserError("Name a folder with --workdir, or a config file with --config.")
        return paths.resolve(pathlib.Path("runs", pathlib.Path(self.config).stem))

    def settings(self) -> Settings:
        """To train: those of the config, or else of the run in the work folder."""
        if self.config is None:
            if (saved := saved_settings(self.folder)) is None:
                raise UserError(f"{self.folder} holds no run to resume. Name a --config.")
            return configs.resolve(saved, self.overrides)
        values = configs.read_config(self.config)
        settings = configs.resolve(values, self.overrides)
        if not settings.train.init_from:
            return settings
        # To fine-tune, the method and the network are the source's, unless a flag says otherwise.
        source = storage.read_model(settings.train.init_from)
        return configs.resolve(values, _own_settings(source), self.overrides)

    def prepare(self, settings: Settings, codec: data.Codec | None = None) -> data.PreparedData:
        return data.prepare(settings.data, self._not_data(settings), codec)

    def _not_data(self, settings: Settings) -> data.NotData:
        has_folder = self.workdir is not None or isinstance(self.config, str | os.PathLike)
        return settings.not_data(self.folder if has_folder else None)

    def stored_model(self, ema: bool | None = None) -> tuple[storage.StoredModel, Settings]:
        """To sample, evaluate or export. The settings are the model's run's, then a named config's
        `sample` and `eval` (all of it, for another model), then the overrides."""
        named = {} if self.config is None else configs.read_config(self.config)
        source = self.model or self.folder
        overrides = spelled_out(self.overrides, only="sample.")  # The weights are trained.
        latest = None if self.model else saved_settings(self.folder)
        if not self.model:
            named = {key: named[key] for key in ("sample", "eval") if key in named}
        if ema is None:
            ema = configs.resolve(latest or {}, named, overrides).sample.ema
        stored = storage.read_model(source, ema=ema)
        own = _own_settings(stored) | {"sample.ema": ema}
        settings = configs.resolve(latest or stored.settings, named, own, overrides)
        name, heads = stored.spec.method_name, stored.spec.model.heads
        if (settings.method_name, settings.model.heads) != (name, heads):
            raise UserError(
                f"{source} has method.name={name} and model.heads={heads}, which cannot change."
            )
        spec = settings.spec(stored.spec.codec)
        return dataclasses.replace(stored, spec=spec, settings=settings.to_dict()), settings

    def open_model(self) -> tuple[LanguageModel, Settings]:
        devices.cache_compilations()
        stored, settings = self.stored_model()
        hosts.wait_for_hosts()
        mesh = configs.resolve(self.overrides).mesh  # The run's was for other devices.
        return LanguageModel(stored, mesh), settings

    def provenance(self, lm: LanguageModel, settings: Settings) -> data.Provenance:
        """With the hashes of the training data, which some files lack until they are made."""
        lm.provenance = lm.provenance.recovered(lm.codec, settings.data.cache_dir)
        return lm.provenance

    def held_out(self, lm: LanguageModel, settings: Settings) -> data.HeldOut:
        """The validation examples of the model's own run, or of the data that the job names."""
        task = lm.codec.task
        if settings.data.task != task or not (settings.data.path or task == "sudoku"):
            raise UserError(
                f"This needs the model's {task} data. Name it with --config and "
                "--config.data.path, or give a --prompt to sample."
            )
        named = {key for key in parsing.flatten(self.overrides) if key.startswith("data.")}
        if named - {"data.cache_dir"} or (self.model and self.config is not None):
            _check_layout(lm, data.make_codec(settings.data))
            prepared = self.prepare(settings, lm.codec)
        else:
            prepared = lm.provenance.own_data(settings.data, lm.codec, self._not_data(settings))
        found = data.held_out(prepared, self.provenance(lm, settings))
        hosts.wait_for_hosts()
        return found

    def new_examples(self, lm: LanguageModel, settings: Settings) -> data.Split:
        if not (found := self.held_out(lm, settings)).split:
            raise UserError(f"The model was trained on all the validation data of {found.name}.")
        return found.split


def _check_layout(lm: LanguageModel, codec: data.Codec) -> None:
    check_tokens(lm.codec, codec, "The model")
    given = codec.to_dict()
    for key, value in lm.codec.to_dict().items():
        if key != "tokenizer" and given.get(key) != value:
            raise UserError(f"The model has {key}={value!r}, but the data has {given.get(key)!r}.")


def _own_settings(stored: storage.StoredModel) -> dict[str, Any]:
    saved = stored.spec.to_dict()
    return {key: saved[key] for key in ("method", "model")}
