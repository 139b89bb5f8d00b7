"""Lowers OpenWebText's train step and sampler for GPUs and TPUs. Run by test_platforms.py."""

from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo

from sflm_jax import config, data, devices, sampling, vocab
from sflm_jax.nets import Net
from sflm_jax.training.plan import candidates

settings = config.resolve(config.read_config("owt"), {"mesh.fsdp": 2, "mesh.tensor": 2})
spec = settings.spec(data.make_codec(settings.data))


def sample(params):
    net, keys = Net.bind(spec.network, params), jax.random.split(jax.random.key(0), 32)
    template = jnp.full((32, 1024), -1)
    integrate = sampling.integrate.__wrapped__
    return integrate(spec.method, net, None, template, keys, vocab.Decoding(), 32)


for platform, target, kernel in [
    ("gpu", "cuda", "__cudnn$fmha"),
    ("tpu", "tpu", "tpu_custom_call"),
]:
    with (
        devices.targeting(platform),
        mock.patch.object(fused_attention_stablehlo, "check_cudnn_version", return_value=91000),
    ):
        plan = next(candidates(settings, spec, 15 * 2**30))
        with devices.computing(plan.mesh, spec.model.dtype):
            for traced in (plan.trace_step(), jax.jit(sample).trace(plan.abstract_state().ema)):
                text = traced.lower(lowering_platforms=(target,)).as_text()
                assert kernel in text and "bf16" in text
                # Neither all logits nor all attention scores.
                assert "x1024x50258x" not in text and "x1024x1024xf32" not in text
                print("lowered for", platform)
