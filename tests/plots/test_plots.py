"""What the plots draw, against SciPy and textbook formulas."""

import itertools
import subprocess
import sys

import arviz as az
import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from arviz_base.labels import MapLabeller
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from nbclient import NotebookClient
from numpy.testing import assert_allclose
from scipy import integrate, stats
from sklearn.exceptions import NotFittedError

import conjmc
from conjmc import models, plots
from tests.plot_reading import curve, ends, words

ARMS = ["$5^{ or $10", "<b>bold", "_under"]
QUICK = {"draws": 40, "chains": 2, "random_state": 0}
X = np.random.default_rng(0).random(25)
Y = 2 * X + np.random.default_rng(1).normal(0, 0.3, 25)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def band(collection):
    """Its x, and its lower and upper edges."""
    x, y = collection.get_paths()[0].vertices.T
    edges = pd.Series(y).groupby(x).agg(["min", "max"])
    return edges.index.to_numpy(), edges["min"].to_numpy(), edges["max"].to_numpy()


def overlap(texts):
    boxes = [Text.get_window_extent(text) for text in texts]
    return any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def arms(trials, wins, labels=ARMS, prior=(2, 5)):
    with pm.Model(coords={"arm": labels}) as model:
        p = pm.Beta("p", *prior, dims="arm")
        pm.Deterministic("odds", p / (1 - p), dims="arm")
        pm.Binomial("y", trials, p, observed=pm.Data("wins", wins))
    return model


def line_model(x=X, y=Y, container=True):
    with pm.Model() as model:
        inputs = pm.Data("x", x) if container else x
        pm.Normal("y", pm.Normal("b", 0, 2) * inputs, 0.3, observed=y)
    return model


def line_predictive(at, x=X, y=Y):
    precision = 1 / 4 + x @ x / 0.09
    return stats.norm(at * (x @ y / 0.09) / precision, np.sqrt(0.09 + at**2 / precision))


@pytest.mark.parametrize("given", [lambda model: model, conjmc.posterior], ids=["model", "post"])
def test_prior_and_posterior_are_exact(given):
    figure = plots.plot_prior_posterior(given(arms(10, [1, 4, 9])))
    for panel, wins in zip(figure.axes, [1, 4, 9], strict=True):
        for label, oracle in (
            ("prior", stats.beta(2, 5)),
            ("posterior", stats.beta(2 + wins, 15 - wins)),
        ):
            x, y = curve(panel, label)
            assert_allclose(y, oracle.pdf(x))
            assert np.trapezoid(y, x) > 0.99
    assert {"prior", "posterior", *(f"p[{arm}]" for arm in ARMS)} <= set(words(figure))


def test_quadrature_density_and_a_hierarchical_prior_from_draws():
    with pm.Model():
        theta = pm.Normal("theta", pm.Laplace("mu", 0, 1), 1)
        pm.Normal("y", pm.Normal("leaf", theta, 1), 1, observed=2.0)
        mu, leaf = plots.plot_prior_posterior(var_names=["mu", "leaf"]).axes

    def kernel(x):
        return stats.laplace.pdf(x) * stats.norm.pdf(2, x, 3**0.5)

    x, y = curve(mu, "posterior")
    assert_allclose(y, kernel(x) / integrate.quad(kernel, -30, 30, points=[0])[0], atol=0.01)
    x, y = curve(leaf, "prior")
    grid = np.linspace(-20, 20, 2001)[:, None]
    oracle = np.trapezoid(stats.laplace.pdf(grid) * stats.norm.pdf(x, grid, 2**0.5), grid, axis=0)
    assert_allclose(y, oracle, atol=0.02)
    assert "prior from draws" in leaf.get_xlabel()


def test_selection_follows_arviz():
    model = arms(10, [1, 4, 9])

    def titles(**options):
        return [panel.get_title() for panel in plots.plot_prior_posterior(model, **options).axes]

    one = {"coords": {"arm": "_under"}}
    assert titles(var_names="od", filter_vars="like", **one) == ["odds[_under]"]
    assert titles(labeller=MapLabeller({"p": r"$\pi$"}), **one) == [r"$\pi$[_under]"]
    x, y = curve(plots.plot_prior_posterior(model, **one).axes[0], "posterior")
    assert_allclose(y, stats.beta.pdf(x, 11, 6))
    with az.rc_context({"plot.max_subplots": 2}):
        assert titles() == ["p"]
        with pytest.raises(ValueError, match="max_subplots"):
            titles(kind="panels")
    with pytest.raises(KeyError, match="nope"):
        titles(var_names="nope")
    with pytest.raises(ValueError, match="`leg`"):
        titles(coords={"leg": 0})
    with pytest.raises(ValueError, match="nothing to plot"):
        titles(var_names="~p")


