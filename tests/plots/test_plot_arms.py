"""Arms on one axis, against SciPy."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc import plots
from tests.plot_reading import curve, ends, words


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def experiment(trials, wins, **coords):
    with pm.Model(coords=coords) as model:
        p = pm.Beta("p", 1, 1, dims=tuple(coords))
        pm.Deterministic("percent", 100 * p, dims=tuple(coords))
        pm.Binomial("y", trials, p, observed=wins)
    return model


@pytest.mark.parametrize(
    "labels", [["$5^{ or $10", "_a", "<b>"], [3, 1, 2], [True, False], [0.5, 1.5]], ids=str
)
def test_each_label_has_its_own_density(labels):
    wins = np.array([30, 50, 40])[: len(labels)]
    figure = plots.plot_arms(conjmc.posterior(experiment(200, wins, arm=labels)), "p")
    [panel], [legend] = figure.axes, figure.legends
    for line, key, own in zip(panel.lines, legend.legend_handles, wins, strict=True):
        x, y = line.get_xydata().T
        assert_allclose(y, stats.beta.pdf(x, 1 + own, 201 - own))
        assert np.trapezoid(y, x) > 0.99
        assert key.get_color() == line.get_color()
    assert [x.get_text().replace("\\", "") for x in legend.texts] == list(map(str, labels))
    assert "arm" in words(figure)


def test_tuples_are_labels():
    figure = plots.plot_arms(experiment(9, [1, 8], arm=[("a", 1), ("b", 2)]), "p")
    x, y = curve(figure.axes[0], "b, 2")
    assert_allclose(y, stats.beta.pdf(x, 9, 2))


def test_an_arm_with_no_data_does_not_set_the_view():
    model = experiment([10**6, 0, 10**6], [50_000, 0, 51_000], arm=["a", "new", "b"])
    [panel] = plots.plot_arms(model, "p").axes
    assert 0.048 < panel.get_xlim()[0] < 0.0495 < 0.0515 < panel.get_xlim()[1] < 0.053
    assert_allclose(curve(panel, "new")[1], 1)
    assert "new: 89% in 0.055 to 0.945" in panel.get_xlabel()


@pytest.mark.parametrize("kind", ["densities", "intervals"])
def test_the_spike_of_a_vague_prior_does_not_set_the_view(kind):
    with pm.Model(coords={"arm": ["a", "new"]}) as model:
        pm.Poisson("y", 100 * pm.Gamma("rate", 0.001, 0.001, dims="arm")[0], observed=200)
    [panel] = plots.plot_arms(model, "rate", kind=kind).axes
    assert 1.4 < panel.get_xlim()[0] < 2 < panel.get_xlim()[1] < 2.6
    assert "new: 89% in" in panel.get_xlabel()


def test_a_wide_arm_that_lies_apart_stays_in_view():
    [panel] = plots.plot_arms(experiment([10**6, 20], [10**4, 18], arm=["a", "b"]), "p").axes
    assert panel.get_xlim()[1] > 0.95


@pytest.mark.parametrize("dim", [None, "segment"])
def test_a_panel_for_each_segment(dim):
    wins, coords = np.array([[10, 20, 30], [40, 50, 60]]), {"arm": [2, 1], "segment": list("xyz")}
    figure = plots.plot_arms(experiment(100, wins, **coords), "p", dim=dim)
    lines, titles = coords.values() if dim is None else reversed(coords.values())
    for panel, title, column in zip(figure.axes, titles, wins if dim else wins.T, strict=True):
        assert panel.get_title() == str(title)
        for label, own in zip(lines, column, strict=True):
            x, y = curve(panel, str(label))
            assert_allclose(y, stats.beta.pdf(x, 1 + own, 101 - own))


def test_deterministics_and_sampled_results_come_from_draws():
    model = experiment(100, [20, 60], arm=["a", "b"])
    idata = conjmc.posterior(model).sample(4000, random_seed=0)
    for given, options in (model, {}), (idata, {}), (model, {"idata": idata}):
        [panel] = plots.plot_arms(given, "percent", coords={"arm": ["b"]}, **options).axes
        x, y = curve(panel, "b")
        assert_allclose(y, stats.beta.pdf(x, 61, 41, scale=100), atol=0.01)
        assert panel.get_xlabel() == "percent, from draws"


def test_many_arms_are_rows_of_intervals():
    wins, labels = 20 + 3 * np.arange(12), [f"arm {i}" for i in range(12)]
    model, oracle = experiment(100, wins, arm=labels), stats.beta(1 + wins, 101 - wins)
    [panel] = plots.plot_arms(model, "p", ci_prob=0.9).axes
    for bars, mass in zip(panel.collections, (0.9, 0.5), strict=True):
        assert_allclose(ends(bars, 0), oracle.interval(mass))
    assert_allclose(panel.lines[0].get_xydata().T, [oracle.median(), panel.get_yticks()])
    assert [text.get_text() for text in panel.get_yticklabels()] == labels
    [panel] = plots.plot_arms(model, "p", kind="densities").axes
    assert len({to_hex(line.get_color()) for line in panel.lines}) == 12


def test_bad_requests_leave_no_figure():
    many = conjmc.posterior(experiment(1, np.zeros(101), arm=range(101)))
    for error, message, name, options in [
        (ValueError, "101 labels along `arm`.* up to 100", "p", {}),
        (ValueError, "up to 20", "p", {"kind": "densities"}),
        (ValueError, "`kind` must", "p", {"kind": "bars"}),
        (ValueError, "dims of `p` are `arm`", "p", {"dim": "leg"}),
        (KeyError, "`y` is not", "y", {}),
    ]:
        with pytest.raises(error, match=message):
            plots.plot_arms(many, name, **options)
    with pytest.raises(ValueError, match="scalar"):
        plots.plot_arms(conjmc.models.beta_bernoulli([1]), "p")
    assert not plt.get_fignums()
