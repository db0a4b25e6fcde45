"""Crossed effects, drawn factor by factor."""

import dataclasses
import re

import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from scipy import stats

import conjmc
from conjmc import limits
from conjmc.gaussian.factor_block import FactorBlock
from tests.routes.crossed import designs
from tests.routes.crossed.designs import A, B, intercepts, simulate


@pytest.fixture
def lowered(monkeypatch):
    """The cost rule, such that a dozen levels make a large factor."""
    monkeypatch.setattr(limits, "MIN_CROSSED_CORE", 1)
    monkeypatch.setattr(limits, "SMALL_BORDER", 8)
    monkeypatch.setattr("conjmc.routes.crossed.model.dense_work", lambda _: np.inf)


def sample(model, draws=1000, **settings):
    settings = {"random_seed": 1, "progressbar": False, "route": "gibbs"} | settings
    return {k: x.values for k, x in conjmc.sample(draws, model=model, **settings).posterior.items()}


def assert_moments(columns, expected):
    """To within Monte Carlo error, which must be small."""
    series = np.moveaxis(np.dstack(columns), -1, 0)
    for values, truth in zip((series, series**2), expected, strict=True):
        ess = array_stats.ess(values, method="mean")
        assert ess.min() > values[0].size / 5
        errors = (values.mean((1, 2)) - truth) / values.std((1, 2)) * np.sqrt(ess)
        assert np.abs(errors).max() < 4.5


def assert_handed_over(model, cause):
    explanation = conjmc.explain(model)
    assert explanation.route in ("quadrature", "collapsed")
    assert re.search(cause, explanation.refusals[0].reason)


def of_intercepts(x, scale=lambda values: values):
    scales = [scale(x["sd_a"]), scale(x["sd_b"]), x["sigma"]]
    return [*scales, x["mu"], x["beta"], x["a"] - x["mu"][..., None], x["b"]]


@pytest.mark.parametrize(
    ("spelling", "settings"),
    [
        ("non-centred", {}),
        ("centred", {}),
        ("centred", {"sd_a": 0}),
        ("non-centred", {"sd_a": 0, "design": "balanced"}),
        ("centred", {"design": "nested"}),
        ("non-centred", {"design": "halves"}),
    ],
)
def test_intercepts_match_dense_algebra(lowered, spelling, settings):
    data = simulate(**settings)
    draws = sample(intercepts(data, spelling))
    assert_moments(of_intercepts(draws), designs.intercepts_posterior(data))


def test_a_normal_log_scale_joins_the_remainder(lowered):
    data = simulate()
    model = intercepts(data, scale=lambda name: pm.math.exp(pm.Normal(name, -0.5, 0.5)))
    expected = designs.intercepts_posterior(data, stats.lognorm(0.5, scale=np.exp(-0.5)).logpdf)
    assert_moments(of_intercepts(sample(model), np.exp), expected)


@pytest.mark.parametrize("spelling", ["centred", "non-centred"])
def test_correlated_slopes_match_dense_algebra(lowered, spelling):
    data = simulate(slopes=0.5)
    x = sample(designs.slopes(data, spelling))
    varying = (x["a"] - x["fixed"][:, :, None]).reshape(4, -1, 2 * A)
    assert_moments([x["scales"], x["fixed"], varying, x["b"]], designs.slopes_posterior(data))


@pytest.mark.parametrize("border", [0, 8])
def test_three_factors_with_and_without_a_border(lowered, monkeypatch, border):
    monkeypatch.setattr(limits, "SMALL_BORDER", border)
    data, c = simulate(), np.arange(designs.ROWS) % 9
    columns = [np.eye(A)[data.a], np.eye(B)[data.b], np.eye(9)[c]]
    with pm.Model() as model:
        sd = pm.HalfNormal("sd")
        mean = pm.Normal("a", 0, 0.8, shape=A)[data.a] + pm.Normal("b", 0, 0.7, shape=B)[data.b]
        mean += pm.Normal("c", 0, sd, shape=9)[c]
        if border:
            mean += pm.Normal("beta") * data.x
            columns.append(data.x)
        pm.Normal("y", mean + 2, 1, observed=data.y)
    scales, logp = designs.grid(designs.log_axis(1e-3, 4, 60))
    sds = np.tile(np.repeat([0.8, 0.7, 0, 1], [A, B, 9, bool(border)]), (60, 1))
    sds[:, A + B : A + B + 9] = scales
    logp += stats.halfnorm.logpdf(scales[:, 0])
    roots, design = sds[..., None] * np.eye(sds.shape[1]), np.column_stack(columns)
    expected = designs.moments(design, data.y - 2, roots, np.ones(60), scales, logp)
    x = sample(model)
    assert_moments([x[name] for name in ("sd", "a", "b", "c", "beta") if name in x], expected)


def test_a_disconnected_design_is_left_to_the_next_route(lowered):
    model = intercepts(simulate(noise=0.02, design="halves"))
    assert_handed_over(model, "sweeps for an effective draw")


