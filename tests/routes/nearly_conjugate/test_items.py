"""Item response models: their spellings, their posteriors and their other modes."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special

import conjmc
from conjmc.eliminate.remainder import all_shapes
from conjmc.graph.read.pymc_model import read_model
from conjmc.routes.nearly_conjugate.read.roles import Roles
from tests.random_models.judge_links import judge_links
from tests.random_models.links import items, outcomes
from tests.routes.factor.stein import MAX_ERROR, stein_error
from tests.routes.nearly_conjugate.test_reading import ROUTE, joint_of

PEOPLE, ITEMS = 40, 5
_RNG = np.random.default_rng(0)
_LATENT = _RNG.logistic(1.3 * _RNG.normal(size=(PEOPLE, 1)), size=(PEOPLE, ITEMS))
RIGHT, RATINGS = _LATENT > 0, np.digitize(_LATENT, [-1, 0.2, 1.3])
PERSON, ITEM = np.nonzero(_RNG.random(RIGHT.shape) > 0.2)
X = _RNG.normal(size=(PEOPLE, 2))
MASK = np.array([[1, 0], [1, 0], [1, 1], [0, 1], [0, 1]])


def ability(mu=0, sigma=1):
    return pm.Normal("theta", mu, sigma, shape=PEOPLE)


def slopes(shape=ITEMS):
    return pm.LogNormal("a", 0, 0.4, shape=shape)


def levels(shape=ITEMS):
    return pm.Normal("b", 0, 1.5, shape=shape)


def cutpoints():
    start = np.tile([-1.0, 0, 1], (ITEMS, 1))
    ordered = pm.distributions.transforms.ordered
    return pm.Normal("c", 0, 2, shape=start.shape, transform=ordered, initval=start)


def binary(a, theta=None, y=RIGHT):
    theta = ability() if theta is None else theta
    pm.Bernoulli("y", logit_p=a * (theta[:, None] - levels()), observed=y)


def _long():
    theta = X @ pm.Normal("beta", shape=2) + pm.HalfNormal("s") * ability()
    a = pt.exp(pm.Normal("mu", 0, 0.3) + pm.HalfNormal("tau", 0.3) * pm.Normal("a", shape=ITEMS))
    p = pm.math.invprobit(a[ITEM] * theta[PERSON] - levels()[ITEM])
    pm.Bernoulli("y", p, observed=RIGHT[PERSON, ITEM])


def _guessing():
    c = pm.Beta("c", 5, 17, shape=ITEMS)
    p = pt.sigmoid(1.7 * slopes()[ITEM] * (ability()[PERSON] - levels()[ITEM]))
    pm.Bernoulli("y", c[ITEM] + (1 - c[ITEM]) * p, observed=RIGHT[PERSON, ITEM])


def _graded():
    a, theta = slopes(), ability(sigma=pm.HalfNormal("s"))
    cuts = a[:, None] * cutpoints()
    pm.OrderedLogistic("y", a * theta[:, None], cuts, observed=RATINGS, compute_p=False)


def _partial_credit():
    steps = slopes()[:, None] * (ability()[:, None, None] - levels((ITEMS, 3)))
    logits = pt.concatenate([pt.zeros((PEOPLE, ITEMS, 1)), steps.cumsum(-1)], axis=-1)
    pm.Categorical("y", logit_p=logits, observed=RATINGS)


def _two_traits():
    theta = pm.Normal("theta", shape=(PEOPLE, 2))
    pm.Bernoulli("y", logit_p=theta @ (slopes(MASK.shape) * MASK).T - levels(), observed=RIGHT)


SPELLINGS = {
    "an unknown scale": lambda: binary(slopes(), ability(sigma=pm.HalfNormal("s"))),
    "truncated": lambda: binary(pm.TruncatedNormal("a", 1, 1, lower=0.2, shape=ITEMS)),
    "truncated twice": lambda: binary(
        pm.TruncatedNormal("a", pm.Normal("mu", 1, 0.2), 1, lower=0, upper=3, shape=ITEMS)
    ),
    "a hierarchical rate": lambda: binary(pm.Gamma("a", 4, pm.Gamma("rate", 8, 2), shape=ITEMS)),
    "a hierarchical LogNormal": lambda: binary(
        pm.LogNormal("a", pm.Normal("mu", 0, 0.3), pm.HalfNormal("tau", 0.3), shape=ITEMS)
    ),
    "long, with a regression": _long,
    "guessing": _guessing,
    "graded": _graded,
    "graded probit": lambda: pm.OrderedProbit(
        "y", slopes() * ability()[:, None], cutpoints(), observed=RATINGS
    ),
    "partial credit": _partial_credit,
    "two traits": _two_traits,
}


def built(write):
    with pm.Model() as model:
        write()
    return model


def roles_of(write):
    graph = read_model(built(write))
    return Roles(graph, all_shapes(graph, {}))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_passes_the_guard_and_has_its_gradient(name):
    model, rng = built(SPELLINGS[name]), np.random.default_rng(0)
    assert conjmc.explain(model).route == ROUTE
    joint = joint_of(model)
    assert len(joint.multipliers) >= ITEMS
    hyper = joint.hyper(np.full((3, joint.dimension), -0.3))
    x, step = joint.start({}) + rng.normal(0, 0.2, (joint.size, 1)), rng.normal(size=joint.size)
    points = x + 1e-5 * np.outer(step, [-1, 0, 1])
    before, _, after = joint.logp(points, hyper)
    slope = joint.gradient(points, hyper)[:, 1] @ step
    assert slope == pytest.approx((after - before) / 2e-5, abs=1e-3)


def test_the_power_of_a_unit_leaves_the_density_as_it_is():
    joint, rng = joint_of(built(_graded)), np.random.default_rng(0)
    x, points = joint.start({}) + rng.normal(0, 0.2, (joint.size, 3)), rng.normal(size=(3, 1))
    [unit], before = joint.units, joint.hyper(points)
    unit.power = 0.4
    after = joint.hyper(points)
    assert not np.allclose(before.givens, after.givens)
    np.testing.assert_allclose(joint.logp(x, after), joint.logp(x, before))


def test_scales_with_effects_of_their_own_are_hyperparameters():
    def write():
        effects = pm.HalfNormal("s", shape=ITEMS)[PERSON % ITEMS] * ability()[PERSON]
        pm.Bernoulli("y", logit_p=effects, observed=RIGHT[PERSON, ITEM])

    assert roles_of(write).hyperparameters == {"s"}
    assert roles_of(lambda: binary(slopes())).scores == {"theta"}


@pytest.mark.parametrize(
    ("seed", "regimes"), [(8, ["rare events"]), (11, ["wide priors", "separation"])]
)
def test_the_draws_match_importance_sampling(seed, regimes):
    verdict = judge_links(seed, outcome=outcomes.bernoulli, field=items.items, regimes=regimes)
    assert (verdict.route, verdict.findings) == (ROUTE, {})


@pytest.mark.parametrize(("reversed_items", "is_taken"), [(1, True), (4, False)])
def test_items_keyed_in_reverse_can_give_a_second_mode(reversed_items, is_taken):
    """With the same four items keyed both ways, the two modes have equal mass."""
    rng = np.random.default_rng(1)
    y = np.tile(rng.random((150, 4)) < special.expit(2 * rng.normal(size=(150, 1))), 2)
    y[:, :reversed_items] ^= True
    with pm.Model() as model:
        eta = pm.LogNormal("a", 0, 0.4, shape=8) * pm.Normal("theta", shape=(150, 1))
        pm.Bernoulli("y", logit_p=eta - levels(8), observed=y)
    explanation = conjmc.explain(model)
    assert (explanation.route == ROUTE) == is_taken
    assert ("several modes" in str(explanation)) != is_taken


def test_traits_that_can_swap_are_several_modes():
    rng = np.random.default_rng(2)
    y = rng.logistic(2 * rng.normal(size=(200, 2))[:, np.arange(10) % 2]) > 0
    with pm.Model() as model:
        eta = pm.Normal("theta", shape=(200, 2)) @ pm.HalfNormal("a", 2, shape=(2, 10))
        pm.Bernoulli("y", logit_p=eta - levels(10), observed=y)
    with pytest.raises(conjmc.NotConjugateError, match="several modes"):
        conjmc.sample(model=model, route=ROUTE, random_seed=0, progressbar=False)


@pytest.mark.parametrize("is_keyed_both_ways", [False, True])
@pytest.mark.parametrize("kind", ["many", "correlated", "not centred"])
def test_one_trait_among_several_can_be_mirrored(kind, is_keyed_both_ways):
    """The first trait's second mode has as much mass, and its correlations have the other sign."""
    rng, count = np.random.default_rng(0), 5 if kind == "many" else 2
    true = rng.normal(size=(150, count)) + rng.normal(size=(150, 1)) * (kind != "many")
    trait = np.arange(count).repeat(8)
    y = rng.logistic(1.7 * true[:, trait]) > 0
    y[:, 4:8] = ~y[:, :4] if is_keyed_both_ways else y[:, 4:8]
    with pm.Model() as model:
        chol = np.eye(count)
        if kind != "many":
            chol = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.LogNormal.dist(0, 0.1))[0]
        if kind == "correlated":
            theta = pm.MvNormal("theta", 0, chol=chol, shape=true.shape)
        else:
            theta = pm.Normal("z", shape=true.shape) @ chol.T
        eta = slopes(len(trait)) * theta[:, trait] - levels(len(trait))
        pm.Bernoulli("y", logit_p=eta, observed=y)
    assert [len(x.multipliers) for x in joint_of(model).traits] == [8] * count
    explanation = conjmc.explain(model)
    assert (explanation.route == ROUTE) != is_keyed_both_ways
    assert ("several modes" in str(explanation)) == is_keyed_both_ways


@pytest.mark.parametrize("name", ["guessing", "graded", "partial credit", "two traits"])
def test_the_draws_meet_steins_identities(name):
    model = built(SPELLINGS[name])
    tree = conjmc.sample(model=model, route=ROUTE, random_seed=1, progressbar=False)
    assert stein_error(model, tree) < MAX_ERROR


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("bounds", [{"lower": 0, "upper": 3}, {"lower": 0.2}])
def test_bounded_discriminations_beside_an_unknown_scale_are_declined(bounds, is_centred):
    """The guide cannot follow their product, so chains would miss the top 1% of the scale."""
    correct = np.random.default_rng(0).random((50, 5)) < 0.5
    with pm.Model() as model:
        a, s = pm.TruncatedNormal("a", 1, 2, shape=5, **bounds), pm.LogNormal("s")
        theta = pm.Normal("theta", 0, s if is_centred else 1, shape=(50, 1))
        logit = a * ((theta if is_centred else s * theta) - pm.Normal("b", shape=5))
        pm.Bernoulli("correct", logit_p=logit, observed=correct)
    with pytest.raises(conjmc.NotConjugateError, match="bounded multiplier"):
        conjmc.sample(model=model, route=ROUTE)
