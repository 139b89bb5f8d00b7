"""What `generate` takes and what it returns."""

import dataclasses
from typing import Literal

import numpy as np
from jaxtyping import Int

from sflm_jax import viewer, vocab
from sflm_jax.data import Codec
from sflm_jax.options.ranges import NonNegativeFloat, Positive, PositiveShare, Seed, Share
from sflm_jax.methods.base import Moves
from sflm_jax.sampling import Frames
from sflm_jax.vocab.decoding import Velocity


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The keywords of `LanguageModel.generate`."""

    steps: Positive = 64  # Network calls. AR makes one for each token instead.
    seed: Seed = 0
    temperature: NonNegativeFloat = 1.0  # 0 takes the likeliest token.
    velocity: Velocity = "exact"  # Of the flows: the posterior's mean direction, or one draw's.
    top_k: Positive | None = None
    top_p: PositiveShare | None = None
    renoise: Share = 0.0  # S-FLM: the share of the noise that each step draws afresh.
    commit: PositiveShare | None = None  # S-FLM: fixes a token once it is this probable.
    settle: PositiveShare | None = None  # S-FLM: stops once every token is this probable.
    schedule: Literal["learned", "base"] = "learned"  # The authors' evaluation uses the base one.
    length: Positive | None = None  # Positions in a sample; None is the training length.
    batch_size: Positive | None = None  # Samples at a time. It does not change them.

    def decoding(self) -> vocab.Decoding:
        greedy = self.temperature < 1e-6
        return vocab.Decoding(
            temperature=1.0 if greedy else self.temperature,
            top_p=None if self.top_p == 1 else self.top_p,
            top_k=1 if greedy else self.top_k,
            velocity=self.velocity,
        )

    def moves(self) -> Moves:
        return Moves(self.renoise or None, self.commit, self.settle)


@dataclasses.dataclass(frozen=True)
class Samples:
    """One entry for each prompt, the prompt included. In a notebook it shows itself."""

    text: list[str]
    tokens: Int[np.ndarray, "b l"]
    passes: Int[np.ndarray, " b"]  # The network calls that each sample needed.
    trajectory: Frames | None = dataclasses.field(repr=False)
    templates: Int[np.ndarray, "b l"] = dataclasses.field(repr=False)  # FREE outside the prompt.
    codec: Codec = dataclasses.field(repr=False)

    def html(self) -> str:
        """A page that needs no other file, with a slider if the trajectory was recorded."""
        return viewer.page("Samples", viewer.fragment(self))

    def _repr_html_(self) -> str:
        return viewer.fragment(self)
