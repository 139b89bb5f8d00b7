"""What `generate` returns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from sflm_jax.tasks import viewer
from sflm_jax.tasks.codec import Codec, Template

if TYPE_CHECKING:  # Preparing data does not import JAX.
    from sflm_jax.samplers import Frames


@dataclasses.dataclass(frozen=True)
class Samples:
    """One entry for each prompt, the prompt included. A notebook displays it as HTML."""

    text: list[str]
    tokens: Int[np.ndarray, "b l"]
    passes: Int[np.ndarray, " b"]  # The network calls that each sample needed.
    trajectory: "Frames | None" = dataclasses.field(repr=False)
    templates: Int[np.ndarray, "b l"] = dataclasses.field(repr=False)  # FREE outside the prompt.
    codec: Codec = dataclasses.field(repr=False)
    # What `templates` was made from. It knows which whitespace is the prompt's.
    sources: Sequence[Template] = dataclasses.field(default=(), repr=False)

    @functools.cached_property
    def completion(self) -> list[str]:
        """Each text without its prompt. What was written in several gaps is joined in order."""
        sources = self.sources or map(Template, self.templates)
        return list(map(self.codec.completion, sources, self.tokens))

    def html(self) -> str:
        """A page that needs no other file, with a slider if the trajectory was recorded."""
        return viewer.page("Samples", self.fragment())

    def fragment(self, total: int | None = None) -> str:
        """The first samples as HTML, with a note of the `total` count if some are left out."""
        if not self.text:
            return "<p>No samples.</p>"
        final = self.tokens[: viewer.MOST_SHOWN, None]
        tokens, confidence = self.trajectory or (final, np.ones_like(final))
        # Once every sample is decided, the frames only repeat.
        moved = np.diff(tokens[: len(final)], axis=1) | (
            np.diff(confidence[: len(final)], axis=1) != 0
        )
        count = min(np.flatnonzero(moved.any((0, 2))).max(initial=0) + 2, tokens.shape[1])
        steps = np.linspace(0, count - 1, min(count, viewer.MOST_FRAMES)).round().astype(int)
        frames = (np.asarray(x[: len(final), steps]) for x in (tokens, confidence))
        samples = list(map(self.codec.cells, self.templates, *frames))
        recorded = self.trajectory is not None
        return viewer.fragment(samples, (steps + 1).tolist(), total or len(self.text), recorded)

    def _repr_html_(self) -> str:
        return self.fragment()
