"""The driver and the kernels that know no model, on targets with known moments."""

from dataclasses import dataclass

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import conjmc
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.kernels.base import ChainsLast, ChainState, Kernel
from conjmc.mcmc.kernels.hmc import HMC, HMCState, StepSize
from conjmc.mcmc.kernels.independence import Independence
from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.mcmc.stream import Chunk
from tests import route_models

SHAPES = np.array([1.0, 3, 20])


@dataclass(frozen=True)
class Count(ChainState):
    x: np.ndarray


class Counting(Kernel):
    def step(self, state, rng):
        return Count(state.x + 1), {"flag": state.x % 100 == 4, "before": 1.0 * state.x}


def drawn(chains, draws, record=vars, **options):
    return Chunk.joined(list(chains.chunks(draws, record, **options)), axis=1)


def test_groups_are_thinned_and_their_statistics_pooled():
    groups = [Count(np.array([0, 100])), Count(np.array([200]))]
    chains = Chains(Counting(), groups, np.random.default_rng(0), chunk_steps=7)
    chains.warm_up(1)
    chains.thin = 3
    chunk, starts = drawn(chains, 5), np.c_[[0, 100, 200]]
    assert_array_equal(chunk.draws["x"], starts + np.array([4, 7, 10, 13, 16]))
    assert_array_equal(chunk.stats["before"], chunk.draws["x"] - 2)
    assert_array_equal(chunk.stats["flag"], [[False, True, False, False, False]] * 3)


def test_a_chain_has_only_the_branches_of_its_own_start():
    chains = Chains(Counting(), [Count(np.array([0, 1000]))], np.random.default_rng(0))
    chains.branch(draws=100, tune=200, time=1, max_branches=4)
    expected = np.c_[[0, 1000]] + np.tile(np.arange(3, 28), 4)[:99]
    assert_array_equal(drawn(chains, 99).draws["x"], expected)


@dataclass(frozen=True)
class Nested(ChainsLast):
    columns: np.ndarray
    inner: Count
    tuning: float


def test_each_array_of_a_state_is_cut_along_its_own_axis_of_chains():
    table = np.arange(9).reshape(3, 3)
    state, other = (Nested(x, Count(x.T), x.max()) for x in (table, -table))
    mask = np.array([True, False, True])
    for found, columns in [
        (state.take(slice(1, None)), table[:, 1:]),
        (state.take(mask), table[:, [0, 2]]),
        (state.take(np.array([2, 0])), table[:, [2, 0]]),
        (state.repeated(2), table[:, [0, 0, 1, 1, 2, 2]]),
        (state.joined([other]), np.hstack([table, -table])),
        (state.where(mask, other), table * [1, -1, 1]),
    ]:
        assert_array_equal(found.columns, columns)
        assert_array_equal(found.inner.x, columns.T)
        assert found.tuning == 8


def log_gamma(x):
    """The density of the logs of independent Gammas."""
    return np.sum(SHAPES * x - np.exp(x), axis=1)


def assert_log_gamma(x):
    deviations = x - special.digamma(SHAPES)
    for errors in (deviations, deviations**2 - special.polygamma(1, SHAPES)):
        for error in np.moveaxis(errors, -1, 0):
            assert abs(error.mean()) < 4.5 * az.mcse(error)


def hmc_chains(step_size, dtype=np.float64):
    kernel = HMC(log_gamma, lambda x: SHAPES - np.exp(x), steps=3, dtype=dtype)
    start = np.zeros((16, 3))
    state = HMCState(start, log_gamma(start), step_size)
    return Chains(kernel, [state], np.random.default_rng(0))


@pytest.mark.parametrize(
    ("initial", "target", "dtype"), [(1e-3, 0.8, np.float64), (30, 0.95, np.float32)]
)
def test_hmc_adapts_its_step_size_and_then_has_the_right_moments(initial, target, dtype):
    chains = hmc_chains(StepSize(initial, target), dtype)
    chains.warm_up(400)
    chunk = drawn(chains, 600, lambda state: {"x": state.position})
    assert_log_gamma(chunk.draws["x"])
    assert np.ptp(chunk.stats["step_size"]) == 0
    assert target - 0.05 < chunk.stats["acceptance_rate"].mean() < (1 + target) / 2 + 0.02


def test_a_proposal_is_accepted_by_its_ratio_unless_that_overflows():
    log_ratios = np.tile([np.log(0.3), 0.1, -np.inf, np.inf, np.nan], (20_000, 1))
    rates = accepts(log_ratios, np.random.default_rng(0)).mean(0)
    assert rates[0] == pytest.approx(0.3, abs=0.015)
    assert_array_equal(rates[1:], [1, 0, 0, 0])


