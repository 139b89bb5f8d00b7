"""Muon, which the recipes train with."""

import jax
import numpy as np
import optax
import pytest

from sflm_jax.commands import config
from sflm_jax.options import parsing
from sflm_jax.training.optimizer import OptimizerSettings, make_optimizer
from sflm_jax.training.step import Trainer

MATRICES = {f"blocks.{name}.kernel" for name in ("qkv", "attention_out", "mlp_in", "mlp_out")}
MUON = OptimizerSettings(name="muon", learning_rate=0.01, warmup_steps=0)


def small(**overrides):
    sizes = {"data.length": 8, "model.width": 32, "model.depth": 2, "model.heads": 2}
    settings = config.resolve(sizes, overrides)
    return settings.spec(settings.task.codec())


@pytest.mark.parametrize("backbone", ["dit", "sarch"])
def test_muon_orthogonalises_each_layers_matrices_and_leaves_the_rest_to_adam(backbone):
    network, rng = small(**{"model.backbone": backbone}).network, np.random.default_rng(0)
    shapes, muon = network.param_shapes(), make_optimizer(MUON, network, 100)
    grads = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), shapes)
    updates = jax.jit(lambda g: muon.update(g, muon.init(g), g)[0])(grads)
    grads, updates = parsing.flatten(grads), parsing.flatten(updates)
    assert updates.keys() > MATRICES
    for name, update in updates.items():
        step, grad = np.asarray(update) / -0.01, grads[name]
        if name in MATRICES:  # U V^T, as large as a step of Adam with an RMS of 0.2.
            u, _, vt = np.linalg.svd(grad, full_matrices=False)
            exact = 0.2 * np.sqrt(max(grad.shape[1:])) * u @ vt
            # Five Newton-Schulz steps leave singular values between about 0.7 and 1.2.
            assert np.linalg.norm(step - exact) < 0.3 * np.linalg.norm(exact), name
        else:  # Adam's first step is the gradient's sign, times a factor under Nesterov's momentum.
            large = np.abs(grad) > 0.01
            ratio = step[large] / np.sign(grad[large])
            assert 0.99 < ratio.min() <= ratio.max() < 1.01 * ratio.min(), name


@pytest.mark.slow
def test_muon_alone_learns_to_copy():
    """Each sequence repeats after four random tokens. Adam's share of the weights is frozen."""
    spec, rng = small(**{"method.name": "ar", "model.dropout": 0}), np.random.default_rng(0)
    params = jax.jit(spec.network.initial_params)(jax.random.key(0))
    params["head_kernel"] = np.float32(0.3 * rng.normal(size=params["head_kernel"].shape))
    frozen = jax.tree.map_with_path(
        lambda path, _: jax.tree_util.keystr(path, simple=True, separator=".") not in MATRICES,
        params,
    )
    trainer = Trainer(
        method=spec.method,
        network=spec.network,
        optimizer=optax.chain(
            make_optimizer(MUON, spec.network, 100), optax.masked(optax.set_to_zero(), frozen)
        ),
        ema_decay=0,
        batch_size=32,
    )
    state, step = jax.jit(trainer.initial_state)(0, params), jax.jit(trainer.step)
    mask, losses = np.tile(np.arange(8) >= 4, (32, 1)), []
    for _ in range(100):
        tokens = np.tile(rng.integers(8, size=(32, 4), dtype=np.int32), 2)
        state, metrics = step(state, 0, tokens, mask, mask[:, 0])
        losses.append(metrics.losses["loss"])
    assert losses[0] > np.log(8) and np.mean(losses[-5:]) < 0.1 * np.log(8)
