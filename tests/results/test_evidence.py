"""There is an evidence only where every density integrates to 1."""

import functools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.graph import compat
from conjmc.graph.density.logp import total_logp
from conjmc.graph.density.normalised import NORMALISED, why_unnormalised
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.read.pymc_model import read_model

Y = np.array([0.3, 1.1, 0.7, 1.9])
PATH = np.eye(3, k=1, dtype=int) + np.eye(3, k=-1, dtype=int)
COV = np.array([[1.5, 0.4], [0.4, 0.8]])
START = pm.Normal.dist(0.5, 0.7)


def grid(*axes):
    """The product of rules, each of nodes and weights."""
    nodes, weights = (np.meshgrid(*each, indexing="ij") for each in zip(*axes, strict=True))
    return np.stack(nodes, -1).reshape(-1, len(axes)), np.prod(weights, axis=0).ravel()


def line(count=20_001, reach=16):
    t, step = np.linspace(-reach, reach, count, retstep=True)
    return np.sinh(t), np.cosh(t) * step


def above(lower=0.0, count=2001, reach=20):
    t, step = np.linspace(-reach, reach, count, retstep=True)
    return lower + np.exp(t), np.exp(t) * step


def between(lower, upper, count=400):
    x, weights = special.roots_legendre(count)
    return lower + (x + 1) * (upper - lower) / 2, weights * (upper - lower) / 2


def with_atoms(rule, *atoms):
    return np.append(rule[0], atoms), np.append(rule[1], np.ones(len(atoms)))


def mapped(rule, function, jacobian=lambda *x: 1):
    return np.array([function(*x) for x in rule[0]]), rule[1] * jacobian(*rule[0].T)


WHOLE = np.arange(-5, 300), np.ones(305)
PLANE = grid(line(81, 4), line(81, 4))
UNIT = between(0, 1, 30)
SIMPLEX = mapped(
    grid(UNIT, UNIT), lambda a, b: [a, (1 - a) * b, (1 - a) * (1 - b)], lambda a, b: 1 - a
)
SPLITS = np.array([[k, 6 - k] for k in range(7)]), np.ones(7)
# A Cholesky factor of two rows, by their lengths and their correlation.
FACTORS = grid(above(0, 31, 5), above(0, 31, 5), between(-1, 1, 12))
PACKED = mapped(
    FACTORS,
    lambda s, t, r: [s, t * r, t * np.sqrt(1 - r**2)],
    lambda s, t, r: t / np.sqrt(1 - r**2),
)
MATRICES = mapped(
    FACTORS,
    lambda s, t, r: [[s * s, s * t * r], [s * t * r, t * t]],
    lambda s, t, r: 4 * (s * t) ** 2,
)
# Of three rows. The density is of the elements below the diagonal.
CORRELATIONS = mapped(
    grid(*[between(-1, 1, 14)] * 3),
    lambda a, b, c: [
        [1, 0, 0],
        [a, np.sqrt(1 - a**2), 0],
        [b, c * np.sqrt(1 - b**2), np.sqrt((1 - b**2) * (1 - c**2))],
    ],
    lambda a, b, c: np.sqrt(1 - b**2),
)