def test_fifty_elements_share_a_panel():
    wins, labels = np.arange(50), [f"county {i}" for i in range(50)]
    with az.rc_context({"stats.ci_prob": 0.8}):
        figure = plots.plot_prior_posterior(arms(60, wins, labels))
    [panel] = figure.axes
    oracle = stats.beta(2 + wins, 65 - wins)
    assert_allclose(ends(panel.collections[1], 1), oracle.interval(0.8))
    assert_allclose(curve(panel, "posterior")[1], oracle.median())
    assert {"median, 80% interval", *labels} <= set(words(figure))
    assert not overlap(panel.get_xticklabels())


def test_awkward_priors_leave_the_posterior_in_view():
    with pm.Model():
        tau = pm.Gamma("tau", 0.001, 0.001)
        for name, mean in ("vague", pm.Normal("mu", 0, 1000)), ("flat", pm.Flat("level")):
            pm.Normal(name, mean, 1, observed=Y)
        pm.Normal("noise", 0, tau=tau, observed=Y)
        pm.Beta("u", 0.5, 0.5)
        pm.Cauchy("heavy", 0, 1)
        panels = {panel.get_title(): panel for panel in plots.plot_prior_posterior().axes}
    for name in ("tau", "mu", "level", "heavy"):
        panel, (x, y) = panels[name], curve(panels[name], "posterior")
        assert y.max() < panel.get_ylim()[1] < 1.2 * y.max()
        assert np.ptp(x[y > y.max() / 2]) > np.ptp(panel.get_xlim()) / 20
    assert panels["mu"].get_xlabel() == "prior: 89% in -1600 to 1600"
    assert "improper" in panels["level"].get_xlabel()
    assert panels["u"].get_ylim()[1] < 6 * stats.beta.pdf(0.5, 0.5, 0.5)


def test_a_discrete_variable_has_masses():
    with pm.Model():
        pm.Normal("y", pm.Binomial("k", 6, 0.3), 1, observed=4.0)
        [panel] = plots.plot_prior_posterior().axes
    joint = stats.binom.pmf(range(7), 6, 0.3) * stats.norm.pdf(4, range(7))
    x, y = curve(panel, "posterior")
    assert len(x) >= 5
    assert_allclose(y, (joint / joint.sum())[x.round().astype(int)])


def test_a_sampled_model_takes_draws():
    with pm.Model() as model:
        b = pm.Normal("b", 0, 2, shape=60)
        pm.Poisson("y", pm.math.exp(b), observed=np.ones(60))
        pm.Potential("tilt", b.sum())
    with pytest.raises(conjmc.NotConjugateError, match="idata="):
        plots.plot_prior_posterior(model)
    draws = np.random.default_rng(0).normal(np.arange(60) / 10, 1, (4, 1000, 60))
    idata = az.from_dict({"posterior": {"b": draws}})
    [panel] = plots.plot_prior_posterior(model, idata=idata, coords={"b_dim_0": [20]}).axes
    x, y = curve(panel, "posterior, from draws")
    assert_allclose(y, stats.norm.pdf(x, 2), atol=0.04)
    x, y = curve(panel, "prior, without Potentials")
    assert_allclose(y, stats.norm.pdf(x, 0, 2))


def test_few_updates_are_overlaid():
    chain = {"_first": arms(2, [0, 1, 2]), "$5^{ or $10": arms(10, [1, 4, 9])}
    figure = plots.plot_updates({step: conjmc.posterior(model) for step, model in chain.items()})
    x, y = curve(figure.axes[2], "_first")
    assert_allclose(y, stats.beta.pdf(x, 4, 5))
    assert set(chain) <= set(words(figure))
    with pytest.raises(ValueError, match="posterior 0 lacks `p`"):
        plots.plot_updates([conjmc.posterior(arms(1, [0, 0, 1], x)) for x in (ARMS[::-1], ARMS)])


