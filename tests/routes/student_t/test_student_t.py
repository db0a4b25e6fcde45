"""Linear models with Student-t noise."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import conjmc
from conjmc.graph.read.pymc_model import read_model
from conjmc.mcmc.kernels.tries import Walk
from conjmc.plan import Planner
from conjmc.routes.student_t.jumps import find_jumps
from conjmc.routes.student_t.sweep import RESIDUALS, StudentTState, StudentTSweep
from tests.oracles import LEAST_P

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(120, 5)), RNG.integers(12, size=120)
Y = X @ np.arange(5) / 3 + RNG.normal(size=12)[GROUP] + RNG.standard_t(3, 120)
QUICK = {"progressbar": False, "random_seed": 0}


def regression(nu):
    mean = pm.Normal("intercept", 0, 5) + X @ pm.Normal("w", 0, 2, shape=5)
    pm.StudentT("y", nu=nu, mu=mean, sigma=pm.HalfNormal("sigma", 2), observed=Y)


def hierarchy(nu):
    effect = pm.Normal("effect", shape=12) * pm.HalfNormal("spread", 1)
    mean = pm.Flat("intercept") + effect[GROUP] + X @ pm.Normal("w", 0, 2, shape=5)
    pm.StudentT("y", nu=nu, mu=mean, lam=pm.Gamma("lam", 2, 2, shape=2)[GROUP % 2], observed=Y)


CASES = {
    "location and scale": (lambda: conjmc.models.student_t(Y), "quadrature"),
    "regression": (lambda: regression(4), "collapsed"),
    "regression, nu unknown": (lambda: regression(pm.Gamma("nu", 2, 0.1)), "collapsed"),
    "hierarchy": (lambda: hierarchy(4), "gibbs"),
    "hierarchy, nu unknown": (lambda: hierarchy(1 + pm.Exponential("nu", 0.1)), "gibbs"),
}


@pytest.mark.usefixtures("_rare_alarms")
@pytest.mark.parametrize("name", CASES)
def test_the_draws_agree_with_mcmc(name):
    build, route = CASES[name]
    with pm.Model() as model:
        built = build()
    report = conjmc.validate(built or model, target_accept=0.95, **QUICK)
    assert report.idata["posterior"].attrs["conjmc_route"] == route
    assert report.verdict == "agrees", report


def test_many_predictors_with_known_noise():
    with pm.Model():
        pm.StudentT("y", nu=3, mu=pm.Normal("w", shape=120), observed=Y)
        draws = conjmc.sample(2500, route="gibbs", **QUICK)["posterior"]["w"].values.reshape(
            -1, 120
        )
    grid = np.linspace(-8, 8, 801)[:, None]
    density = stats.norm.pdf(grid) * stats.t.pdf(Y - grid, 3)
    np.testing.assert_allclose(
        draws.mean(0), np.average(grid + 0 * Y, axis=0, weights=density), atol=0.1
    )


def test_a_curved_mean_is_left_to_pymc():
    with pm.Model():
        pm.StudentT("y", nu=4, mu=pm.math.tanh(pm.Normal("w", shape=120)), observed=Y)
        assert conjmc.explain().route == "mcmc"


def test_the_sweep_keeps_the_joint_distribution():
    """Parameters from the prior are a posterior draw for their own data, and must stay one."""
    rng, group, changes = np.random.default_rng(0), np.arange(9) % 3, []
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.LogNormal("spread", 0, 0.7), shape=3)
        nu, sigma = pm.LogNormal("nu", 1, 0.7), pm.LogNormal("sigma", 0, 0.7)
        pm.StudentT(
            "y", nu=nu, mu=effect[group], sigma=sigma, observed=pm.Data("data", np.zeros(9))
        )

    def features(y, sds, effect, spread, nu, sigma):
        residuals = y - effect[..., group]
        ratios = [
            effect / spread[..., None],
            residuals / sigma[..., None],
            residuals / sds,
            sds / sigma[..., None],
        ]
        logs = [np.log(x) for x in (spread, nu, sigma)]
        return np.array(
            [np.mean(x) for x in (*logs, *(x**2 for x in logs), *(np.log1p(x**2) for x in ratios))]
        )

    for _ in range(500):
        logs = rng.normal([0, 1, 0], 0.7)
        spread, nu, sigma = np.exp(logs)
        effect, sds = rng.normal(0, spread, 3), sigma / np.sqrt(rng.gamma(nu / 2, 2 / nu, 9))
        pm.set_data({"data": (y := rng.normal(effect[group], sds))}, model)
        part = Planner(read_model(model)).draft.parts[-1].mixture
        points = (np.tile(x, (40, 1)) for x in (logs[:1], logs[1:], sds))
        state = StudentTState(*points, *(Walk(0.7 * np.eye(n), np.full(n, 0.3)) for n in (1, 2)))
        point = {"spread": spread[None], "effect": effect[None]}
        [jump] = find_jumps(part, point, {"nu": nu[None], "sigma": sigma[None]})
        for _ in range(6):
            state, _ = StudentTSweep(part, [jump]).step(state, rng)
        del state.draws[RESIDUALS]
        changes.append(
            features(y, state.sds, **state.draws) - features(y, sds, effect, spread, nu, sigma)
        )
    assert stats.ttest_1samp(changes, 0).pvalue.min() > LEAST_P


def test_a_spread_on_the_log_scale_makes_a_hierarchy():
    with pm.Model():
        effect = pm.math.exp(pm.Normal("log_spread")) * pm.Normal("z", shape=12)
        pm.StudentT("y", nu=4, mu=effect[GROUP], observed=Y)
        assert conjmc.explain().route == "gibbs"
