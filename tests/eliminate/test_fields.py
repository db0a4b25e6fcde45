"""CAR, ICAR and linear SDEs under Normal data, against PyMC's density and dense algebra."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg, sparse, stats

import conjmc
from conjmc.eliminate.remainder import marginalise
from conjmc.errors import ImproperError, Kind
from conjmc.gaussian.subtrees import subtree_basis
from conjmc.graph.read.multimodality import is_regular
from conjmc.graph.read.pymc_model import read_model
from tests.oracles import STABILISED, gaussian_posterior, grid_posterior, log_joint, midpoints


def lattice(rows, columns):
    down, across = (np.eye(n, k=1) + np.eye(n, k=-1) for n in (rows, columns))
    return (np.kron(down, np.eye(columns)) + np.kron(np.eye(rows), across)).astype(int)


MAP = lattice(2, 3)
MAP[0, 4] = MAP[4, 0] = 1  # so that the spectrum is not symmetric
ISLANDS = linalg.block_diag(lattice(1, 3), [[0]], lattice(1, 2))
WEIGHTED = MAP * np.add.outer(range(6), range(6)) / 4 + np.diag([0, 0.5, 0, 0, 2, 0])
Y = np.array([0.3, -1.2, 2.0, 0.7, 1.1, -0.4])
X = np.linspace(-1, 1, 6)


def noisy(mean, sigma=0.7, y=Y):
    return pm.Normal("y", mean, sigma, observed=y)


def car(mu=X, w=MAP, alpha=0.8, tau=1.5, **options):
    return pm.CAR("x", mu, w, alpha, tau, **options)


def reverting(x, rate, level, sigma):
    return rate * (level - x), sigma


def sde(*parameters, function=reverting, **options):
    start = pm.Normal.dist(0.5, 2)
    return pm.EulerMaruyama("x", 0.3, function, parameters, **{"init_dist": start} | options)


def bym2(w=MAP, y=Y):
    sigma, rho = pm.HalfNormal("sigma"), pm.Beta("rho", 0.5, 0.5)
    phi, theta = pm.ICAR("x", w), pm.Normal("theta", shape=len(w))
    noisy(sigma * (pt.sqrt(rho / 0.6) * phi + pt.sqrt(1 - rho) * theta), y=y)


def gaussian_given(model, shapes, **remainder):
    """The mean, covariance and log integral of PyMC's density in the variables of `shapes`."""
    density = model if callable(model) else log_joint(model, STABILISED)
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])

    def of_vector(vector):
        parts = zip(shapes.items(), np.split(vector, ends), strict=False)
        return density({name: x.reshape(shape) for (name, shape), x in parts} | remainder)

    return gaussian_posterior(of_vector, ends[-1])


