"""The two backbones. Parameters are named as in the authors' checkpoints, apart from `table`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Cache(NamedTuple):
    """One block's keys and values, each [batch, heads, length, channels], while decoding."""

    keys: Tensor
    values: Tensor
    position: Tensor  # Of the new token, shape [1].
    span: int  # How many entries to read.
    mask: Tensor | None  # Hides the unwritten ones among them.


class Attention(nn.Module):
    """Rotary positions and fused attention; it has no parameters, so the blocks share one."""

    def __init__(self, width: int, heads: int, length: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal, self.channels = heads, causal, width // heads
        self.cap: float | None = None
        rates = 10000 ** -(torch.arange(0, self.channels, 2) / self.channels)
        angles = torch.arange(length)[:, None] * rates
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def rotate(self, x: Tensor, cache: Cache | None) -> Tensor:
        cos, sin = self.turns[:, cache.position if cache else slice(x.shape[1])].to(x.dtype)
        first, second = self.split(x).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, cache: Cache | None) -> Tensor:
        v, mask, causal = self.split(v), None, self.causal
        if cache:
            k = cache.keys.index_copy_(2, cache.position, k.to(v.dtype))[:, :, : cache.span]
            v = cache.values.index_copy_(2, cache.position, v)[:, :, : cache.span]
            mask, causal = cache.mask, False
        if self.cap:
            y = (self.cap * (q @ k.mT * scale / self.cap).tanh()).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
        return y.transpose(1, 2).flatten(2)


def _zeroed(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _unit(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1, eps=1e-6)


def _modulate(x: Tensor, shift: Tensor | None, scale: Tensor | None) -> Tensor:
    return x if scale is None else torch.addcmul(shift, x, 1 + scale)


class DiTBlock(nn.Module):
    def __init__(self, width: int, time_width: int, attention: Attention) -> None:
        super().__init__()
        self.attention, self.drop = attention, nn.Dropout(0.1)
        self.norm1 = nn.LayerNorm(width, bias=False)
        self.attn_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.norm2 = nn.LayerNorm(width, bias=False)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(up, nn.GELU("tanh"), down)
        self.adaLN_modulation = _zeroed(time_width, 6 * width) if time_width else None

    def add(self, h: Tensor, y: Tensor, gate: Tensor | None) -> Tensor:
        return h + self.drop(y) if gate is None else torch.addcmul(h, gate, self.drop(y))

    def forward(self, h: Tensor, time: Tensor | None, cache: Cache | None) -> Tensor:
        parts = [None] * 6 if time is None else self.adaLN_modulation(time).chunk(6, -1)
        q, k, v = self.attn_qkv(_modulate(self.norm1(h), *parts[:2])).chunk(3, -1)
        q, k = (self.attention.rotate(x, cache) for x in (q, k))
        y = self.attention(q, k, v, self.attention.channels**-0.5, cache)
        h = self.add(h, self.attn_out(y), parts[2])
        return self.add(h, self.mlp(_modulate(self.norm2(h), *parts[3:5])), parts[5])


class SArchBlock(nn.Module):
    def __init__(self, width: int, time_width: int, attention: Attention) -> None:
        super().__init__()
        self.attention, self.drop, self.root = attention, nn.Dropout(0.1), width**0.5
        self.s_fc = nn.Parameter(torch.ones(4 * width))
        small = (nn.Parameter(torch.ones(width) / self.root) for _ in range(3))
        self.attn_alpha, self.mlp_alpha, self.sqk = small
        square = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.query, self.key, self.value, self.att_out = square
        self.c_fc, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.alpha_modulation = _zeroed(time_width, 2 * width) if time_width else None

    def blend(self, h: Tensor, y: Tensor, rate: Tensor, change: Tensor | float) -> Tensor:
        h = _unit(h)
        return _unit(h + (0.05 * self.root * rate + change).abs() * (_unit(self.drop(y)) - h))

    def forward(self, h: Tensor, time: Tensor | None, cache: Cache | None) -> Tensor:
        changes = (0.0, 0.0) if time is None else self.alpha_modulation(time).chunk(2, -1)
        gain = self.root * self.sqk.view(self.attention.heads, 1, -1)
        q, k = (gain * _unit(self.attention.rotate(f(h), cache)) for f in (self.query, self.key))
        y = self.attention(q, k, self.value(h), self.attention.channels**0.5, cache)
        h = self.blend(h, self.att_out(y), self.attn_alpha, changes[0])
        y = self.mlp_out(F.gelu(self.root * self.s_fc * self.c_fc(h), approximate="tanh"))
        return self.blend(h, y, self.mlp_alpha, changes[1])


class Backbone(nn.Module):
    """Embedded inputs and a scalar time to float32 logits. A `time_width` of 0 makes it causal."""

    def __init__(self, case: dict, rows: int, time_width: int) -> None:
        super().__init__()
        width, self.spherical = case["width"], {"dit": False, "sarch": True}[case["backbone"]]
        self.attention = Attention(width, case["heads"], case["length"], causal=not time_width)
        self.table = nn.Parameter(torch.randn(rows, width) / width**0.5)
        if time_width:
            mlp = nn.Linear(256, time_width), nn.SiLU(), nn.Linear(time_width, time_width)
            self.sigma_map = nn.ModuleDict({"mlp": nn.Sequential(*mlp, nn.SiLU())})
            self.register_buffer("rates", 10000 ** -(torch.arange(128) / 128), persistent=False)
        block = SArchBlock if self.spherical else DiTBlock
        blocks = (block(width, time_width, self.attention) for _ in range(case["depth"]))
        self.blocks = nn.ModuleList(blocks)
        if self.spherical:
            self.sz = nn.Parameter(torch.ones(rows) / width**0.5)
            self.lm_head = nn.Linear(width, rows, bias=False)
        else:
            head = {"norm_final": nn.LayerNorm(width, bias=False), "linear": _zeroed(width, rows)}
            if time_width:
                head["adaLN_modulation"] = _zeroed(time_width, 2 * width)
            self.output_layer = nn.ModuleDict(head)
        self.renormalize()

    def forward(self, h: Tensor, time: Tensor | None, caches: list[Cache] | None = None) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=h.is_cuda):
            if time is not None:
                angles = time.float().view(-1, 1, 1) * self.rates
                time = self.sigma_map["mlp"](torch.cat([angles.cos(), angles.sin()], -1))
            for i, block in enumerate(self.blocks):
                h = block(h, time, caches[i] if caches else None)
            if self.spherical:
                return h.shape[-1] ** 0.5 * self.sz * self.lm_head(h)
            head = self.output_layer
            parts = (None, None) if time is None else head["adaLN_modulation"](time).chunk(2, -1)
            return head["linear"](_modulate(head["norm_final"](h), *parts)).float()

    @torch.no_grad()
    def renormalize(self) -> None:
        """Gives S-arch's matrices unit length along the residual stream."""
        if not self.spherical:
            return
        axes = {"query": 1, "key": 1, "value": 1, "c_fc": 1, "att_out": 0, "mlp_out": 0}
        layers = [(getattr(b, name), axis) for b in self.blocks for name, axis in axes.items()]
        for layer, axis in [*layers, (self.lm_head, 1)]:
            layer.weight /= layer.weight.norm(dim=axis, keepdim=True).clamp_min(1e-6)
