"""Models with several modes on the `gibbs` route: the chains are right, or they disagree."""

import re

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import conjmc
from conjmc.graph.read.pymc_model import read_model
from conjmc.mcmc.naming import Names
from conjmc.mcmc.trials import search
from conjmc.plan import Planner
from conjmc.routes.factor import sampler as gibbs
from conjmc.routes.factor.kernels.start import Starts
from conjmc.routes.factor.monitor import Monitor

QUICK = {"progressbar": False, "random_seed": 0, "route": "gibbs"}


def chain_means(name, draws=100, **options):
    found = conjmc.sample(draws, var_names=[name], **QUICK | options)["posterior"][name]
    return found.mean("draw").to_numpy()


def in_blocks(rows, *blocks):
    """Data whose covariance is exactly this: blocks of (columns, correlation)."""
    covariance = linalg.block_diag(*(r + (1 - r) * np.eye(size) for size, r in blocks))
    white = np.random.default_rng(0).normal(size=(rows, len(covariance)))
    white = np.linalg.qr(white - white.mean(0)).Q * np.sqrt(rows)
    return white @ np.linalg.cholesky(covariance).T


def one_factor(x, mean=0):
    """Too few for the data. `common` is each column's variance from it."""
    rows, width = x.shape
    w = pm.Normal("w", mean, shape=width)
    pm.Deterministic("common", w**2)
    mu = pt.outer(pm.Normal("z", shape=rows), w) + pm.Normal("mu", shape=width)
    return pm.Normal("x", mu, pm.HalfNormal("sigma", shape=width), observed=x)


