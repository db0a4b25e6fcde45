"""The latent builders are the textbook's models, in both forms."""

import subprocess
import sys
from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.compile.mode import Mode
from scipy import stats

import conjmc
from conjmc import models
from conjmc.graph.read.pymc_model import read_model
from conjmc.plan import Planner

INTERPRETED = Mode(linker="py", optimizer=None)
QUIET = {"progressbar": False, "quiet": True}
NOISES = ["shared", "per_view", "diagonal"]
BUILDERS = {
    "ppca": lambda x, y, **options: models.ppca(x, 2, **options),
    "supervised_pca": partial(models.supervised_pca, n_components=2),
    "pls": partial(models.pls, n_components=2, n_private=1),
    "cca": partial(models.cca, n_components=1, n_private=(2, 1)),
}


def two_views(n_rows=8, gaps=False):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(n_rows, 2)) @ rng.normal(size=(2, 7)) + rng.normal(3, 0.5, (n_rows, 7))
    if gaps:
        table[[0, 0, 2, 3], [1, 2, 5, 0]] = np.nan
        table[4, 4:] = np.nan
    return table[:, :4], table[:, 4:]


def random_point(model, seed=0):
    rng = np.random.default_rng(seed)
    point = {}
    for variable in model.free_RVs:
        dims = model.named_vars_to_dims.get(variable.name, ())
        value = rng.normal(size=[int(model.dim_lengths[dim].get_value()) for dim in dims])
        is_scale = "sigma" in variable.name or "relevance" in variable.name
        point[variable.name] = np.asarray(np.exp(value / 3)) if is_scale else value
    return point


def log_terms(model):
    """Return a function from a point to each variable's summed log density."""
    model = remove_value_transforms(model)
    terms = [term.sum() for term in model.logp(sum=False)]
    function = model.compile_fn(
        terms, inputs=model.value_vars, mode=INTERPRETED, on_unused_input="ignore"
    )
    names = [variable.name for variable in model.basic_RVs]

    def evaluate(point):
        values = function({variable.name: point[variable.name] for variable in model.value_vars})
        return dict(zip(names, values, strict=True))

    return evaluate


def textbook(point):
    """Return the stacked mean, loadings and noise, written out as in the book."""
    if "w" in point:
        return point["mu"], point["w"], point["sigma"] * np.ones(4)
    b_x, b_y = point.get("b_x", np.zeros((4, 0))), point.get("b_y", np.zeros((3, 0)))
    loadings = np.block(
        [
            [point["w_x"], b_x, np.zeros((4, b_y.shape[1]))],
            [point["w_y"], np.zeros((3, b_x.shape[1])), b_y],
        ]
    )
    sigma_x, sigma_y = (point.get(name, point.get("sigma")) for name in ("sigma_x", "sigma_y"))
    noise = np.r_[sigma_x * np.ones(4), sigma_y * np.ones(3)]
    return np.r_[point["mu_x"], point["mu_y"]], loadings, noise


@pytest.mark.parametrize(
    ("noise", "gaps"), [("shared", False), ("per_view", True), ("diagonal", True)]
)
@pytest.mark.parametrize("name", BUILDERS)
def test_both_forms_have_the_textbook_density(name, noise, gaps):
    x, y = two_views(gaps=gaps)
    build = partial(BUILDERS[name], x, y, noise=noise, relevance=gaps)
    with_scores = build()
    point = random_point(with_scores)
    mean, loadings, sd = textbook(point)
    expected, score_means, log_peak = 0, [], 0
    for row in np.hstack([x, y])[:, : len(mean)]:
        seen = ~np.isnan(row)
        covariance = (loadings @ loadings.T + np.diag(sd**2))[np.ix_(seen, seen)]
        expected += stats.multivariate_normal(mean[seen], covariance).logpdf(row[seen])
        gain = np.linalg.solve(covariance, loadings[seen]).T
        score_means.append(gain @ (row - mean)[seen])
        score_cov = np.eye(len(gain)) - gain @ loadings[seen]
        log_peak -= np.linalg.slogdet(2 * np.pi * score_cov)[1] / 2

    marginal = log_terms(build(marginal=True))(point)
    assert_allclose(marginal.pop("x" if name == "ppca" else "xy"), expected)

    # p(data) = p(data, z) / p(z | data), at any z; here at its conditional mean.
    groups = [group for group in ("z", "z_x", "z_y") if group in point]
    edges = np.cumsum([point[group].shape[1] for group in groups])[:-1]
    point |= zip(groups, np.hsplit(np.array(score_means), edges), strict=True)
    joint = log_terms(with_scores)(point)
    assert_allclose(sum(joint.values()) - log_peak, expected + sum(marginal.values()))