def test_many_updates_are_a_band():
    flips = np.random.default_rng(0).random(80) < 0.3
    with pm.Model():
        pm.Bernoulli("y", pm.Beta("p", 2, 5), observed=flips[:10])
        chain = {10: conjmc.posterior()}
    for n in range(10, 80, 10):
        chain[n + 10] = chain[n].update({"y": flips[n : n + 10]})
    [panel] = plots.plot_updates(chain, xlabel="flips", ci_prob=0.9).axes
    n, lower, upper = band(panel.collections[0])
    heads = np.cumsum(flips)[9::10]
    oracle = stats.beta(2 + heads, 5 + n - heads)
    assert n.tolist() == list(chain)
    assert_allclose([lower, upper], oracle.interval(0.9))
    assert_allclose(panel.lines[0].get_ydata(), oracle.median())


@pytest.mark.parametrize(
    ("container", "options", "span"),
    [
        (True, {}, (X.min(), X.max())),
        (True, {"data": {"x": np.linspace(3, -1, 30)}}, (-1, 3)),
        (False, {"x": list(X)}, (X.min(), X.max())),
    ],
    ids=["grid", "data", "plain array"],
)
def test_predictive_bands(container, options, span):
    post = conjmc.posterior(line_model(container=container))
    [panel] = plots.plot_predictive(post, "y", ci_prob=0.9, **options).axes
    for collection, mass in zip(panel.collections[:2], (0.9, 0.5), strict=True):
        x, lower, upper = band(collection)
        assert_allclose([lower, upper], line_predictive(x).interval(mass))
    assert_allclose(x[[0, -1]], span)
    assert_allclose(panel.lines[0].get_ydata(), line_predictive(x).mean())
    assert_allclose(panel.collections[2].get_offsets(), np.column_stack([X, Y]))


def test_predictive_points_are_only_those_that_were_observed():
    with pytest.warns(pm.exceptions.ImputationWarning):
        post = conjmc.posterior(line_model(y=np.where(X < 0.5, Y, np.nan), container=False))
    points = plots.plot_predictive(post, "y", x=X).axes[0].collections[2].get_offsets()
    assert_allclose(np.ma.compress_rows(points), np.column_stack([X, Y])[X < 0.5])

    updated = conjmc.posterior(line_model(X[:5], Y[:5])).update({"x": X[5:], "y": Y[5:]})
    assert "observed" not in words(plots.plot_predictive(updated, "y"))
    [panel] = plots.plot_predictive(updated, "y", observed=(X, Y)).axes
    x, *edges = band(panel.collections[0])
    assert_allclose(edges, line_predictive(x).interval(0.89))
    assert len(panel.collections[2].get_offsets()) == len(X)


def test_predictive_by_label_and_by_column():
    figure = plots.plot_predictive(conjmc.posterior(arms(10, [1, 4, 9])), "y", x=ARMS)
    oracle = stats.betabinom(10, [3, 6, 11], [14, 11, 6])
    assert_allclose(ends(figure.axes[0].collections[0], 1), oracle.interval(0.89))
    assert set(ARMS) <= set(words(figure))

    table = pd.DataFrame({"dose": X, "age": X[::-1]})
    post = conjmc.posterior(models.linear_regression(table, Y))
    new = {"x": pd.DataFrame({"age": np.linspace(5, 6, 20), "dose": 0.5})}
    [panel] = plots.plot_predictive(post, "y", new).axes
    assert panel.get_xlabel() == "age"
    assert_allclose(band(panel.collections[0])[0], new["x"]["age"])
    assert len(panel.collections) == 2  # no row has that dose
    with pytest.raises(ValueError, match="`age`, `dose`"):
        plots.plot_predictive(post, "y", x="height")
    with pytest.raises(ValueError, match="25 predictions"):
        plots.plot_predictive(post, "y", x=[1, 2])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(150, 2)) @ rng.normal(size=(2, 7)) + rng.normal(0, 0.5, (150, 7))
    return pd.DataFrame(values * [1, 1000, 1, 1, 1, 1, 50], columns=[*ARMS, *"defg"])


@pytest.fixture(scope="module")
def cca(table):
    return models.CCA(2, 1, **QUICK).fit(table.iloc[:, :4], table.iloc[:, 4:])


