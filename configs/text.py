"""A small model of your own text: a .txt, .jsonl or .parquet file, a folder or a glob.

python -m sflm_jax.main --config=text --config.data.path=corpus.txt
"""

import ml_collections

import sflm_jax


def get_config() -> ml_collections.ConfigDict:
    config = sflm_jax.default_config(recipe="best", task="text")
    config.data.update(tokenizer="bytes", length=128)
    config.data.prompt_rate = 0.5  # Without clean prompts in training, it could not continue one.
    config.model.update(width=128, depth=4, heads=4, condition_width=32, dropout=0.0)
    config.method.sflm.adapt_after = 200
    config.optimizer.update(learning_rate=6e-3, warmup_steps=50, decay_share=0.4)
    config.optimizer.update(beta2=0.99, ema_decay=0.99)
    config.train.update(steps=1500, batch_size=16, log_every=20, checkpoint_every=250)
    config.eval.update(every=250, examples=256)
    return config
