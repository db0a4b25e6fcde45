"""Tables that are mostly gaps, against the same tables held dense and against PyMC's gradient."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.testing import assert_allclose

import conjmc
from conjmc import limits
from conjmc.graph.read.pymc_model import read_model
from conjmc.routes.factor import normal as normal_sampler
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.sparse import SparseTable
from conjmc.routes.factor.read.component import read_factor_model
from tests.routes.factor import forms
from tests.routes.factor.forms import ITEM, RATINGS, USER, D, K, N, normal, scale
from tests.routes.factor.stein import MAX_ERROR, stein_error

QUICK = {"route": "gibbs", "progressbar": False, "random_seed": 0}


def hold_sparse(monkeypatch):
    monkeypatch.setattr(limits, "DENSE_CELLS_PER_OBSERVATION", 0)
    monkeypatch.setattr(limits, "MAX_SPARSE_TABLE_CELLS", 0)


def with_repeated_cells():
    """It also has a fixed loading, relevance scales, and a noise for each column."""
    again = np.append(np.arange(len(USER)), np.flatnonzero(ITEM == 2)[:5])
    user, item, y = USER[again], ITEM[again], RATINGS[again] + np.sin(np.arange(len(again)))
    v = pt.set_subtensor(normal("v", (D, K), 0, scale("r", K))[0, 0], 1)
    mean = (normal("u", (N, K))[user] * v[item]).sum(1) + normal("b", D, normal("mu", (), 3))[item]
    pm.Normal("y", mean + normal("slope") * forms.AGE[user], scale("sigma", D)[item], observed=y)


def test_sparse_and_dense_tables_have_the_same_conditionals(monkeypatch):
    with pm.Model() as model:
        with_repeated_cells()
    dense = read_factor_model(read_model(model)).model
    hold_sparse(monkeypatch)
    sparse, rng = read_factor_model(read_model(model)).model, np.random.default_rng(0)
    assert isinstance(sparse.table, SparseTable)
    loadings, tau = rng.normal(size=(3, *dense.free.shape)), rng.gamma(3, size=(3, dense.unknowns))
    noise = rng.normal(size=(3, N, K))

    def results(model):
        given = Conditionals(model, model.table)
        design = given.with_fixed(given.scores(loadings, tau, noise))
        return [
            given.loadings(design, tau, 0 * loadings, loadings),
            given.squares(design, loadings),
            given.pinned_log_likelihood(design, loadings, tau),
            *given.integrated(loadings, tau),
            model.table.column(2)[0],
            model.probe_weights,
            model.n_terms,
        ]

    for found, expected in zip(results(sparse), results(dense), strict=True):
        assert_allclose(found, expected, atol=1e-9)


def test_draws_follow_pymcs_density(monkeypatch):
    hold_sparse(monkeypatch)
    monkeypatch.setattr(normal_sampler, "_BRANCH_WORK", 0)  # so the scores are the chain's own
    with pm.Model() as model:
        with_repeated_cells()
        assert stein_error(model, conjmc.sample(200, tune=20, **QUICK)) < MAX_ERROR


def test_memory_grows_with_the_observations_and_not_the_cells():
    rng, side = np.random.default_rng(0), 5000
    user, item = rng.integers(side, size=(2, 4 * side))
    with pm.Model():
        mean = normal("u", side)[user] * normal("v", side)[item] + normal("mu")
        pm.Normal("y", mean, 1, observed=rng.normal(2, 1, len(user)))
        tracemalloc.start()
        try:
            assert conjmc.explain().route == "gibbs"
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < side**2  # a byte for each cell
