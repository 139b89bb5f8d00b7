"""All the settings of a run, checked and frozen."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from sflm_jax.options import parsing
from sflm_jax.runtime import paths
from sflm_jax.data import Codec, DataSettings, NotData
from sflm_jax.evaluation.evaluator import EvalSettings
from sflm_jax.options.ranges import Positive, Seed
from sflm_jax.methods import METHODS, Method, method_class
from sflm_jax.nets import ModelSettings
from sflm_jax.samples import SampleOptions
from sflm_jax.runtime.sharding import MeshSettings
from sflm_jax.storage import ModelSpec
from sflm_jax.training.optimizer import OptimizerSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings:
    steps: Positive = 1_000_000
    batch_size: Positive = 512  # Over all devices.
    micro_batch_size: Positive | None = None  # Most examples on a device at once; None fits memory.
    remat: bool | None = (
        None  # Recompute blocks in the backward pass; None does if memory is short.
    )
    log_every: Positive = 100
    checkpoint_every: Positive = 1000
    keep_checkpoints: Positive | None = 3  # None keeps all.
    init_from: str | None = None  # Anything that `sflm_jax.load` opens, to fine-tune it.
    report: bool = True  # Whether a finished run writes report.html.
    wandb_project: str | None = None  # Logs to Weights & Biases as well.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleSettings(SampleOptions):
    count: Positive = 2  # How many samples to show when there are no prompts.
    ema: bool = True  # Sample and evaluate the averaged weights, not the raw ones.

    def options(self) -> SampleOptions:
        names = (field.name for field in dataclasses.fields(SampleOptions))
        return SampleOptions(**{name: getattr(self, name) for name in names})


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Common:
    seed: Seed = 1
    model: ModelSettings = dataclasses.field(default_factory=ModelSettings)
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    optimizer: OptimizerSettings = dataclasses.field(default_factory=OptimizerSettings)
    train: TrainSettings = dataclasses.field(default_factory=TrainSettings)
    mesh: MeshSettings = dataclasses.field(default_factory=MeshSettings)
    sample: SampleSettings = dataclasses.field(default_factory=SampleSettings)
    eval: EvalSettings = dataclasses.field(default_factory=EvalSettings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(_Common):
    """In a config, `method` holds `name` and one group of options for each method."""

    method_name: str = "sflm"
    method: Method = dataclasses.field(default_factory=METHODS["sflm"])

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        methods = values.get("method", {})
        name = str(methods.get("name", "sflm"))
        method = parsing.build(method_class(name), methods.get(name, {}), f"method.{name}.")
        common = parsing.build(_Common, {key: values[key] for key in values if key != "method"})
        if not method.infills:  # It would never see the clues that lie after a blank.
            sudoku = dataclasses.replace(common.data.sudoku, in_place=False)
            common = dataclasses.replace(
                common, data=dataclasses.replace(common.data, sudoku=sudoku)
            )
        return cls(method_name=name, method=method, **vars(common))

    def to_dict(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        name = values.pop("method_name")
        return values | {"method": {"name": name, name: values["method"]}}

    def not_data(self, workdir: paths.PathLike | None) -> NotData:
        folders = (workdir, self.eval.judge, self.train.init_from)
        gsm8k = self.eval.gsm8k if self.data.task == "pairs" else None
        return NotData(folders=list(filter(None, folders)), evaluated=[gsm8k] if gsm8k else [])

    def spec(self, codec: Codec) -> ModelSpec:
        return ModelSpec(
            method_name=self.method_name, method=self.method, model=self.model, codec=codec
        )