GAUSSIAN = {
    "ICAR": lambda: noisy(pm.Flat("b") + 1.5 * pm.ICAR("x", MAP, sigma=0.8)),
    "ICAR with a loose sum": lambda: noisy(pm.ICAR("x", MAP + np.eye(6), zero_sum_stdev=0.2)),
    "ICAR with islands": lambda: noisy(pm.Normal("b") + pm.ICAR("x", ISLANDS)),
    "ICAR with unseen areas": lambda: noisy(pm.ICAR("x", MAP)[[0, 0, 1, 5, 5, 5]]),
    "CAR": lambda: noisy(car(pm.Normal("b") * X)),
    "sparse CAR": lambda: noisy(car(w=sparse.csr_matrix(MAP), alpha=-0.6)),
    "weighted CAR": lambda: noisy(car(w=pm.Data("w", WEIGHTED))),
    "CAR with islands": lambda: noisy(car(w=linalg.block_diag(lattice(1, 4), lattice(1, 2)))),
    "two CARs": lambda: noisy(car(shape=(2, 6)), y=np.stack([Y, Y**2])),
    "observed CARs": lambda: car(pm.Normal("b") * X, observed=np.stack([Y, Y**2])),
    "observed CAR with a gap": lambda: car(pm.Normal("b") * X, observed=np.where(Y < 2, Y, np.nan)),
    "SDE": lambda: noisy(sde(0.9, pm.Normal("b"), 0.6, steps=5)),
    "two SDEs": lambda: noisy(sde([0.9, -0.2], 1.0, [0.6, 2], shape=(2, 3)), y=Y.reshape(2, 3)),
    "observed nonlinear SDE": lambda: sde(
        pm.Normal("b"), function=lambda x, b: (b * pt.sin(x), 1 + x**2), observed=Y
    ),
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("name", GAUSSIAN)
def test_fields_with_fixed_parameters_are_exact(name):
    with pm.Model() as model:
        GAUSSIAN[name]()
    post = conjmc.posterior(model)
    shapes = {rv.name: post[rv.name].mean().shape for rv in model.free_RVs}
    mean, cov, log_evidence = gaussian_given(model, shapes)
    assert post.route == "exact"
    assert_allclose(np.concatenate([post[k].mean().ravel() for k in shapes]), mean, atol=1e-7)
    assert_allclose(np.concatenate([post[k].var().ravel() for k in shapes]), cov.diagonal(), 1e-6)
    if "SDE" in name:
        assert_allclose(post.log_evidence, log_evidence)
    else:
        with pytest.raises(ValueError, match=r"no evidence.*(CAR|Flat)"):
            conjmc.log_evidence(model)


def positive(name):
    return pm.Gamma(name, 3, 4)


GIVEN = {
    "scaled ICAR": lambda: noisy(pm.HalfNormal("s") * pm.ICAR("x", MAP)),
    "centred ICAR": lambda: noisy(pm.ICAR("x", MAP, positive("t") ** -0.5), pm.HalfNormal("s")),
    "centred ICAR with islands": lambda: noisy(pm.ICAR("x", ISLANDS, pm.HalfNormal("s"))),
    "ICAR with an unknown sum": lambda: noisy(pm.ICAR("x", MAP, 2, pm.HalfNormal("s"))),
    "BYM": lambda: noisy(
        pm.ICAR("x", MAP, pm.HalfNormal("s")) + pm.Normal("theta", 0, pm.HalfNormal("t"), shape=6)
    ),
    "BYM2": bym2,
    "CAR": lambda: noisy(car(alpha=pm.Uniform("a", -1, 1), tau=positive("t"))),
    "sparse CAR": lambda: noisy(
        car(pm.HalfNormal("s") * X, sparse.csc_matrix(WEIGHTED), pm.Beta("a", 2, 2))
    ),
    "two CARs": lambda: noisy(
        car(alpha=pm.Beta("a", 2, 2), tau=positive("t"), shape=(2, 6)), y=np.stack([Y, Y**2])
    ),
    "observed CAR": lambda: car(
        pm.Normal("b") * X, alpha=pm.Beta("a", 2, 2), tau=positive("t"), observed=Y
    ),
    "SDE": lambda: noisy(sde(positive("t"), pm.Normal("b"), pm.HalfNormal("s"), steps=5)),
    "SDE with a signed rate": lambda: noisy(sde(pm.Normal("a"), 0.0, 0.6, steps=5)),
}


@pytest.mark.filterwarnings("ignore:divide by zero")  # which the planner silences
@pytest.mark.parametrize("name", GIVEN)
def test_the_marginal_is_the_integral_of_pymcs_density(name):
    with pm.Model() as model:
        GIVEN[name]()
    graph = read_model(model)
    marginalised, density = marginalise(graph, {}), log_joint(model, STABILISED)
    marginal = marginalised.cases[0].marginal
    shapes = {k: form.shape for k, form in marginal.conjugate.forms.items()}
    state = marginal.at(np.random.default_rng(0).normal(0, 1.5, (2, marginal.dimension)))
    expected = [
        gaussian_given(density, shapes, **{k: x[i, ...] for k, x in state.values.items()})[2]
        for i in range(2)
    ]
    assert marginalised.integrated == {"x", "b", "theta"} & {v.name for v in graph.free}
    assert_allclose(state.log_density - state.log_jacobian, expected, atol=1e-5)
    assert is_regular(graph) == ("signed" not in name)


def test_a_car_shares_a_gamma_precision_with_its_data():
    with pm.Model():
        t = positive("t")
        noisy(car(tau=2 * t), t**-0.5)
        post = conjmc.posterior()
    cov = np.linalg.inv(2 * (np.diag(MAP.sum(0)) - 0.8 * MAP)) + np.eye(6)
    assert post.route == "exact"
    assert_allclose(post["t"].mean(), (3 + 3) / (4 + (Y - X) @ np.linalg.solve(cov, Y - X) / 2))


def test_alpha_has_no_mass_outside_its_range():
    def log_density(alpha):
        cov = np.linalg.inv(1.5 * (np.diag(MAP.sum(0)) - alpha * MAP)) + 0.49 * np.eye(6)
        return stats.norm.logpdf(alpha) + stats.multivariate_normal(X, cov).logpdf(Y)

    with pm.Model() as model:
        noisy(car(alpha=pm.Normal("a")))
    marginal = marginalise(read_model(model), {}).cases[0].marginal
    alphas = np.array([-3, -1.01, -0.99, 0.2, 0.99, 1.01])
    found = marginal.log_density(alphas[:, None])
    assert np.isneginf(found[np.abs(alphas) > 1]).all()
    assert np.ptp(found[2:5] - np.vectorize(log_density)(alphas[2:5])) < 1e-9


def test_a_map_too_large_to_factor_densely():
    w, rng = lattice(12, 12), np.random.default_rng(0)
    y = 3 + np.sin(np.arange(144) / 20) + rng.normal(0, 0.5, 144)
    with pm.Model():
        noisy(pm.Normal("b", 0, 5) + pm.HalfNormal("s") * pm.ICAR("x", w), 0.5, y)
        post = conjmc.posterior()
    prior = np.linalg.inv(np.diag(w.sum(0)) - w + 0.144**-2)
    scales = midpoints(0, 1.2, 60)
    covs = scales[:, None, None] ** 2 * prior + 25 + 0.25 * np.eye(144)
    solved = np.linalg.solve(covs, y[:, None])[..., 0]
    heights = -(np.linalg.slogdet(covs)[1] + solved @ y + scales**2) / 2
    _, weights = grid_posterior(lambda _: heights, scales)
    assert post.route == "quadrature"
    assert_allclose(post["s"].mean(), weights @ scales, rtol=1e-3)
    assert_allclose(post["x"].mean(), (weights * scales) @ solved @ prior, atol=1e-3)


@pytest.mark.parametrize(
    "field",
    [
        lambda: pm.HalfNormal("s") * pm.ICAR("x", MAP),
        lambda: car(w=sparse.csr_matrix(MAP)),
        lambda: sde(0.9, 0.0, 0.6, steps=5),
    ],
)
def test_a_saved_field_updates(field, tmp_path):
    with pm.Model() as once:
        noisy(field())
    with pm.Model() as twice:
        noisy(field(), y=np.stack([Y, Y**2]))
    conjmc.posterior(once).save(tmp_path / "field.nc")
    post = conjmc.load(tmp_path / "field.nc", once).update({"y": Y**2})
    assert_allclose(post["x"].mean(), conjmc.posterior(twice)["x"].mean(), atol=1e-4)


@given(st.integers(2, 30), st.floats(0, 1), st.integers(0, 1000))
def test_the_subtree_basis_keeps_volume_and_has_the_sum_as_an_unknown(size, share, seed):
    w = np.triu(np.random.default_rng(seed).random((size, size)) < share**2)
    basis = subtree_basis(sparse.csr_array(1.0 * (w | w.T))).toarray()
    assert_allclose(abs(np.linalg.det(basis)), 1)
    assert sorted(basis.sum(0)) == [0] * (size - 1) + [1]
    assert np.count_nonzero(basis) == 2 * size - 1


LONG, LARGE = np.tile(Y, 8), lattice(6, 8)
NEAR_MISSES = {
    "nonlinear drift": lambda: noisy(
        sde(1.0, function=lambda x, a: (-(x**3), a), steps=47), y=LONG
    ),
    "noise that grows": lambda: noisy(sde(1.0, function=lambda x, a: (x, a * x), steps=47), y=LONG),
    "heavy start": lambda: noisy(sde(1, 0, 1, init_dist=pm.StudentT.dist(3), steps=47), y=LONG),
    "unknown map": lambda: noisy(car(0 * LONG, pt.exp(pm.Normal("a") * LARGE) * LARGE), y=LONG),
    "batch of ICARs": lambda: noisy(pm.ICAR("x", LARGE, shape=(48, 48))[0], y=LONG),
    "scaled islands": lambda: bym2(linalg.block_diag(lattice(6, 7), MAP), LONG),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_refused_before_the_guard(name):
    with pm.Model() as model:
        NEAR_MISSES[name]()
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert Kind.GUARD not in {refusal.kind for refusal in explanation.refusals}
    assert ("2 unconnected parts" in str(explanation)) == ("islands" in name)
    assert name != "nonlinear drift" or not is_regular(read_model(model))


@pytest.mark.parametrize(
    "write",
    [
        lambda: noisy(pm.ICAR("x", ISLANDS)[:3], y=Y[:3]),
        lambda: noisy(pm.ICAR("x", ISLANDS, pm.HalfNormal("s"))[:3], y=Y[:3]),
        lambda: noisy(pm.Flat("b") * (np.arange(6) == 3) + pm.Flat("c") + pm.ICAR("x", ISLANDS)),
    ],
)
def test_islands_whose_levels_are_not_determined_are_improper(write):
    with pm.Model():
        write()
        with pytest.raises(ImproperError, match=r"`x`.*unconnected parts"):
            conjmc.posterior()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"w": ISLANDS}, "area 3 has no neighbour"),
        ({"w": np.triu(MAP)}, "symmetric"),
        ({"alpha": 1.0}, "-1 < alpha < 1"),
        ({"alpha": 0.5, "tau": -1.0}, "tau > 0"),
    ],
)
def test_an_invalid_car_is_named(options, message):
    with pm.Model():
        noisy(car(**{"mu": pm.Normal("b") * X, "tau": positive("t")} | options))
        with pytest.raises(ValueError, match=rf"`x` \(CAR\).*{message}"):
            conjmc.posterior()
