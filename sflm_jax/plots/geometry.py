"""Pictures of the method itself, on the 2-sphere seen from above its pole."""

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from sflm_jax import schedules, sphere
from sflm_jax.errors import UserError
from sflm_jax.plots.figure import Picture

_DRAWS = 20_000


def geodesic() -> Picture:
    """Left: noise rotates into a token. Right: the velocity is the mean direction to the tokens."""
    figure = Picture(8.4, 4.7)
    left, right = figure.subplots(1, 2)
    noise, *tokens = _on_hemisphere([(-0.8, -0.3), (0.55, 0.7), (0.65, -0.1), (0.1, -0.75)])
    alphas = np.linspace(0, 1, 61)

    _draw_globe(left, r"$z_\alpha = \mathrm{slerp}(z_0, e_x, \alpha)$")
    path = np.asarray(sphere.slerp(noise[None], tokens[0][None], alphas))
    left.plot(*path.T[:2], color="C0", alpha=0.4)
    for z, alpha in zip(path[10:60:20], alphas[10:60:20], strict=True):
        _draw_arrow(left, z, 0.13 * np.asarray(sphere.log_map(z, tokens[0])) / (1 - alpha), "C0")
        _mark(left, z, f"{alpha:.2f}", "C0")
    _mark(left, noise, "noise $z_0$", "black")
    _mark(left, tokens[0], "token $e_x$", "C0")

    _draw_globe(right, r"$v = \Sigma_j\, p_j \log_z(e_j)$")
    z, probabilities = path[16], np.array([0.6, 0.25, 0.15])
    directions = 0.5 * np.asarray(sphere.log_map(z, np.stack(tokens)))
    for j, token in enumerate(tokens):
        arc = np.asarray(sphere.slerp(z[None], token[None], alphas))
        right.plot(*arc.T[:2], ":", color=f"C{j}")
        _draw_arrow(right, z, directions[j], f"C{j}")
        _mark(right, token, f"p = {probabilities[j]}", f"C{j}")
    _draw_arrow(right, z, probabilities @ directions, "black", 3)
    right.annotate("$v$", (z + probabilities @ directions)[:2], (2, 2), textcoords="offset points")
    _mark(right, z, "$z$", "black")
    return figure


def voronoi(vocabulary_size: int = 12, width: int = 512, delta: float = 0.1) -> Picture:
    """Left: Voronoi cells. Right: how often a noisy point is in its token's cell, and alpha*."""
    if vocabulary_size < 2 or width < 3 or not 0 < delta < 1:
        raise UserError("Give 2 tokens or more, a width of 3 or more, and a delta between 0 and 1.")
    figure = Picture(9, 4.4)
    left, right = figure.subplots(1, 2)

    tokens = np.asarray(sphere.normalize(np.random.default_rng(3).normal(size=(12, 3))))
    places = np.stack(np.meshgrid(*[np.linspace(-1, 1, 500)] * 2), -1)
    nearest = (_on_hemisphere(places) @ tokens.T).argmax(-1)
    cells = np.ma.masked_where((places**2).sum(-1) > 1, nearest)
    left.imshow(cells, extent=(-1, 1, -1, 1), origin="lower", cmap="Set3", vmin=0, vmax=11)
    _draw_globe(left, "Nearest of 12 tokens, width 3")
    left.plot(*tokens[tokens[:, 2] > 0].T[:2], "o", color="black", markersize=5)

    bound = schedules.truncation_bound(vocabulary_size, width, delta)
    alphas = np.linspace(0, min(1.6 * bound, 1), 60)
    right.plot(alphas, chance_of_nearest(vocabulary_size, width, alphas), label="Monte Carlo")
    right.axvline(bound, color="C3", label=rf"Bound $\alpha^*$ = {bound:.3f}")
    right.axhline(1 - delta, color="C3", linestyle=":", label=rf"$1 - \delta$ = {1 - delta:g}")
    right.set(xlabel=r"Signal level $\alpha$", ylabel="Chance that the true token is nearest")
    right.set_title(f"{vocabulary_size:,} random tokens, width {width}")
    right.legend(loc="center right", framealpha=1)
    return figure


def chance_of_nearest(
    vocabulary_size: int, width: int, alphas: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """How often slerp(noise, e_x, alpha) is nearer to e_x than to all the other random tokens.

    A random point's cosine with a given one is 2 Beta((d - 1) / 2, (d - 1) / 2) - 1, so the largest
    of the others' is drawn directly, in time that does not grow with the vocabulary.
    """
    from scipy.stats import beta

    cosine, rng = beta((width - 1) / 2, (width - 1) / 2, -1, 2), np.random.default_rng(0)
    best_other = cosine.ppf(rng.random(_DRAWS) ** (1 / (vocabulary_size - 1)))
    own = np.cos((1 - alphas[:, None]) * np.arccos(cosine.rvs(_DRAWS, rng)))
    return (own > best_other).mean(1)


def _on_hemisphere(places: object) -> Float[np.ndarray, "*shape 3"]:
    flat = np.asarray(places)
    height = np.sqrt(np.maximum(1 - (flat**2).sum(-1, keepdims=True), 0))
    return np.concatenate([flat, height], -1)


def _draw_globe(axes: Axes, title: str) -> None:
    axes.add_patch(Circle((0, 0), 1, fill=False, color="0.4"))
    turn = np.linspace(-np.pi / 2, np.pi / 2, 50)
    for radius in np.sin(np.radians([-60, -30, 0, 30, 60])):
        axes.plot(radius * np.cos(turn), np.sin(turn), color="0.5", alpha=0.2, linewidth=0.7)
        across = np.sqrt(1 - radius**2)
        axes.plot([-across, across], [radius] * 2, color="0.5", alpha=0.2, linewidth=0.7)
    axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal", title=title)
    axes.set_axis_off()


def _draw_arrow(axes: Axes, z: np.ndarray, v: np.ndarray, color: str, weight: float = 1.5) -> None:
    style = {"arrowstyle": "-|>", "color": color, "linewidth": weight, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", tuple(z + v)[:2], tuple(z[:2]), arrowprops=style)


def _mark(axes: Axes, point: np.ndarray, label: str, color: str) -> None:
    axes.plot(*point[:2], "o", color=color)
    axes.annotate(label, tuple(point[:2]), (3, -16), textcoords="offset points", color=color)
