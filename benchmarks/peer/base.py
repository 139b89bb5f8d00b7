"""What the six methods share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peer.nets import Backbone

Draws = dict[str, Tensor]  # A training step's random numbers, named as in the reference files.


class Method:
    """A method defines `draw`, `logits`, `start`, `grid` and `step`; `lean` is the compiled form.

    `grid` has one row of scalars for each network call. They stay tensors, so that one compiled
    `step` serves every row.
    """

    extra_rows = 0
    conditioned = True

    def __init__(self, case: dict, lean: bool, device: str, time_width: int = 128) -> None:
        self.case, self.lean, self.device = case, lean, torch.device(device)
        self.size, self.shape = case["vocabulary"], (case["batch"], case["length"])
        self.wide = torch.float32 if lean else torch.float64
        rows = self.size + self.extra_rows
        self.net = Backbone(case, rows, time_width if self.conditioned else 0).to(device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(*shape, device=self.device)

    def normal(self, channels: int) -> Tensor:
        return torch.randn(*self.shape, channels, device=self.device)

    def random_tokens(self, count: int) -> Tensor:
        return torch.randint(count, self.shape, device=self.device)

    def times(self) -> Tensor:
        """One time from each of `batch` strata of [0.001, 1); 1 is the noisiest."""
        batch = self.shape[0]
        strata = torch.arange(batch, device=self.device)
        return 0.001 + 0.999 * (strata + self.uniform(batch)) / batch

    def cross_entropy(self, logits: Tensor, tokens: Tensor) -> Tensor:
        if self.lean:
            flat = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
            return flat.view_as(tokens)
        return -pick(logits.log_softmax(-1), tokens)

    def token_loss(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        return self.cross_entropy(self.logits(tokens, mask, draws), tokens)

    def loss(self, tokens: Tensor, mask: Tensor, draws: Draws) -> Tensor:
        losses = self.token_loss(tokens, mask, draws)
        mask = mask[:, -losses.shape[1] :]  # AR has no loss for the first token.
        return (losses * mask).sum() / mask.sum().clamp_min(1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.lean else logits.log_softmax(-1).double().exp()

    def choose(self, p: Tensor) -> Tensor:
        """One token for each position. The lean form needs one random number, not one a token."""
        if not self.lean:
            return (p / torch.empty_like(p).exponential_()).argmax(-1)
        totals = p.cumsum(-1)
        target = self.uniform(*p.shape[:-1], 1) * totals[..., -1:]
        return torch.searchsorted(totals, target)[..., 0].clamp_max(p.shape[-1] - 1)

    def finish(self, state: Any, row: Tensor) -> Tensor:
        return self.step(state, row)

    def prepare(self, function: Callable) -> Callable:
        return torch.compile(function, dynamic=False, fullgraph=True) if self.lean else function

    def sampler(self) -> Callable[[], Tensor]:
        step, finish = self.prepare(self.step), self.prepare(self.finish)
        grid = self.grid(self.case["steps"]).to(self.device, self.wide)
        rows = [row.clone() for row in grid]

        def generate() -> Tensor:
            state = self.start()
            for row in rows[:-1]:
                state = step(state, row)
            return finish(state, rows[-1])

        return generate


def pick(values: Tensor, tokens: Tensor) -> Tensor:
    return values.gather(-1, tokens[..., None])[..., 0]
