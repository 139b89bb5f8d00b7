"""The units of work that the benchmark times."""

import itertools
from collections.abc import Callable
from typing import Literal

import torch

from benchmarks.peer import baselines, sflm
from benchmarks.peer.base import Method

METHODS = {
    "sflm": sflm.SphereFlow,
    "ar": baselines.Autoregressive,
    "mdlm": baselines.Masked,
    "duo": baselines.Duo,
    "flm": baselines.GaussianFlow,
    "candi": baselines.Candi,
}


def make(case: dict, form: Literal["authors", "compiled"], device: str) -> Callable[[], None]:
    """A function that does one optimiser step, or one whole generation, and waits for the device.

    `case` has method, backbone, width, depth, heads, vocabulary, length, batch, work and, for
    sampling, steps. The first call of the compiled form compiles.
    """
    samplers = ["exact", "top1", "topk", "stochastic"] if case["method"] == "sflm" else ["sample"]
    if case["work"] not in ["train", *samplers]:
        raise ValueError(f"{case['method']} has no work {case['work']!r}; use train or {samplers}.")
    lean = {"authors": False, "compiled": True}[form]
    if lean:
        # Every case in a process compiles the same functions, and the default allows eight.
        torch.compiler.config.recompile_limit = 256
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(0)
    method = METHODS[case["method"]](case, lean, device)
    for parameter in method.net.parameters():
        if not parameter.any():  # Or the logits would all be equal.
            torch.nn.init.normal_(parameter, std=0.02)
    return _training(method) if case["work"] == "train" else _sampling(method)


def _training(method: Method) -> Callable[[], None]:
    parameters, loss = list(method.net.parameters()), method.prepare(method.loss)
    kernel = {"fused": True} if method.lean else {"foreach": True}
    optimizer = torch.optim.AdamW(parameters, lr=3e-4, weight_decay=0, **kernel)
    averages, updates = [p.detach().clone() for p in parameters], itertools.count(1)
    tokens = method.random_tokens(method.size)
    mask = torch.ones_like(tokens, dtype=torch.bool)

    def train() -> None:
        loss(tokens, mask, method.draw()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        k = next(updates)
        with torch.no_grad():
            torch._foreach_lerp_(averages, parameters, 1 - min(0.9999, (1 + k) / (10 + k)))
        method.net.renormalize()
        if tokens.is_cuda:
            torch.cuda.synchronize(method.device)

    return train


def _sampling(method: Method) -> Callable[[], None]:
    method.net.eval()
    if method.lean and method.device.type == "cuda":
        for layer in method.net.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.bfloat16()  # Once, where autocast would convert at every call.
    generate = method.sampler()

    @torch.no_grad()
    def sample() -> None:
        generate().cpu()

    return sample
