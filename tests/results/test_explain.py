"""`explain` gives the cause that decided, once, with its figure and its limit."""

import logging

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import conjmc
from conjmc.errors import Kind

RNG = np.random.default_rng(0)
X, Y, LEVELS = RNG.normal(size=(60, 5)), RNG.normal(size=60), np.arange(60) % 3


def explained(write):
    with pm.Model():
        write()
        return conjmc.explain()


def linear():
    return X @ pm.Normal("b", shape=5)


def curved(prior=pm.Normal):
    """Too many unknowns to propose at once, in a formula that is not linear."""
    return pt.tanh(np.tile(X, 9) @ prior("b", 0, 1, shape=45))


def logistic():
    pm.Bernoulli("y", logit_p=curved(), observed=Y > 0)


def ordinal():
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", [-1, 1], transform=ordered)
    pm.OrderedLogistic("y", curved(), cuts, observed=LEVELS)


def gaussian_process():
    cov = pm.gp.cov.ExpQuad(2, pt.exp(pm.Normal("log_length", shape=2)))
    pm.Poisson("y", pt.exp(pm.gp.Latent(cov_func=cov).prior("f", X[:, :2])), observed=LEVELS)


def product():
    return pm.Normal("z", shape=(60, 2)) @ pm.Normal("w", shape=(2, 5))


def eight_schools():
    effect = pm.Normal("effect", pm.Normal("mu"), pm.HalfCauchy("tau", 5), shape=8)
    pm.Normal("y", effect, 10, observed=Y[:8])


def alone(count):
    limit = "the limit is 40 where nothing is integrated out"
    return f"{count} unknowns with no closed form, and {limit}."


LEFT_TO_PYMC = {
    "logistic": (
        logistic,
        f"`b` reaches `y` (Bernoulli) through a logistic link. That leaves {alone(45)}",
    ),
    "ordinal": (
        ordinal,
        f"`b`, `cuts` reach `y` (Categorical) through a logistic link. That leaves {alone(47)}",
    ),
    "negative binomial": (
        lambda: pm.NegativeBinomial("y", pt.exp(curved()), pm.Gamma("a", 2, 1), observed=LEVELS),
        f"`b` reaches `y` (NegativeBinomial) through `exp`. `a`, `b` have {alone(46)}",
    ),
    "a link that planning does not reach": (
        lambda: pm.Poisson(
            "y", pt.exp(linear() * pm.Laplace("u", 0, 1, shape=60)), observed=LEVELS
        ),
        f"`b`, `u` reach `y` (Poisson) through `exp`. That leaves {alone(65)}",
    ),
    "lasso": (
        lambda: pm.Normal("y", curved(pm.Laplace), pm.HalfNormal("s"), observed=Y),
        f"The Laplace prior of `b` is not conjugate. `b`, `s` have {alone(46)}",
    ),
    "potential": (
        lambda: pm.Potential("penalty", -abs(curved()).sum()),
        f"The Potential `penalty` changes the density of `b`. That leaves {alone(45)}",
    ),
    "a scale for each row": (
        lambda: pm.Normal("y", linear(), 1 + pt.tanh(pm.HalfNormal("s", shape=60)), observed=Y),
        "The HalfNormal prior of `s` is not conjugate. That leaves 60 unknowns with no closed "
        "form, and the limit is 40 even if the rest is integrated out.",
    ),
    "labels": (
        lambda: pm.Normal("y", pm.Bernoulli("label", 0.5, shape=20), observed=Y[:20]),
        "`label` has 1,048,576 possible values, and the limit for enumerating them is ",
    ),
    "robust PCA": (
        lambda: pm.StudentT("x", nu=4, mu=product(), observed=X),
        "This is nearly a factor model, but the sampler for those cannot take the StudentT "
        "likelihood of `x`.",
    ),
}


@pytest.mark.parametrize("name", LEFT_TO_PYMC)
def test_the_deciding_cause_is_given_once(name):
    write, expected = LEFT_TO_PYMC[name]
    explanation = explained(write)
    heading, cause, *of_link, variables = repr(explanation).splitlines()
    assert len(of_link) == (" through " in expected)
    assert heading == "Route mcmc: PyMC samples this model."
    assert cause.startswith(expected)
    assert variables.endswith(": sampled by PyMC.")
    first = explanation.refusals[0]
    assert str(first) == cause
    assert first.kind is (Kind.UNSUPPORTED if name == "robust PCA" else Kind.TOO_MANY_UNKNOWNS)
    assert all(cause in explanation.treatments[variable] for variable in first.variables)
    assert not any(refusal.remedy for refusal in explanation.refusals)


