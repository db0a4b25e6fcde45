"""Categorical factor models as users write them. The guard holds their density to PyMC's."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import conjmc
from conjmc.errors import Kind
from conjmc.likelihoods.softmax import Softmax
from tests.oracles import flat_draws
from tests.routes.factor.stein import MAX_ERROR, stein_error

pytestmark = pytest.mark.filterwarnings(
    "ignore::pymc.exceptions.ImputationWarning", "ignore:invalid value encountered in cast"
)

RNG = np.random.default_rng(0)
N, D, K, L = 40, 5, 2, 3
LOGITS = np.einsum("nk,dkl->ndl", RNG.normal(size=(N, K)), 1.5 * RNG.normal(size=(D, K, L)))
LEVELS = np.argmax(LOGITS + RNG.gumbel(size=LOGITS.shape), axis=-1)
YES, SEEN = (LEVELS == 0) * 1, RNG.random((N, D)) < 0.85
ROW, COLUMN = np.nonzero(SEEN)
QUICK = {"progressbar": False, "random_seed": 0}


def normal(name, *shape):
    return pm.Normal(name, shape=shape)


def binary():
    return normal("z", N, K) @ normal("w", D, K).T + normal("offset", D)


def logits(levels=L):
    return (normal("z", N, K) @ normal("w", D, K, levels)).transpose(1, 0, 2) + normal(
        "offset", D, levels
    )


def by_column():
    z = normal("z", N, K)
    for column, levels in enumerate([2, 3, 3, 4]):
        rows = SEEN[:, column]
        eta = z[rows] @ normal(f"w{column}", K, levels) + normal(f"offset{column}", levels)
        pm.Categorical(f"y{column}", logit_p=eta, observed=LEVELS[rows, column] % levels)
    pm.Bernoulli("last", logit_p=z @ normal("v", K), observed=YES[:, 4])


SPELLINGS = {
    "logit_p": lambda: pm.Bernoulli("y", logit_p=binary(), observed=YES),
    "sigmoid, then rows": lambda: pm.Bernoulli(
        "y", pm.Deterministic("p", pm.math.invlogit(binary()))[ROW, COLUMN], observed=YES[SEEN]
    ),
    "transposed": lambda: pm.Bernoulli("y", logit_p=binary().T, observed=YES.T),
    "gaps": lambda: pm.Bernoulli("y", logit_p=binary(), observed=np.where(SEEN, YES, np.nan)),
    "binomial": lambda: pm.Binomial("y", 2, logit_p=binary(), observed=LEVELS),
    "one for all": lambda: pm.Categorical("y", logit_p=logits(), observed=LEVELS),
    "softmax with gaps": lambda: pm.Categorical(
        "y", pm.math.softmax(logits(), axis=-1), observed=np.where(SEEN, LEVELS, np.nan)
    ),
    "flat, reshaped": lambda: pm.Categorical(
        "y", logit_p=(normal("z", N, K) @ normal("w", K, D * L)).reshape((N, D, L)), observed=LEVELS
    ),
    "reference level": lambda: pm.Categorical(
        "y", logit_p=pt.concatenate([np.zeros((N, D, 1)), logits(L - 1)], axis=-1), observed=LEVELS
    ),
    "multinomial": lambda: pm.Multinomial(
        "y", 2, pm.math.softmax(logits(), axis=-1), observed=2 * np.eye(L)[LEVELS]
    ),
    "one for each column": by_column,
    "learnt scale": lambda: pm.Bernoulli(
        "y",
        logit_p=normal("z", N, K) @ pm.Normal("w", 0, pm.HalfNormal("s", 0.5), shape=(K, D)),
        observed=YES,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    with pm.Model() as model:
        SPELLINGS[name]()
        tree = conjmc.sample(200, tune=50, route="gibbs", **QUICK)
    assert stein_error(model, tree) < MAX_ERROR


NEAR_MISSES = {
    "guessing": lambda: pm.Bernoulli("y", 0.2 + 0.8 * pm.math.invlogit(binary()), observed=YES),
    "softmax over columns": lambda: pm.Categorical(
        "y", pm.math.softmax(logits(D), axis=1), observed=LEVELS
    ),
    "one entry of a softmax": lambda: pm.Bernoulli(
        "y", pm.math.softmax(logits(), axis=-1)[..., 0], observed=YES
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    with pm.Model():
        NEAR_MISSES[name]()
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert Kind.GUARD not in {refusal.kind for refusal in explanation.refusals}


def test_the_guard_catches_a_faulty_likelihood(monkeypatch):
    right = Softmax.terms
    monkeypatch.setattr(Softmax, "terms", lambda self, x, *rest: right(self, 1.001 * x, *rest))
    with pm.Model():
        SPELLINGS["one for all"]()
        with pytest.raises(conjmc.NotConjugateError, match="differs from PyMC's log density"):
            conjmc.sample(route="gibbs")


def test_the_draws_agree_with_mcmc():
    with pm.Model():
        eta = logits()
        pm.Deterministic("fitted", eta[:2])
        pm.Categorical("y", logit_p=eta[ROW, COLUMN], observed=LEVELS[SEEN])
        report = conjmc.validate(**QUICK)
    assert report.verdict == "agrees", report
    assert flat_draws(report.idata, "z").shape == (10_000, N, K)