# A distribution's arguments, and a rule that integrates over its support.
EXAMPLES = {
    pm.AsymmetricLaplace: ({"kappa": 2, "mu": 1, "b": 0.7}, line()),
    pm.AR: ({"rho": [0.6], "sigma": 1.3, "init_dist": START, "shape": 2}, PLANE),
    pm.Bernoulli: ({"p": 0.3}, WHOLE),
    pm.Beta: ({"alpha": 2.5, "beta": 3}, between(0, 1)),
    pm.BetaBinomial: ({"n": 7, "alpha": 2.5, "beta": 3}, WHOLE),
    pm.Binomial: ({"n": 7, "p": 0.3}, WHOLE),
    pm.Categorical: ({"p": [0.2, 0.3, 0.5]}, WHOLE),
    pm.Cauchy: ({"alpha": 1, "beta": 2}, line()),
    pm.Censored: ({"dist": START, "lower": 0, "upper": 1}, with_atoms(between(0, 1), 0, 1)),
    pm.CustomDist: ({"dist": lambda size: pt.exp(pm.Logistic.dist(1, 0.5, size=size))}, above()),
    pm.DiracDelta: ({"c": 3}, WHOLE),
    pm.Dirichlet: ({"a": [2.0, 3, 4]}, SIMPLEX),
    pm.DirichletMultinomial: ({"n": 6, "a": [2.0, 3]}, SPLITS),
    pm.DiscreteUniform: ({"lower": -2, "upper": 4}, WHOLE),
    pm.DiscreteWeibull: ({"q": 0.7, "beta": 1.2}, WHOLE),
    pm.EulerMaruyama: (
        {
            "dt": 0.5,
            "sde_fn": lambda x, a: (-a * x, a),
            "sde_pars": [1.5],
            "init_dist": START,
            "shape": 2,
        },
        PLANE,
    ),
    pm.ExGaussian: ({"mu": 1, "sigma": 2, "nu": 3}, line()),
    pm.Exponential: ({"lam": 2}, above()),
    pm.GARCH11: (
        {"omega": 1.0, "alpha_1": 0.3, "beta_1": 0.2, "initial_vol": 1.2, "shape": 2},
        PLANE,
    ),
    pm.Gamma: ({"alpha": 2.5, "beta": 3}, above()),
    pm.GaussianRandomWalk: ({"mu": 0.2, "sigma": 1.3, "init_dist": START, "shape": 2}, PLANE),
    pm.Geometric: ({"p": 0.3}, WHOLE),
    pm.Gumbel: ({"mu": 1, "beta": 2}, line(reach=6)),
    pm.HalfCauchy: ({"beta": 2}, above()),
    pm.HalfNormal: ({"sigma": 2}, above()),
    pm.HalfStudentT: ({"nu": 3, "sigma": 2}, above()),
    pm.HurdleGamma: ({"psi": 0.7, "alpha": 2.5, "beta": 3}, with_atoms(above(), 0)),
    pm.HurdlePoisson: ({"psi": 0.7, "mu": 2.5}, WHOLE),
    pm.HyperGeometric: ({"N": 20, "k": 8, "n": 6}, WHOLE),
    pm.Interpolated: (
        {"x_points": np.arange(3.0), "pdf_points": np.array([1.0, 5, 2])},
        between(0, 2),
    ),
    pm.InverseGamma: ({"alpha": 2.5, "beta": 3}, above()),
    pm.KroneckerNormal: ({"mu": np.zeros(2), "covs": [COV, 2 * np.eye(1)], "sigma": 0.5}, PLANE),
    pm.Kumaraswamy: ({"a": 2, "b": 3}, between(0, 1)),
    pm.Laplace: ({"mu": 1, "b": 2}, line()),
    pm.LKJCholeskyCov: (
        {"n": 2, "eta": 3, "sd_dist": pm.LogNormal.dist(0, 0.7), "compute_corr": False},
        PACKED,
    ),
    pm.LKJCorr: ({"n": 3, "eta": 3}, CORRELATIONS),
    pm.Logistic: ({"mu": 1, "s": 2}, line(reach=6)),
    pm.LogitNormal: ({"mu": 0.5, "sigma": 0.7}, between(0, 1)),
    pm.LogNormal: ({"mu": 1, "sigma": 2}, above()),
    pm.MatrixNormal: (
        {"mu": np.zeros((2, 1)), "rowcov": COV, "colcov": 2 * np.eye(1)},
        (PLANE[0][..., None], PLANE[1]),
    ),
    pm.Moyal: ({"mu": 1, "sigma": 2}, line(reach=6)),
    pm.Multinomial: ({"n": 6, "p": [0.3, 0.7]}, SPLITS),
    pm.MvNormal: ({"mu": [0.5, 0], "cov": COV}, PLANE),
    pm.MvStudentT: ({"nu": 6, "mu": [0.5, 0], "scale": COV}, PLANE),
    pm.NegativeBinomial: ({"mu": 3, "alpha": 2.5}, WHOLE),
    pm.Normal: ({"mu": 1, "sigma": 2}, line()),
    pm.NormalMixture: ({"w": [0.3, 0.7], "mu": [0, 2], "sigma": [1, 3]}, line()),
    pm.Pareto: ({"alpha": 2.5, "m": 3}, above(3)),
    pm.Poisson: ({"mu": 2.5}, WHOLE),
    pm.Rice: ({"nu": 1.5, "sigma": 2}, between(0, 30)),
    pm.SkewNormal: ({"mu": 1, "sigma": 2, "alpha": 3}, line()),
    pm.SkewStudentT: ({"a": 2, "b": 3, "mu": 1, "sigma": 2}, line(reach=8)),
    pm.StickBreakingWeights: ({"alpha": 3, "K": 2}, SIMPLEX),
    pm.StudentT: ({"nu": 3, "mu": 1, "sigma": 2}, line()),
    pm.Triangular: ({"lower": 0, "c": 1, "upper": 3}, between(0, 3)),
    pm.Truncated: ({"dist": pm.Gamma.dist(2, 1), "lower": 0.5, "upper": 3}, between(0.5, 3)),
    pm.TruncatedNormal: ({"mu": 1, "sigma": 2, "lower": 0.5}, above(0.5)),
    pm.Uniform: ({"lower": 1, "upper": 4}, between(1, 4)),
    pm.VonMises: ({"mu": 1, "kappa": 2}, between(-np.pi, np.pi)),
    pm.Wald: ({"mu": 1, "lam": 2, "alpha": 0.5}, above(0.5)),
    pm.Weibull: ({"alpha": 2.5, "beta": 3}, above()),
    pm.Wishart: ({"nu": 7, "V": COV / 7}, (MATRICES[0], MATRICES[1])),
    pm.ZeroInflatedPoisson: ({"psi": 0.7, "mu": 2.5}, WHOLE),
    pm.ZeroSumNormal: (
        {"sigma": 2, "shape": 2},
        mapped(grid(line(201, 4)), lambda x: [x, -x], lambda x: 2**0.5),
    ),
}


