"""Predictive densities, masses and categories' bars, against SciPy and textbook formulas."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import conjmc
from conjmc import models, plots
from tests.plot_reading import curve, ends, words

RNG = np.random.default_rng(0)
Y = RNG.normal(5, 2, 60)
ARM = np.arange(60) % 2
LABELS = ["$5^{ or $10", "<b>", "_a"]
CODES = RNG.choice(3, 60, p=[0.5, 0.3, 0.2])
COUNTS = pd.crosstab(ARM, CODES).to_numpy()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def draw(model, *data, **options):
    return plots.plot_predictive(conjmc.posterior(model), "y", *data, **options)


def bars(panel):
    """Their centres and heights, by colour."""
    centres = [[bar.get_center()[0] for bar in own] for own in panel.containers]
    return np.array(centres), np.array([own.datavalues for own in panel.containers])


def dots(panel):
    return np.array([line.get_xydata().T for line in panel.lines if line.get_marker() == "o"])


def ticks(panel):
    return [text.get_text().replace("\\", "") for text in panel.get_xticklabels()]


def test_a_density_over_the_histogram():
    [panel] = draw(models.normal_gamma(Y, mu0=Y.mean(), beta=1, a=2, b=3)).axes
    x, y = curve(panel, "predictive")
    scale = ((3 + 30 * Y.var()) * 62 / (32 * 61)) ** 0.5
    assert_allclose(y, stats.t.pdf(x, 64, Y.mean(), scale))
    assert np.trapezoid(y, x) > 0.99
    heights, edges, _ = panel.patches[0].get_data()
    assert_allclose(heights, np.histogram(Y, edges, density=True)[0])


def test_a_few_observations_are_a_rug_and_can_be_given():
    post = conjmc.posterior(models.normal_mean(Y[:2], 2, mu0=0, sigma0=2)).update({"y": Y[2:5]})
    assert len(plots.plot_predictive(post, "y").axes[0].lines) == 1
    [panel] = plots.plot_predictive(post, "y", observed=Y[:5]).axes
    x, y = curve(panel, "predictive")
    assert_allclose(y, stats.norm.pdf(x, Y[:5].sum() / 6, (4 + 4 / 6) ** 0.5))
    assert_allclose(panel.lines[1].get_xdata(), Y[:5])


def test_an_outlier_is_counted_and_does_not_set_the_view():
    [panel] = draw(models.student_t(np.append(Y[:25], 1000))).axes
    x, y = curve(panel, "predictive")
    assert 0.95 < np.trapezoid(y, x) < 1
    assert panel.get_xlim()[1] < 30
    assert panel.get_title("right") == "1 observed beyond the axis"


def test_counts_have_bars_of_mass():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=CODES)
    [panel] = draw(model).axes
    [x], [heights] = bars(panel)
    assert_allclose(heights, stats.nbinom.pmf(x.round(), 2 + CODES.sum(), 61 / 62))
    assert heights.sum() > 0.99
    assert_allclose(dots(panel)[0], [range(3), COUNTS.sum(0) / 60])


def test_trials_are_averaged_over_unless_they_are_asked_for():
    n, y = np.array([10, 10, 30]), np.array([3, 4, 11])
    model, oracle = models.beta_binomial(y, n, a=1, b=1), lambda n: stats.betabinom(n, 19, 33)
    [x], [heights] = bars(draw(model).axes[0])
    assert_allclose(heights, oracle(n).pmf(x.round()[:, None]).mean(1))
    assert heights.sum() > 0.99
    [x], [heights] = bars(draw(model, {"n": 20}).axes[0])
    assert_allclose(heights, oracle(20).pmf(x.round()))
    for figure in draw(model, x="n"), draw(model, {"n": n}):
        assert_allclose(ends(figure.axes[0].collections[0], 1), oracle(n).interval(0.89))


def by_arm(index, labels, family=pm.Normal, y=Y + 3 * ARM):
    with pm.Model(coords={"arm": labels}) as model:
        family("y", pm.Normal("mu", 0, 1000, dims="arm")[index()], 2, observed=y)
    return model


def of_arm(y):
    precision = 1e-6 + len(y) / 4
    return y.sum() / 4 / precision, (4 + 1 / precision) ** 0.5


@pytest.mark.parametrize("labels", [LABELS, [3, 1, 2], [True, False]], ids=str)
@pytest.mark.parametrize("plain", [False, True])
def test_a_panel_for_each_arm(labels, plain):
    figure = draw(by_arm(lambda: ARM if plain else pm.Data("index", ARM), labels))
    assert len(figure.axes) == (2 if plain else len(labels))
    for arm, panel in enumerate(figure.axes):
        own, (x, y) = (Y + 3 * ARM)[arm == ARM], curve(panel, "predictive")
        assert_allclose(y, stats.norm.pdf(x, *of_arm(own)))
        assert panel.get_title("left").replace("\\", "") == f"arm: {labels[arm]}"
        assert np.ptp(panel.get_xlim()) < 20
        if len(own):
            heights, edges, _ = panel.patches[0].get_data()
            assert_allclose(heights, np.histogram(own, edges, density=True)[0])


def test_one_arm_with_its_own_data_or_with_data_by_label():
    model = by_arm(lambda: pm.Data("index", ARM), LABELS)
    [panel] = draw(model, {"index": "<b>"}).axes
    heights, edges, _ = panel.patches[0].get_data()
    assert_allclose(heights, np.histogram(Y[1::2] + 3, edges, density=True)[0])
    panels = draw(model, observed=(["_a", "<b>", "_a"], [4, 5, 6])).axes
    assert [[*x.lines[-1].get_xdata()] for x in panels[1:]] == [[5], [4, 6]]
    with pytest.raises(ValueError, match="nope"):
        draw(model, observed=(["nope"], [4]))


def test_numbered_arms_are_read_once():
    model = by_arm(lambda: pm.Data("index", ARM), [1, 0, 2])
    with pytest.raises(ValueError, match="labels or positions"):
        draw(model, {"index": 1})
    [panel] = draw(model, pd.DataFrame({"index": [1]}), numbers="labels").axes
    x, y = curve(panel, "predictive")
    assert_allclose(y, stats.norm.pdf(x, *of_arm(Y[::2])))
    assert panel.get_title("left") == "arm: 1"


def test_many_arms_are_intervals_by_label():
    index, labels = np.arange(60) % 11, [f"arm {i}" for i in range(12)]
    [panel] = draw(by_arm(lambda: pm.Data("index", index[::-1]), labels, y=Y[::-1])).axes
    oracle = stats.norm(*np.transpose([of_arm(Y[index == arm]) for arm in range(12)]))
    assert_allclose(ends(panel.collections[0], 1), oracle.interval(0.89))
    assert ticks(panel) == labels
    assert np.ptp(panel.get_ylim()) < 20


def test_a_skewed_quantity_has_a_log_axis():
    [panel, _] = draw(by_arm(lambda: ARM, ["a", "b"], pm.LogNormal, np.exp(Y))).axes
    x, y = curve(panel, "predictive")
    assert panel.get_xscale() == "log"
    assert_allclose(y, stats.norm.pdf(np.log10(x), *of_arm(Y[::2]) / np.log(10)))
    heights, edges, _ = panel.patches[0].get_data()
    assert_allclose(heights, np.histogram(Y[::2] / np.log(10), np.log10(edges), density=True)[0])


def test_a_hurdles_zeros_are_a_bar_beside_the_density_of_the_rest():
    revenue = (CODES > 0) * np.exp(Y / 10)
    with pm.Model(coords={"arm": ["a", "b"]}) as model:
        arm, psi = pm.Data("index", ARM), pm.Beta("psi", 1, 1, dims="arm")
        mu = pm.Normal("mu", 0, 1000, dims="arm")
        pm.HurdleLogNormal("y", psi=psi[arm], mu=mu[arm], sigma=0.2, observed=revenue)
    for arm, (zero, rest) in enumerate(np.reshape(draw(model).axes, (2, 2))):
        assert_allclose(bars(zero)[1], (1 + COUNTS[arm, 0]) / 32)
        assert_allclose(dots(zero)[0, 1], COUNTS[arm, 0] / 30)
        paid, (x, y) = revenue[(arm == ARM) & (CODES > 0)], curve(rest, "predictive")
        spread = 0.2 * (1 + 1 / len(paid)) ** 0.5
        assert_allclose(y, stats.lognorm.pdf(x, spread, scale=stats.gmean(paid)), rtol=1e-6)
        assert np.trapezoid(y, x) > 0.99


@pytest.mark.parametrize("grouped", [False, True])
def test_a_covariate_in_a_plain_array_is_not_taken_for_none(grouped):
    with pm.Model() as model:
        level = pm.Normal("a", shape=2)[ARM] if grouped else 0
        pm.Normal("y", level + pm.Normal("b") * CODES, 1, observed=Y)
    [panel] = draw(model).axes
    assert panel.get_xlabel() == "predicted mean of y"


@pytest.mark.parametrize(
    ("build", "y", "labels"),
    [
        (models.dirichlet_categorical, np.array(LABELS)[CODES], LABELS),
        (models.dirichlet_multinomial, pd.DataFrame(COUNTS, columns=LABELS), LABELS),
        (models.beta_bernoulli, CODES > 0, ["0", "1"]),
    ],
)
def test_categories_are_bars(build, y, labels):
    figure, counts = draw(build(y)), np.bincount(np.minimum(CODES, len(labels) - 1))
    [panel], [x], [heights] = figure.axes, *bars(figure.axes[0])
    assert_allclose(heights, (1 + counts) / (60 + len(counts)))
    assert_allclose(dots(panel)[0], [x, counts / 60])
    assert_allclose(x, panel.get_xticks(), atol=1e-12)
    assert ticks(panel) == labels
    assert "mean" not in words(figure)
    given = y.iloc[:, ::-1] if np.ndim(y) == 2 else y
    assert_allclose(dots(draw(build(y), observed=given).axes[0])[0, 1], counts / 60)


def test_categories_by_arm():
    with pm.Model(coords={"arm": [7, 5, 6], "plan": LABELS}) as model:
        p = pm.Dirichlet("p", np.ones((3, 3)), dims=("arm", "plan"))
        pm.Categorical("y", p[pm.Data("index", ARM)], observed=CODES)
    figure = draw(model)
    [panel], (x, heights) = figure.axes, bars(figure.axes[0])
    assert_allclose(heights.T, [*(1 + COUNTS) / 33, np.full(3, 1 / 3)])
    assert_allclose(dots(panel)[:, 0], x)
    assert_allclose(dots(panel)[:, 1].T, [*COUNTS / 30, np.full(3, np.nan)])
    assert ticks(panel) == ["7", "5", "6"]
    assert [x.get_text().replace("\\", "") for x in figure.legends[0].texts[:3]] == LABELS


def test_numbered_arms_are_not_a_curve():
    index, labels = np.arange(60) % 12, [5, 90, *range(20, 10, -1)]
    with pm.Model(coords={"arm": labels}) as model:
        pm.Bernoulli("y", pm.Beta("p", 1, 1, dims="arm")[index], observed=CODES > 0)
    [panel] = draw(model).axes
    assert_allclose(bars(panel)[1], [(1 + np.bincount(index, CODES > 0)) / 7])
    assert ticks(panel) == list(map(str, labels))


def test_a_conversion_by_arm_and_segment():
    segment, won = np.arange(60) // 30, CODES == 2
    with pm.Model(coords={"arm": ["a", "b"], "segment": ["x", "y"]}) as model:
        p = pm.Beta("p", 1, 1, dims=("arm", "segment"))
        pm.Bernoulli("y", p[pm.Data("i", ARM), pm.Data("j", segment)], observed=won)
    wins = pd.Series(won).groupby([ARM, segment]).sum().to_numpy()
    [panel] = draw(model).axes
    assert_allclose(bars(panel)[1], [(1 + wins) / 17])
    assert ticks(panel) == ["a, x", "a, y", "b, x", "b, y"]
    [panel] = draw(model, x="i").axes
    assert_allclose(bars(panel)[1], [(1 + wins.reshape(2, 2).mean(1)) / 17])
    assert "averaged" in panel.get_xlabel()


def test_categories_along_a_covariate_are_never_a_mean_of_codes():
    x = np.sort(Y - 5)
    with pm.Model() as model:
        logits = pm.Normal("b") * pm.Data("x", x)[:, None] * np.arange(3)
        pm.Categorical("y", logit_p=logits, observed=np.sort(CODES))
    b = np.linspace(-1, 5, 601)

    def chances(at):
        return special.softmax(b[:, None, None] * at[:, None] * np.arange(3), axis=-1)

    weights = stats.norm.pdf(b) * chances(x)[:, np.arange(60), np.sort(CODES)].prod(1)
    [panel] = draw(model).axes
    for k, line in enumerate(panel.lines[:3]):
        at, y = line.get_xydata().T
        assert_allclose(y, np.average(chances(at)[..., k], 0, weights), atol=1e-4)
        shares = (np.sort(CODES) == k).reshape(10, 6).mean(1)
        assert_allclose(dots(panel)[k], [x.reshape(10, 6).mean(1), shares])