@pytest.fixture(scope="module")
def categorical(table):
    return models.CategoricalPCA(2, progressbar=False, **QUICK).fit(table > 0)


def test_scores_with_labels_in_another_order(table, cca):
    rows, labels = table.iloc[:21, :4], pd.Series(ARMS * 7, name="$^{kind$")
    figure = plots.plot_scores(cca, rows, color_by=labels[::-1], ci_prob=0.9)
    (mean, std), collections = cca.transform(rows, return_std=True), figure.axes[0].collections
    for dots, label in zip(collections[:3], sorted(ARMS), strict=True):
        assert_allclose(dots.get_offsets(), mean[labels == label])
    for axis in (0, 1):
        oracle = stats.norm.interval(0.9, mean[:, axis], std[:, axis])
        assert_allclose(ends(collections[3 + axis], axis), oracle)
    assert {labels.name, *ARMS} <= set(words(figure))


@pytest.mark.parametrize("components", [(1, 0), 0], ids=str)
def test_levels_are_marked_and_named(table, categorical, components):
    figure = plots.plot_scores(categorical, table[:20] > 0, components=components)
    panel, expected = figure.axes[-1], categorical.level_coordinates_
    assert len(panel.texts) == len(expected)
    for text in panel.texts:
        name = text.get_text().replace(r"\$", "$")
        column, level = name.split(": ") if components else (table.columns[int(text.xy[1])], name)
        place = expected.loc[column, level == "True"].iloc[np.ravel(components)]
        assert_allclose(text.xy[: len(place)], place)
    figure.draw_without_rendering()
    assert not overlap(panel.texts)


def test_wide_intervals_are_drawn_for_fewer_rows(table, categorical):
    sharp = models.PPCA(1, **QUICK).fit(np.add.outer(table["d"].to_numpy(), X) + np.eye(150, 25))
    many = plots.plot_scores(sharp, np.add.outer(table["d"].to_numpy(), X))
    few = plots.plot_scores(categorical, table > 0)
    assert len(many.axes[0].collections[1].get_segments()) == 30
    assert 5 <= len(few.axes[0].collections[1].get_segments()) < 15


def test_loadings_of_both_views(table, cca):
    raw = plots.plot_loadings(cca, components=1, standardize=False, ci_prob=0.8)
    scaled = plots.plot_loadings(cca, components=1)
    for i, (name, view) in enumerate([("components_", slice(4)), ("y_components_", slice(4, 7))]):
        assert_allclose(
            ends(raw.axes[i].collections[0], 0), np.array(cca.interval(name, 0.8))[:, 1]
        )
        oracle = getattr(cca, name)[1] / table.iloc[:, view].std()
        assert_allclose(scaled.axes[i].lines[-1].get_xdata(), oracle, rtol=0.1)
    assert set(table.columns) <= set(words(raw))


def test_loadings_of_levels(categorical):
    figure = plots.plot_loadings(categorical, ci_prob=0.8)
    labels = [f"{column}={level}" for column, level in categorical.loadings_.index]
    draws = categorical.idata_.posterior["w"].sel(level=labels, component=1)
    oracle = draws.quantile([0.1, 0.9], ["chain", "draw"])
    assert_allclose(ends(figure.axes[1].collections[0], 0), oracle, atol=1e-5)
    assert "_under: True" in words(figure)


def test_a_spectrum_is_a_band_and_its_variance_has_an_interval():
    rng, wavelengths = np.random.default_rng(0), np.linspace(850, 1050, 200)
    spectra = rng.normal(size=(40, 1)) * np.sin(wavelengths / 20) + rng.normal(0, 0.2, (40, 200))
    fit = models.PPCA(1, standardize=False, **QUICK).fit(pd.DataFrame(spectra, columns=wavelengths))
    figure = plots.plot_loadings(fit)
    assert "loading" in figure.get_suptitle()
    x, *edges = band(figure.axes[0].collections[0])
    assert_allclose(x, wavelengths)
    assert_allclose(edges, np.array(fit.interval("components_", 0.89))[:, 0])
    [panel] = plots.plot_explained_variance(fit).axes
    assert_allclose(ends(panel.collections[0], 1), fit.interval("explained_variance_ratio_", 0.89))


