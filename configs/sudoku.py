"""The paper's hard Sudoku: 30 clues. Medium has 35 and easy 40 (`data.sudoku.clues`).

Published for these settings: 45.0% solved. Training takes 1.5e17 FLOP.
"""

import ml_collections

import sflm_jax


def get_config() -> ml_collections.ConfigDict:
    config = sflm_jax.default_config()
    config.data.task = "sudoku"
    config.data.sudoku.update(size=9, clues=30, train_puzzles=48_000, validation_puzzles=2_000)
    config.model.update(width=512, depth=8, heads=8)
    config.train.update(steps=20_000, batch_size=256)
    config.sample.steps = 180
    config.eval.every = 5_000
    return config
