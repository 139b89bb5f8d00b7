import pytest

from sflm_jax import plots
from sflm_jax.errors import UserError


def point(steps, temperature, entropy, perplexity):
    return dict(
        steps=steps, temperature=temperature, entropy=entropy, generative_perplexity=perplexity
    )


def test_each_step_count_is_a_line_in_order_of_temperature(tmp_path):
    figure = plots.frontier([point(64, 1, 5.2, 70), point(8, 1, 5.3, 200), point(8, 0.8, 5.4, 90)])
    (axes,) = figure.axes
    assert [(line.get_label(), line.get_xydata().tolist()) for line in axes.lines] == [
        ("8", [[5.4, 90], [5.3, 200]]),
        ("64", [[5.2, 70]]),
    ]
    assert axes.get_yscale() == "log"
    assert figure.canvas.manager is None  # pyplot would have given it one.
    figure.savefig(tmp_path / "frontier.png")


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([], "no points"),
        ([{"steps": 8}], "temperature"),
        ([point(8, 1, float("nan"), 9)], "entropy"),
    ],
)
def test_unusable_points_are_refused(points, message):
    with pytest.raises(UserError, match=message):
        plots.frontier(points)
