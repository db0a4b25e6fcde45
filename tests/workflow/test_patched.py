"""`patched`, and conjmc's functions in the place of PyMC's."""

import functools
import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import conjmc

NAMES = [
    "sample",
    "sample_posterior_predictive",
    "sample_prior_predictive",
    "compute_log_likelihood",
]
IN_PYTHON = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
SHORT = {"tune": 20, "chains": 1, "progressbar": False, "compute_convergence_checks": False}


def coin():
    with pm.Model() as model:
        pm.Binomial("y", 20, pm.Beta("p", 2, 5), observed=7)
    return model


def library(tree, group="posterior"):
    return tree[group].attrs["inference_library"]


def prior_library():
    return library(pm.sample_prior_predictive(2, coin()), "prior")


def functions():
    modules = pm, pm.sampling, pm.stats
    return [vars(x).get(name) for x in modules for name in (*NAMES, "compute_log_prior", "draw")]


def test_every_call_is_conjmcs():
    with conjmc.patched(), coin():
        tree = pm.sample(10)
        tree.update(pm.sample_prior_predictive())
        pm.sample_posterior_predictive(tree, extend_inferencedata=True)
        pm.stats.compute_log_prior(pm.compute_log_likelihood(tree))
        assert library(pm.sampling.sample(2)) == "conjmc"
        assert "nuts_sampler" in inspect.signature(pm.sample).parameters
    for group in ("posterior", "prior", "posterior_predictive", "log_likelihood", "log_prior"):
        assert library(tree, group) == "conjmc"


def test_it_nests_and_ends_on_an_exception():
    before = functions()
    with warnings.catch_warnings(action="error", category=DeprecationWarning), conjmc.patched():
        with pytest.raises(ZeroDivisionError), conjmc.patched():
            _ = 1 / 0
        assert prior_library() == "conjmc"
    with pytest.raises(ZeroDivisionError), conjmc.patched():
        _ = 1 / 0
    assert functions() == before


def test_each_thread_has_its_own_blocks(monkeypatch):
    monkeypatch.setattr(pm, "sample", theirs := lambda *_, **__: "PyMC")
    run, other = functools.partial(lambda: pm.sample(2, model=coin())), conjmc.patched()
    with ThreadPoolExecutor(1) as thread:
        with conjmc.patched():
            assert thread.submit(run).result() == "PyMC"
            thread.submit(other.__enter__).result()
        assert run() == "PyMC"
        assert library(thread.submit(run).result()) == "conjmc"
        thread.submit(other.__exit__, None, None, None).result()
    assert pm.sample is theirs


@pytest.fixture(params=["patched", "assigned", "wrapped"])
def _replaced(request, monkeypatch):
    if request.param == "patched":
        with conjmc.patched():
            yield
        return
    for name in NAMES:
        ours = getattr(conjmc, name)
        monkeypatch.setattr(
            pm, name, ours if request.param == "assigned" else functools.partial(ours)
        )
    yield


@pytest.mark.usefixtures("_replaced")
def test_what_is_handed_over_reaches_pymc():
    with coin():
        tree = pm.sample(20, route="mcmc", **SHORT, **IN_PYTHON)
        assert (tree["posterior"].attrs["conjmc_route"], library(tree)) == ("mcmc", "pymc")
        drawn = pm.sample_posterior_predictive(tree, progressbar=False, **IN_PYTHON)
        assert library(drawn, "posterior_predictive") == "pymc"
        assert library(pm.sample_prior_predictive(2, **IN_PYTHON), "prior") == "pymc"
        pm.stats.compute_log_prior(tree, progressbar=False, **IN_PYTHON)
        assert library(tree, "log_prior") == "pymc"
        report = conjmc.validate(draws=20, random_seed=0, **SHORT, **IN_PYTHON)
    assert (library(report.idata), library(report.mcmc_idata)) == ("conjmc", "pymc")
    assert prior_library() == "conjmc"


@pytest.fixture
def _uncompiled(monkeypatch):
    monkeypatch.setattr("pymc.sampling.forward.compile", lambda *_, **__: pytest.fail("compiled"))


@pytest.mark.parametrize("draws", [1, 3])
def test_draw_lays_its_result_out_as_pymc_does(draws):
    rate = pm.Gamma.dist(2, 1)
    for symbols in (rate, [rate], (rate, pm.Poisson.dist(rate, shape=(1, 2)), rate)):
        with conjmc.patched():
            ours = pm.draw(symbols, draws)
        theirs = pm.draw(symbols, draws, mode="FAST_COMPILE")
        assert type(ours) is type(theirs)
        pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
        assert all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs)


@pytest.mark.usefixtures("_uncompiled")
def test_draw_is_joint_and_seeded():
    mean = pm.Normal.dist(1, 3)
    symbols = [mean, pm.Normal.dist(mean, 2)]
    with conjmc.patched():
        first, again, other = (pm.draw(symbols, 2000, random_seed=x) for x in (0, 0, 1))
        assert pm.draw(mean) != pm.draw(mean)
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert stats.kstest(first[0], stats.norm(1, 3).cdf).pvalue > 1e-4
    assert stats.kstest(first[1] - first[0], stats.norm(0, 2).cdf).pvalue > 1e-4


def test_draw_hands_over_what_is_for_the_compiler():
    options = {"random_seed": 0, "mode": "FAST_COMPILE"}
    with conjmc.patched():
        ours = pm.draw(x := pm.Normal.dist(), 3, **options)
    np.testing.assert_array_equal(ours, pm.draw(x, 3, **options))


@pytest.mark.usefixtures("_uncompiled")
def test_bambi_fits_predicts_and_interprets():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(5, 1, 120), "g": np.tile(list("abcdef"), 20)})
    rows["y"] = 1 + 2 * rows.x + np.tile(rng.normal(size=6), 20) + rng.normal(0, 0.1, 120)
    model = bambi.Model("y ~ x + (1 | g)", rows)
    with conjmc.patched():
        idata = model.fit(200, random_seed=0, idata_kwargs={"log_likelihood": True})
        prior = model.prior_predictive(50, random_seed=0)
        fitted = model.predict(idata, inplace=False)["posterior"]["mu"].mean(("chain", "draw"))
        drawn = model.predict(idata, kind="response", inplace=False, random_seed=0)
        slopes = bambi.interpret.slopes(model, idata, {"x": 5.0}, {"g": ["a", "b"]})
    assert idata["posterior"].attrs["conjmc_route"] != "mcmc"
    assert library(prior, "prior") == library(idata, "log_likelihood") == "conjmc"
    noise = (drawn["posterior_predictive"]["y"] - drawn["posterior"]["mu"]) / drawn["posterior"][
        "sigma"
    ]
    assert stats.kstest(noise.values.ravel(), stats.norm.cdf).pvalue > 1e-4
    # With so little noise the fit is that of least squares, with an intercept for each group.
    design = np.column_stack([rows.x, pd.get_dummies(rows.g).astype(float)])
    weights = np.linalg.lstsq(design, rows.y)[0]
    np.testing.assert_allclose(fitted, design @ weights, atol=0.01)
    np.testing.assert_allclose(
        getattr(slopes, "summary", slopes)["estimate"], weights[0], atol=0.01
    )
