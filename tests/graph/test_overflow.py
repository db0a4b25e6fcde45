"""Expressions are evaluated as in PyMC, and an overflow is not read as zero density."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytensor.tensor import exp, log, log1p, sigmoid
from scipy import special, stats

import conjmc
from conjmc.eliminate import guard
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.marginal import Marginal
from conjmc.errors import Refused
from conjmc.graph.density.coordinates import Coordinates
from conjmc.graph.evaluate import regions, stable
from conjmc.graph.evaluate.batched import Batch, batch_evaluator
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.evaluate.program import Program
from conjmc.graph.evaluate.recording import Recording
from conjmc.graph.read.pymc_model import read_model
from tests.oracles import assert_mean, flat_draws
from tests.route_models import QUIET

X = np.array([-800, -40, 1e-18, 0.7, 40, 800])
WEIGHTS = np.linspace(1, 2, 6)


def softplus(x):
    return np.logaddexp(0, x)


SPELLINGS = {
    "log1p(exp)": (lambda x: log1p(exp(x)), softplus),
    "log(1 + exp)": (lambda x: log(1 + exp(x)), softplus),
    "with an array of ones": (lambda x: log(np.ones(6) + exp(x)), softplus),
    "exp / (1 + exp)": (lambda x: exp(x) / (1 + exp(x)), special.expit),
    "written twice": (
        lambda x: exp(WEIGHTS * x) / (1 + exp(WEIGHTS * x)),
        lambda x: special.expit(WEIGHTS * x),
    ),
    "two that differ": (
        lambda x: exp(np.full(6, 0.01) * x) / (1 + exp(np.full(6, 0.02) * x)),
        lambda x: np.exp(0.01 * x) / (1 + np.exp(0.02 * x)),
    ),
    "log(1 - p)": (lambda x: log(1 - 1 / (1 + exp(-x))), lambda x: -softplus(x)),
    "1 - sigmoid": (lambda x: 1 - sigmoid(x), lambda x: special.expit(-x)),
    "log odds": (lambda x: log(sigmoid(x) / (1 - sigmoid(x))), lambda x: x),
    "logsumexp": (lambda x: log(exp(x).sum()), special.logsumexp),
    "of a slice": (lambda x: log(exp(x)[1:].sum()), lambda x: special.logsumexp(x[1:])),
    "of rows": (
        lambda x: log(exp(x).reshape((2, 3)).sum(1)),
        lambda x: special.logsumexp(x.reshape(2, 3), 1),
    ),
    "of a Python sum": (lambda x: log(sum(exp(x[i]) for i in range(6))), special.logsumexp),
    "softmax": (lambda x: exp(x) / exp(x).sum(), special.softmax),
    "log softmax": (
        lambda x: log((exp(x) / exp(x).sum())[None][0, [0, 5]]),
        lambda x: special.log_softmax(x)[[0, 5]],
    ),
    "log(1 - exp)": (
        lambda x: log(1 - exp(-abs(x) * 1e-20)),
        lambda x: np.log(np.abs(x) * 1e-20),
    ),
    "logaddexp": (lambda x: log(exp(x) + exp(2 * x)), lambda x: np.logaddexp(x, 2 * x)),
    "logdiffexp": (lambda x: log(exp(x + 1) - exp(x)), lambda x: x + np.log(np.e - 1)),
    "log(exp)": (lambda x: log(exp(x)), lambda x: x),
    "exp / exp": (lambda x: exp(x) / exp(x + 1), lambda x: np.full(6, 1 / np.e)),
    "exp - 1": (lambda x: exp(x / 10) - 1, lambda x: np.expm1(x / 10)),
    "log(1 + x)": (lambda x: log(1 + x * x), lambda x: np.log1p(x * x)),
    "log(1 - erf)": (
        lambda x: log(1 - pt.erf(x + 1)),
        lambda x: special.log_ndtr(-(x + 1) * np.sqrt(2)) + np.log(2),
    ),
    "log Bessel": (
        lambda x: log(pt.iv(2.0, x)),
        lambda x: np.log(special.ive(2, x)) + np.abs(x),
    ),
    "log product": (lambda x: log(pt.prod(sigmoid(x))), lambda x: special.log_expit(x).sum()),
    "log determinant": (
        lambda x: log(pt.linalg.det(pt.diag(abs(x) + 1) * 1e100)),
        lambda x: np.sum(np.log1p(np.abs(x)) + np.log(1e100)),
    ),
    "an inverse": (lambda x: pt.arctanh(pt.tanh(x)), lambda x: x),
    "inside an op": (
        lambda x: pytensor.OpFromGraph([z := x.type()], [log1p(exp(z))])(x),
        softplus,
    ),
    "one within another": (
        lambda x: log1p(exp(log1p(exp(x)))),
        lambda x: softplus(softplus(x)),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_evaluator_stabilises(name):
    spelling, right = SPELLINGS[name]
    output = spelling(x := pt.vector())
    points = np.stack([X, -X])
    with np.errstate(all="ignore"):
        found = [
            [evaluator({x: point})([output])[0] for point in points],
            [Recording([x], [output], {}, {}).replay([point])[0] for point in points],
            batch_evaluator({x: Batch(points)}, 2)([output])[0].values,
            Program({x: np.ones((1, 6))}, [output], {}, {})([points], 2)[0],
        ]
    atol = 1e-15 if name == "of rows" else 0  # PyTensor's logsumexp is exact only to that
    for values in found:
        assert_allclose(values, [right(point) for point in points], rtol=1e-9, atol=atol)


# Each maps positive numbers to positive numbers, in PyTensor or NumPy.
STEPS = [
    lambda m, a, b: m.exp(-a),
    lambda m, a, b: m.exp(a / (1 + a)),
    lambda m, a, b: m.log(1 + a),
    lambda m, a, b: 1 + a,
    lambda m, a, b: 1 - m.exp(-a - 0.5),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b,
    lambda m, a, b: a / b,
    lambda m, a, b: a**-1,
    lambda m, a, b: m.sqrt(a) * np.array([1, 2, 3]),
    lambda m, a, b: a / a.sum(),
    lambda m, a, b: a[[2, 0, 0]],
    lambda m, a, b: a[0] + b,
]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=3, max_size=8))
def test_rewriting_keeps_the_value_of_any_expression(steps):
    x, point = pt.vector(), np.array([0.3, -0.2, 0.9])
    symbols, values = [exp(x), exp(-x)], [np.exp(point), np.exp(-point)]
    for step, other in steps:
        for module, made in ((pt, symbols), (np, values)):
            made.append(step(module, made[-1], made[other % len(made)]))
    assert_allclose(evaluator({x: point})(symbols), values, rtol=1e-9, atol=1e-12)


def test_a_structure_is_rewritten_once_and_only_if_it_has_a_region():
    x, info = pt.vector(), stable._rewritten_region.cache_info
    before = info().misses
    evaluator({x: X / 100})([(x - 3) / exp(x), log(x**2 + 3), exp(x) * 2 + x])
    assert info().misses == before
    evaluator({x: X / 100})([log(exp(x[i:]).sum() * 1.2345) for i in range(5)])
    assert info().misses == before + 1


@np.errstate(all="ignore")
def marginal_of(model, name="a"):
    graph = read_model(model)
    coordinates = Coordinates(graph, [name], {name: ()})
    integrated = {variable.name for variable in graph.free} - {name}
    elimination = Elimination(graph, integrated, coordinates.values(coordinates.any_point))
    return Marginal(graph, coordinates, elimination)


def log_density(likelihood, points):
    with pm.Model() as model:
        likelihood(pm.Flat("a"))
    return marginal_of(model).log_density(np.array(points, dtype=float)[:, None])


def normal(mu, sigma):
    pm.Normal("y", mu, sigma, observed=2.0)


def potential(value):
    pm.Potential("term", value)


GIVEN = {
    "a scale": (
        lambda a: normal(pm.Normal("b"), exp(a) / (1 + exp(a))),
        lambda a: stats.norm(0, np.hypot(1, special.expit(a))).logpdf(2),
    ),
    "a coefficient": (
        lambda a: normal(pm.Normal("b") * exp(a) / (1 + exp(a)), 1),
        lambda a: stats.norm(0, np.hypot(1, special.expit(a))).logpdf(2),
    ),
    "an exposure": (
        lambda a: pm.Poisson("y", pm.Gamma("b", 2, 1) * log(1 + exp(a)), observed=3),
        lambda a: stats.nbinom(2, 1 / (1 + softplus(a))).logpmf(3),
    ),
    "a parameter and its density": (
        lambda a: pm.Bernoulli("y", pm.Deterministic("p", exp(a) / (1 + exp(a))), observed=0),
        lambda a: special.log_expit(-a),
    ),
    "a Potential": (
        lambda a: potential(a - log(exp(a * WEIGHTS).sum())),
        lambda a: a - special.logsumexp(a[:, None] * WEIGHTS, 1),
    ),
}


@pytest.mark.parametrize("name", GIVEN)
def test_the_remainder_has_no_wall(name):
    likelihood, right = GIVEN[name]
    points = np.array([-3, 1, 50, 800, 5000.0])
    assert_allclose(log_density(likelihood, points), right(points), rtol=1e-9)


def test_a_probability_that_rounds_to_one_keeps_its_density():
    with pm.Model() as model:
        pm.Beta("a", 0.03, 0.02)
    z = np.array([-60, 0.5, 60])
    right = 0.03 * special.log_expit(z) + 0.02 * special.log_expit(-z) - special.betaln(0.03, 0.02)
    assert_allclose(marginal_of(model).log_density(z[:, None]), right, rtol=1e-6)


UNKNOWN = {
    "a Potential": lambda a: potential(-log(2 + exp(a))),
    "a scale": lambda a: normal(0, log(2 + exp(a))),
    "a given scale": lambda a: normal(pm.Normal("b"), log(2 + exp(a))),
    "the square of a given scale": lambda a: normal(pm.Normal("b"), exp(a / 2)),
    "a parameter that is checked": lambda a: pm.Bernoulli("y", exp(a) / (2 + exp(a)), observed=0),
    "a finite result": lambda a: potential(-100 / log(2 + exp(a))),
    "a comparison": lambda a: potential(pt.switch(log(2 + exp(a)) < 1000, 0, -np.inf)),
    "a special function": lambda a: potential(-log(pt.gamma(a))),
    "inside a scan": lambda a: potential(
        pytensor.map(lambda x: -log(2 + exp(x)), [a * WEIGHTS], return_updates=False)
    ),
    "an underflow": lambda a: potential(log(0.3 * exp(-a) + 0.7 * exp(-a - 1))),
    "a long product": lambda a: potential(log(pt.prod(pt.ones(200) / a))),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_overflow_is_not_zero_density(name):
    in_range, beyond = log_density(UNKNOWN[name], [2, 800])
    assert np.isfinite(in_range)
    assert np.isnan(beyond)


def behind_a_wall(a):
    potential(-log(2 + exp(a)))
    pm.Potential("wall", pt.switch(a < 5, 0, -np.inf))


ZERO = {
    "a Gumbel": lambda a: pm.Gumbel("y", a, 1, observed=[0, 3]),
    "a mean": lambda a: pm.Laplace("y", exp(a), 1, observed=2.0),
    "a wall": behind_a_wall,
    "a negative scale": lambda a: normal(pm.Normal("b") + exp(-a), 5 - a),
}


@pytest.mark.parametrize("name", ZERO)
def test_what_has_no_mass_is_zero_density_despite_overflow(name):
    in_range, beyond = log_density(ZERO[name], [2, 800])
    assert np.isfinite(in_range)
    assert beyond == -np.inf


def test_a_harmless_overflow_changes_nothing():
    found = log_density(lambda a: potential(3 * exp(-exp(a)) - 1), [0, 800])
    assert_allclose(found, [3 / np.e - 1, -1])


def test_a_posterior_on_both_sides_of_the_range():
    y = np.linspace(-1500, 1500, 12)
    with pm.Model() as model:
        sigma = pm.Deterministic("sigma", log(1 + exp(pm.Normal("a", 600, 300))))
        pm.Normal("y", 0, sigma, observed=y)
        pm.Normal("next", sigma, 1)
    grid = np.linspace(100, 3000, 2000)
    weights = special.softmax(
        stats.norm(600, 300).logpdf(grid) + stats.norm(0, grid[:, None]).logpdf(y).sum(1)
    )
    tree = conjmc.sample(model=model, random_seed=0, **QUIET)
    assert tree["posterior"].attrs["conjmc_route"] == "quadrature"
    for name in ("a", "sigma", "next"):
        assert_mean(flat_draws(tree, name), weights @ grid)


def test_mass_beyond_the_range_is_left_to_pymc():
    with pm.Model() as model:
        sigma = log(2 + exp(pm.Normal("a", 600, 300)))
        pm.Normal("y", 0, sigma, observed=np.linspace(-1500, 1500, 12))
    assert conjmc.explain(model).route == "mcmc"


def test_large_data_in_an_exact_model_its_predictive_and_its_update():
    with pm.Model() as model:
        exposure = log(1 + exp(pm.Data("x", [800.0, 900.0])))
        pm.Poisson("y", pm.Gamma("rate", 2, 1) * exposure, observed=[3, 4])
    post = conjmc.posterior(model)
    assert_allclose(post["rate"].mean(), 9 / 1701)
    assert_allclose(post.predictive("y").mean(), np.array([800, 900]) * 9 / 1701)
    later = post.update({"x": [1000.0, 2000.0, 0.0], "y": [5, 6, 0]})
    assert_allclose(later["rate"].mean(), 20 / (4701 + np.log(2)))


@pytest.mark.parametrize("in_data", [False, True])
def test_an_update_that_splits_a_quotient_into_factors(in_data):
    x, y = np.array([800.0, 900, 0, 1000]), np.array([1.2, 0.9, 0.3, 0.8])
    weights = special.expit(x) if in_data else x / 1000
    with pm.Model() as model:
        data = pm.Data("x", x[:2])
        large = data if in_data else pm.Normal("a", 800, 10)
        factor = pm.Normal("b") * (1 if in_data else data / 1000)
        pm.Normal("y", factor * exp(large) / (1 + exp(large)), 1, observed=y[:2])
    later = conjmc.posterior(model).update({"x": x[2:], "y": y[2:]})
    assert_allclose(later["b"].mean(), weights @ y / (1 + weights @ weights), rtol=1e-5)


def test_an_update_through_a_feature_that_overflows_as_written():
    x, y = np.array([1.0, 2, 3, 4]), np.array([1.2, 1.9, 3.3, 3.8])
    with pm.Model() as model:
        a = pm.Normal("a", 800, 100)
        mean = pm.Data("x", x[:2]) * log(1 + exp(a)) / 1000
        pm.Normal("y", mean, 0.2, observed=y[:2])
    precision = 1e-4 + x @ x / 200**2
    right = (800e-4 + 1000 * x @ y / 200**2) / precision
    later = conjmc.posterior(model).update({"x": x[2:], "y": y[2:]})
    assert_allclose(later["a"].mean(), right, rtol=1e-5)


def test_the_guard_takes_an_outlier_whose_probability_rounds_to_one():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", 1, 0.01) * np.array([1, 60]), observed=[1, 0])
    assert conjmc.explain(model).route == "quadrature"


def test_the_guard_does_not_share_a_missed_rewrite(monkeypatch):
    """With no rewrites or overflow checks, the plan and the guard's quick reference give 0."""
    with pm.Model() as model:
        potential(-1000 / log1p(exp(pm.Normal("a", 800, 1))))
    point = np.array([[800.0]])
    guard.check_marginal(marginal_of(model), point)
    monkeypatch.setattr(regions, "_SINKS", set())
    monkeypatch.setattr(Marginal, "_despite_overflow", lambda self, points, found: found)
    with pytest.raises(Refused, match=r"by -1\.25"):
        guard.check_marginal(marginal_of(model), point)


def test_a_power_that_underflows_is_no_wall():
    """The posterior is Beta(951, 2051), and (1 - p) ** 2000 is 0 beyond its lower quartile."""
    with pm.Model():
        p = pm.Beta("p", 1, 1)
        pm.Bernoulli("alive", (1 - p) ** 2000, observed=1)
        pm.Binomial("y", 1000, p, observed=950)
        with pytest.raises(conjmc.NotConjugateError, match="overflow"):
            conjmc.posterior()