@pytest.mark.parametrize("border", [8, 25])
def test_factors_that_are_rivals_for_an_offset_are_left_to_the_next_route(
    lowered, monkeypatch, border
):
    """The intercept's prior is far from the data. With the wider border, the rivals are in it."""
    monkeypatch.setattr(limits, "SMALL_BORDER", border)
    data, rng = simulate(), np.random.default_rng(0)
    with pm.Model() as model:
        mean = pm.Normal("mu")
        for name, size in {"a": 11, "b": 11, "c": 30, "d": 30}.items():
            effects = pm.Normal(name, 0, pm.HalfCauchy(f"sd_{name}", 1), shape=size)
            mean += effects[rng.integers(size, size=designs.ROWS)]
        pm.Normal("y", mean, 1, observed=data.y + 1000)
    assert_handed_over(model, "several modes|sweeps for an effective draw|stuck")


@pytest.mark.parametrize("seed", range(3))
def test_a_bent_ridge_of_scales_is_covered_or_left_to_the_next_route(lowered, monkeypatch, seed):
    """With one row for each level of `a`, the data tells only the sum of two variances."""
    monkeypatch.setattr(limits, "MAX_CROSSED_SWEEPS", 200)
    monkeypatch.setattr("conjmc.routes.crossed.warm_up._TIMES_WATCHED", 0)
    rng = np.random.default_rng(0)
    b = rng.integers(20, size=1500)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, pm.HalfNormal("sd"), shape=len(b))
        mean += pm.Normal("b", 0, 0.1, shape=20)[b]
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rng.normal(size=len(b)))
    idata = conjmc.sample(model=model, var_names=["sd", "sigma"], random_seed=seed, quiet=True)
    # The priors are round, so the angle is uniform.
    angle = np.arctan2(idata.posterior["sd"].values, idata.posterior["sigma"].values)
    counts = np.histogram(angle, 10, (0, np.pi / 2))[0]
    np.testing.assert_allclose(counts / angle.size, 0.1, atol=0.03)


def test_a_scale_that_the_data_does_not_keep_from_zero_is_improper(lowered):
    model = intercepts(simulate(sd_a=3), scale=lambda name: pm.math.exp(pm.Flat(name)))
    with pytest.raises(ValueError, match="improper"):
        sample(model, route=None)


def test_data_whose_offset_costs_the_digits_is_left_to_the_next_route(lowered):
    data = simulate()
    model = intercepts(dataclasses.replace(data, x=data.x + 1e8, y=data.y + 5e7))
    assert_handed_over(model, "Rounding hides|can be computed")


def test_the_guard_catches_a_wrong_density(lowered, monkeypatch):
    at = FactorBlock.at

    def wrong(*arguments):
        conditional = at(*arguments)
        return dataclasses.replace(conditional, log_integral=conditional.log_integral + 0.01)

    monkeypatch.setattr(FactorBlock, "at", wrong)
    assert_handed_over(intercepts(simulate()), "differs from PyMC's log density")


def test_lp_is_the_joint_density(lowered, monkeypatch):
    monkeypatch.setattr("conjmc.routes.crossed.part._TIME_LEFT", np.inf)
    data = simulate()
    idata = conjmc.sample(5, model=intercepts(data, "centred"), random_seed=0, progressbar=False)
    x = {name: values.values[0] for name, values in idata.posterior.items()}
    mu, beta, sd_a, sd_b, sigma = (x[k][:, None] for k in ("mu", "beta", "sd_a", "sd_b", "sigma"))
    terms = [
        stats.norm.logpdf(data.y, x["a"][:, data.a] + x["b"][:, data.b] + beta * data.x, sigma),
        stats.norm.logpdf(x["a"], mu, sd_a),
        stats.norm.logpdf(x["b"], 0, sd_b),
        *(stats.norm.logpdf(values, 0, 3) for values in (mu, beta)),
        *(stats.halfnorm.logpdf(sd) + np.log(sd) for sd in (sd_a, sd_b, sigma)),
    ]
    np.testing.assert_allclose(idata.sample_stats["lp"][0], np.hstack(terms).sum(1))


def test_only_draws_take_the_route(lowered):
    model = intercepts(simulate())
    explanation = conjmc.explain(model)
    assert explanation.route == "gibbs"
    assert "integrated out" in str(explanation)
    assert conjmc.log_evidence(model) == pytest.approx(conjmc.posterior(model).log_evidence)
    assert sample(model, 50, route="collapsed")["a"].shape == (4, 50, A)


@pytest.mark.parametrize("chains", [1, 5])
def test_a_seed_gives_the_same_draws_and_each_chain_its_own(lowered, chains):
    model = intercepts(simulate())
    first, second = (sample(model, 101, chains=chains)["b"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert first.shape == (chains, 101, B)
    assert len(np.unique(first)) == first.size


def test_the_cost_rule_takes_only_large_crossed_factors():
    rng = np.random.default_rng(0)
    a, y = rng.integers(800, size=4000), rng.normal(size=4000)

    def route(b):
        with pm.Model():
            mean = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("sd"), shape=800)[a]
            mean += pm.Normal("b", 0, 0.5, shape=int(b.max()) + 1)[b]
            pm.Normal("y", mean, 1, observed=y)
            return conjmc.explain().route

    assert route(rng.integers(500, size=4000)) == "gibbs"
    assert route(rng.integers(40, size=4000)) in ("quadrature", "collapsed")
    assert route(a // 2) in ("quadrature", "collapsed")
