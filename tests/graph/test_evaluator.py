"""Ops whose corners the evaluator must take as PyTensor does."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.scan.utils import until
from scipy import integrate, linalg, stats

import conjmc
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.evaluate.program import Program
from tests.route_models import QUIET


def test_the_last_axis_of_a_scalar_can_be_summed():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a").sum(axis=-1) * pm.Data("x", [1.0]), 1, observed=[2.0])
    post = conjmc.posterior(model)
    assert post.route == "exact"
    assert_allclose(post["a"].mean(), 1)
    assert_allclose(post.update({"x": [1.0, 1.0], "y": [4.0, 6.0]})["a"].mean(), 3)


def test_a_hypergeometric_function_of_nan_does_not_crash():
    a, x = pt.vectors("a", "x")
    values, output = [np.array([1.0, 1e31]), np.array([0.5, np.nan])], pt.hyp2f1(a, 2.0, a, x)
    [found] = evaluator(dict(zip((a, x), values, strict=True)))([output])
    assert_allclose(found, [(1 - 0.5) ** -2, np.nan])


def test_a_car_likelihood():
    line, y = np.eye(4, k=1) + np.eye(4, k=-1), np.array([0.5, 1.0, 0.8, -0.2])
    with pm.Model() as model:
        pm.CAR("y", np.zeros(4), line, pm.Uniform("alpha", 0, 0.9), 2.0, observed=y)

    def density(alpha):
        precision = 2 * (np.diag(line.sum(0)) - alpha * line)
        return stats.multivariate_normal(cov=np.linalg.inv(precision)).pdf(y)

    mean = integrate.quad(lambda x: x * density(x), 0, 0.9)[0] / integrate.quad(density, 0, 0.9)[0]
    assert_allclose(conjmc.posterior(model)["alpha"].mean(), mean, rtol=1e-5)


@pytest.mark.parametrize("lower", [True, False])
def test_cholesky_reads_one_triangle(lower):
    triangle, fixed = (pt.tril if lower else pt.triu), np.array([[2.0, 1], [1, 3]])
    with pm.Model() as model:
        matrix = pm.Wishart("S", 5, np.eye(2))
        pm.MvNormal("y", np.zeros(2), tau=matrix, observed=np.ones((3, 2)))
        junk = 1 - triangle(np.ones((2, 2)))
        for name, x in {"a": triangle(matrix), "b": matrix + junk, "c": triangle(fixed)}.items():
            pm.Deterministic(name, pt.linalg.cholesky(x, lower=lower))
    draws = conjmc.sample(5, chains=1, model=model, random_seed=0, **QUIET)["posterior"]
    right = [linalg.cholesky(x, lower=lower) for x in draws["S"].values[0]]
    assert_allclose(draws["a"][0], right)
    assert_allclose(draws["b"][0], right)
    assert_allclose(draws["c"][0, 0], linalg.cholesky(fixed, lower=lower))


def test_a_scale_matrix_that_is_not_symmetric_is_still_an_error():
    with pm.Model() as model:
        matrix = pm.Wishart("S", 5, np.array([[2.0, 1], [0.5, 3]]))
        pm.MvNormal("y", np.zeros(2), tau=matrix, observed=np.ones((3, 2)))
    with pytest.raises(ValueError, match=r"`S`.*symmetric"):
        conjmc.posterior(model)


def recurrence(u, older, old, total, count, rate):
    return rate * old - 0.5 * older + u, total + old * rate, count + 1, old**2


@pytest.mark.parametrize("varying", ["rate", "start", "drive"])
def test_a_scan_over_many_draws(varying):
    rng, shapes = np.random.default_rng(0), {"rate": (), "start": (2, 3), "drive": (6,)}
    symbols = {name: pt.tensor(shape=shape) for name, shape in shapes.items()}
    fixed = {name: np.asarray(rng.normal(size=shape)) for name, shape in shapes.items()}
    states = [{"initial": symbols["start"], "taps": [-2, -1]}, pt.zeros(3), pt.zeros(()), None]
    outputs = pytensor.scan(
        recurrence, [symbols["drive"]], states, [symbols["rate"]], return_updates=False
    )
    known = {symbols[name]: x for name, x in fixed.items() if name != varying}
    program = Program({symbols[varying]: fixed[varying][None]}, outputs, known, {})
    draws = rng.normal(size=(3, *shapes[varying]))
    for draw, *found in zip(draws, *program([draws], 3), strict=True):
        point = fixed | {varying: draw}
        (older, old), total, count, rows = point["start"], np.zeros(3), 0, []
        for u in point["drive"]:
            rows.append(recurrence(u, older, old, total, count, point["rate"]))
            older, (old, total, count, _) = old, rows[-1]
        for values, right in zip(found, zip(*rows, strict=True), strict=True):
            assert_allclose(values, right)


def test_a_scan_that_stops_early_is_left_to_pymc_with_the_reason():
    with pm.Model() as model:
        powers = pytensor.scan(
            lambda x, r: (x * r, until(x * r > 10)),
            outputs_info=[pt.ones(())],
            non_sequences=[pm.Uniform("rate", 1, 5)],
            n_steps=4,
            return_updates=False,
        )
        pm.Normal("y", powers[-1], 1, observed=12.0)
    explanation = conjmc.explain(model)
    assert explanation.route == "mcmc"
    assert "the length of a `scan` depends on a free variable" in str(explanation)


def test_threads_share_a_scan():
    rate, rates = pt.scalar(), np.linspace(0.9, 1.1, 8)
    powers = pytensor.scan(
        lambda x, r: x * r, None, [pt.ones(())], [rate], n_steps=500, return_updates=False
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda r: evaluator({rate: r[...]})([powers])[0], rates))
    finally:
        sys.setswitchinterval(interval)
    assert_allclose(found, rates[:, None] ** np.arange(1, 501))


@pytest.mark.parametrize("count", [1, 2, 50])
def test_a_program_overwrites_nothing_that_is_still_needed(count):
    """Its ufuncs reuse arrays, but not an input, an output, or one of which a view lives on."""
    x, values = pt.matrix(), np.random.default_rng(0).normal(size=(count, 3, 3))
    shared, viewed = pt.exp(x), pt.sin(x)
    outputs = [shared, pt.add(shared, x, 2) ** 2, pt.cos(viewed) * viewed.T, -(x * 1), x.max(0)]
    given = values.copy()
    found = Program({x: values[:1]}, outputs, {}, {})([given], count)
    exp, sin = np.exp(values), np.sin(values)
    expected = [exp, (exp + values + 2) ** 2, np.cos(sin) * sin.mT, -values, values.max(1)]
    for result, truth in zip([*found, given], [*expected, values], strict=True):
        np.testing.assert_allclose(result, truth)
