"""A predictor-corrector sampler for S-FLM: an ODE step, then Gibbs steps at the new noise level.

python -m sflm_jax.main --config=examples/predictor_corrector.py --mode=eval --workdir=runs/teacher
"""

import jax.numpy as jnp

import sflm_jax
from sflm_jax import methods, randomness, samplers
from sflm_jax.options.ranges import NonNegative, Positive


class PredictorCorrector(samplers.Sampler):
    needs = methods.SFLM

    corrections: NonNegative = 1  # After each step. Each costs one pass of the network.
    positions: Positive = 8  # How many a correction redraws. With 1 it is exact Gibbs sampling.

    def step(self, method, net, noisy, step):
        noisy = method.step(net, noisy, step)
        for i in range(self.corrections):  # A Python loop, so that `passes` counts each call.
            keys = randomness.fold(step.keys, i)
            noisy = self.correct(method, net, noisy, step._replace(keys=keys))
        return noisy

    def correct(self, method, net, noisy, step):
        """Draws tokens from the posterior at a few positions, and noises them afresh."""
        place_keys, token_keys, noise_keys = randomness.split(step.keys, 3)
        alpha, length = step.next_alpha, step.free.shape[1]
        order = jnp.where(step.free, randomness.uniform(place_keys, length), jnp.inf)
        chosen = step.free & (order.argsort().argsort() < self.positions)

        tokens = method.draw(net, method.denoise(net, noisy, alpha), chosen, token_keys, step)
        fresh = method.rotate(
            net, method.draw_noise(net, noise_keys, length), tokens, chosen, alpha
        )
        return noisy._replace(z=jnp.where(chosen[..., None], fresh, noisy.z))


samplers.register("corrector", PredictorCorrector)


def get_config():
    config = sflm_jax.default_config()
    config.sample.update(name="corrector", steps=16)
    return config
