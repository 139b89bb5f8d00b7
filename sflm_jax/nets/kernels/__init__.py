"""Each platform's fused attention, which never holds all the [length, length] scores."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sflm_jax.nets.kernels.blocked import blocked_attention
from sflm_jax.nets.settings import Wiring
from sflm_jax.runtime import platforms

Heads = Float[Array, "b heads l channels"]


def fused_kernel(dtype: jnp.dtype, length: int, channels: int, wiring: Wiring) -> Any:
    """The kernel for this platform and shape, or None where plain XLA must do."""
    kernel = platforms.current().attention
    if kernel == "blocked":
        return blocked if dtype == jnp.float32 and not wiring.attention_cap else None
    if dtype != jnp.bfloat16:
        return None
    if kernel == "splash" and length % 128 == 0 and channels % 64 == 0:
        return splash
    fits_cudnn = channels % 8 == 0 and channels <= 128 and length % 2 == 0
    if kernel == "cudnn" and fits_cudnn and not wiring.attention_cap and _has_cudnn():
        return cudnn
    return None


def blocked(q: Heads, k: Heads, v: Heads, *, scale: float, wiring: Wiring) -> Heads:
    return blocked_attention(q * scale, k, v, wiring.causal)


def cudnn(q: Heads, k: Heads, v: Heads, *, scale: float, wiring: Wiring) -> Heads:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    options: dict[str, Any] = {
        "scale": scale,
        "is_causal": wiring.causal,
        "implementation": "cudnn",
    }
    return jax.nn.dot_product_attention(q, k, v, **options).swapaxes(1, 2)


def splash(
    q: Heads, k: Heads, v: Heads, *, scale: float, wiring: Wiring, interpret: bool = False
) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu  # Slow to import.

    heads, length = q.shape[1:3]
    mask = (tpu.CausalMask if wiring.causal else tpu.FullMask)((length, length))
    size = math.gcd(length, 512)
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([mask] * heads),
        block_sizes=tpu.BlockSizes(
            block_q=size,
            block_kv=size,
            block_q_dkv=size,
            block_kv_dkv=size,
            use_fused_bwd_kernel=True,
        ),
        attn_logits_soft_cap=wiring.attention_cap,
        interpret=interpret,
    )
    return jax.vmap(kernel)((q.astype(jnp.float32) * scale).astype(q.dtype), k, v)


def _has_cudnn() -> bool:
    """Its attention needs an NVIDIA GPU of the Ampere generation or later."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return True  # Planning for a GPU that is not here.
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
