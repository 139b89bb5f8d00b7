"""AR, MDLM, Duo, FLM and CANDI."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peer.base import Draws, Method, pick
from benchmarks.peer.nets import Cache


class Autoregressive(Method):
    extra_rows, conditioned = 1, False

    def draw(self) -> Draws:
        return {}

    def logits(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        return self.net(F.embedding(tokens[:, :-1], self.net.table), None)

    def token_loss(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        return self.cross_entropy(self.logits(tokens, mask, draws)[..., :-1], tokens[:, 1:])

    def step(self, token: Tensor, caches: list[Cache]) -> Tensor:
        logits = self.net(F.embedding(token, self.net.table), None, caches)
        return self.choose(self.probabilities(logits[..., :-1]))

    def sampler(self) -> Callable[[], Tensor]:
        step, (batch, length) = self.prepare(self.step), self.shape
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        shape = batch, self.net.attention.heads, length, self.net.attention.channels
        empty = functools.partial(torch.zeros, shape, dtype=dtype, device=self.device)
        stores = [(empty(), empty()) for _ in self.net.blocks]
        positions = torch.arange(length, device=self.device)

        def generate() -> Tensor:
            tokens = [positions.new_zeros(batch, 1)]
            for n in range(length - 1):
                # Fixed shapes compile once; eager code is faster reading only what is written.
                view = (length, positions[None] <= n) if self.lean else (n + 1, None)
                caches = [Cache(*store, positions[n : n + 1], *view) for store in stores]
                tokens.append(step(tokens[-1], caches))
            return torch.cat(tokens, 1)

        return generate


class Diffusion(Method):
    """The linear schedule of MDLM, Duo and CANDI."""

    def draw(self) -> Draws:
        alpha = 1 - 0.999 * self.times()
        return {"alpha": alpha, "cond": -alpha.log(), "noise": self.uniform(*self.shape)}

    def grid(self, steps: int) -> Tensor:
        alpha = 1 - 0.999 * torch.linspace(1, 1e-5, steps + 1, dtype=torch.float64)
        alpha[-1] = 1
        return alpha.unfold(0, 2, 1)

    def corrupted(self, mask: Tensor, draws: Draws) -> Tensor:
        return mask & (draws["noise"] < 1 - draws["alpha"][:, None])


class Masked(Diffusion):
    extra_rows = 1

    def hidden(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        return self.corrupted(mask, draws)

    def denoise(self, noisy: Tensor) -> Tensor:
        return self.net(F.embedding(noisy, self.net.table), noisy.new_zeros(1))

    def logits(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        return self.denoise(tokens.masked_fill(self.hidden(tokens, mask, draws), self.size))

    def token_loss(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        logits = self.logits(tokens, mask, draws)[..., : self.size]
        weight = self.hidden(tokens, mask, draws) * 0.999 / (1 - draws["alpha"][:, None])
        return weight * self.cross_entropy(logits, tokens)

    def start(self) -> Tensor:
        return torch.full(self.shape, self.size, device=self.device)

    def step(self, tokens: Tensor, row: Tensor) -> Tensor:
        drawn = self.choose(self.probabilities(self.denoise(tokens)[..., :-1]))
        reveal = self.uniform(*self.shape) < (row[1] - row[0]) / (1 - row[0])
        return torch.where(reveal & (tokens == self.size), drawn, tokens)


class Duo(Diffusion):
    def draw(self) -> Draws:
        return super().draw() | {"noise_tokens": self.random_tokens(self.size)}

    def noisy(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        return torch.where(self.corrupted(mask, draws), draws["noise_tokens"], tokens)

    def logits(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        return self.net(F.embedding(self.noisy(tokens, mask, draws), self.net.table), draws["cond"])

    def token_loss(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        size, alpha, noisy = self.size, draws["alpha"][:, None], self.noisy(tokens, mask, draws)
        logits, same = self.logits(tokens, mask, draws), noisy == tokens
        p = logits.softmax(-1) if self.lean else logits.log_softmax(-1).exp()
        b = torch.addcmul(1 - alpha[..., None], size * alpha[..., None], p)
        a_noisy, b_noisy, b_clean = size * alpha * same + 1 - alpha, pick(b, noisy), pick(b, tokens)
        rho, spread = (
            (1 - alpha) / (size * alpha + 1 - alpha),
            size * b_noisy.log() - b.log().sum(-1),
        )
        kept = rho * spread + (size - 1) * rho * rho.log()
        changed = spread + size * alpha / (1 - alpha) * (b_noisy / b_clean).log() - rho.log() / rho
        total = size / b_noisy - size / a_noisy + torch.where(same, kept, changed)
        return 0.999 / (size * alpha) * total

    def start(self) -> Tensor:
        return self.random_tokens(self.size)

    def step(self, tokens: Tensor, row: Tensor) -> Tensor:
        alpha, after = row
        p = self.probabilities(self.net(F.embedding(tokens, self.net.table), -alpha.log()))
        action = self.uniform(*self.shape) * (self.size * alpha * pick(p, tokens) + 1 - alpha)
        redraw, scramble = after - alpha, (1 - alpha / after) * (1 - after)
        tokens = torch.where(action < redraw + scramble, self.random_tokens(self.size), tokens)
        return torch.where(action < redraw, self.choose(p), tokens)


class GaussianFlow(Method):
    cap: float | None = None

    @functools.cached_property
    def warp(self) -> tuple[np.ndarray, np.ndarray]:
        """The time t at which the one-hot vector has weight gamma, tabulated."""
        nodes, weights = np.polynomial.hermite.hermgauss(100)
        gamma = np.linspace(0, 1, 10_000)
        lead = torch.tensor(2**0.5 * nodes + (gamma / np.maximum(1 - gamma, 1e-12))[:, None])
        wins = ((self.size - 1) * torch.special.log_ndtr(lead)).exp().numpy() @ weights / np.pi**0.5
        return (self.size * wins - 1) / (self.size - 1) + 1e-10 * (gamma - 1), gamma

    def draw(self) -> Draws:
        batch = self.shape[0]
        t = (np.random.permutation(batch) + np.random.rand(batch)) / batch
        t, gamma = torch.tensor(np.stack([t, np.interp(t, *self.warp)])).float().to(self.device)
        return {"alpha": gamma, "cond": t, "noise": self.normal(self.size)}

    def logits(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        gamma = torch.where(mask, draws["alpha"][:, None], 1.0)[..., None]
        z = ((1 - gamma) * draws["noise"]).scatter_add_(-1, tokens[..., None], gamma)
        return self.net(z @ self.net.table, draws["cond"])

    def cross_entropy(self, logits: Tensor, tokens: Tensor) -> Tensor:
        capped = self.cap * (logits / self.cap).tanh() if self.cap else logits
        return super().cross_entropy(capped, tokens)

    def start(self) -> Tensor:
        return self.normal(self.size)

    def grid(self, steps: int) -> Tensor:
        t = np.linspace(0, 1, steps + 1)
        gamma = np.append(np.interp(t[:-1], *self.warp), 1)
        return torch.tensor(np.stack([t[:-1], np.diff(gamma) / (1 - gamma[:-1] + 1e-5)], -1))

    def step(self, z: Tensor, row: Tensor) -> Tensor:
        p = self.probabilities(self.net(z.float() @ self.net.table, row[0]))
        return torch.lerp(z.to(self.wide), p, row[1])

    def finish(self, z: Tensor, row: Tensor) -> Tensor:
        logits = self.net(z.float() @ self.net.table, row[0])
        return (logits if self.lean else logits.log_softmax(-1)).argmax(-1)


class Candi(Masked):
    def sigma(self, y: Tensor) -> Tensor:
        """The noise at which a share 0.01 + 0.24 y of the coordinates overtakes the true one."""
        return -(0.5**0.5) / torch.special.ndtri((0.01 + 0.24 * y) * self.size / (self.size - 1))

    def draw(self) -> Draws:
        draws = super().draw()
        draws["noise_uniform"], draws["sigma"] = draws["noise"], self.sigma(1 - draws["alpha"])
        draws["noise_tokens"] = self.random_tokens(self.size + 1)
        return draws | {"noise": self.normal(self.size)}

    def hidden(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        redrawn = draws["noise_uniform"] < 1 - draws["alpha"][:, None]
        return mask & redrawn & (draws["noise_tokens"] != tokens)

    def embed(self, state: tuple[Tensor, ...], sigma: Tensor) -> Tensor:
        tokens, hidden, blurred, table = state
        mixed = 0.5 * table[-1] + 0.5 * blurred / (1 + sigma**2).sqrt()
        return torch.where(hidden[..., None], mixed, F.embedding(tokens, table))

    def logits(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        table, sigma = F.normalize(self.net.table, dim=-1), draws["sigma"][:, None, None]
        ones = sigma.new_ones(*tokens.shape, 1)
        w = (sigma * draws["noise"]).scatter_add_(-1, tokens[..., None], ones)
        state = tokens, self.hidden(tokens, mask, draws), w @ table[:-1], table
        return self.net(self.embed(state, sigma), draws["cond"])[..., :-1]

    def start(self) -> tuple[Tensor, ...]:
        table, tokens = F.normalize(self.net.table, dim=-1), super().start()
        blurred = self.normal(self.size) @ table[:-1] * self.sigma(torch.tensor(0.999))
        return tokens, tokens == self.size, blurred, table

    def grid(self, steps: int) -> Tensor:
        u = torch.linspace(0.999, 1e-5, steps + 1, dtype=torch.float64)
        now, after = self.sigma(u[:-1]), self.sigma(u[1:])
        cond, chance = -(1 - 0.999 * u[:-1]).log(), (1 - 1e-5) / steps / u[:-1]
        return torch.stack([cond, after, (now - after) / after**2, chance], -1)

    def step(self, state: tuple[Tensor, ...], row: Tensor) -> tuple[Tensor, ...]:
        (tokens, hidden, blurred, table), (cond, sigma, rate, chance) = state, row.float()
        logits = self.net(self.embed(state, sigma), cond)[..., :-1]
        tokens = torch.where(hidden, self.choose(self.probabilities(logits)), tokens)
        hidden = hidden & (self.uniform(*self.shape) >= chance)
        return tokens, hidden, torch.lerp(blurred, table[tokens], rate), table

    def finish(self, state: tuple[Tensor, ...], row: Tensor) -> Tensor:
        return self.step(state, row)[0]