@functools.cache
def example(distribution):
    with pm.Model() as model:
        distribution("x", **EXAMPLES[distribution][0])
    return read_model(model)


def test_each_listed_distribution_has_an_example():
    assert {example(each).variables["x"].label for each in EXAMPLES} >= NORMALISED


def assert_normalised(graph, nodes, weights, is_faulty):
    """The density integrates to 1 and has an evidence, or in a PyMC that gets it wrong, neither."""
    assert bool(why_unnormalised(graph)) == is_faulty
    variable = graph.variables["x"]
    term, aliases = total_logp(graph, variable)
    with np.errstate(all="ignore"):
        evaluate = batch_evaluator(
            {**graph.data, variable.symbol: Batch(nodes)}, len(nodes), None, aliases
        )
        density = np.exp(per_draw(evaluate([term])[0], len(nodes)))
    assert (density @ weights != pytest.approx(1, abs=1e-3)) == is_faulty


@pytest.mark.parametrize("distribution", EXAMPLES, ids=lambda each: each.__name__)
def test_each_listed_distribution_integrates_to_one(distribution):
    is_faulty = distribution.__name__ in compat.FAULTY
    assert_normalised(example(distribution), *EXAMPLES[distribution][1], is_faulty)


@pytest.mark.parametrize(
    ("distribution", "rule"), [(pm.Wald, between(2, 4)), (pm.DiscreteUniform, WHOLE)]
)
def test_a_truncation_rests_on_the_distribution_function(distribution, rule):
    with pm.Model() as model:
        pm.Truncated("x", distribution.dist(1, 5), lower=2, upper=4)
    assert_normalised(read_model(model), *rule, distribution.__name__ in compat.FAULTY_CDFS)


def scale():
    return pm.HalfNormal("s")


