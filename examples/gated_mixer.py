"""A backbone without attention: a learned matrix mixes the positions, and gates an MLP (gMLP).

python -m sflm_jax.main --config=examples/gated_mixer.py
"""

import flax.linen as nn

import sflm_jax
from sflm_jax import nets
from sflm_jax.nets.layers import Norm, linear, modulation
from sflm_jax.options.ranges import Positive


class MixerBlock(nets.Block):
    channels: int
    length: int

    def transform(self, h, cache, layer, context):
        width, dtype, length = self.settings.width, self.settings.dtype, h.shape[1]
        x = Norm(name="norm")(h, *modulation(context, 2, width))
        value, gate = (nn.gelu(linear(x, self.channels, name, dtype)) for name in ("value", "gate"))
        mixing = self.param("mixing", nn.initializers.zeros, (self.length, self.length))
        mixed = mixing[:length, :length].astype(dtype) @ gate  # A sample may be shorter.
        y = linear(value * (1 + mixed), width, "out", dtype)
        return h + self.dropout(y, context, layer), cache


class GatedMixer(nets.Network):
    expansion: Positive = 2  # A block's channels, in units of model.width.

    # Each channel is mixed separately, so a `tensor` device needs only its own channels.
    split_axes = {
        "value.kernel": ("fsdp", "tensor"),
        "gate.kernel": ("fsdp", "tensor"),
        "out.kernel": ("tensor", "fsdp"),
        "mixing": ("fsdp", None),
    }
    muon_weights = ("value.kernel", "gate.kernel", "out.kernel", "mixing")

    def transform(self, h, cache, context):
        sizes = {"channels": self.expansion * self.settings.width, "length": self.length}
        h, cache = self.run_blocks(MixerBlock, h, cache, context, **sizes)
        return Norm(name="norm")(h), cache


nets.register("mixer", GatedMixer)


def get_config():
    config = sflm_jax.default_config("quickstart")
    config.model.backbone = "mixer"
    config.train.steps = 600
    return config
