"""Factor models as users write them. The guard holds each conditional to PyMC's log density."""

import logging
import re

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import conjmc
from conjmc.errors import Kind
from conjmc.routes.factor.kernels import expansion
from conjmc.routes.factor.kernels.conditionals import Conditionals
from tests.oracles import assert_mean, flat_draws, grid_posterior, midpoints
from tests.routes.factor.stein import MAX_ERROR, stein_error

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

RNG = np.random.default_rng(0)
N, D, K = 40, 6, 2
LOADINGS = RNG.normal(size=(D, K))
X = RNG.normal(size=(N, K)) @ LOADINGS.T + 0.4 * RNG.normal(size=(N, D)) + np.arange(D)
SEEN = RNG.random((N, D)) < 0.8
SEEN[3], SEEN[:, 4] = False, False
ROW, COLUMN = np.nonzero(SEEN)
QUICK = {"progressbar": False, "random_seed": 0}


def z(shape=(N, K), name="z"):
    return pm.Normal(name, shape=shape)


def w(shape=(D, K), name="w"):
    return pm.Normal(name, shape=shape)


def mu(shape=D):
    return pm.Normal("mu", 1, 5, shape=shape)


def sd(shape=None):
    return pm.HalfNormal("sigma", 1, shape=shape)


def table(mean, sigma=None, x=X, name="x"):
    return pm.Normal(name, mean, sd() if sigma is None else sigma, observed=x)


def sliced_views():
    scores, sigma = z((N, 3)), sd(2)
    table(scores @ w((4, 3)).T + mu(4), sigma[0], X[:, :4])
    table(scores[:, :1] @ w((1, 2), "v") + pm.Flat("nu", shape=2), sigma[1], X[:, 4:], "y")


def named_dims():
    pm.modelcontext(None).add_coords({"n": range(N), "d": range(D), "k": range(K)})
    mean = pmd.Normal("z", dims=("k", "n")).dot(pmd.Normal("w", dims=("d", "k")), dim="k")
    pmd.Normal(
        "x", mean, pmd.HalfNormal("sigma", 1, dims="d"), observed=pmd.as_xtensor(X, dims=("n", "d"))
    )


