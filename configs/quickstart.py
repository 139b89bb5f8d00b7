"""Learns 6x6 Sudoku in a few minutes on two CPU cores, with nothing to download."""

import ml_collections

import sflm_jax


def get_config() -> ml_collections.ConfigDict:
    config = sflm_jax.default_config(recipe="best")
    config.data.task = "sudoku"
    config.data.sudoku.update(size=6, clues=18, in_place=True)
    config.data.sudoku.update(train_puzzles=40_000, validation_puzzles=500)
    config.model.update(width=96, depth=4, heads=6, condition_width=32, dropout=0.0)
    config.model.learned_positions = True
    config.method.sflm.adapt_after = 100
    config.method.duo.mark_prompt = True
    config.optimizer.update(learning_rate=5e-3, warmup_steps=50, decay_share=0.4)
    config.optimizer.update(beta2=0.99, ema_decay=0.98)
    config.train.update(steps=1200, batch_size=48, log_every=50, checkpoint_every=500)
    config.sample.update(steps=32, count=1)
    return config
