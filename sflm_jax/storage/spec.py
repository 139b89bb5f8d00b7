"""A model as it is stored: what it is, and its arrays."""

import dataclasses
import functools
from typing import Any, Literal, Self

import jax
import numpy as np

from sflm_jax.options import parsing
from sflm_jax import schedules
from sflm_jax.data import Codec, Provenance, codec_from_dict
from sflm_jax.errors import UserError
from sflm_jax.methods import Method, method_class
from sflm_jax.nets import BACKBONES, ModelSettings, Network, Params

FORMAT_VERSION = 1
"""Of checkpoints and exports. Raise it, and migrate in `from_dict`, when a part changes meaning."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that is needed to use a set of weights."""

    method_name: str
    method: Method
    model: ModelSettings
    codec: Codec

    @functools.cached_property
    def network(self) -> Network:
        vocabulary, backbone = self.codec.vocabulary, BACKBONES[self.model.backbone]
        return backbone(self.model, self.method.wiring(vocabulary), vocabulary, self.codec.length)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "method": {"name": self.method_name, self.method_name: dataclasses.asdict(self.method)},
            "model": dataclasses.asdict(self.model),
            "codec": self.codec.to_dict(),
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        check_version(saved["format_version"])
        name = saved["method"]["name"]
        return cls(
            method_name=name,
            method=parsing.build(method_class(name), saved["method"][name], f"method.{name}."),
            model=parsing.build(ModelSettings, saved["model"], "model."),
            codec=codec_from_dict(saved["codec"]),
        )


def check_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"This model has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade sflm-jax."
        )


def same_tokens(one: Codec, other: Codec) -> bool:
    """Whether each id stands for the same thing under both."""
    spellings = (
        codec.decode(np.arange(codec.vocabulary.size), special=True) for codec in (one, other)
    )
    return one.vocabulary.size == other.vocabulary.size and len(set(spellings)) == 1


def check_tokens(model: Codec, given: Codec, name: str) -> None:
    if not same_tokens(model, given):
        raise UserError(
            f"{name} was trained with other tokens ({model.vocabulary.size:,} of them, against the "
            f"data's {given.vocabulary.size:,}). Set data.tokenizer to the model's; an export "
            "holds it as tokenizer.json."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredModel:
    spec: ModelSpec
    params: Params
    learned: schedules.Table | None  # The adaptive schedule, if the model has one.
    weights: Literal["ema", "raw"]
    step: int
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of its run, where known.
    provenance: Provenance = dataclasses.field(default_factory=Provenance)

    def __post_init__(self) -> None:
        # A model that lacks some of its weights would still sample, and give nonsense.
        wanted, found = (
            parsing.flatten(jax.tree.map(np.shape, tree))
            for tree in (self.spec.network.param_shapes(), self.params)
        )
        for name in sorted(wanted.keys() | found.keys()):
            if wanted.get(name) != found.get(name):
                raise UserError(
                    f"The weights do not fit the model and its tokenizer: {name} should be "
                    f"{wanted.get(name, 'absent')} but is {found.get(name, 'absent')}."
                )
