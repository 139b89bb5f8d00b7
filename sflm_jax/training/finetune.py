"""Fits another model's weights to a new run."""

import dataclasses
import logging

import numpy as np

from sflm_jax import data, storage
from sflm_jax.errors import UserError
from sflm_jax.storage.spec import check_tokens
from sflm_jax.training.settings import Settings

_log = logging.getLogger(__name__)


def source_model(settings: Settings, codec: data.Codec) -> storage.StoredModel | None:
    """The model that `train.init_from` names, checked against this run's network and tokenizer."""
    if not (path := settings.train.init_from):
        return None
    source, spec = storage.read_model(path), settings.spec(codec)
    check_tokens(source.spec.codec, codec, path)
    if source.spec.model.heads != settings.model.heads:
        raise UserError(f"{path} has model.heads={source.spec.model.heads}, which cannot change.")
    params = dict(source.params)
    if source.spec.method_name == spec.method_name:
        # For text the mask shares the unused padding id's row; for pairs it has the row after it.
        old, new = source.spec.network.wiring.rows, spec.network.wiring.rows
        rows = np.append(np.arange(new - 1), old - 1)
        for name in params.keys() & {"table", "head_kernel", "head_bias", "head_gain"}:
            params[name] = np.take(params[name], rows, 0 if name == "table" else -1)
    if spec.network.wiring.carries:  # At zero, self-conditioning changes nothing yet.
        zeros = np.zeros((2 * spec.model.width, spec.model.width), np.float32)
        params.setdefault("carry", {"kernel": zeros})
    elif params.pop("carry", None) is not None:
        _log.warning("%s has self-conditioning, which this run leaves out.", path)
    learned = source.learned if _levels(source.spec) == _levels(spec) else None
    provenance = source.provenance.recovered(source.spec.codec, settings.data.cache_dir)
    return dataclasses.replace(
        source, spec=spec, params=params, learned=learned, provenance=provenance
    )


def _levels(spec: storage.ModelSpec) -> dict[str, object]:
    """The method's options that a learned schedule may depend on."""
    return dataclasses.asdict(spec.method) | {"self_conditioning": None}
