"""The figure that every plot returns."""

import io

from matplotlib.figure import Figure


class Picture(Figure):
    """A Matplotlib figure that shows itself in a notebook without pyplot."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), dpi=110, layout="constrained")

    def png(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    _repr_png_ = png
