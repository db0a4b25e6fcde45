"""Factor models of counts, ratings and mixed columns, against the gradient of PyMC's density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import conjmc
from conjmc.errors import Kind
from conjmc.likelihoods.elementwise import Elementwise
from tests.routes.factor.stein import MAX_ERROR, stein_error

pytestmark = pytest.mark.filterwarnings(
    "ignore::pymc.exceptions.ImputationWarning", "ignore:invalid value encountered in cast"
)

RNG = np.random.default_rng(0)
N, D, K = 30, 4, 2
ETA = RNG.normal(size=(N, K)) @ RNG.normal(0, 0.8, (K, D))
NUMBERS = ETA + RNG.normal(0, 0.7, ETA.shape)
COUNTS = RNG.poisson(np.exp(ETA / 2 + 0.5))
RATINGS = np.digitize(ETA + RNG.logistic(size=ETA.shape), [-1, 0, 1.5])
YES, SEEN = (RATINGS > 1) * 1, RNG.random((N, D)) < 0.85
ROW, COLUMN = np.nonzero(SEEN)
EXPOSURE = RNG.uniform(0.5, 2, (N, 1))
QUICK = {"progressbar": False, "random_seed": 0}


def normal(name, *shape):
    return pm.Normal(name, shape=shape)


def product():
    return normal("z", N, K) @ normal("w", D, K).T


def predictor():
    return product() + normal("offset", D)


def cutpoints(*batch, name="cutpoints"):
    start = np.broadcast_to([-1.0, 0, 1], (*batch, 3))
    ordered = pm.distributions.transforms.ordered
    return pm.Normal(name, start, 1.5, transform=ordered, initval=start)


def mixed(seen=np.ones((N, D), dtype=bool), relevance=False):  # noqa: B008
    sd = pm.Gamma("relevance", 6, 6, shape=K) if relevance else 1
    z, w, mu = normal("z", N, K), pm.Normal("w", 0, sd, shape=(6, K)), normal("mu", 5)
    scores = [z[seen[:, j]] for j in range(D)]
    data = [x[seen[:, j], j] for j, x in enumerate([NUMBERS, RATINGS % 3, COUNTS, RATINGS])]
    pm.Normal("number", scores[0] @ w[0] + mu[0], pm.Gamma("sigma", 8, 10), observed=data[0])
    pm.Categorical("label", logit_p=scores[1] @ w[1:4].T + mu[1:4], observed=data[1])
    rate = pt.exp(scores[2] @ w[4] + mu[4])
    pm.NegativeBinomial("count", mu=rate, alpha=pm.Gamma("alpha", 4, 1), observed=data[2])
    pm.OrderedLogistic("rating", scores[3] @ w[5], cutpoints(), observed=data[3])


def shared_offset():
    offsets = pm.Normal("offset", pm.Normal("mean"), 0.5, shape=D)
    pm.Bernoulli("y", logit_p=product() + offsets, observed=YES)


SPELLINGS = {
    "mixed": mixed,
    "mixed, with gaps and relevance": lambda: mixed(SEEN, relevance=True),
    "poisson with an exposure": lambda: pm.Poisson(
        "y", pt.exp(predictor() + np.log(EXPOSURE)), observed=np.where(SEEN, COUNTS, np.nan)
    ),
    "one dispersion": lambda: pm.NegativeBinomial(
        "y", mu=EXPOSURE * pt.exp(predictor()), alpha=pt.exp(pm.Normal("a", 1)), observed=COUNTS
    ),
    "offsets about an unknown mean": shared_offset,
    "one offset": lambda: pm.Poisson("y", pt.exp(product() + pm.Normal("mu")), observed=COUNTS),
    "probit": lambda: pm.Bernoulli("y", pm.math.invprobit(predictor() / 2), observed=YES),
    "ratings": lambda: pm.OrderedLogistic("y", product(), cutpoints(D), observed=RATINGS),
    "ratings in long form, and a level that is not used": lambda: pm.OrderedLogistic(
        "y",
        product()[ROW, COLUMN],
        cutpoints(D)[COLUMN],
        observed=np.where(RATINGS == 1, 0, RATINGS)[SEEN],
    ),
    "one rating scale": lambda: pm.OrderedProbit(
        "y", predictor(), cutpoints(), 2, observed=RATINGS
    ),
    "fixed cutpoints": lambda: pm.OrderedLogistic("y", predictor(), [-1, 0, 2], observed=RATINGS),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    with pm.Model() as model:
        SPELLINGS[name]()
        tree = conjmc.sample(200, tune=50, route="gibbs", **QUICK)
    assert stein_error(model, tree) < MAX_ERROR


def two_likelihoods():
    eta = predictor()
    pm.Poisson("counts", pt.exp(eta), observed=COUNTS)
    pm.Normal("numbers", eta, 1, observed=NUMBERS)


def dispersion_as_scale():
    alpha = pm.Gamma("alpha", 4, 1)
    eta = normal("z", N, K) @ pm.Normal("w", 0, alpha, shape=(K, D))
    pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=alpha, observed=COUNTS)


def ordered_across_items():
    start = np.linspace(-1, 1, D) + np.array([[-2.0], [0], [2]])
    c = pm.Normal("c", start, transform=pm.distributions.transforms.ordered, initval=start)
    pm.OrderedLogistic("y", product(), c.T, observed=RATINGS)


NEAR_MISSES = {
    "a rate that may be negative": lambda: pm.Poisson("y", 9 + predictor(), observed=COUNTS),
    "a rate that oscillates": lambda: pm.Poisson("y", pt.exp(pt.sin(product())), observed=COUNTS),
    "heavy tails": lambda: pm.StudentT("y", 3, mu=predictor(), observed=NUMBERS),
    "a cell counted twice": lambda: pm.Poisson("y", pt.exp(predictor()), observed=[COUNTS] * 2),
    "two likelihoods on a column": two_likelihoods,
    "a dispersion that is a scale too": dispersion_as_scale,
    "an order that the likelihood does not imply": ordered_across_items,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    with pm.Model():
        NEAR_MISSES[name]()
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert Kind.GUARD not in {refusal.kind for refusal in explanation.refusals}


def test_the_guard_catches_a_term_that_is_left_out(monkeypatch):
    monkeypatch.setattr(Elementwise, "add_rest", lambda *_: None)
    with pm.Model():
        SPELLINGS["ratings"]()
        with pytest.raises(conjmc.NotConjugateError, match="differs from PyMC's log density"):
            conjmc.sample(route="gibbs")


def test_a_cutpoint_that_only_a_vague_prior_bounds_is_not_cut_short():
    with pm.Model():
        ordered, start = pm.distributions.transforms.ordered, np.arange(4.0)
        vague = pm.Normal("cutpoints", 0, 1000, shape=4, transform=ordered, initval=start)
        pm.OrderedLogistic("y", product(), vague, observed=RATINGS)
        with pytest.raises(conjmc.NotConjugateError, match="cannot hold a cutpoint"):
            conjmc.sample(route="gibbs", **QUICK)


def test_the_guard_allows_for_the_rounding_of_large_counts():
    with pm.Model():
        rate, counts = pt.exp(predictor() + 18), pm.Data("counts", 3e7 * (COUNTS + 1))
        pm.NegativeBinomial("y", mu=rate, alpha=pm.Gamma("alpha", 4, 1), observed=counts)
        assert conjmc.explain().route == "gibbs"