SPELLINGS = {
    "transposed": lambda: table(w() @ z((K, N)) + mu()[:, None], x=X.T),
    "dot": lambda: table(mu() + pm.math.dot(z(), w((K, D))), 0.5),
    "einsum": lambda: table(pt.einsum("nk,dk->nd", z(), w())),
    "broadcast and sum": lambda: table((z()[:, None] * w()).sum(-1) + mu()),
    "one component": lambda: table(pt.outer(z(N), w(D)) - 2),
    "long": lambda: table((z()[ROW] * w()[COLUMN]).sum(1) + mu()[COLUMN], sd(D)[COLUMN], X[SEEN]),
    "long, picked from the table": lambda: table((z() @ w().T + mu())[ROW, COLUMN], x=X[SEEN]),
    "repeated cells": lambda: table(
        (z() @ w().T)[np.tile(ROW, 2), np.tile(COLUMN, 2)], x=np.append(X[SEEN], X[SEEN] + 1)
    ),
    "gaps": lambda: table(z() @ w().T + mu(), sd(D), np.where(SEEN, X, np.nan)),
    "sliced views": sliced_views,
    "a view of one column": lambda: [
        table((s := z()) @ w().T),
        table(s @ w(K, "v") + mu(()), 1, X[:, 0] + 1, "y"),
    ],
    "joined views": lambda: table(
        pt.concatenate([(s := z()) @ w((K, 4)), s[:, :1] @ w((1, 2), "v")], axis=1)
    ),
    "two samples": lambda: [
        table(z((15, K)) @ (v := w((K, D))), 1, X[:15]),
        table(z((25, K), "t") @ v, 1, X[15:], "y"),
    ],
    "zero blocks": lambda: table(z() @ (w() * np.tri(D, K)).T),
    "fixed loadings": lambda: table(z() @ pt.concatenate([np.eye(K), w((D - K, K))]).T + mu()),
    "row effects": lambda: table(z() @ w().T + z(N, "b")[:, None] + mu()),
    "covariates": lambda: table(z() @ w().T + X[:, :2] ** 2 @ w((2, D), "b")),
    "relevance": lambda: table(
        z() @ pm.Normal("w", tau=pm.Gamma("a", 1, 1, shape=K), shape=(D, K)).T
    ),
    "relevance, not centred": lambda: table(z() @ (w() * pm.HalfCauchy("a", 1, shape=K)).T + mu()),
    "scaled scores": lambda: table(
        pm.Normal("z", 0, pm.Exponential("a", 1, shape=K), shape=(N, K)) @ w().T
    ),
    "log noise": lambda: table(z() @ w().T, pt.exp(pm.Normal("log_sigma", -1, 1, shape=D))),
    "bounded noise": lambda: table(z() @ w().T, pm.Uniform("sigma", 2, 3)),
    "noise variance": lambda: table(
        z() @ w().T, pt.sqrt(pm.InverseGamma("variance", 2, 1, shape=D))
    ),
    "multivariate": lambda: pm.MvNormal(
        "x",
        pm.MvNormal("z", np.zeros(K), np.eye(K), shape=(N, K)) @ w().T,
        sd() ** 2 * np.eye(D),
        observed=X,
    ),
    "wide": lambda: table(z((D, K)) @ w((K, N)) + pm.Normal("mu", shape=N), x=X.T),
    "offset": lambda: table(z() @ w().T + pm.Normal("mu", 1e9, 5, shape=D), x=X + 1e9),
    "named dims": named_dims,
    "beside a conjugate part": lambda: [
        table(z() @ w().T),
        pm.Binomial("k", 9, pm.Beta("p", 1, 1), observed=2),
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    with pm.Model() as model:
        SPELLINGS[name]()
        draws = conjmc.sample(10, tune=10, chains=2, route="gibbs", **QUICK)["posterior"]
    shapes = model.eval_rv_shapes() if name != "named dims" else {"z": (K, N)}
    for variable in (rv.name for rv in model.free_RVs):
        assert np.isfinite(draws[variable]).all()
        assert draws[variable].shape[2:] == tuple(shapes.get(variable, draws[variable].shape[2:]))
        assert (draws[variable].std(["chain", "draw"]) > 0).all()


def beside_a_table(mean, rows):
    table((s := z()) @ w().T + mu())
    table(mean(s, pm.Normal("nu", 1, 5), rows), 1, X[rows, 0], "y")


def before_a_wide_transposed_table(rows):
    table(w(K, "v") @ (s := z((K, N)))[:, rows] + pm.Flat("nu"), 1, X[rows, 0], "y")
    table(w((2 * N, K)) @ s + mu(2 * N)[:, None], x=np.resize(X, (2 * N, N)))


def joined_with_a_column(rows):
    s, seen = z(), np.ones((N, D), dtype=bool)
    seen[:, -1] = np.isin(np.arange(N), rows)
    means = [s @ w((K, D - 1)) + mu(D - 1), s @ w((K, 1), "v") + pm.Normal("nu", 1, 5)]
    table(pt.concatenate(means, axis=1)[seen], x=X[seen])


def imputed_column(rows):
    table((s := z()) @ w().T + mu())
    y = np.where(np.isin(np.arange(N), rows), X[:, 0], np.nan)
    table(s @ w(K, "v") + pm.Normal("nu", 1, 5), 1, y, "y")


def binary_item(rows):
    pm.Bernoulli("x", logit_p=(s := z()) @ w().T + mu(), observed=X > 2)
    pm.Bernoulli("y", logit_p=s[rows] @ w(K, "v") + pm.Normal("nu", 1), observed=X[rows, 0] > 0)


LISTED_COLUMNS = {
    "offset": lambda rows: beside_a_table(lambda s, nu, i: s[i] @ w(K, "v") + nu, rows),
    "covariate": lambda rows: beside_a_table(
        lambda s, nu, i: (s[:, 0] * w((), "v") + nu * X[:, 1])[i], rows
    ),
    "private scores, loading first": lambda rows: beside_a_table(
        lambda s, nu, i: (s @ w(K, "v") + nu * z(N, "t"))[i], rows
    ),
    "first, wide and transposed": before_a_wide_transposed_table,
    "joined": joined_with_a_column,
    "imputed": imputed_column,
    "binary": binary_item,
}


def sample_listed(name, rows):
    with pm.Model() as model:
        LISTED_COLUMNS[name](np.array(rows))
        return model, conjmc.sample(200, tune=50, route="gibbs", **QUICK)


@pytest.mark.parametrize("rows", [[7], [7, 7], [2, 7, 30]], ids=["one", "repeated", "several"])
@pytest.mark.parametrize("name", LISTED_COLUMNS)
def test_a_column_seen_in_some_rows(name, rows):
    assert stein_error(*sample_listed(name, rows)) < MAX_ERROR


def test_steins_identities_see_a_misplaced_cell_and_a_small_bias():
    (model, tree), (_, misplaced) = (sample_listed("joined", [row]) for row in (7, 8))
    assert stein_error(model, misplaced) > MAX_ERROR
    tree["posterior"]["sigma"].values[:] *= 1.03
    assert stein_error(model, tree) > MAX_ERROR


@pytest.mark.parametrize("y_rows", [[0], [3], [0, 2, 3, 5, 6]], ids=["alone", "one", "several"])
def test_columns_with_gaps_match_integration(y_rows):
    """With the scores integrated out, x is normal and so is y given x. Row 0 has no x."""
    x, y = X[:8, 0], X[y_rows, 1]
    with pm.Model():
        scores = z(8)
        table((scores * pm.Normal("w", 0.5, 1, shape=1))[1:], 0.7, x[1:])
        table((scores * w(1, "v") + pm.Normal("nu", 1, 1))[y_rows], 0.7, y, "y")
        tree = conjmc.sample(1600, route="gibbs", **QUICK)

    def log_density(a, b, offset):
        logp = stats.norm.logpdf(a, 0.5) + stats.norm.logpdf(b) + stats.norm.logpdf(offset, 1)
        variance = a**2 + 0.49
        logp += sum(stats.norm.logpdf(value, 0, np.sqrt(variance)) for value in x[1:])
        for row, value in zip(y_rows, y, strict=True):
            slope = a * b / variance * (row > 0)
            scale = np.sqrt(b**2 + 0.49 - slope * a * b)
            logp += stats.norm.logpdf(value, offset + slope * x[row], scale)
        return logp

    def moments(a, b, offset):
        return np.stack([a, a**2, a * b, b**2, offset, offset**2], axis=-1)

    axes = [midpoints(-5, 6, 44)] * 3
    _, shares = grid_posterior(log_density, *axes)
    expected = np.tensordot(shares, moments(*np.meshgrid(*axes, indexing="ij")), 3)
    draws = moments(*(flat_draws(tree, name).ravel() for name in ("w", "v", "nu")))
    assert_mean(draws.reshape(64, -1, 6).mean(1), expected, errors=4)  # batches of a chain


NEAR_MISSES = {
    "link": lambda: table(pt.tanh(z() @ w().T)),
    "heavy tails": lambda: pm.StudentT("x", nu=4, mu=z() @ w().T, observed=X),
    "symmetric": lambda: table((s := z((D, K))) @ s.T, x=X[:D]),
    "three ways": lambda: table((z() * w(K, "v")) @ w().T),
    "noise by cell": lambda: table(z() @ w().T, 1 + np.abs(X)),
    "scores with means": lambda: table(pm.Normal("z", X[:, :K]) @ pm.Normal("w", LOADINGS).T),
    "smooth scores": lambda: table(pt.cumsum(z(), axis=0) @ w().T),
    "multiplied by zero": lambda: table(0 * (z() @ w().T)),
    "weighted cells": lambda: table(z() @ w().T * np.abs(X)),
    "positive loadings": lambda: table(
        z() @ pm.HalfNormal("w", shape=(D, K)).T + z(N, "b")[:, None] * w(D, "v") ** 2
    ),
    "potential": lambda: [table(z() @ (v := w()).T), pm.Potential("pull", -pt.abs(v).sum())],
    "ordered": lambda: table(
        z() @ pm.Normal("w", shape=(D, K), transform=pm.distributions.transforms.ordered).T
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    with pm.Model():
        NEAR_MISSES[name]()
        explanation = conjmc.explain()
    assert explanation.route != "gibbs"
    assert Kind.GUARD not in {refusal.kind for refusal in explanation.refusals}


@pytest.mark.parametrize("block", ["scores", "loadings", "squares"])
def test_the_guard_catches_a_faulty_conditional(block, monkeypatch):
    right = getattr(Conditionals, block)
    monkeypatch.setattr(Conditionals, block, lambda *arguments: 1.01 * right(*arguments))
    with pm.Model():
        table(z() @ w().T, pm.Gamma("tau", 1, 1) ** -0.5)
        with pytest.raises(conjmc.NotConjugateError, match="differs from PyMC's log density"):
            conjmc.sample(route="gibbs")


def test_bad_input_is_named():
    with pm.Model():
        table(z() @ w().T, x=np.where(SEEN, X, np.inf))
        with pytest.raises(ValueError, match=r"`x`.*finite"):
            conjmc.sample()


def test_validate_compares_what_rotation_leaves_alone():
    seen = SEEN | (np.arange(D) == 4)
    with pm.Model():
        loadings = w() * pm.LogNormal("relevance", 0, 0.3, shape=K)
        pm.Deterministic("first", loadings[:, 0])
        mean = pm.Deterministic("mean", z()[:, None] * loadings).sum(-1) + mu()
        pm.Deterministic("fitted", mean[:2])
        table(mean[seen], pm.LogNormal("sigma", -1, 0.3, shape=D)[np.nonzero(seen)[1]], X[seen])
        report = conjmc.validate(target_accept=0.95, **QUICK)
        assert report.verdict == "agrees", report
        compared = {label.split("[")[0] for label in report.table.index}
        assert compared == {
            "mu",
            "sigma",
            "fitted",
            "implied_common_variance",
            "implied_covariance",
        }
        report.idata["posterior"]["w"].values[:, :, 0] *= 1.1
        assert (
            conjmc.validate(idata=report.idata, target_accept=0.95, **QUICK).verdict == "disagrees"
        )


def test_simulated_parameters_are_recovered(caplog):
    rng, sigma = np.random.default_rng(1), np.linspace(0.3, 0.8, D)
    x = (
        rng.normal(size=(20_000, K)) @ LOADINGS.T
        + sigma * rng.normal(size=(20_000, D))
        + np.arange(D)
    )
    with pm.Model(), caplog.at_level(logging.WARNING, "conjmc"):
        table(z((len(x), K)) @ w().T + mu(), sd(D), x)
        tree = conjmc.sample(var_names=["w", "mu", "sigma"], **QUICK)
    assert not caplog.records
    loadings = flat_draws(tree, "w")
    pairs = [
        (loadings @ loadings.mT, LOADINGS @ LOADINGS.T),
        (flat_draws(tree, "sigma"), sigma),
        (flat_draws(tree, "mu"), np.arange(D)),
    ]
    for draws, truth in pairs:
        assert np.all(np.abs(draws.mean(0) - truth) < 4 * draws.std(0))
        assert draws.std(0).max() < 0.1
    assert_mean(loadings, 0)  # no orientation is preferred


def test_scores_and_gaps_are_drawn_with_their_loadings():
    with pm.Model():
        table(z() @ w().T + mu(), 0.4, np.where(SEEN, X, np.nan))
        tree, again = (conjmc.sample(500, **QUICK) for _ in range(2))
    xr.testing.assert_equal(tree["posterior"].dataset, again["posterior"].dataset)
    scores, loadings, offsets = (flat_draws(tree, name) for name in ("z", "w", "mu"))
    fitted = scores @ loadings.mT + offsets[:, None]
    assert_allclose((fitted - X)[:, SEEN].std(), 0.4, rtol=0.1)
    assert_allclose((fitted - flat_draws(tree, "x"))[:, ~SEEN].std(), 0.4, rtol=0.02)
    assert_allclose(
        [scores[:, 3].std(), loadings[:, 4].std(), offsets[:, 4].std() / 5], 1, rtol=0.06
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("anchor", ["prior mean", "fixed loading"])
def test_loadings_face_their_anchor(anchor, sign):
    rng, truth = np.random.default_rng(0), sign * np.linspace(1, 1.5, D)
    x = np.outer(rng.normal(size=200), truth) + 0.3 * rng.normal(size=(200, D))
    with pm.Model():
        if anchor == "prior mean":
            loadings = pm.Normal("w", sign, 1, shape=D)
        else:
            loadings = pt.concatenate([truth[:1], w(D - 1)])
        table(pt.outer(z(200), loadings) + mu(), x=x)
        found = flat_draws(conjmc.sample(100, route="gibbs", **QUICK), "w").mean(0)
    assert_allclose(found, truth[-len(found) :], rtol=0.15)


def test_mirror_images_get_their_share():
    """The likelihood is the same at w and -w, so their odds are the prior's."""
    with pm.Model():
        table(pt.outer(z(N), pm.Normal("w", 0.2, 1, shape=D)), x=X - X.mean(0))
        total = flat_draws(conjmc.sample(500, route="gibbs", **QUICK), "w").sum(1)
    assert_allclose(np.mean(total > 0), np.mean(1 / (1 + np.exp(-0.4 * abs(total)))), atol=0.04)


def test_a_mirror_that_is_not_an_axis_is_found():
    """Swapping the components changes nothing, and no rotation or change of one sign does it."""
    with pm.Model():
        table(z() @ pm.Normal("w", 3, 0.5, shape=(D, K)).T + mu(), 0.1)
        loadings = conjmc.sample(200, route="gibbs", **QUICK)["posterior"]["w"].to_numpy()
    turning = np.linalg.det(loadings.mT @ LOADINGS)
    assert_allclose(np.mean(turning > 0, axis=1), 0.5, atol=0.15)


def with_scales_on_both_sides():
    """Only the product of the two scales is held by the data, or seen in the covariances."""
    x = np.tile(X - X.mean(0), (5, 5)) + np.random.default_rng(0).normal(size=(5 * N, 5 * D))
    with pm.Model():
        scores = pm.Normal("z", 0, pm.HalfNormal("a"), shape=(5 * N, K))
        table(scores @ pm.Normal("w", 0, pm.HalfNormal("b"), shape=(K, 5 * D)), x=x)
        return conjmc.sample(500, var_names=["a", "b"], **QUICK)


def test_scales_on_both_sides_share_their_product_as_their_priors_say():
    """Given the product p, the log ratio t has the density exp(-p cosh t)."""
    a, b = (flat_draws(tree, name) for tree in [with_scales_on_both_sides()] for name in "ab")
    products, logs = a * b, np.log(a / b)
    assert_allclose(logs.mean(), 0, atol=0.12)
    expected = special.k1(products) / special.k0(products)
    assert_allclose(np.cosh(logs).mean(), expected.mean(), rtol=0.1)


def test_scales_that_stick_warn(caplog, monkeypatch):
    monkeypatch.setattr(expansion._Ties, "of", lambda *_: None)
    with_scales_on_both_sides()
    assert re.search("prior scale `[ab]` has .* Predictions are not affected", caplog.text)


def test_scores_too_large_for_memory_are_named_before_sampling():
    with pm.Model():
        table(z((100_000, K)) @ w().T, x=np.tile(X, (2500, 1)))
        with pytest.raises(ValueError, match=r"`z`.*var_names"):
            conjmc.sample(5_000_000, **QUICK)


def test_chains_that_are_too_short_warn(caplog):
    with pm.Model():
        table(z() @ w().T + mu())
        tree = conjmc.sample(100, tune=0, chains=2, **QUICK)
    assert "sweeps" in tree["sample_stats"]
    assert any("effective sample size" in record.message for record in caplog.records)


def test_a_lone_column_does_not_start_without_noise():
    """Beside nearly collinear columns, it could take a component for itself and keep it."""
    rng = np.random.default_rng(1)
    scores = rng.normal(size=(150, 4))
    x = (scores * [1, 0.1, 0.01, 0.003]) @ rng.normal(size=(4, 30))
    x += rng.normal(0, 3e-4, x.shape)
    y = scores.sum(1) + rng.normal(0, 0.5, 150)
    with pm.Model():
        scores = z((150, 4))
        pm.Normal("x", scores @ z((4, 30), "w"), pm.HalfNormal("sigma_x"), observed=x)
        pm.Normal("y", scores @ z(4, "v"), pm.HalfNormal("sigma_y"), observed=y)
        idata = conjmc.sample(100, tune=50, route="gibbs", var_names=["sigma_y"], **QUICK)
    assert_allclose(idata.posterior["sigma_y"].mean("draw"), 0.5, rtol=0.2)


def test_branched_chains_agree_with_plain_ones():
    with pm.Model():
        w = z((D, K), "w")
        pm.Deterministic("covariance", w @ w.T)
        pm.Normal("x", z() @ w.T + z(D, "mu"), pm.HalfNormal("sigma"), observed=X)
        options = {"var_names": ["covariance", "sigma"], **QUICK}
        branched = conjmc.sample(1501, tune=400, **options).posterior
        plain = conjmc.sample(1501, tune=199, **options).posterior
    assert branched["sigma"].shape == (4, 1501)
    assert len(np.unique(branched["covariance"][..., 0, 0])) == 4 * 1501
    for name in options["var_names"]:
        gap = branched[name].mean(("chain", "draw")) - plain[name].mean(("chain", "draw"))
        assert np.all(np.abs(gap) < 0.2 * plain[name].std(("chain", "draw")))
