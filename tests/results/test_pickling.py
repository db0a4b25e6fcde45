"""Posteriors cross processes by plain pickle."""

import functools
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import conjmc
from conjmc import models, plots
from conjmc.results import shared_model
from tests.streams import ALL, rows


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def rebuilt(thing):
    """As a process that has never seen the model would read it."""
    pickled = pickle.dumps(thing)
    shared_model._BY_KEY.clear()
    return pickle.loads(pickled)


def updated(post, batch):
    return post.update(batch)


def readings(post, new=None):
    name = next(iter(post.mean()))
    draws = post.sample(5, chains=1, random_seed=0).posterior[name].values
    return [post.mean()[name].values, draws, post.predictive("y", new).mean(), post.log_evidence]


def assert_same(first, second):
    for a, b in zip(first, second, strict=True):
        assert_allclose(a, b, rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["binomial_groups", "normal_wishart", "with_dims", "poisson_hierarchy", "truncated"]
)
def test_a_worker_updates_and_the_shards_merge(worker, name):
    build, columns = ALL[name]
    data = columns(30)
    whole = conjmc.posterior(build(data))
    first = conjmc.posterior(build(rows(data, slice(10))))
    shards = [
        worker(updated, first, rows(data, slice(10, 20))),
        worker(updated, first.prior(), rows(data, slice(20, 30))),
    ]
    merged = conjmc.merge(shards)
    assert_allclose(merged.log_evidence, whole.log_evidence, atol=1e-4)
    assert_allclose(worker(getattr, merged, "log_evidence"), whole.log_evidence, atol=1e-4)
    for twice in ([first, shards[0]], [merged, shards[1]], [rebuilt(first), first]):
        with pytest.raises(ValueError, match="descend from the same data"):
            conjmc.merge(twice)


def test_every_origin_reads_the_same_elsewhere(worker, tmp_path):
    build, columns = ALL["regression"]
    model = build(columns(20))
    post = conjmc.posterior(model)
    later = post.update(columns(5, seed=1))
    later.save(tmp_path / "post.nc")
    merged = conjmc.merge([post, post.prior().update(columns(5, seed=2))])
    for each in (post, later, merged, conjmc.load(tmp_path / "post.nc", model)):
        assert_same(worker(readings, each), readings(each))
    assert_allclose(rebuilt(post).sample(1).observed_data["y"], columns(20)["y"])
    with pytest.raises(ValueError, match="discount"):
        _ = rebuilt(post.update(columns(5), discount=0.5)).log_evidence


def test_a_lambda_basis_goes_along(worker):
    x = np.linspace(0, 1, 12)
    model = models.curve_fit(x, np.sin(x), basis=lambda x: np.vander(np.asarray(x), 3))
    post, new = conjmc.posterior(model), {"x": [0.3, 1.5]}
    assert_same(worker(readings, post, new), readings(post, new))


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_custom_density_goes_along(worker, symbolic):
    how = {"dist": lambda mu, size: pm.Normal.dist(mu, 2, size=size)} if symbolic else {}
    with pm.Model():
        mu = pm.Normal("mu")
        logp = lambda y, mu: pm.logp(pm.Normal.dist(mu, 2), y)  # noqa: E731
        pm.CustomDist("y", mu, logp=logp, observed=[0.5, 1.0], **how)
        post = conjmc.posterior()
    later = worker(updated, post, {"y": [3.0]})
    for mean in (later.mean(), worker(conjmc.Posterior.mean, later)):
        assert_allclose(mean["mu"], (0.5 + 1 + 3) / (4 + 3), atol=1e-5)


def test_a_hurdle_and_a_prior_from_quadrature_go_along(worker):
    with pm.Model():
        pm.Normal("noise", 0, pm.HalfNormal("sigma"), observed=[0.5, -1.0])
        earlier = rebuilt(conjmc.posterior())
    with pm.Model():
        p, mu, sigma = pm.Beta("p", 1, 1), pm.Normal("mu"), earlier.as_prior()["sigma"]
        pm.HurdleLogNormal("y", p, mu, sigma, observed=[0.0, 2.0])
        post = conjmc.posterior()
    later = worker(updated, post, {"y": [0.0, 3.0]})
    assert_same(worker(readings, later), readings(post.update({"y": [0.0, 3.0]})))


def test_a_copy_is_a_prior_and_plots():
    post = rebuilt(conjmc.posterior(models.beta_bernoulli([1, 0, 1])).update({"y": [1]}))
    with pm.Model():
        pm.Bernoulli("y", post.as_prior()["p"], observed=[0])
        assert_allclose(conjmc.posterior()["p"].mean(), 4 / 7)
    assert plots.plot_prior_posterior(post) is not None


def test_later_changes_to_the_arrays_stay_out():
    y, x = np.array([1.0, 2.0]), np.array([1.0, 1.0])
    with pm.Model():
        pm.Normal("y", pm.Normal("b") * pm.Data("x", x), observed=y)
        post = conjmc.posterior()
        pm.set_data({"x": [5.0, 5.0]})
    y[:] = 0
    assert_allclose(rebuilt(post)["b"].mean(), 1.0)


def test_a_long_expression_pickles():
    with pm.Model():
        mu = functools.reduce(lambda total, _: total + 0.01, range(300), pm.Normal("mu"))
        pm.Normal("y", mu, observed=[5.0])
        post = conjmc.posterior()
    assert_allclose(rebuilt(post)["mu"].mean(), 1.0)


def test_a_pickle_holds_statistics_and_not_the_batches():
    build, columns = ALL["regression"]
    prior = conjmc.posterior(build(columns(0)))
    assert len(pickle.dumps(prior.update(columns(20_000)))) < len(pickle.dumps(prior)) + 2000


@pytest.mark.parametrize("name", ["categorical_groups", "normal_wishart", "poisson_hierarchy"])
def test_distributions_pickle(name):
    build, columns = ALL[name]
    post = conjmc.posterior(build(columns(20)))
    for frozen in (*(post[x] for x in post.mean()), post.predictive("y")):
        assert_allclose(pickle.loads(pickle.dumps(frozen)).mean(), frozen.mean())
