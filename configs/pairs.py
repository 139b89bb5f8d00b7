"""A small model of your own prompts and answers, in the columns `question` and `answer`.

python -m sflm_jax.main --config=pairs --config.data.path=pairs.csv

It learns two-digit sums in under two minutes on one CPU core: see docs/metrics.md.
"""

import ml_collections

import sflm_jax


def get_config() -> ml_collections.ConfigDict:
    config = sflm_jax.default_config(recipe="best")
    config.data.update(task="pairs", tokenizer="bytes", length=None)  # As long as the longest pair.
    config.model.update(width=64, depth=3, heads=4, condition_width=32, dropout=0.0)
    config.model.learned_positions = True
    config.method.sflm.adapt_after = 100
    config.optimizer.update(learning_rate=5e-3, warmup_steps=50, decay_share=0.4)
    config.optimizer.update(beta2=0.99, ema_decay=0.98)
    config.train.update(steps=1500, batch_size=32, log_every=50, checkpoint_every=500)
    config.sample.steps = 16
    config.eval.update(every=500, examples=256)
    return config
