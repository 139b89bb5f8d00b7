"""The paper's GSM8K experiment: train on TinyGSM's programs, then answer the GSM8K test set.

Published for these settings: 11.1%; 12.4% with S-arch, and 18.0% with top-1 velocity on top.
"""

import ml_collections

import sflm_jax


def get_config() -> ml_collections.ConfigDict:
    config = sflm_jax.default_config()
    config.data.update(task="pairs", path="hf://datasets/TinyGSM/TinyGSM/data/train-*")
    config.data.update(prompt_column="question", answer_column="code", validation_share=0.01)
    config.data.update(tokenizer="HuggingFaceTB/SmolLM-135M", length=512)
    config.data.separator = "\\n"  # A backslash and an n, as in the authors' checkpoints.
    config.data.skip_unspellable = True  # SmolLM has no tokens for six control characters.
    config.model.update(width=768, depth=12, heads=12)
    config.train.update(steps=250_000, batch_size=512)
    config.sample.steps = 32
    config.eval.update(every=10_000, examples=32_000, prose=False)
    config.eval.gsm8k = "hf://datasets/openai/gsm8k/main/test-*"
    return config
