"""`model.unigram_start`. Adam would take thousands of steps to move a rare token's bias so far."""

import dataclasses

import numpy as np
from jax.sharding import Mesh

from sflm_jax.inputs.splits import Split
from sflm_jax.runtime import sharding
from sflm_jax.training.step import TrainState

_COUNTED = 2**23  # Positions, spread over the training data.


def with_unigram_bias(state: TrainState, train: Split, mesh: Mesh) -> TrainState:
    """The head's bias becomes the log-frequency of each token where the model has to predict."""
    tokens, mask = train.spread(max(_COUNTED // train.take(np.zeros(1, int)).tokens.size, 1)).all()
    counts = np.bincount(tokens[mask], minlength=len(state.params["head_bias"])) + 0.5
    bias = np.log(counts / counts.sum()).astype(np.float32)
    params, ema = (
        weights | {"head_bias": sharding.put_weights(bias.copy(), mesh)}
        for weights in (state.params, state.ema)
    )
    return dataclasses.replace(state, params=params, ema=ema)
