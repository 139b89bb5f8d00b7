"""Few-step distillation: a student learns to reach in 2 passes what its teacher samples in 8.

python -m sflm_jax.main --config=quickstart --workdir=runs/teacher \
    --config.data.sudoku.clues=12 --config.method.sflm.self_conditioning=0
python -m sflm_jax.main --config=examples/distillation.py --config.train.init_from=runs/teacher
"""

import dataclasses

import jax.numpy as jnp

import sflm_jax
from sflm_jax import methods, randomness, samplers, vocab
from sflm_jax.options.ranges import Positive
from sflm_jax.tokens import FREE


class Distilled(methods.SFLM):
    reads_teacher = True  # `train.teacher`, or else the model of `train.init_from`.

    student_steps: Positive = 2  # Sample with the same number.
    teacher_steps: Positive = 8
    adaptive: bool = False  # The student learns one grid of noise levels, so it must not move.

    def sampling_times(self, steps, length):
        """The steps go all the way, so that the last pass reads as little noise as possible."""
        return jnp.append(jnp.linspace(0, 1, steps), 1)

    def training_losses(self, net, batch):
        template = jnp.where(batch.mask, FREE, batch.tokens)
        teacher_keys, student_keys = randomness.split(batch.keys)
        # In few steps, the teacher does best with re-noising, its base schedule and top-1 tokens.
        teacher = batch.teacher.method, dataclasses.replace(batch.teacher.net, schedule_table=None)
        renoising, greedy = samplers.Sphere(renoise=1.0), vocab.Decoding(top_k=1)
        target = samplers.integrate(
            renoising, *teacher, template, teacher_keys, self.teacher_steps, greedy
        ).tokens

        # The student samples up to its last pass. The gradient flows back through every step.
        ode = samplers.Sampler()
        state = samplers.integrate(ode, self, net, template, student_keys, self.student_steps).state
        time = self.sampling_times(self.student_steps, template.shape[1])[-2]
        alpha = self.alpha(net.network, net.schedule_table, jnp.full(len(template), time))
        return {
            "loss": self.loss(net, state, target, batch.mask, alpha),
            "teacher_errors": target != batch.tokens,  # Logged, and not minimised.
        }


methods.register("distilled", Distilled)


def get_config():
    config = sflm_jax.default_config("quickstart")
    config.data.sudoku.clues = 12
    config.method.name = "distilled"
    config.optimizer.update(learning_rate=1e-3, warmup_steps=10, decay_share=0.8)
    config.train.update(steps=300, batch_size=32)
    config.sample.update(name="plain", steps=2)
    return config