def lkj(sd_dist):
    chol, *_ = pm.LKJCholeskyCov("bad", n=2, eta=2, sd_dist=sd_dist)
    pm.MvNormal("y", np.zeros(2), chol=chol, observed=np.c_[Y, Y[::-1]])


WITHOUT = {
    "a flat start": (
        lambda: pm.GaussianRandomWalk("bad", sigma=scale(), init_dist=pm.Flat.dist(), observed=Y),
        "improper, as Flat",
    ),
    "a flat start, unobserved": (
        lambda: pm.Normal(
            "y", pm.AR("bad", [0.5], init_dist=pm.Flat.dist(), shape=2), observed=Y[:2]
        ),
        "improper, as Flat",
    ),
    "a flat component": (
        lambda: pm.Mixture(
            "bad", [0.9, 0.1], [pm.Normal.dist(0, scale()), pm.Flat.dist()], observed=Y
        ),
        "improper, as Flat",
    ),
    "a flat likelihood": (
        lambda: (pm.HalfFlat("bad", observed=Y), pm.Normal("y", pm.Normal("mu"), observed=Y)),
        "improper, as HalfFlat",
    ),
    "flat inside a CustomDist": (
        lambda: pm.CustomDist(
            "bad", pm.Normal("mu"), dist=lambda mu, size: mu + pm.Flat.dist(size=size), observed=Y
        ),
        "improper, as Flat",
    ),
    "ICAR": (
        lambda: pm.Normal("y", pm.ICAR("bad", PATH, zero_sum_stdev=0.1), observed=Y[:3]),
        "improper, as ICAR",
    ),
    "repeated data": (
        lambda: pm.HalfStudentT("bad", 3, scale(), shape=(2, 4), observed=Y[None]),
        "repeats its data",
    ),
    "a signed sd_dist": (lambda: lkj(pm.Normal.dist(0, 2)), "`sd_dist`"),
    "a hand-written density": (
        lambda: pm.CustomDist(
            "bad", pm.Normal("mu"), logp=lambda y, mu: -((y - mu) ** 2), observed=Y
        ),
        "hand-written `logp`",
    ),
    "an atom beside a density": (
        lambda: pm.Mixture(
            "bad",
            [0.5, 0.5],
            [pm.Censored.dist(START, 0.3, None), pm.Normal.dist(0, scale())],
            observed=Y,
        ),
        "single values",
    ),
    "a Potential": (lambda: pm.Potential("bad", -scale()), "unnormalised"),
    "an ordering": (
        lambda: pm.Normal("bad", shape=2, transform=pm.distributions.transforms.ordered),
        "unnormalised",
    ),
}


@pytest.mark.parametrize("name", WITHOUT)
def test_an_unnormalised_density_is_named(name):
    build, cause = WITHOUT[name]
    with pm.Model():
        build()
        post = conjmc.posterior()
    with pytest.raises(ValueError, match=f"no evidence.*`bad`.*{cause}"):
        _ = post.log_evidence


def noise(sigma):
    pm.Normal("y", pm.Normal("mu"), sigma, observed=Y)