def test_dual_averaging_is_pymcs():
    theirs = pm.step_methods.step_sizes.DualAverageAdaptation(0.03, 0.8, 0.25, 0.75, 10)
    ours = StepSize(0.3)  # PyMC shrinks towards ten times its first step size
    for rate in np.random.default_rng(0).uniform(0.6, 1, 50):
        theirs.update(rate, tune=True)
        ours = ours.updated(rate)
        assert_allclose([ours.current, ours.average], [theirs.current(True), theirs.current(False)])


@pytest.mark.parametrize(("step_size", "diverges"), [(0.1, False), (10, True)])
def test_hmc_diverges_on_a_target_that_is_too_stiff(step_size, diverges):
    chunk = drawn(hmc_chains(StepSize(step_size)), 20, lambda state: {"x": state.position})
    assert chunk.stats["diverging"].mean() == pytest.approx(float(diverges), abs=0.1)
    assert np.isfinite(chunk.draws["x"]).all()
    assert not chunk.stats["acceptance_rate"][chunk.stats["diverging"]].any()


@pytest.mark.parametrize("stiff", [False, True])
def test_divergences_are_reported_and_warned_of(stiff, monkeypatch, caplog):
    if stiff:
        long_steps = lambda state, *_: state | {"step_size": 0 * state["step_size"] + 30}  # noqa: E731
        monkeypatch.setattr("conjmc.routes.factor.kernels.hamiltonian.adapted", long_steps)
    tree = conjmc.sample(100, model=route_models.categorical(), random_seed=0, progressbar=False)
    found = tree["sample_stats"]
    assert set(found) == {"sweeps", "diverging", "acceptance_rate", "step_size"}
    count = int(found["diverging"].sum())
    assert (count > 0) == stiff == (f"were {count} divergences after tuning" in caplog.text)


def test_pymcs_statistics_keep_their_names_and_its_divergences(monkeypatch, caplog):
    def theirs(**_):
        ones, dims = np.ones((4, 5)), ("chain", "draw")
        posterior = xr.Dataset({"scale": (dims, ones)}, attrs={"tuning_steps": 400})
        found = xr.Dataset({"step_size": (dims, 1e-3 * ones), "diverging": (dims, ones > 0)})
        return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": found})

    monkeypatch.setattr(pm, "sample", theirs)
    with route_models.categorical():
        effect = pm.Laplace("effect", 0, pm.HalfNormal("scale"), shape=50)
        pm.Logistic("other", effect, 1, observed=np.zeros(50))
        tree = conjmc.sample(5, tune=20, var_names=["scale"], random_seed=0, progressbar=False)
    found = tree["sample_stats"]
    assert_array_equal(found["step_size"], 1e-3)
    assert found["gibbs_step_size"].min() > 0.1
    assert found["diverging"].all()
    assert "divergence" not in caplog.text  # PyMC warns of its own


def test_a_higher_target_accept_gives_smaller_steps():
    options = {"model": route_models.categorical(), "random_seed": 0, **route_models.QUIET}
    low, high = (conjmc.sample(1, tune=60, target_accept=x, **options) for x in (0.6, 0.99))
    assert high["sample_stats"]["step_size"].max() < low["sample_stats"]["step_size"].min()


class WideProposal:
    def draw_points(self, rng, count):
        return np.log(SHAPES) + rng.standard_t(3, (count, 3))

    def log_density(self, points):
        return stats.t.logpdf(points, 3, np.log(SHAPES)).sum(1)


def test_independence_proposals_are_evaluated_in_batches():
    sizes, rng = [], np.random.default_rng(0)

    def evaluate(points, _):
        sizes.append(len(points))
        return {"twice": 2 * points}, log_gamma(points)

    kernel = Independence(evaluate)
    start = kernel.init(np.zeros((4, 3)), WideProposal(), rng)
    state, info = kernel.step(start, rng)
    assert_array_equal(info["lp"], log_gamma(state.points))
    chains = Chains(kernel, [state], rng, chunk_steps=10_000, thin=10)
    chunk = drawn(chains, 2000, lambda state: {"x": state.points, **state.values})
    assert sizes == [4, 4, 40_000, 40_000]
    assert_array_equal(chunk.draws["twice"], 2 * chunk.draws["x"])
    assert_log_gamma(chunk.draws["x"][:, 10:])