def test_both_forms_have_the_same_posterior():
    x, y = two_views(40, gaps=True)
    build = partial(models.supervised_pca, x, y, 1)
    settings = {"chains": 2, "random_seed": 0, "compute_convergence_checks": False, **QUIET}
    gibbs = conjmc.sample(model=build(), route="gibbs", **settings)
    nuts = pm.sample(model=build(marginal=True), cores=1, **settings)

    def invariants(idata):
        draws = idata.posterior
        cross = (draws["w_x"] * draws["w_y"]).sum("component")
        return [cross, draws["mu_y"], draws["sigma_x"], draws["sigma_y"]]

    for ours, theirs in zip(invariants(gibbs), invariants(nuts), strict=True):
        errors = [az.mcse(draws.to_dataset(name="v"))["v"] for draws in (ours, theirs)]
        gap = ours.mean(["chain", "draw"]) - theirs.mean(["chain", "draw"])
        assert (abs(gap) < 4.5 * np.hypot(*errors)).all()
        assert_allclose(ours.std(["chain", "draw"]), theirs.std(["chain", "draw"]), rtol=0.15)


def test_supervised_pca_has_the_closed_form_regression():
    x, y = two_views()
    y = y[:, 0]
    model = models.supervised_pca(x, y, 2, marginal=True)
    point = random_point(model)
    w_x, w_y = point["w_x"], point["w_y"][0]
    x_alone = {"w": w_x, "mu": point["mu_x"], "sigma": point["sigma_x"]}
    conditional = log_terms(model)(point)["xy"]
    conditional -= log_terms(models.ppca(x, 2, marginal=True, relevance=False))(x_alone)["x"]

    c = np.linalg.inv(np.eye(2) + w_x.T @ w_x / point["sigma_x"] ** 2)
    mean = point["mu_y"] + (x - point["mu_x"]) @ w_x @ c @ w_y / point["sigma_x"] ** 2
    sd = np.sqrt(point["sigma_y"] ** 2 + w_y @ c @ w_y)
    assert_allclose(conditional, stats.norm(mean, sd).logpdf(y).sum())


@settings(max_examples=6)
@given(
    noise=st.sampled_from(NOISES),
    standardize=st.booleans(),
    exponents=st.lists(st.floats(-6, 6), min_size=7, max_size=7),
)
def test_defaults_follow_a_change_of_units(noise, standardize, exponents):
    factor = 10 ** np.array(exponents)
    if not standardize and noise != "diagonal":  # columns that share noise share units
        factor = np.repeat(factor[[0, 0 if noise == "shared" else 4]], [4, 3])
    x, y = two_views()
    build = partial(BUILDERS["cca"], noise=noise, standardize=standardize, relevance=True)
    before, after = build(x, y), build((x + 5) * factor[:4], (y + 5) * factor[4:])
    by_view = {"x": factor[:4], "y": factor[4:], "": factor}

    def convert(name, value):
        stem, _, view = name.partition("_")
        if stem == "z" or "relevance" in name or (stem == "sigma" and standardize):
            return value
        if stem == "sigma":
            return np.asarray(value * (by_view[view] if value.ndim else by_view[view][0]))
        return (value + 5) * by_view[view] if stem == "mu" else value * by_view[view][:, None]

    points = [random_point(before, seed) for seed in (0, 1)]
    converted = [{name: convert(name, value) for name, value in p.items()} for p in points]
    old, new = (
        [sum(terms.values()) for terms in map(log_terms(model), where)]
        for model, where in ((before, points), (after, converted))
    )
    assert_allclose(np.diff(new), np.diff(old), rtol=1e-7)  # the Jacobian is constant


@pytest.mark.parametrize("variance", [1e-4, 1e-10])
def test_noise_can_be_tiny(variance):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2)) @ rng.normal(size=(2, 10))
    x += rng.normal(0, np.sqrt(variance), x.shape)
    idata = conjmc.sample(100, model=models.ppca(x, 2), var_names=["sigma"], random_seed=0, **QUIET)
    assert idata.posterior.attrs["conjmc_route"] == "gibbs"
    assert_allclose((idata.posterior["sigma"] ** 2).mean(), variance, rtol=0.2)