def test_explained_variance_by_view(cca, categorical):
    bars = plots.plot_explained_variance(cca).axes[0].containers
    assert_allclose([own.datavalues for own in bars], cca.explained_variance_by_view_.T)
    [bars] = plots.plot_explained_variance(categorical).axes[0].containers
    assert_allclose(bars.datavalues, categorical.explained_variance_)


def test_bad_requests_leave_no_figure(table, cca):
    rows = table.iloc[:, :4]
    for error, message, call in [
        (NotFittedError, "PPCA", lambda: plots.plot_loadings(models.PPCA(2))),
        (TypeError, "DataFrame", lambda: plots.plot_scores(table, cca)),
        (ValueError, "among 0 to 1", lambda: plots.plot_scores(cca, rows, components=(1, 2))),
        (
            ValueError,
            "`color_by` has 2 rows",
            lambda: plots.plot_scores(cca, rows, color_by=[1, 2]),
        ),
        (ValueError, "ci_prob", lambda: plots.plot_loadings(cca, ci_prob=89)),
        (TypeError, "idata", lambda: plots.plot_prior_posterior(cca.idata_)),
        (ValueError, "one Posterior", lambda: plots.plot_updates([])),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not plt.get_fignums()


def test_colours_come_from_the_style():
    with plt.style.context("arviz-tumma"):
        [panel] = plots.plot_predictive(conjmc.posterior(line_model()), "y").axes
        assert_allclose(panel.collections[0].get_facecolor()[0, :3], to_rgb("C0"))
        assert (
            panel.collections[2].get_facecolor()[0, :3].min() > max(panel.get_facecolor()[:3]) + 0.5
        )


def test_jupyter_shows_a_figure_once():
    cells = [
        "from conjmc.plots.figure import panel_grid",
        "panel_grid(1)[0]",
        "figure, _ = panel_grid(1)",
        "figure",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook).execute()
    outputs = [
        [x for x in cell.outputs if "image/png" in x.get("data", {})] for cell in notebook.cells
    ]
    assert list(map(len, outputs)) == [0, 1, 1, 1]


def test_plots_are_imported_on_first_use():
    script = (
        "import sys, conjmc; assert 'conjmc.plots' not in sys.modules; "
        "conjmc.plots.plot_scores; assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("held", [np.ones(12, int), "b"])
def test_predictive_points_are_those_of_the_group_held(held):
    who = np.arange(len(X)) % 3
    with pm.Model(coords={"subject": list("abc")}):
        slope = pm.Normal("slope", dims="subject")
        pm.Normal("y", slope[pm.Data("who", who)] * pm.Data("x", X), observed=Y)
        post = conjmc.posterior()
    [panel] = plots.plot_predictive(post, "y", {"x": np.linspace(0, 1, 12), "who": held}).axes
    assert_allclose(panel.collections[2].get_offsets(), np.column_stack([X, Y])[who == 1])


def test_many_elements_name_their_dim_and_their_extremes():
    names = pd.Index([f"site {i}" for i in range(len(Y))])
    with pm.Model(coords={"site": names}):
        pm.Normal("y", pm.Normal("level", 0, pm.HalfNormal("sd"), dims="site"), observed=5 * Y)
        post = conjmc.posterior()
    [panel] = plots.plot_prior_posterior(post, var_names="level").axes
    assert panel.get_xlabel() == "site"
    assert "prior from draws" in panel.get_title("right")
    [panel] = plots.plot_updates([post, post], var_names="level", overlay=False).axes
    named = [text.get_text() for text in panel.get_legend().get_texts()]
    assert named == list(names[np.argsort(-Y)[[0, 1, 2, -3, -2, -1]]])


@pytest.mark.parametrize("standardize", [True, False])
def test_stacked_loadings_share_their_zero(standardize):
    noise = np.random.default_rng(2).normal(0, 0.1, (2, len(X), 3))
    x, y = X[:, None] * [1, 2, 3] + noise[0], 50 * (X[:, None] * [-3, 1, 1] + noise[1])
    figure = plots.plot_loadings(models.CCA(1, 1, **QUICK).fit(x, y), standardize=standardize)
    upper, lower = (np.array(panel.get_xlim()) for panel in figure.axes)
    assert_allclose(upper / np.ptp(upper), lower / np.ptp(lower))
    assert np.allclose(upper, lower) == standardize
