"""The paper's OpenWebText experiment. `data.path` may name local files instead.

Published for these settings: generative perplexity 103.4 at entropy near 5.44, in 128 steps.
The authors' README calls that model S-arch, while their script trains this DiT.
"""

import ml_collections

import sflm_jax


def get_config() -> ml_collections.ConfigDict:
    config = sflm_jax.default_config()
    config.data.update(task="text", path="hf://datasets/Skylion007/openwebtext/plain_text/train-*")
    config.data.update(tokenizer="openai-community/gpt2", length=1024, validation_documents=100_000)
    config.model.update(width=768, depth=12, heads=12)
    config.train.update(steps=1_000_000, batch_size=512)
    config.sample.steps = 32
    config.eval.update(every=50_000, judge="openai-community/gpt2-large", samples=32)
    return config
