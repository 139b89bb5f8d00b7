"""The modes of the command line, as Python functions."""

import dataclasses
import pathlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import ml_collections
import numpy as np
from etils import epath

from sflm_jax import config as configs
from sflm_jax import data, devices, paths, sharding, storage
from sflm_jax.config import Config
from sflm_jax.data.splits import SudokuSplit
from sflm_jax.errors import UserError
from sflm_jax.evaluation.evaluator import Evaluator, needs_data, save_result
from sflm_jax.evaluation.tasks import summary
from sflm_jax.evaluation.validation import spread
from sflm_jax.model import LanguageModel
from sflm_jax.storage.spec import same_tokens
from sflm_jax.tokens import FREE
from sflm_jax.training import workdir as folder
from sflm_jax.training.logs import read_metrics
from sflm_jax.training.settings import Settings

Overrides = Mapping[str, Any]
"""Dotted keys and their values, as in {"train.steps": 100}."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What a command names: a config, a work folder, values on top, and perhaps another model."""

    config: Config | None = None
    workdir: paths.PathLike | None = None
    overrides: Overrides = dataclasses.field(default_factory=dict)
    model: paths.PathLike | None = None

    @property
    def folder(self) -> epath.Path:
        if self.workdir is not None:
            return paths.resolve(self.workdir)
        if self.config is None or isinstance(self.config, ml_collections.ConfigDict):
            raise UserError("Name a config file with --config, or a run with --workdir.")
        return paths.resolve(pathlib.Path("runs", pathlib.Path(self.config).stem))

    def settings(self) -> Settings:
        """To train: those of the config, or else of the run in the work folder."""
        named = self.config
        values = folder.saved_settings(self.folder) if named is None else configs.read_config(named)
        if values is None:
            raise UserError(f"{self.folder} holds no run to resume. Name a --config.")
        settings = configs.resolve(values, self.overrides)
        if not settings.train.init_from or named is None:
            return settings
        # To fine-tune, the method and the network are the source's, unless a flag says otherwise.
        source = storage.read_model(settings.train.init_from).spec.to_dict()
        return configs.resolve(
            values, {key: source[key] for key in ("method", "model")}, self.overrides
        )

    def open_model(self) -> tuple[LanguageModel, Settings]:
        """To sample or evaluate: the model, with its run's settings if it has any."""
        devices.cache_compilations()
        values = {} if self.config is None else configs.read_config(self.config)
        source = self.model or self.folder
        if not (self.model and self.config) and not str(source).startswith("hf://"):
            values = folder.saved_settings(paths.resolve(source)) or values
        stored = storage.read_model(source, ema=configs.resolve(values, self.overrides).sample.ema)
        own = {key: stored.spec.to_dict()[key] for key in ("method", "model")}
        settings = configs.resolve(values, own, self.overrides)
        if (settings.method_name, settings.model.heads) != (
            stored.spec.method_name,
            stored.spec.model.heads,
        ):
            raise UserError(
                f"{source} has method.name={stored.spec.method_name} and "
                f"model.heads={stored.spec.model.heads}, which a flag cannot change."
            )
        stored = dataclasses.replace(stored, spec=settings.spec(stored.spec.codec))
        share = 4 * stored.spec.network.size() / devices.memory()
        mesh_settings = configs.resolve(self.overrides).mesh  # The run's was for other devices.
        return LanguageModel(stored, sharding.make_mesh(mesh_settings, share)), settings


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
            (run := Run(settings, workdir, prepared)).resume(checkpoint, about)
        else:
            source = _source(settings, prepared.codec)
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
    batch = held_out.take(spread(len(held_out), settings.sample.count))
    tokens = lm.fill(np.where(batch.mask, FREE, batch.tokens), settings.sample.options())
    texts = [lm.codec.decode(row) for row in tokens]
    if not isinstance(held_out, SudokuSplit):
        return texts
    grids = held_out.grids[spread(len(held_out), settings.sample.count), 0]
    return [_side_by_side("".join(map(str, g)), t) for g, t in zip(grids, texts, strict=True)]


def _side_by_side(puzzle: str, grid: str) -> str:
    pairs = zip(*(data.format_grid(digits).splitlines() for digits in (puzzle, grid)), strict=True)
    title = f"A held-out puzzle, {'solved' if data.is_valid(puzzle, grid) else 'not solved'}:"
    return "\n".join([title, *(f"{left}     {right}" for left, right in pairs)])


def _source(settings: Settings, codec: data.Codec) -> storage.StoredModel | None:
    """The model to fine-tune, checked against this run's network and tokenizer."""
    if not (path := settings.train.init_from):
        return None
    source = storage.read_model(path)
    _check_codec(source.spec.codec, codec, path)
    if source.spec.model.heads != settings.model.heads:
        raise UserError(f"{path} has model.heads={source.spec.model.heads}, which cannot change.")
    learned = source.learned if source.spec.method == settings.method else None
    return dataclasses.replace(source, spec=settings.spec(codec), learned=learned)


def _held_out(lm: LanguageModel, settings: Settings) -> data.Split:
    if settings.data.task != lm.codec.task or not (settings.data.path or lm.codec.task == "sudoku"):
        raise UserError(
            f"This needs the model's {lm.codec.task} data. Name it with --config and "
            "--config.data.path, or give a --prompt to sample."
        )
    prepared = data.prepare(settings.data)
    _check_codec(lm.codec, prepared.codec, "The model")
    layouts = [codec.to_dict() | {"tokenizer": None} for codec in (lm.codec, prepared.codec)]
    for key, value in layouts[0].items():
        if layouts[1][key] != value:
            raise UserError(f"The model has {key}={value!r}, but the data has {layouts[1][key]!r}.")
    return prepared.validation


def _check_codec(model: data.Codec, given: data.Codec, name: str) -> None:
    if not same_tokens(model, given):
        raise UserError(
            f"{name} was trained with other tokens ({model.vocabulary.size:,} of them, against the "
            f"data's {given.vocabulary.size:,}). Set data.tokenizer to the model's; an export "
            "holds it as tokenizer.json."
        )


def _say(text: str, *, to_stderr: bool = False) -> None:
    if devices.is_leader():
        print(text, file=sys.stderr if to_stderr else sys.stdout, flush=True)