def test_labels_name_the_dims_and_pair_the_rows():
    x, y = two_views()
    x, y = pd.DataFrame(x, columns=list("abcd")), pd.DataFrame(y, columns=list("pqr"))
    x.loc[7], y.loc[7] = np.nan, np.nan
    model = models.cca(x, y[::-1], 1, (2, 1))
    assert model.coords["feature"] == tuple("abcd")
    assert model.coords["target"] == tuple("pqr")
    assert tuple(model.named_vars_to_dims["b_y"]) == ("target", "y_private")
    assert_allclose(model["y_data"].get_value(), y[:7])


def test_marginal_form_draws_rows_from_its_covariance():
    model = models.ppca(two_views(20)[0], 2, marginal=True)
    point = random_point(model)
    rows = pm.draw(pm.do(model, point)["x"], 500, random_seed=0, mode=INTERPRETED).reshape(-1, 4)
    mean, loadings, sd = textbook(point)
    assert_allclose(rows.mean(axis=0), mean, atol=0.1)
    assert_allclose(np.cov(rows.T), loadings @ loadings.T + np.diag(sd**2), atol=0.2)


X, Y = two_views()
REFUSED = {
    "n_features = 4": lambda: models.ppca(X, 5),
    "n_samples = 4": lambda: models.pls(X[:4], Y[:4], 1, 2),
    "`y` has only 3 column": lambda: models.cca(X, Y, 4, 0),
    "`n_components` must be a whole number": lambda: models.ppca(X, 1.5),
    "`n_private` must be a whole number": lambda: models.pls(X, Y, 1, -1),
    "one number or a pair": lambda: models.cca(X, Y, 1, (1, 1, 1)),
    "`noise` must be one of": lambda: models.ppca(X, 1, noise="full"),
    "`y` has 7 rows, but `x` has 8": lambda: models.cca(X, Y[1:], 1, 1),
    "indexes": lambda: models.pls(pd.DataFrame(X), pd.DataFrame(Y, range(1, 9)), 1, 1),
    r"all missing \(NaN\) in column\(s\) \[1\]": lambda: models.ppca(X * [1, np.nan, 1, 1], 1),
    r"constant column\(s\) \[2\]": lambda: models.ppca(X * [1, 1, 0, 1], 1, noise="diagonal"),
    "infinite": lambda: models.ppca(X * np.inf, 1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_scikit_learn_waits_for_an_estimator():
    program = (
        "import sys, conjmc.models as m; m.ppca; assert 'sklearn' not in sys.modules;"
        "m.PPCA; assert 'sklearn' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_sign_of_every_lone_component_is_known_to_be_arbitrary():
    x, y = np.random.default_rng(0).normal(size=(2, 20, 4))
    model = conjmc.models.cca(x, y, 1, 1)
    by_component = {v.name for v in model.free_RVs if v.ndim == 2}
    assert len(by_component) == 7
    assert Planner(read_model(model)).draft.parts[0].unidentified() == by_component


@pytest.mark.parametrize("name", BUILDERS)
def test_wide_data_keeps_its_variance(name):
    rng = np.random.default_rng(0)
    w = rng.normal(size=(84, 2)) * [1, 0.4]
    table = rng.normal(size=(20, 2)) @ w.T + rng.normal(0, 0.7, (20, 84))
    model = BUILDERS[name](table[:, :80], table[:, 80:])
    settings = {"chains": 2, "tune": 100, "compute_convergence_checks": False, **QUIET}
    draws = conjmc.sample(150, model=model, random_seed=0, **settings).posterior
    blocks = [draws[block] ** 2 for block in ("w", "w_x", "b_x") if block in draws]
    noise = draws["sigma" if "sigma" in draws else "sigma_x"] ** 2
    variances = sum(block.sum(block.dims[-1]) for block in blocks) + noise
    assert_allclose(variances.mean(), table[:, :80].var(axis=0, ddof=1).mean(), rtol=0.25)
    lower, upper = variances.quantile([0.025, 0.975], ["chain", "draw"]).to_numpy()
    truth = np.sum(w[:80] ** 2, axis=1) + 0.49
    assert np.mean((lower < truth) & (truth < upper)) > 0.8
    # The offsets are as uncertain as means of 20 rows, along the components too.
    offset = (draws["mu" if "mu" in draws else "mu_x"] * w[:80, 0]).sum("feature")
    assert_allclose(offset.std(), stats.sem(table[:, :80] @ w[:80, 0]), rtol=0.3)
