"""The same seed gives the same draws, whatever else the process or the machine does."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal, assert_equal

import conjmc
from conjmc import models
from conjmc.numerics.parallel import in_chunks
from tests import ROOT, route_models
from tests.route_models import QUIET

SHORT = {"draws": 20, "tune": 10}


def draws_of(model, seed=1, **options):
    tree = conjmc.sample(model=model, random_seed=seed, **SHORT | QUIET | options)
    return {name: x.values for name, x in tree["posterior"].data_vars.items()}


def together(calls):
    """Run the calls at once, with threads switching far more often than usual."""
    barrier, interval = threading.Barrier(len(calls)), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(lambda call: (barrier.wait(), call())[1], calls))
    finally:
        sys.setswitchinterval(interval)


def blas_threads():
    return [x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"]


def test_threads_give_the_serial_draws_and_restore_what_they_share():
    built = [build() for build in route_models.OWN]
    serial = [draws_of(model) for model in built]

    def in_context(model):
        with model:
            return draws_of(None, progressbar=True, quiet=False)

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = sys.stdout, sys.stderr, blas_threads()
        found = together([lambda model=model: in_context(model) for model in 2 * built])
        assert (sys.stdout, sys.stderr, blas_threads()) == before
    assert_equal(found, 2 * serial)
    assert pm.Model.get_context(error_if_none=False) is None


def test_threads_take_turns_with_pm_sample():
    options = {"chains": 1, "nuts_sampler": "pymc", "compile_kwargs": {"mode": "FAST_COMPILE"}}
    model = route_models.mcmc()
    found = together([lambda: draws_of(model, route="mcmc", max_treedepth=2, **options)] * 2)
    assert_equal(*found)


@pytest.mark.parametrize("build", [models.normal_gamma, models.student_t])
def test_one_posterior_is_read_and_updated_by_several_threads(build):
    y = route_models.table()[:, 0]
    uses = [
        lambda post: post.summary().to_numpy(),
        lambda post: post["mu"].ppf([0.1, 0.7]),
        lambda post: post.predictive("y").logpdf(0.3),
        lambda post: post.sample(20, random_seed=0)["posterior"]["mu"].values,
        lambda post: post.update({"y": y[:5]}).log_evidence,
        lambda post: post.update({"y": y[5:9]}).update({"y": [0.5]})["mu"].mean(),
    ]
    serial = [use(conjmc.posterior(build(y))) for use in uses]
    post = conjmc.posterior(build(y))
    assert_equal(together([lambda use=use: use(post) for use in 2 * uses]), 2 * serial)


SEEDS = {
    "int": lambda n: n,
    "NumPy int": np.int32,
    "huge": lambda n: 2**100 + n,
    "list": lambda n: [n, 5, 6],
    "array": lambda n: np.arange(4) + n,
    "Generator": np.random.default_rng,
    "BitGenerator": np.random.Philox,
    "SeedSequence": np.random.SeedSequence,
}


@pytest.mark.parametrize("form", SEEDS)
def test_every_form_of_seed(form):
    seed, other = SEEDS[form](1), SEEDS[form](2)
    post = conjmc.posterior(route_models.exact())
    for draw in (
        lambda seed: draws_of(route_models.factors(), seed)["mu"],
        lambda seed: post.sample(5, random_seed=seed)["posterior"]["effect"].values,
    ):
        first = draw(seed)
        assert_array_equal(draw(seed), first)  # as in PyMC, a Generator is not advanced
        assert not np.any(draw(other) == first)


def test_pm_sample_gets_the_seeds_that_it_would_have_made(monkeypatch):
    monkeypatch.setattr(pm, "sample", lambda random_seed, **_: random_seed)
    passed = conjmc.sample(model=route_models.exact(), route="mcmc", random_seed=7)
    own, pymcs = (pm.util.get_random_generator(x).spawn(2)[1].random() for x in (passed, 7))
    assert own == pymcs


def fits(seed):
    x = route_models.table()
    options = {"draws": 20, "tune": 10, "random_state": seed}
    return [
        *(
            estimator.fit(x[:, :3], x[:, 3:]).components_
            for estimator in (
                models.PPCA(**options),
                models.SupervisedPCA(1, **options),
                models.PLS(1, 1, **options),
                models.CCA(1, 1, **options),
            )
        ),
        models.CategoricalPCA(1, progressbar=False, **options).fit_transform(
            np.where(x > 0, "yes", "no")
        ),
    ]


def test_no_seed_gives_new_draws_and_leaves_numpys_own_state():
    before = np.random.get_state()  # noqa: NPY002
    for build in route_models.OWN:
        model = build()
        first, second = (draws_of(model, None)[route_models.small(model)] for _ in range(2))
        assert not np.any(first == second)
    fits(None)
    assert_equal(np.random.get_state(), before)  # noqa: NPY002


def tangled():
    """Many names, so that any order taken from a set shows; and large enough for BLAS's threads."""
    rng = np.random.default_rng(0)
    with route_models.collapsed() as model:
        x = rng.normal(size=(400, 150))
        pm.Normal("wide", x @ pm.Normal("slopes", shape=150), observed=x.sum(1))
        for name in "abc":
            rate = pm.Gamma(f"rate_{name}", 2, pm.HalfNormal(f"hyper_{name}"), shape=3)
            pm.Poisson(f"count_{name}", rate, observed=rng.poisson(3, 3))
            pm.Deterministic(f"sum_{name}", pm.Poisson(f"new_{name}", rate).sum())
            pm.Binomial(f"hits_{name}", 9, pm.Beta(f"p_{name}", 1, 1), observed=4)
        means = sum(pm.Normal(name) * x[:, i] for i, name in enumerate("uvw"))
        pm.Normal("line", means, pm.InverseGamma("variance", 2, 2) ** 0.5, observed=x[:, 3])
    return model


def everything():
    rng = np.random.default_rng(0)
    large = models.PPCA(8, draws=5, tune=5, random_state=1).fit(rng.normal(size=(500, 150)))
    return [draws_of(build()) for build in (*route_models.OWN, tangled)], fits(1), large.components_


def test_no_more_threads_run_than_the_process_has_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5}, raising=False)

    def worker(_):
        threading.Event().wait(0.01)  # an idle thread would be used again
        return threading.get_ident()

    assert len(set(in_chunks(worker, range(4)))) == 1


ELSEWHERE = """
import os, pickle, sys
from tests.test_threads_and_seeds import everything, threadpoolctl
import scipy.linalg
os.sched_getaffinity = lambda _: {0, 1, 2}
threadpoolctl.threadpool_limits(2, "blas")
sys.stdout.buffer.write(pickle.dumps(everything()))
"""


def test_another_process_with_other_hashes_and_cores_gives_the_same_draws():
    done = subprocess.run(
        [sys.executable, "-c", ELSEWHERE],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        stdout=subprocess.PIPE,
        check=True,
    )
    with threadpoolctl.threadpool_limits(1, "blas"):
        assert_equal(pickle.loads(done.stdout), everything())
