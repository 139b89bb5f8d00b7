"""S-FLM on the truncated linear schedule."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peer.base import Draws, Method


def _alpha(noisiness: Tensor) -> Tensor:
    return 0.121 - 0.12 * noisiness


def _unit(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def _clip(cosine: Tensor) -> Tensor:
    return cosine.clamp(-1 + 1e-6, 1 - 1e-6)


class SphereFlow(Method):
    top_k = 8

    def draw(self) -> Draws:
        alpha, noise = _alpha(self.times()), _unit(self.normal(self.case["width"]))
        return {"alpha": alpha, "cond": -alpha.log(), "noise": noise}

    def logits(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        clean = _unit(F.embedding(tokens, self.net.table))
        x, y, alpha = (a.to(self.wide) for a in (draws["noise"], clean, draws["alpha"]))
        angle = _clip((x * y).sum(-1, keepdim=True)).acos()
        part = alpha[:, None, None] * angle
        z = ((angle - part).sin() * x + part.sin() * y) / angle.sin().clamp_min(1e-6)
        return self.net(torch.where(mask[..., None], z.float(), clean), draws["cond"])

    def start(self) -> tuple[Tensor, Tensor]:
        return _unit(self.normal(self.case["width"])), _unit(self.net.table).to(self.wide)

    def grid(self, steps: int) -> Tensor:
        alpha = _alpha(torch.linspace(1, 1e-5, steps + 1, dtype=torch.float64))
        return torch.stack([-alpha[:-1].log(), alpha.diff() / (1 - alpha[:-1])], -1)

    def weights(self, p: Tensor | float, cosine: Tensor) -> Tensor:
        angle = cosine.acos()
        sine = (1 - cosine * cosine).sqrt() if self.lean else angle.sin().clamp_min(1e-6)
        return p * angle / sine

    def candidates(self, logits: Tensor) -> tuple[Tensor | float, Tensor]:
        """The probabilities and ids of the few tokens that a position moves towards."""
        if self.case["work"] == "stochastic":
            return 1.0, self.choose(self.probabilities(logits))[..., None]
        k = {"top1": 1, "topk": self.top_k}[self.case["work"]]
        if self.lean and k == 1:
            return 1.0, logits.argmax(-1, keepdim=True)
        scores, ids = (logits if self.lean else logits.log_softmax(-1).double()).topk(k)
        return scores.softmax(-1), ids

    def step(self, state: tuple[Tensor, Tensor], row: Tensor) -> tuple[Tensor, Tensor]:
        z, table = state
        logits, z = self.net(z, row[0]), z.to(self.wide)
        if self.case["work"] == "exact":
            cosine = _clip(z @ table.T)
            weights = self.weights(self.probabilities(logits), cosine)
            pull = weights @ table
        else:
            p, ids = self.candidates(logits)
            targets = table[ids]
            cosine = _clip((targets * z[..., None, :]).sum(-1))
            weights = self.weights(p, cosine)
            pull = (weights[..., None] * targets).sum(-2)
        move = row[1] * (pull - (weights * cosine).sum(-1, keepdim=True) * z)
        distance = move.norm(dim=-1, keepdim=True).clamp_min(1e-6)
        return (z * distance.cos() + move / distance * distance.sin()).float(), table

    def finish(self, state: tuple[Tensor, Tensor], row: Tensor) -> Tensor:
        logits = self.net(state[0], row[0])
        return (logits if self.lean else logits.log_softmax(-1)).argmax(-1)
