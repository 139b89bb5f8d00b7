"""A task of adding two numbers, scored by exact match on held-out sums, and a metric of its own.

python -m sflm_jax.main --config=examples/arithmetic.py
python -m sflm_jax.main --config=examples/arithmetic.py --mode=sample --prompt=478+356
"""

import re

import numpy as np

import sflm_jax
from sflm_jax import evaluation, tasks
from sflm_jax.options.ranges import Positive
from sflm_jax.tokens import Vocabulary

SYMBOLS = "0123456789+="


class SumCodec(tasks.Codec):
    """One token for each character of "078+356=0434"."""

    vocabulary = Vocabulary(size=len(SYMBOLS), bos=SYMBOLS.index("="))

    def __init__(self, digits):
        self.digits, self.length = digits, 3 * digits + 3

    def to_dict(self):
        return {"digits": self.digits}

    def encode(self, text):
        return [SYMBOLS.index(symbol) for symbol in text]

    def encode_prompt(self, text):
        if not (match := re.fullmatch(r"\+".join([f"([0-9]{{1,{self.digits}}})"] * 2), text)):
            raise sflm_jax.UserError(f"Write a sum as 1+2, with up to {self.digits} digits each.")
        return self.encode("+".join(x.zfill(self.digits) for x in match.groups()) + "=")

    def decode(self, ids, *, special=False):
        return "".join(SYMBOLS[i] for i in ids)


class Arithmetic(tasks.Task):
    codec_class = SumCodec

    digits: Positive = 3
    problems: Positive = 20_000  # A tenth of them are held out, less any that training repeats.

    def codec(self):
        return SumCodec(self.digits)

    def examples(self, codec):
        n = self.digits
        pairs = np.random.default_rng(0).integers(10**n, size=(self.problems, 2))
        tokens = np.array([codec.encode(f"{a:0{n}}+{b:0{n}}={a + b:0{n + 1}}") for a, b in pairs])
        return tokens, np.arange(codec.length) >= 2 * n + 2, self.problems // 10

    def score(self, scored):
        correct = (scored.completions.tokens == scored.examples.tokens).all(1)
        return tasks.Result(tasks.accuracy(correct))


def wrong_digits(scored):
    return (scored.completions.tokens != scored.examples.tokens).sum(1)


tasks.register("arithmetic", Arithmetic)
evaluation.register("wrong_digits", wrong_digits)


def get_config():
    config = sflm_jax.default_config("quickstart")
    config.data.task, config.eval.metrics = "arithmetic", ("wrong_digits",)
    config.model.update(width=64, depth=2, heads=4)
    config.train.update(steps=1000, batch_size=64)
    return config
