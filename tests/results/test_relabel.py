"""`relabel` undoes known shuffles, and `plot_mixture` draws what the draws say."""

import functools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import conjmc
from conjmc import models, plots
from tests.plot_reading import words
from tests.route_models import QUIET
from tests.routes.mixture import spellings

RNG = np.random.default_rng(0)
TRUE = np.repeat([0, 1, 2], [60, 30, 3])
Y = RNG.normal(np.array([0, 10, -10])[TRUE], 0.5)
SAMPLE = ["chain", "draw"]


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


def sample(model, **options):
    return conjmc.sample(100, model=model, random_seed=0, **QUIET, **options)


@functools.cache
def three():
    with pm.Model(coords={"kind": [*"abc"], "row": range(len(Y))}) as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3), dims="kind"), dims="row")
        mu = pm.Normal("mu", 0, 10, dims="kind")
        pm.Normal("y", pm.Deterministic("fit", mu[z], dims="row"), 0.5, observed=Y, dims="row")
        pm.Deterministic("gap", mu[1] - mu[0])
        pm.Deterministic("twice", 2 * pm.Normal("new", mu, 0.01, dims="kind"), dims="kind")
    return model, sample(model)


def test_all_variables_share_the_labelling():
    model, idata = three()
    before = idata.copy(deep=True)
    result = conjmc.relabel(idata, model)
    xr.testing.assert_identical(idata, before)
    draws = result["posterior"]
    assert np.abs(draws["mu"] - [0, 10, -10]).max() < 2
    assert_allclose(draws["w"].mean(SAMPLE), np.array([61, 31, 4]) / 96, atol=0.02)
    assert (draws["z"] == TRUE).all()
    assert_array_equal(draws["fit"], idata["posterior"]["fit"])
    assert_allclose(draws["gap"], draws["mu"][..., 1] - draws["mu"][..., 0])
    assert_allclose(draws["new"], draws["mu"], atol=0.06)
    assert_allclose(draws["twice"], 2 * draws["new"])
    assert result["membership"]["z"].dims == ("row", "kind")
    assert_allclose(result["membership"]["z"], np.eye(3)[TRUE], atol=1e-6)


def test_transformed_values_and_the_log_prior_follow_their_components():
    model = spellings.built("normal")
    idata = sample(model, idata_kwargs={"include_transformed": True, "log_prior": True})
    before, result = idata.copy(deep=True), conjmc.relabel(idata, model)
    xr.testing.assert_identical(idata, before)
    draws = result["posterior"]
    for group in ("posterior", "unconstrained_posterior"):
        assert_allclose(result[group]["sigma_log__"], np.log(draws["sigma"]))
        assert (result[group]["w_simplex__"] > 0).mean() > 0.95  # the larger comes first
    assert_array_equal(result["unconstrained_posterior"]["mu"], draws["mu"])
    assert_allclose(result["log_prior"]["mu"], stats.norm.logpdf(draws["mu"], 0, 5))


@functools.cache
def overlapping():
    model = models.gaussian_mixture(np.append(Y[:90], RNG.normal(1.5, 0.5, 45)), 3)
    return model, conjmc.relabel(sample(model), model)


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1000))
def test_any_shuffle_is_undone(seed):
    model, idata = overlapping()
    order, shuffled = np.random.default_rng(seed).random((4, 100, 3)).argsort(), idata.copy()
    for name, x in idata["posterior"].data_vars.items():
        shuffled["posterior"][name] = x.copy(data=np.take_along_axis(x.values, order, -1))
    result = conjmc.relabel(shuffled, model)
    for group in ("posterior", "membership"):
        xr.testing.assert_allclose(result[group].dataset, idata[group].dataset)


def test_membership_is_bayes_rule():
    _, idata = overlapping()
    draws, y = idata["posterior"], idata["observed_data"]["y"].values[:, None, None, None]
    odds = draws["w"].values * stats.norm.pdf(y, draws["mu"], draws["precision"] ** -0.5)
    expected = (odds / odds.sum(-1, keepdims=True)).mean((1, 2))
    assert_allclose(idata["membership"]["y"], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "variable", "larger"),
    [("listed", "mu_a", 2.5), ("blended", "b", 11), ("student-t", "mu", 2.5)],
)
def test_spellings(name, variable, larger):
    model = spellings.built(name)
    draws = conjmc.relabel(sample(model), model)["posterior"]
    assert_allclose(draws[variable].values.reshape(400, -1)[:, 0], larger, 0.25)
    if name == "blended":
        assert np.mean(draws["z"] != spellings.TRUE) > 0.9
        assert draws["w"].max() < 0.55


