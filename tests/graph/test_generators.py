"""Every generator that a result may rest on is held to PyMC's density."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import _default_transform
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import applys_between, explicit_graph_inputs
from scipy import sparse, stats

import conjmc
from conjmc.checks.simulation import DRAW_MODE
from conjmc.graph.compat import FAULTY
from conjmc.graph.density.forward import can_draw, draw_forward
from conjmc.graph.evaluate import generators
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.read.pymc_model import read_model
from tests.oracles import assert_mean, flat_draws

pytestmark = pytest.mark.filterwarnings("ignore:No safe default transform")

COUNT = 12_000
COV, PATH = np.array([[1, 0.3], [0.3, 2]]), np.eye(3, k=1) + np.eye(3, k=-1)


def shares(a):
    return pt.stack([a[0], a[1], 1.5]) / (a.sum() + 1.5)


def normal(*parameters):
    return pm.Normal.dist(*parameters)


# Each takes two positive numbers that change from draw to draw.
DRAWN = {
    "AsymmetricLaplace": lambda a: pm.AsymmetricLaplace.dist(kappa=a, mu=1, b=2),
    "Bernoulli": lambda a: pm.Bernoulli.dist(a / 5),
    "Beta": lambda a: pm.Beta.dist(a, 2),
    "Beta, clipped": lambda a: pm.distributions.continuous.beta(
        a, 2, rng=pt.random.shared_rng(seed=0), return_next_rng=True
    )[1],
    "BetaBinomial": lambda a: pm.BetaBinomial.dist(n=4, alpha=a, beta=2),
    "Binomial": lambda a: pm.Binomial.dist(4, a / 5),
    "CAR": lambda a: pm.CAR.dist(np.arange(3.0), PATH, a[0] / 4, a[1]),
    "Categorical": lambda a: pm.Categorical.dist(shares(a), shape=2),
    "Cauchy": lambda a: pm.Cauchy.dist(1, a),
    "Censored": lambda a: pm.Censored.dist(normal(1, a), 0, 3),
    "Censored counts": lambda a: pm.Censored.dist(pm.Poisson.dist(a), 1, 3),
    "DiracDelta": lambda a: pm.DiracDelta.dist(a),
    "Dirichlet": lambda a: pm.Dirichlet.dist(9 * shares(a)),
    "DirichletMultinomial": lambda a: pm.DirichletMultinomial.dist(3, 4 * shares(a)),
    "DiscreteUniform": lambda a: pm.DiscreteUniform.dist(-1, pt.ceil(a)),
    "DiscreteWeibull": lambda a: pm.DiscreteWeibull.dist(0.7, a),
    "ExGaussian": lambda a: pm.ExGaussian.dist(1, 0.7, nu=a),
    "Exponential": lambda a: pm.Exponential.dist(a),
    "Gamma": lambda a: pm.Gamma.dist(a, 2),
    "Geometric": lambda a: pm.Geometric.dist(a / 4),
    "Gumbel": lambda a: pm.Gumbel.dist(1, a),
    "HalfCauchy": lambda a: pm.HalfCauchy.dist(a),
    "HalfNormal": lambda a: pm.HalfNormal.dist(a),
    "HalfStudentT": lambda a: pm.HalfStudentT.dist(a, 2),
    "HurdleGamma": lambda a: pm.HurdleGamma.dist(a / 4, a, 2),
    "HurdleLogNormal": lambda a: pm.HurdleLogNormal.dist(a / 4, a, 0.5),
    "HurdleNegativeBinomial": lambda a: pm.HurdleNegativeBinomial.dist(0.8, a / 2, 0.7),
    "HurdlePoisson": lambda a: pm.HurdlePoisson.dist(a / 4, a),
    "HurdlePoisson, rare": lambda a: pm.HurdlePoisson.dist(0.6, 1e-7 * a),
    "HyperGeometric": lambda a: pm.HyperGeometric.dist(12, 5, pt.ceil(2 * a).astype(int)),
    "Interpolated": lambda a: pm.Interpolated.dist(np.array([0, 1, 3.0]), np.array([1, 3, 0.5])),
    "InverseGamma": lambda a: pm.InverseGamma.dist(a, 2),
    "KroneckerNormal": lambda a: pm.KroneckerNormal.dist(a, [COV, 2 * np.eye(1)], sigma=a[0]),
    "Kumaraswamy": lambda a: pm.Kumaraswamy.dist(a, 2),
    "Laplace": lambda a: pm.Laplace.dist(1, a),
    "Logistic": lambda a: pm.Logistic.dist(1, a),
    "LogitNormal": lambda a: pm.LogitNormal.dist(a - 2, 0.7, shape=(1, 2)),
    "LogNormal": lambda a: pm.LogNormal.dist(a, 0.5),
    "MatrixNormal": lambda a: pm.MatrixNormal.dist(a[:, None], rowcov=COV, colcov=a[:1, None]),
    "Mixture": lambda a: pm.Mixture.dist([0.3, 0.7], [normal(a), pm.Laplace.dist(-1, a)]),
    "Moyal": lambda a: pm.Moyal.dist(1, a),
    "Multinomial": lambda a: pm.Multinomial.dist(3, shares(a)),
    "MvNormal": lambda a: pm.MvNormal.dist(a, COV * a[0]),
    "MvStudentT": lambda a: pm.MvStudentT.dist(2 + a[1], mu=a, scale=COV),
    "NegativeBinomial": lambda a: pm.NegativeBinomial.dist(a, 3),
    "Normal": lambda a: normal(1, a),
    "NormalMixture": lambda a: pm.NormalMixture.dist(a / a.sum(), a, [0.3, 1]),
    "OrderedLogistic": lambda a: pm.OrderedLogistic.dist(a, [1, 2.5]),
    "Pareto": lambda a: pm.Pareto.dist(a, 2),
    "Poisson": lambda a: pm.Poisson.dist(a),
    "PolyaGamma": lambda a: pm.PolyaGamma.dist(a, 1.0),
    "RandomWalk": lambda a: pm.RandomWalk.dist(normal(a[0], 0.5), pm.Laplace.dist(1, a[1]), 2),
    "Rice": lambda a: pm.Rice.dist(a, 0.7),
    "SkewNormal": lambda a: pm.SkewNormal.dist(alpha=a, mu=1, sigma=2),
    "SkewStudentT": lambda a: pm.SkewStudentT.dist(a, 2, mu=1, sigma=2),
    "StickBreakingWeights": lambda a: pm.StickBreakingWeights.dist(a[0], 2),
    "StudentT": lambda a: pm.StudentT.dist(a, mu=1, sigma=2),
    "Triangular": lambda a: pm.Triangular.dist(-1, 4, a),
    "TruncatedNormal": lambda a: pm.TruncatedNormal.dist(a, 2, lower=0.5, upper=4),
    "TruncatedNormal, far": lambda a: pm.TruncatedNormal.dist(0, a, lower=100),
    "Uniform": lambda a: pm.Uniform.dist(-1, a),
    "VonMises": lambda a: pm.VonMises.dist(2, a),
    "Wald": lambda a: pm.Wald.dist(a, 3, alpha=0.5),
    "Weibull": lambda a: pm.Weibull.dist(a, 2),
    "Wishart": lambda a: pm.Wishart.dist(5, COV * a[0]),
    "ZeroInflatedPoisson": lambda a: pm.ZeroInflatedPoisson.dist(a / 4, a),
    "ZeroSumNormal": lambda a: pm.ZeroSumNormal.dist(a[0], shape=3),
}
SIMULATED = {
    "AR": lambda a: pm.AR.dist([0.4, 0.5], a[0], constant=True, init_dist=normal(1, 2), steps=2),
    "EulerMaruyama": lambda a: pm.EulerMaruyama.dist(
        0.5, lambda x, rate: (-rate * x, 1.5), [a[0]], init_dist=normal(1, 2), steps=2
    ),
    "GARCH11": lambda a: pm.GARCH11.dist(a[0], 0.4, 0.3, 0.7, steps=2),
    "LKJCholeskyCov": lambda a: pm.distributions.multivariate._LKJCholeskyCov.dist(
        n=2, eta=a[0], sd_dist=pm.Gamma.dist(5, 2)
    ),
    "LKJCorr": lambda a: pm.LKJCorr.dist(n=3, eta=a[0]),
    "Truncated, by inversion": lambda a: pm.Truncated.dist(pm.Laplace.dist(1, a), 0, 4),
    "Truncated, by rejection": lambda a: pm.Truncated.dist(pm.Poisson.dist(a), 1, 4, 40),
    # conjmc has generators of its own for these.
    **{name: DRAWN[name] for name in ("Bernoulli", "Categorical", "HalfNormal", "Multinomial")},
    **{name: DRAWN[name] for name in ("Cauchy", "StudentT")},
}
SETTINGS = np.array([[1.3, 2.6], [2.9, 1.7]])


def coordinates_and_logp(build, settings, draws):
    """Draws in coordinates whose support is a box, and their log density in those."""
    rv = build(pt.vector("a", shape=(2,)))
    is_real_vector = rv.owner.op.ndim_supp and draws.dtype.kind == "f"
    # A density that loops would be run once for each draw, so it gets them all as one value.
    at_once = type(rv.owner.op).__name__ == "GARCH11RV"
    value = pt.tensor(dtype=rv.dtype, shape=draws.shape[not at_once :])
    coordinates, logp = value, pm.logp(rv, value)
    logp = logp if at_once else logp.sum()
    if is_real_vector and (transform := _default_transform(rv.owner.op, rv)):
        coordinates = transform.forward(value, *rv.owner.inputs)
        logp += transform.log_jac_det(coordinates, *rv.owner.inputs).sum()
    outputs = rewrite_graph([coordinates, logp], include=("ShapeOpt", "canonicalize"), clone=True)
    given = (
        {"a": settings[0], None: draws} if at_once else {"a": Batch(settings), None: Batch(draws)}
    )
    known = {symbol: given[symbol.name] for symbol in explicit_graph_inputs(outputs)}
    with np.errstate(all="ignore"):
        found = batch_evaluator(known, len(draws))(outputs)
    coordinates, logp = found if at_once else (per_draw(x, len(draws)) for x in found)
    return coordinates.reshape(len(draws), -1), logp, is_real_vector


def cells_of(x, bins):
    """Each value's cell and that cell's measure: 1 for an atom, a length, or NaN if it has none."""
    _, which, counts = np.unique(x, return_inverse=True, return_counts=True)
    is_atom = counts[which] > 5
    if is_atom.all() or x.dtype.kind != "f":
        return which, np.ones(len(x))
    edges = np.quantile(x[~is_atom], np.linspace(0.02, 0.98, bins + 1))
    cell = np.searchsorted(edges, x)
    lengths = np.diff(edges, prepend=np.nan, append=np.nan)
    return np.where(is_atom, bins + 2 + which, cell), np.where(is_atom, 1, lengths[cell])


def masses(coordinates, logp, whiten):
    """The density's total mass as each cell tells it, with standard errors.

    If the draws follow p, the mean of 1 / p over a cell, and 0 outside it, is the cell's measure.
    """
    assert np.isfinite(logp).all()
    if whiten:  # so that no cell has corners without draws
        root = np.linalg.cholesky(np.cov(coordinates.T))
        coordinates, logp = (
            np.linalg.solve(root, coordinates.T).T,
            logp + np.linalg.slogdet(root)[1],
        )
    bins = {1: 12, 2: 5}.get(coordinates.shape[1], 3)
    cells, measures = zip(*(cells_of(x, bins) for x in coordinates.T), strict=True)
    terms = np.exp(-logp) / np.prod(measures, axis=0)
    cell = np.ravel_multi_index(cells, np.max(cells, axis=1) + 1)
    _, cell = np.unique(cell, return_inverse=True)
    count, mean, square = (np.bincount(cell, terms**power) / len(logp) for power in range(3))
    kept = np.isfinite(mean) & (count * len(logp) > 100)
    assert count[kept].sum() > 0.7
    return mean[kept], np.sqrt(np.maximum(square - mean**2, 0)[kept] / len(logp))


def assert_follows(build, settings, draws, normalised=True):
    """Each draw was made with its row of `settings`."""
    coordinates, logp, whiten = coordinates_and_logp(build, settings, draws)
    groups = (settings[:, 0] == first for first in np.unique(settings[:, 0]))
    found = [masses(coordinates[rows], logp[rows], whiten) for rows in groups]
    means, errors = map(np.concatenate, zip(*found, strict=True))
    expected = 1 if normalised else np.median(means)
    np.testing.assert_array_less(np.abs(means - expected), 5.5 * errors + 1e-9)


def test_every_entry_has_a_case():
    def ops(cases):
        rvs = [build(pt.constant(SETTINGS[0])) for build in cases.values()]
        return [node.op for node in applys_between([], rvs)]

    drawn, simulated = ops(DRAWN), {type(op) for op in ops(SIMULATED)}
    assert {*generators.IN_NUMPY, *generators.OWN} <= {type(op) for op in drawn}
    assert generators.POSITIVE.keys() <= {type(getattr(op, "base_rv_op", None)) for op in drawn}
    assert generators.COMPILED | (generators.OWN.keys() & generators.IN_NUMPY) <= simulated


@pytest.mark.parametrize("name", DRAWN)
def test_forward_draws_follow_the_density(name):
    if name == "PolyaGamma":
        pytest.importorskip("polyagamma")
    with pm.Model() as model:
        model.register_rv(DRAWN[name](pm.Flat("a", shape=2)), "x")
    graph, parents = read_model(model), {"a": np.tile(SETTINGS, (COUNT, 1))}
    assert can_draw(graph.variables["x"], graph)
    rng = np.random.default_rng(0)
    draws = draw_forward(graph, [graph.variables["x"]], parents, 2 * COUNT, rng)["x"]
    # PyMC leaves a constant out of CAR's density.
    assert_follows(DRAWN[name], parents["a"], draws, normalised=name != "CAR")


def simulate(build):
    rv = change_dist_size(build(pt.constant(SETTINGS[0])), COUNT, expand=True)
    with pytensor.config.change_flags(cxx="", mode=DRAW_MODE):  # for the steps of loops too
        return np.tile(SETTINGS[0], (COUNT, 1)), pm.draw(rv, random_seed=0, mode=DRAW_MODE)


@pytest.mark.parametrize("name", SIMULATED)
def test_simulated_draws_follow_the_density(name):
    if name in FAULTY:
        pytest.skip("calibration refuses it in this PyMC")
    assert_follows(SIMULATED[name], *simulate(SIMULATED[name]))


@pytest.mark.parametrize(
    ("claimed", "drawn"),
    [
        (DRAWN["Gamma"], lambda a: pm.Gamma.dist(a, 2.2)),
        (DRAWN["Poisson"], lambda a: pm.Poisson.dist(1.1 * a)),
        (DRAWN["HurdleGamma"], lambda a: pm.HurdleGamma.dist(a / 4.5, a, 2)),
        (DRAWN["MvNormal"], lambda a: pm.MvNormal.dist(a, np.diag([1, 2]) * a[0])),
    ],
)
def test_the_comparison_notices_a_small_slip(claimed, drawn):
    with pytest.raises(AssertionError, match="not strictly ordered"):
        assert_follows(claimed, *simulate(drawn))


UNOBSERVED = {
    "CAR": (
        lambda rate: pm.CAR("x", np.zeros(3), sparse.csr_matrix(PATH), 0.8, rate),
        np.diag(np.linalg.inv(np.diag([1, 2, 1]) - 0.8 * PATH)) * 3 / 8,
    ),
    "HurdleGamma": (lambda rate: pm.HurdleGamma("x", 0.4, 2, rate), 0.4 * 6 * 9 / 56),
    "HurdleLogNormal": (
        lambda rate: pm.HurdleLogNormal("x", 0.4, pt.log(rate), 0.1),
        4 * np.exp(0.02),
    ),
    "HurdleNegativeBinomial": (
        lambda rate: pm.HurdleNegativeBinomial("x", 0.4, rate, 1),
        0.4 * (1 + 3 * 3 + 2 * 10),
    ),
    "HurdlePoisson": (lambda rate: pm.HurdlePoisson("x", 0.4, 10 * rate), 0.4 * (30 + 1000)),
    "LogitNormal": (
        lambda rate: pm.LogitNormal("x", pt.log(rate), 1e-6),
        stats.gamma(9, scale=1 / 3).expect(lambda r: (r / (1 + r)) ** 2),
    ),
    "TruncatedNormal": (lambda rate: pm.TruncatedNormal("x", 0, rate, lower=0), 10),
}


@pytest.mark.parametrize("name", UNOBSERVED)
def test_an_unobserved_child_keeps_a_model_exact(name):
    child, square = UNOBSERVED[name]
    with pm.Model():
        rate = pm.Gamma("rate", 2, 1)  # its posterior is Gamma(9, 3)
        pm.Poisson("y", rate, observed=[3, 4])
        child(rate)
        tree = conjmc.sample(random_seed=0, route="exact", progressbar=False)
    assert_mean(flat_draws(tree, "x") ** 2, square)


def logit_normal(mu, size):
    return pm.math.sigmoid(pm.Normal.dist(mu, size=size))


@pytest.mark.parametrize(
    "build",
    [
        lambda: pm.CustomDist(
            "x", 0.0, dist=logit_normal, logp=lambda x, mu: -(x**2), class_name="LogitNormal"
        ),
        lambda: pm.CustomDist("x", 0.0, dist=lambda mu, size: pt.exp(logit_normal(mu, size))),
        lambda: pm.Truncated("x", pm.Poisson.dist(2), lower=2),
        lambda: pm.Truncated("x", pm.Poisson.dist(2), lower=1, upper=4),
        lambda: pm.Truncated("x", pm.Binomial.dist(4, 0.5), lower=1),
        lambda: pm.GaussianRandomWalk("x", init_dist=pm.Flat.dist(), steps=2),
    ],
)
def test_a_near_miss_is_not_drawn_forward(build):
    with pm.Model() as model:
        build()
    graph = read_model(model)
    assert not can_draw(graph.variables["x"], graph)


@pytest.mark.parametrize("error", [-9e-6, 9e-6])
def test_shares_that_nearly_sum_to_one_give_no_further_class(error):
    class Highest(np.random.Generator):
        def random(self, size):
            return np.full(size, 1 - 1e-9)

    with pm.Model() as model:
        pm.Categorical("one", p := pt.constant([0.5, 0.5 + error, 0]))
        pm.Multinomial("many", 10**9, p)
    graph = read_model(model)
    draws = draw_forward(graph, graph.free, {}, 3, Highest(np.random.PCG64(0)))
    assert np.all(draws["one"] == 1)
    assert not draws["many"][:, 2].any()


def test_calibration_refuses_pymcs_generator_of_car():
    with pm.Model() as model:
        pm.Normal("y", pm.CAR("phi", np.zeros(3), PATH, 0.5, 2.0), observed=np.zeros(3))
    with pytest.raises(ValueError, match=r"`phi` cannot be drawn.*density of CAR"):
        conjmc.calibrate(model)


@pytest.mark.skipif(not FAULTY, reason="this PyMC's generator is right")
def test_calibration_refuses_an_older_pymcs_generator_of_lkj():
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("cov", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.MvNormal("y", np.zeros(3), chol=chol, observed=np.ones(3))
    with pytest.raises(ValueError, match=r"`cov` cannot be drawn.*density of LKJCholeskyCov"):
        conjmc.calibrate(model)
