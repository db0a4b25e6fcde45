"""Which loadings are joined by a line, and the labels of many components."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from conjmc import models, plots

BRIEF = {"draws": 10, "tune": 10, "chains": 1, "random_state": 0}
SHAPES = {
    "smooth": lambda width: np.sin(np.linspace(0, 6, width)),
    "rough": lambda width: np.random.default_rng(0).normal(size=width),
    "groups": lambda width: np.repeat([1.0, -1], width // 2),
}
LABELS = {
    "positions": range,
    "names": lambda width: [f"q{j}" for j in range(width)],
    "whole": lambda width: range(400, 400 + 2 * width, 2),
    "fractions": lambda width: np.linspace(850, 1050, width),
    "dates": lambda width: pd.date_range("2020", periods=width),
}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize(
    ("width", "shape", "labels", "joined"),
    [
        (5, "smooth", "fractions", False),
        (30, "rough", "names", False),
        (30, "smooth", "whole", True),
        (30, "rough", "dates", True),
        (80, "groups", "names", False),
        (80, "groups", "whole", True),
        (80, "smooth", "names", True),
        (80, "rough", "whole", False),
        (80, "rough", "fractions", True),
        (400, "rough", "positions", False),
    ],
)
def test_only_the_columns_of_a_curve_are_joined(width, shape, labels, joined):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(60, 1)) * SHAPES[shape](width) + rng.normal(0, 0.4, (60, width))
    table = pd.DataFrame(values, columns=LABELS[labels](width))
    [panel] = plots.plot_loadings(models.PPCA(1, standardize=False, **BRIEF).fit(table)).axes
    means = panel.lines[-1]
    assert len(means.get_xdata()) == width
    assert (means.get_linestyle() != "None") == joined


@pytest.mark.parametrize(
    "estimator", [models.PPCA(40, **BRIEF), models.CCA(9, (14, 1), **BRIEF)], ids=["PPCA", "CCA"]
)
def test_the_labels_of_many_components_stay_apart(estimator):
    x, y = np.random.default_rng(0).normal(size=(2, 120, 45))
    figure = plots.plot_explained_variance(estimator.fit(x, y))
    figure.draw_without_rendering()
    [panel] = figure.axes
    labels = [text for axes in (panel, *panel.child_axes) for text in axes.get_xticklabels()]
    boxes = [text.get_window_extent().padded(2) for text in labels]
    assert 10 <= len(boxes) <= 25
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    numbers = [name.rpartition("_")[2] for name in estimator.explained_variance_by_view_.index]
    assert [numbers[int(x)] for x in panel.get_xticks()] == [
        text.get_text() for text in panel.get_xticklabels()
    ]