def multilevel(bend=lambda x: x):
    effect = pm.Normal("effect", 0, pm.HalfNormal("s"), shape=60)
    pm.Bernoulli("y", logit_p=bend(effect + linear()), observed=Y > 0)


NEAR_MISSES = {
    "through `tanh`": pt.tanh,
    "a product of `k` and other unknowns": lambda x: x * pm.Normal("k"),
    "more than one linear predictor": lambda x: x + pt.exp(X @ pm.Normal("k", shape=5)),
    "each row its own value": lambda x: x + pt.exp(-pm.HalfNormal("k") * X[:, 0]),
    "the Potential `p`": lambda x: [x, pm.Potential("p", -(x.sum() ** 4))][0],
    "`k` is discrete": lambda x: x + pm.Poisson("k", 1),
}


@pytest.mark.parametrize("cause", NEAR_MISSES)
def test_a_near_miss_of_a_regression_with_a_link_is_named(cause):
    with pm.Model():
        multilevel(NEAR_MISSES[cause])
        explanation = conjmc.explain()
        with pytest.raises(conjmc.NotConjugateError, match=cause):
            conjmc.sample(route="nearly_conjugate")
    [refusal] = [x for x in explanation.refusals if x.kind is Kind.NOT_LINEAR]
    assert cause in refusal.reason
    assert str(refusal) in repr(explanation).splitlines()


def test_a_link_is_no_cause_for_complaint_where_its_route_takes_it(caplog):
    with pm.Model(), caplog.at_level(logging.INFO, "conjmc"):
        multilevel()
        conjmc.sample(100, progressbar=False, random_seed=0, compute_convergence_checks=False)
        with pytest.raises(conjmc.NotConjugateError, match=r"(?s)logistic link\.\n.*at most 3"):
            conjmc.posterior()
    assert caplog.messages[-1].startswith("conjmc route: nearly_conjugate.")
    assert "limit" not in caplog.messages[-1]


ROUTES = {"PPCA": "gibbs", "multilevel": "nearly_conjugate", "latent GP": "nearly_conjugate"}
FAST = {
    "multilevel": multilevel,
    "latent GP": gaussian_process,
    "Exponential sigma": lambda: pm.Normal("y", linear(), pm.Exponential("s", 1), observed=Y),
    "HalfNormal sigma": lambda: pm.Normal("y", linear(), pm.HalfNormal("s"), observed=Y),
    "eight schools": eight_schools,
    "PPCA": lambda: pm.Normal("x", product(), pm.HalfNormal("s"), observed=X),
}


@pytest.mark.parametrize("name", FAST)
def test_a_fast_model_gets_no_complaint(name):
    explanation = explained(FAST[name])
    assert explanation.route == ROUTES.get(name, "quadrature")
    assert all(line.startswith("  ") for line in repr(explanation).splitlines()[1:])
    assert not any(refusal.remedy for refusal in explanation.refusals)


def test_the_log_line_and_the_error_say_what_explain_does(caplog):
    cause = "`s` has 5 unknowns with no closed form, and the limit for quadrature is 3."
    with pm.Model(), caplog.at_level(logging.INFO, "conjmc"):
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("s", shape=5), observed=X)
        assert repr(conjmc.explain()).splitlines()[1] == cause
        conjmc.sample(100, progressbar=False, random_seed=0)
        with pytest.raises(conjmc.NotConjugateError, match=f"collapsed route. {cause}"):
            conjmc.posterior()
    assert caplog.messages[-1].endswith(cause)


def test_a_solved_component_does_not_share_the_blame():
    explanation = explained(lambda: [logistic(), pm.Poisson("k", pm.Gamma("r", 2, 2), observed=3)])
    assert explanation.treatments["r"] == "Gamma posterior, in closed form."
    assert explanation.treatments["b"].startswith(f"sampled by PyMC. {LEFT_TO_PYMC['logistic'][1]}")