CUT_OFF = {
    "a signed scale": lambda: noise(pm.Normal("bad", 1, 1)),
    "a thousandth of a prior": lambda: noise(pm.Normal("bad", 3.1, 1)),
    "one of two parts": lambda: (pm.Beta("p", 1, 1), noise(pm.Normal("bad", 1, 1))),
    "a root": lambda: noise(pt.sqrt(pm.Normal("bad", 2, 1))),
    "a sum": lambda: noise(4.4 + pm.Normal("a") + pm.Normal("bad")),
    "a prior's scale": lambda: noise(pm.HalfNormal("s", pm.Normal("bad", 2, 1))),
    "a conjugate prior's shape": lambda: pm.Poisson(
        "y", pm.Gamma("rate", pm.Normal("bad", 2, 1), 1), observed=[3, 5]
    ),
    "a probability": lambda: pm.Binomial("y", 9, pm.HalfNormal("bad", 0.5), observed=3),
    "one row's rate": lambda: pm.Poisson("y", 3 + pm.Normal("bad") * Y, observed=[3, 4, 2, 5]),
    "a correlation": lambda: pm.MvNormal(
        "y", 0, np.eye(2) + pm.Normal("bad", 0, 0.5) * (1 - np.eye(2)), observed=Y.reshape(2, 2)
    ),
    "one of many rows' rates": lambda: pm.Poisson(
        "y", 3 + pm.Normal("bad") * np.linspace(0, 1, 200), observed=np.arange(200) % 7
    ),
    "a censored scale": lambda: pm.Censored(
        "y", pm.Normal.dist(0, pm.Normal("bad", 2, 1)), None, 1.9, observed=Y
    ),
}
WHOLE = {
    "six sds from zero": lambda: noise(pm.Normal("s", 3, 0.5)),
    "draws that underflow": lambda: noise(pm.Gamma("s", 0.001, 0.001)),
    "draws that overflow": lambda: noise(pt.exp(pm.Cauchy("s", 0, 5))),
    "a share that rounds to one": lambda: pm.Beta(
        "y", mu=pm.math.sigmoid(pm.Normal("a", 0, 30)), nu=5, observed=Y / 2
    ),
    "a censored scale that underflows": lambda: pm.Censored(
        "y", pm.Normal.dist(0, pt.exp(pm.Cauchy("s", 0, 5))), None, 1.9, observed=Y
    ),
    "a covariance that rounds to singular": lambda: pm.MvNormal(
        "y", 0, 1 + pm.LogNormal("s", 0, 15) * np.eye(4), observed=Y
    ),
    "values that only the data rules out": lambda: pm.Uniform(
        "y", 0, pm.Pareto("s", 2, 1), observed=Y
    ),
}


@pytest.mark.parametrize("name", CUT_OFF)
def test_a_prior_that_reaches_invalid_values_has_no_evidence(name):
    with pm.Model():
        CUT_OFF[name]()
        post = conjmc.posterior()
    with pytest.raises(ValueError, match=r"no evidence: about .*% of the prior of .*`bad`"):
        _ = post.log_evidence


@pytest.mark.parametrize("name", WHOLE)
def test_a_prior_that_only_seems_to_keeps_its_evidence(name):
    with pm.Model():
        WHOLE[name]()
        assert np.isfinite(conjmc.log_evidence())


def test_an_update_does_not_hide_invalid_values():
    with pm.Model():
        CUT_OFF["a signed scale"]()
        post = conjmc.posterior().update({"y": Y})
    with pytest.raises(ValueError, match=r"about 16% of the prior of `bad`.*`y` needs sigma > 0"):
        _ = post.log_evidence


def test_car_lacks_its_constant():
    with pm.Model() as model:
        pm.CAR("bad", np.zeros(3), PATH, 0.5, scale(), observed=Y[:3])
    assert "`bad` is not known to be normalised" in why_unnormalised(read_model(model))


def test_no_way_to_an_evidence_skips_the_check():
    def walks(start):
        with pm.Model() as model:
            pm.GaussianRandomWalk(
                "y", sigma=scale(), init_dist=start, observed=pm.Data("paths", [Y])
            )
        return model

    flat, proper = walks(pm.Flat.dist()), walks(START)
    post, batch = conjmc.posterior(flat), {"y": [Y[::-1]]}
    for call in (
        lambda: conjmc.log_evidence(flat),
        lambda: conjmc.compare({"flat": flat, "proper": proper}),
        lambda: post.update(batch).log_evidence,
        lambda: conjmc.merge([post, post.prior().update(batch)]).log_evidence,
    ):
        with pytest.raises(ValueError, match="no evidence: the likelihood of `y` is improper"):
            call()
    s, weights = above()
    steps = stats.norm.pdf(np.diff(Y)[:, None], 0, s).prod(0) * stats.halfnorm.pdf(s) @ weights
    expected = np.log(steps) + stats.norm.logpdf(Y[0], 0.5, 0.7)
    assert conjmc.log_evidence(proper) == pytest.approx(expected, abs=1e-4)
