"""Small models with nothing to integrate out, against integration on a grid."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.errors import Kind
from conjmc.mcmc.proposal import Proposal
from conjmc.mcmc.search import multistart
from tests.oracles import assert_mean, flat_draws, midpoints

QUIET = {"progressbar": False, "quiet": True}
X, NOISE = np.geomspace(0.2, 12, 14), np.random.default_rng(0).normal(0, 0.25, 14)
# Of three positive parameters, in NumPy or PyTensor.
CURVES = {
    "logistic": lambda x, a, b, c, exp: 4 * a / (1 + exp((6 * b - x) * c / 2)),
    "Gompertz": lambda x, a, b, c, exp: 4 * a * exp(-3 * b * exp(-c * x / 5)),
    "Hill": lambda x, a, b, c, exp: 4 * a / (1 + (6 * b / x) ** c),
    "bi-exponential": lambda x, a, b, c, exp: 2 * a * (exp(-2 * b * x) + exp(-c * x / 4)),
}


def curve_model(curve, copies=1):
    """The copies share nothing but a component, so that each has the posterior of one."""
    y = np.tile(curve(X, 1, 1, 1, np.exp) + NOISE, (copies, 1))
    with pm.Model() as model:
        theta = pm.LogNormal("theta", [[0], [0], [0], [-1.4]], 0.6, shape=(4, copies))[..., None]
        pm.Normal("y", curve(X, theta[0], theta[1], theta[2], pt.exp), theta[3], observed=y)
    return model


def integrated(curve):
    """The log evidence, and the first two moments of the parameters' logs."""
    logs, y = midpoints(-3.6, 3.6, 72), curve(X, 1, 1, 1, np.exp) + NOISE
    axes = [midpoints(-1.2, 2, 90), logs, logs, midpoints(-2.8, 0.4, 24)]
    grid = np.meshgrid(*axes, indexing="ij", sparse=True)
    squares = sum(
        (v - curve(x, *map(np.exp, grid[:3]), np.exp)) ** 2 for x, v in zip(X, y, strict=True)
    )
    heights = -squares / (2 * np.exp(2 * grid[3])) - len(X) * (grid[3] + np.log(2 * np.pi) / 2)
    heights += sum(stats.norm.logpdf(x, m, 0.6) for x, m in zip(grid, [0, 0, 0, -1.4], strict=True))
    weights = np.exp(heights - heights.max())
    margins = [weights.sum(tuple({0, 1, 2, 3} - {i})) / weights.sum() for i in range(4)]
    moments = [[w @ x**k for w, x in zip(margins, axes, strict=True)] for k in (1, 2)]
    return heights.max() + np.log(weights.sum() * np.prod([x[1] - x[0] for x in axes])), moments


@pytest.mark.parametrize("name", CURVES)
def test_curves_agree_with_integration(name):
    log_evidence, moments = integrated(CURVES[name])
    for copies in (1, 3) if name != "bi-exponential" else (1,):  # three of it go to NUTS
        model = curve_model(CURVES[name], copies)
        tree = conjmc.sample(model=model, route="collapsed", random_seed=0, **QUIET)
        logs = np.log(flat_draws(tree, "theta")).mT
        for power, expected in enumerate(moments, 1):
            assert_mean(logs**power, expected, errors=6)  # the draws are not quite independent
        assert conjmc.log_evidence(model) == pytest.approx(copies * log_evidence, abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_modes_get_their_weights(seed):
    """The likelihood is even in each root, so only the prior tells the signs apart."""
    means = np.array([0.2, -0.1, 3, 3])
    with pm.Model():
        pm.Logistic("y", pm.Normal("root", means) ** 2, 0.1, observed=np.full(4, 4.0))
        roots = flat_draws(conjmc.sample(route="collapsed", random_seed=seed, **QUIET), "root")
    assert_mean(roots[:, :2] > 0, special.expit(4 * means[:2]), errors=6)


def test_many_rows_and_unknowns_are_left_to_nuts(monkeypatch):
    monkeypatch.setattr(multistart._Searches, "__init__", None)  # so before any search
    group = np.arange(20_000) % 30
    with pm.Model():
        pm.Logistic("y", pt.tanh(pm.Gumbel("b", 0, 1, shape=30)[group]), observed=np.sin(group))
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert explanation.refusals[0].kind is Kind.TOO_EXPENSIVE
    assert "30 unknowns of `b` at once" in repr(explanation)


def test_a_poor_fit_in_many_dimensions_shows_before_the_hard_search(monkeypatch):
    monkeypatch.setattr(multistart._Searches, "temper", None)
    with pm.Model():
        points = pm.Gumbel("points", 0, 2, shape=(2, 12))
        pm.Logistic("y", pt.sqrt((points**2).sum(0)), 0.01, observed=np.full(12, 2.0))
        with pytest.raises(conjmc.NotConjugateError, match="does not mix on `points`"):
            conjmc.sample(route="collapsed", random_seed=0, **QUIET)


def test_a_proposal_fits_points_that_differ_only_by_rounding():
    rng = np.random.default_rng(0)
    points = np.column_stack([37 + np.spacing(37.0) * rng.integers(2, size=4000), rng.random(4000)])
    drawn, logps = Proposal.fitted(points, np.full(4000, 1 / 4000), rng).draw(rng, 100)
    assert np.isfinite(logps).all()
    assert np.abs(drawn[:, 0] - 37).max() < 1e-9
