"""Figures, one call each. None touches pyplot, so they need no display and leave no state."""

from sflm_jax.plots.geometry import geodesic, voronoi
from sflm_jax.plots.results import curves, frontier, noise_levels

__all__ = ["curves", "frontier", "geodesic", "noise_levels", "voronoi"]