def test_components_that_the_prior_tells_apart_stay():
    model = spellings.built("ordered")
    idata = sample(model)
    result = conjmc.relabel(idata, model)
    xr.testing.assert_identical(result["posterior"].dataset, idata["posterior"].dataset)
    assert np.mean(result["membership"]["y"].argmax("component") == spellings.TRUE) > 0.95


def test_draws_from_quadrature():
    with pm.Model():
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 0, 9, shape=2), 1, observed=Y[:90])
        idata = conjmc.sample(100, route="quadrature", random_seed=0, **QUIET)
        assert np.abs(conjmc.relabel(idata)["posterior"]["mu"] - [0, 10]).max() < 1


def test_bad_input():
    model, idata = three()

    def edited(edit):
        return xr.DataTree.from_dict({"posterior": edit(idata["posterior"].to_dataset())})

    assert "z" not in conjmc.relabel(edited(lambda x: x.drop_vars("z")), model)["posterior"]
    for edit, message in [
        (lambda x: x.drop_vars("w"), "needs `w`"),
        (lambda x: x.drop_vars("new"), "needs `new`"),
        (lambda x: x.isel(kind=[2, 1, 0]), "as sampling left them"),
        (lambda x: x.isel(row=[0, 1]), r"`z` has shape \(2,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            conjmc.relabel(edited(edit), model)
    with pytest.raises(conjmc.NotConjugateError, match="no mixture"):
        conjmc.relabel(idata, models.normal_gamma(Y))


def test_the_plot_of_a_density():
    model, idata = overlapping()
    total, *parts = plots.plot_mixture(idata, model).axes[0].lines
    draws, x = idata["posterior"], total.get_xdata()[:, None, None, None]
    each = draws["w"].values * stats.norm.pdf(x, draws["mu"], draws["precision"] ** -0.5)
    assert_allclose([line.get_ydata() for line in parts], each.mean((1, 2)).T, atol=1e-12)
    assert_allclose(total.get_ydata(), each.mean((1, 2)).sum(1), atol=1e-12)


def test_the_plot_of_clusters():
    table = pd.DataFrame(RNG.normal(9 * TRUE[:90, None], [1, 2, 3]), columns=["a", r"$\x$", "c"])
    model = models.gaussian_mixture(table.mask(np.eye(90, 3, dtype=bool)), 2)
    figure = plots.plot_mixture(idata := sample(model), model, columns=["c", r"$\x$"], ci_prob=0.9)
    assert r"$\x$" in words(figure)
    [panel] = figure.axes
    for k, line in enumerate(panel.lines):
        rows = table[TRUE[:90] == k][["c", r"$\x$"]]
        low, high = line.get_xydata().min(0), line.get_xydata().max(0)
        assert_allclose((low + high) / 2, rows.mean(), atol=0.3)
        assert_allclose((high - low) / 2, stats.chi2.ppf(0.9, 2) ** 0.5 * rows.std(), 0.1)
    assert len(panel.lines) == 2
    with pytest.raises(ValueError, match="`columns` must be two or more of"):
        plots.plot_mixture(idata, model, columns=["a", "d"])


def test_the_plot_of_classes():
    answers = pd.DataFrame(spellings.ANSWERS[:, :4], columns=[*"abc", r"$\x$"])
    model = models.latent_classes(answers.assign(e=np.array([*"uvw"])[spellings.RATINGS[:, 0]]), 2)
    idata = sample(model)
    figure, draws = plots.plot_mixture(idata, model), conjmc.relabel(idata, model)["posterior"]
    assert {r"$\x$: 1", "e: w"} <= set(words(figure))
    for k, panel in enumerate(figure.axes):
        means = draws.dataset.mean(SAMPLE).sel(component=k)
        expected = [*(means[f"p_{x}"][1] for x in answers), *means["p_e"]]
        assert_allclose([bar.get_width() for bar in panel.patches], expected)
        assert f"{means['w'].item():.0%}" in panel.get_title()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_plots_of_occupancy():
    seen = (RNG.random((len(TRUE), 3)) < 0.6) * (TRUE[:, None] > 0)
    for observe, word in [
        (lambda p: pm.Bernoulli("y", p[:, None], observed=seen), "y[2]: 1"),
        (lambda p: pm.Binomial("y", 3, p, observed=seen.sum(1)), "probability"),
    ]:
        with pm.Model() as model:
            observe(pm.Bernoulli("z", pm.Uniform("share"), shape=len(seen)) * pm.Uniform("p"))
        assert word in words(plots.plot_mixture(sample(model), model))


def test_regressions_have_no_one_shape():
    model = spellings.built("regressions")
    with pytest.raises(ValueError, match="differ from row to row"):
        plots.plot_mixture(sample(model), model)
