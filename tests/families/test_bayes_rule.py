"""Every registered prior against every likelihood that it is conjugate to."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc.families.likelihoods import GAUSSIAN_LIKELIHOODS, LIKELIHOODS
from conjmc.families.priors import PRIORS
from tests.oracles import LEAST_P, assert_mean, flat_draws, log_joint

COV = np.array([[2.0, 0.6], [0.6, 1.0]])

PROBABILITIES = {
    "Beta": lambda shape: pm.Beta("x", 2.5, 4, shape=shape),
    "Uniform": lambda shape: pm.Uniform("x", 0, 1, shape=shape),
}
SIMPLEXES = {"Dirichlet": lambda shape: pm.Dirichlet("x", [1, 2.5, 0.7], shape=(*shape, 3))}
# Each of these gives an expression that follows a Gamma.
RATES = {
    "Gamma": lambda shape: pm.Gamma("x", 3, 2, shape=shape),
    "ChiSquared": lambda shape: pm.ChiSquared("x", 5, shape=shape),
    "Exponential": lambda shape: pm.Exponential("x", 0.7, shape=shape),
    "HalfFlat": lambda shape: pm.HalfFlat("x", shape=shape),
    "InverseGamma": lambda shape: 1 / pm.InverseGamma("x", 3, 2, shape=shape),
}
MATRICES = {"Wishart": lambda shape: pm.Wishart("x", nu=4, V=COV, shape=(*shape, 2, 2))}


def each(values):
    return values[..., None, None]


# name: (the priors that fit, the keywords for a parameter t)
EXAMPLES = {
    "Bernoulli": (PROBABILITIES, lambda t: {"p": t}),
    "Bernoulli/complement": (PROBABILITIES, lambda t: {"p": 1 - t}),
    "Binomial": (PROBABILITIES, lambda t: {"n": 7, "p": t}),
    "Binomial/complement": (PROBABILITIES, lambda t: {"n": 7, "p": 1 - t}),
    "Geometric": (PROBABILITIES, lambda t: {"p": t}),
    "Geometric/complement": (PROBABILITIES, lambda t: {"p": 1 - t}),
    "NegativeBinomial": (PROBABILITIES, lambda t: {"n": 2.5, "p": t}),
    "NegativeBinomial/complement": (PROBABILITIES, lambda t: {"n": 2.5, "p": 1 - t}),
    "Categorical": (SIMPLEXES, lambda t: {"p": t}),
    "Multinomial": (SIMPLEXES, lambda t: {"n": 6, "p": t}),
    "Poisson": (RATES, lambda t: {"mu": 2.5 * t}),
    "Exponential": (RATES, lambda t: {"lam": 2.5 * t}),
    "Gamma": (RATES, lambda t: {"alpha": 1.7, "beta": 2.5 * t}),
    "InverseGamma": (RATES, lambda t: {"alpha": 1.7, "beta": 2.5 * t}),
    "HalfNormal": (RATES, lambda t: {"tau": 2.5 * t}),
    "Laplace": (RATES, lambda t: {"mu": 0.4, "b": 2.5 / t}),
    "Weibull": (RATES, lambda t: {"alpha": 1.7, "beta": 2.5 * t ** (-1 / 1.7)}),
    "Pareto": (RATES, lambda t: {"alpha": 2.5 * t, "m": 0.8}),
    "Normal": (RATES, lambda t: {"mu": 0.4, "tau": 2.5 * t}),
    "LogNormal": (RATES, lambda t: {"mu": 0.4, "sigma": 2.5 / pm.math.sqrt(t)}),
    "ZeroSumNormal": (RATES, lambda t: {"sigma": t[..., None] ** -0.5, "support_shape": [3]}),
    "MvNormal/scalar": (RATES, lambda t: {"mu": [0.4, 1.0], "cov": COV / each(t)}),
    "MvNormal": (MATRICES, lambda t: {"mu": [0.4, 1.0], "tau": 2.5 * t}),
    "MvNormal/inverted": (
        MATRICES,
        lambda t: {"mu": [0.4, 1.0], "cov": pm.math.matrix_inverse(t) / 3},
    ),
}
PAIRS = [(prior, example) for example, (priors, _) in EXAMPLES.items() for prior in priors]


def data_for(family, shape, rng):
    match family:
        case "Bernoulli":
            return rng.integers(2, size=shape)
        case "Binomial" | "NegativeBinomial" | "Poisson" | "Categorical":
            return rng.integers(3, size=shape)
        case "Geometric":
            return rng.integers(1, 5, size=shape)
        case "Multinomial":
            return rng.multinomial(6, [0.2, 0.5, 0.3], size=shape)
        case "MvNormal":
            return rng.normal(size=(*shape, 2))
        case "ZeroSumNormal":
            values = rng.normal(size=(*shape, 3))
            return values - values.mean(-1, keepdims=True)
    return rng.uniform(1, 3, size=shape)


def build(prior, example, shape, y):
    priors, keywords = EXAMPLES[example]
    with pm.Model() as model:
        getattr(pm, example.split("/")[0])("y", **keywords(priors[prior](shape)), observed=y)
    return model


def make(prior, example, shape, rows=6):
    y = data_for(example.split("/")[0], (rows, *shape), np.random.default_rng(0))
    return build(prior, example, shape, y), y


def scipy_log_density(x, family, **parameters):
    match family:
        case "Beta":
            return stats.beta.logpdf(x, parameters["alpha"], parameters["beta"]).sum()
        case "Gamma":
            return stats.gamma.logpdf(x, parameters["alpha"], scale=1 / parameters["beta"]).sum()
        case "InverseGamma":
            return stats.invgamma.logpdf(x, parameters["alpha"], scale=parameters["beta"]).sum()
        case "Dirichlet":
            return sum(
                stats.dirichlet.logpdf(x[i], parameters["a"][i]) for i in np.ndindex(x.shape[:-1])
            )
    nu, scale = parameters["nu"], parameters["V"]
    return sum(stats.wishart.logpdf(x[i], nu[i], scale[i]) for i in np.ndindex(x.shape[:-2]))


def test_every_registered_entry_has_an_example():
    assert {example.split("/")[0] for example in EXAMPLES} == {*LIKELIHOODS, *GAUSSIAN_LIKELIHOODS}
    assert {prior for prior, _ in PAIRS} >= set(PRIORS)


@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
@pytest.mark.parametrize(("prior", "example"), PAIRS)
def test_bayes_rule(prior, example, shape):
    """log prior + log likelihood - log posterior is the log evidence, at any x."""
    model, _ = make(prior, example, shape)
    post, joint = conjmc.posterior(model), log_joint(model)
    gaps = [
        joint({"x": x}) - scipy_log_density(x, **post.parameters["x"])
        for x in flat_draws(post.sample(3, chains=1, random_seed=0), "x")
    ]
    # PyMC's densities hold a few constants, such as log 2, in single precision.
    assert_allclose(gaps, gaps[0] if prior == "HalfFlat" else post.log_evidence, rtol=1e-7)


@pytest.mark.parametrize(
    ("prior", "example"),
    [pair for pair in PAIRS if pair[0] != "HalfFlat" and "Zero" not in pair[1]],
)
def test_predictive_density_is_the_gain_in_evidence(prior, example):
    model, y = make(prior, example, (2,))
    earlier = conjmc.posterior(build(prior, example, (2,), y[:-1]))
    predictive = earlier.predictive("y")
    log_density = predictive.logpmf if y.dtype.kind == "i" else predictive.logpdf
    assert_allclose(
        log_density(y[-1]).sum(), conjmc.log_evidence(model) - earlier.log_evidence, rtol=1e-9
    )


@pytest.mark.parametrize("example", [name for name in EXAMPLES if "Zero" not in name])
def test_predictive_agrees_with_an_unobserved_child(example):
    priors, keywords = EXAMPLES[example]
    family, prior = getattr(pm, example.split("/")[0]), next(iter(priors))
    _, y = make(prior, example, (), rows=30)
    with pm.Model():
        parameters = keywords(priors[prior](()))
        family("y", **parameters, observed=y)
        family("new", **parameters)
        post = conjmc.posterior()
    predictive, count = post.predictive("y"), 20_000
    forward = flat_draws(post.sample(count, chains=1, random_seed=1), "new")
    drawn = predictive.rvs(size=count, random_state=2)
    assert drawn.shape == forward.shape
    for first, second in zip(drawn.reshape(count, -1).T, forward.reshape(count, -1).T, strict=True):
        assert stats.ks_2samp(first, second).pvalue > LEAST_P
    if np.isfinite(predictive.std()).all() and example != "InverseGamma":
        assert_mean(forward, predictive.mean())
        assert_mean((forward - predictive.mean()) ** 2, predictive.std() ** 2, errors=6)
    if forward.ndim == 1:
        low, high = predictive.interval(0.8)
        assert_mean((forward <= high) * 1.0, predictive.cdf(high))
        assert predictive.cdf(low) >= 0.1 - 1e-9
        assert predictive.cdf(high) >= 0.9 - 1e-9


@pytest.mark.parametrize(
    ("prior", "example"),
    [
        ("Beta", "Binomial"),
        ("Dirichlet", "Multinomial"),
        ("Gamma", "Poisson"),
        ("InverseGamma", "Normal"),
        ("Wishart", "MvNormal"),
    ],
)
def test_draws_follow_the_marginals(prior, example):
    post = conjmc.posterior(make(prior, example, (2,))[0])
    draws = flat_draws(post.sample(2000, chains=2, random_seed=0), "x")
    for uniform in post["x"].cdf(draws).reshape(len(draws), -1).T:
        assert stats.kstest(uniform, "uniform").pvalue > LEAST_P
    assert_mean(draws, post.mean()["x"].values)
    assert_mean((draws - post["x"].mean()) ** 2, post.std()["x"].values ** 2)