def with_gaps(x):
    """The same in both halves of the columns, which stay interchangeable."""
    x = np.where(np.random.default_rng(1).random(x.shape) < 0.05, np.nan, x)
    return np.vstack([x, np.roll(x, x.shape[1] // 2, axis=1)])


def two_views():
    """Two groups of columns span both views, and the one shared component can have either."""
    x, z = in_blocks(300, (4, 0.9), (4, 0.9)), pm.Normal("z", shape=(300, 1))
    for view, columns in enumerate([[0, 1, 2, 4], [5, 6, 7, 3]]):
        w, sigma = pm.Normal(f"w{view}", shape=(1, 4)), pm.HalfNormal(f"sigma{view}")
        pm.Normal(f"x{view}", z @ w, sigma, observed=x[:, columns])
    pm.Deterministic("common", w[0] ** 2)


def binary():
    x = in_blocks(100, (5, 0.85), (5, 0.85)) > 0
    w = pm.Normal("w", 0, 2, shape=10)
    pm.Deterministic("common", w**2 / (w**2 + 3))
    logits = pt.outer(pm.Normal("z", shape=200), w)
    pm.Bernoulli("x", logit_p=logits, observed=np.vstack([x, np.roll(x, 5, axis=1)]))


# In each, a symmetry swaps the column at this index with another, and so gives two equal modes.
RIVALS = {
    "diagonal noise": (lambda: one_factor(in_blocks(300, (4, 0.7), (4, 0.7))), 0),
    "prior means": (lambda: one_factor(in_blocks(300, (4, 0.7), (4, 0.7)), 0.3), 0),
    "gaps": (lambda: one_factor(with_gaps(in_blocks(150, (4, 0.7), (4, 0.7)))), 0),
    "few of many columns": (
        lambda: one_factor(in_blocks(400, (1, 0), (3, 0.8), (3, 0.8), (53, 0))),
        1,
    ),
    "two views": (two_views, 0),
    "binary": (binary, 0),
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("name", RIVALS)
def test_equal_modes_each_get_a_chain_and_a_warning(name, caplog):
    build, column = RIVALS[name]
    with pm.Model():
        build()
        common = chain_means("common", tune=40)[:, column]
    assert common.min() < 0.15 < 0.4 < common.max()
    assert "R-hat" in caplog.text


def test_modes_in_a_few_of_many_columns_are_monitored():
    """Elsewhere the chains agree, so only the disputed quantities can raise the warning."""
    with pm.Model() as model:
        RIVALS["few of many columns"][0]()
    part, rng = Planner(read_model(model)).draft.parts[0].factors, np.random.default_rng(0)
    loadings = rng.normal(0, 0.05, (2, 20, 60, 2))
    loadings[0, :, 1:4, 0] += 0.9
    loadings[1, :, 4:7, 0] += 0.9
    tau = rng.lognormal(0, 0.05, (2, 20, 61))
    monitor = Monitor(part)
    monitor.add_disputed(loadings, tau)
    first, second = monitor.series(loadings, tau)
    gaps = np.abs(first.mean(0) - second.mean(0)) / first.std(0)
    assert gaps.max() > 5
    assert re.search(r"`w\[[1-6]\]`", monitor.quantities(Names(part.graph))[gaps.argmax()].name)


def log_likelihood_with_factor_on(x, columns, correlation):
    w = np.sqrt(correlation) * np.isin(np.arange(x.shape[1]), columns)
    return stats.multivariate_normal(cov=np.outer(w, w) + np.diag(1 - w**2)).logpdf(x).sum()


@pytest.mark.parametrize(("pair", "rest"), [(0.99, 0.35), (0.9, 0.5)])
def test_every_chain_finds_the_better_of_a_close_pair_and_a_broad_factor(pair, rest):
    """The leading singular vector is the broad factor's in both cases."""
    x = in_blocks(300, (2, pair), (10, rest))
    lead = log_likelihood_with_factor_on(x, [0, 1], pair)
    lead -= log_likelihood_with_factor_on(x, range(2, 12), rest)
    assert abs(lead) > 100
    with pm.Model():
        one_factor(x)
        common = chain_means("common", tune=40)
    assert_allclose(common[:, [0, 5]], [[pair, 0] if lead > 0 else [0, rest]] * 4, atol=0.15)


def test_the_mass_of_normal_data_follows_its_marginal_likelihood():
    """Two states that differ in signs alone have the same priors, and nearly the same volume."""
    x = with_gaps(in_blocks(60, (4, 0.7), (4, 0.3)))
    row, column = np.nonzero(~np.isnan(x))
    with pm.Model() as model:
        mu = pm.Normal("z", shape=(120, 2)) @ pm.Normal("w", shape=(2, 8))
        pm.Normal("x", mu[row, column], 0.7, observed=x[row, column])
    sweep = Planner(read_model(model)).draft.parts[0].sampler.sweep
    rng = np.random.default_rng(0)
    w = rng.normal(size=(8, 2)) * np.array([np.ones(8), rng.choice([-1, 1], 8)])[..., None]
    expected = [
        sum(
            stats.multivariate_normal(cov=(own @ own.T + 0.49 * np.eye(8))[seen][:, seen]).logpdf(
                values[seen]
            )
            for values, seen in zip(x, ~np.isnan(x), strict=True)
        )
        for own in w
    ]
    found = sweep.log_mass(sweep.start(w, np.ones((2, 1)), rng))
    assert abs(np.diff(expected)) > 1
    assert_allclose(np.diff(found), np.diff(expected))


@pytest.mark.parametrize("given", ["w", "z", "initval"])
def test_a_factor_model_is_searched_from_start_values(given, monkeypatch):
    """Its own starts are all put in the lesser mode."""
    x = in_blocks(300, (4, 0.9), (4, 0.6))
    lesser = np.c_[np.repeat([0, 0.8], 4), np.zeros(8)], np.append(1, np.full(8, 1.5))
    monkeypatch.setattr(Starts, "spectral", lambda *_: lesser)
    monkeypatch.setattr(Starts, "pivoted", lambda _, n, *__: tuple([own] * n for own in lesser))
    values = {"w": np.repeat([0.9, 0], 4), "z": x[:, 0]}
    with pm.Model() as model:
        one_factor(x)
        if given == "initval":
            model.set_initval(model["w"], values["w"])
            assert np.all(chain_means("common", 20, tune=0)[:, 0] > 0.5)
        else:
            initvals = [{given: values[given]}, {}]
            first, second = chain_means("common", 20, tune=0, chains=2, initvals=initvals)[:, 0]
            assert second < 0.1 < 0.5 < first


def test_a_categorical_model_is_searched_from_start_values(monkeypatch):
    monkeypatch.setattr(
        gibbs, "search", lambda own, chains: [own.starts(c, True)[-1] for c in range(chains)]
    )
    w = np.repeat([4.0, 0], 5)
    with pm.Model():
        binary()
        common = chain_means("common", 20, tune=30, initvals=[{"w": w}, {"w": w[::-1]}] * 2)
    assert (common[:, 0] > 0.4).tolist() == [True, False] * 2


class Islands:
    """Runs stay where they start. Each island has a log mass, and a chance of being started on."""

    bias = 0.0

    def __init__(self, masses, chances, seed):
        self.masses, self.chances, self.rng = np.array(masses), chances, np.random.default_rng(seed)

    def starts(self, chain, first):
        return [(chain, island) for island in self.rng.choice(2, 6, p=self.chances[chain])]

    def run(self, states, gaps):
        islands = np.array(states)[:, 1:]
        noise = self.rng.normal(size=(2, len(states), len(gaps)))
        return states, self.masses[islands] + 3 * noise[0], (50 * islands + noise[1])[..., None]


@pytest.mark.parametrize(
    ("masses", "chances", "expected"),
    [
        ([0, -2], [[0.5, 0.5]] * 4, {0, 1}),
        ([0, -2], [[0.3, 0.7], *[[1, 0]] * 3], {0, 1}),
        ([0, -30], [[0.4, 0.6]] * 4, {0}),
        ([0, -30], [[1, 0], *[[0, 1]] * 3], {0, 1}),
    ],
    ids=["a rival", "a rival that one chain finds", "no mass", "a mode that one chain finds"],
)
def test_the_search_keeps_rivals_and_hands_no_chain_anothers_mode(masses, chances, expected):
    for seed in range(20):
        owners, islands = zip(*search(Islands(masses, chances, seed), 4), strict=True)
        assert owners == (0, 1, 2, 3)
        assert set(islands) == expected
