"""Draws beside an enumeration of all the labellings of a few rows."""

import itertools

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.families.base import Message
from conjmc.routes.mixture import powers
from conjmc.routes.mixture.read.reading import Power
from tests.oracles import grid_posterior, midpoints

ORDERED = pm.distributions.transforms.ordered
APART = np.array([-2.9, -2.2, -2.0, -1.4, -2.5, 1.2, 2.0, 2.4, 3.1, 1.7, 2.2, 0.1])
OVERLAPPING = np.array([-0.9, -0.2, -1.0, -0.4, -1.5, 1.2, 0.3, 0.4, 1.1, 0.7, 0.2, 0.1])
TWO_ROWS = np.array([-0.9, -0.2, -1.0, -0.4, 0.6, 1.2, 0.3, 0.4, -0.1, 0.7, 3.6, 3.9])


def labellings(rows, components):
    """(labelling, component, row): who is a member."""
    labels = np.array(list(itertools.product(range(components), repeat=rows)))
    return 1.0 * (labels[:, None] == np.arange(components)[:, None])


def dirichlet(members, a):
    return special.gammaln(members.sum(2) + a).sum(1)


def normal_mean(members, y, mean, sd, sigma):
    """Each component's log evidence, and its mean's posterior mean and variance."""
    count, total, squares = (members @ x for x in (y**0, y, y**2))
    variance = 1 / (count / sigma**2 + 1 / sd**2)
    centre = variance * (total / sigma**2 + mean / sd**2)
    fit = squares / sigma**2 + mean**2 / sd**2 - centre**2 / variance
    return np.log(variance / sd**2) / 2 - count * np.log(sigma) - fit / 2, centre, variance


def sampled(model, route="mixture"):
    return conjmc.sample(2500, model=model, route=route, random_seed=5, progressbar=False).posterior


def assert_mean(draws, expected):
    draws = np.asarray(draws, dtype=float)
    flat = draws.reshape(*draws.shape[:2], -1)
    for series, value in zip(np.moveaxis(flat, 2, 0), np.ravel(expected), strict=True):
        error = az.mcse(series) if np.ptp(series) else 0
        assert abs(series.mean() - value) < 5 * error + 0.002


def assert_labels(posterior, members, log_weights):
    """Each row's label, and which rows are with the first."""
    shares, z = special.softmax(log_weights), posterior["z"].values
    assert_mean(z == 0, shares @ members[:, 0])
    assert_mean(z == z[..., :1], shares @ np.sum(members * members[..., :1], axis=1))


@pytest.mark.parametrize("route", ["mixture", "collapsed"])
@pytest.mark.parametrize("means", [[0, 0], [-0.3, 0.4]], ids=["alike", "differing"])
@pytest.mark.parametrize("y", [APART, OVERLAPPING, TWO_ROWS], ids=["apart", "overlap", "two rows"])
def test_each_labelling_has_its_weight(y, means, route):
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=12)
        pm.Normal("y", pm.Normal("mu", means, 2.5, shape=2)[z], 0.8, observed=y)
    members, posterior = labellings(12, 2), sampled(model, route)
    fits, centres, _ = normal_mean(members, y, np.array(means), 2.5, 0.8)
    assert_labels(posterior, members, logps := fits.sum(1) + dirichlet(members, 1))
    assert_mean(posterior["mu"], special.softmax(logps) @ centres)


@pytest.mark.parametrize(
    ("means", "a"), [([0, 0], [1, 1]), ([0.5, -0.5], [1, 1]), ([0, 0], [3, 1])]
)
@pytest.mark.parametrize("y", [OVERLAPPING, TWO_ROWS], ids=["overlap", "two rows"])
def test_ordered_means(y, means, a):
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.array(a)), shape=12)
        mu = pm.Normal("mu", means, 2.5, shape=2, transform=ORDERED, initval=[-1, 1])
        pm.Normal("y", mu[z], 0.8, observed=y)
    members, posterior = labellings(12, 2), sampled(model)
    fits, centres, variances = normal_mean(members, y, np.array(means), 2.5, 0.8)
    in_order = special.log_ndtr(np.diff(centres)[:, 0] / np.sqrt(variances.sum(1)))
    assert_labels(posterior, members, fits.sum(1) + dirichlet(members, np.array(a)) + in_order)
    assert np.all(np.diff(posterior["mu"].values) > 0)


def test_the_steps_of_ordered_scales_keep_their_conditional():
    """The first component has one row and the second six, so the order often binds."""
    rng, count, t = np.random.default_rng(0), 200_000, np.linspace(-14, 14, 20_001)
    power, halves = Power(-2.0, lambda logs: [-(logs[0] ** 2) / 72]), np.array([[0.5], [3]])
    cdfs = np.exp(halves * (t - np.exp(t)) - t**2 / 72).cumsum(1)
    for pair in (slice(None), slice(None, None, -1)):
        logs = [np.interp(rng.random(count), x / x[-1], t) for x in cdfs[pair]]
        before = np.exp(np.column_stack(logs) / -2)
        after = before = before[before[:, 0] < before[:, 1]]
        terms = np.broadcast_to(halves[pair, 0], before.shape)
        for _ in range(5):
            after = powers.metropolis(power, after, Message(terms, 0 * terms, terms), True, rng)
        changes = np.log(after / before)
        assert np.all(np.diff(after) > 0)
        assert np.all(np.abs(changes.mean(0)) < 4 * stats.sem(changes))


@pytest.mark.parametrize("a", [1.0, 0.1], ids=["surplus", "empty"])
def test_a_third_component_with_half_normal_scales(a):
    y, sigma = APART[[0, 1, 2, 3, 5, 6, 7, 8, 11]], midpoints(0, 8, 400)
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.full(3, a)), shape=9)
        scales = pm.HalfNormal("sigma", 1.5, shape=3)
        pm.Normal("y", pm.Normal("mu", 0, 3, shape=3)[z], scales[z], observed=y)
    subsets = labellings(9, 2)[:, 1]
    fits = np.array([normal_mean(subsets, y, 0, 3, s)[0] for s in sigma]).T - sigma**2 / 4.5
    members = labellings(9, 3)
    index = (members @ 2 ** np.arange(9)[::-1]).astype(int)
    logps = special.logsumexp(fits, axis=1)[index].sum(1) + dirichlet(members, a)
    assert_labels(posterior := sampled(model), members, logps)
    each = special.softmax(fits, axis=1) @ sigma
    assert_mean(posterior["sigma"].sum("sigma_dim_0"), special.softmax(logps) @ each[index].sum(1))


def poisson_fits(members, y, shape, rate):
    total, count = members @ y + shape, members.sum(2) + rate
    return (special.gammaln(total) - total * np.log(count)).sum(1), total / count


def test_sticks_with_an_unknown_concentration():
    y, alpha = np.array([0, 1, 2, 1, 7, 9, 8, 15, 4]), midpoints(0, 15, 150)[:, None, None]
    with pm.Model() as model:
        w = pm.StickBreakingWeights("w", pm.Gamma("alpha", 4, 2), K=2)
        rate = pm.Gamma("rate", 1, 0.2, shape=3)
        pm.Poisson("y", rate[pm.Categorical("z", w, shape=9)], observed=y)
    members, posterior = labellings(9, 3), sampled(model)
    counts, which = np.unique(members.sum(2), axis=0, return_inverse=True)
    later = counts[:, ::-1].cumsum(1)[:, ::-1][:, 1:]
    sticks = special.betaln(1 + counts[:, :2], alpha + later) + np.log(alpha)
    priors = sticks.sum(2) + stats.gamma.logpdf(alpha[:, 0], 4, scale=0.5)
    logps = poisson_fits(members, y, 1, 0.2)[0] + special.logsumexp(priors, axis=0)[which]
    assert_labels(posterior, members, logps)
    each = alpha.ravel() @ special.softmax(priors, axis=0)
    assert_mean(posterior["alpha"], special.softmax(logps) @ each[which])


def test_listed_components_under_one_beta_weight():
    y = np.array([0, 1, 2, 1, 3, 2, 7, 9, 8, 11, 4, 5])
    with pm.Model() as model:
        w, rates = pm.Beta("w", 2, 3), [pm.Gamma("a", 2, 0.5), pm.Gamma("b", 1, 0.2)]
        pm.Mixture("y", pt.stack([w, 1 - w]), [pm.Poisson.dist(x) for x in rates], observed=y)
    members, posterior = labellings(12, 2), sampled(model)
    fits, means = poisson_fits(members, y, np.array([2, 1]), np.array([0.5, 0.2]))
    shares = special.softmax(fits + dirichlet(members, np.array([2, 3])))
    assert_mean(np.stack([posterior["a"], posterior["b"]], -1), shares @ means)
    assert_mean(posterior["w"], shares @ (members[:, 0].sum(1) + 2) / 17)


def test_normal_wishart_components():
    y = np.column_stack([APART, OVERLAPPING])[2:]
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=10)
        tau = pm.Wishart("tau", nu=4, V=np.eye(2) / 2, shape=(2, 2, 2))
        pm.MvNormal("y", pm.MvNormal("mu", np.zeros(2), tau=0.3 * tau)[z], tau=tau[z], observed=y)
    members = labellings(10, 2)
    count, total = members.sum(2), members @ y
    scatter = 2 * np.eye(2) + np.einsum("lkn,na,nb->lkab", members, y, y)
    scatter -= total[..., None] * total[..., None, :] / (count + 0.3)[..., None, None]
    fits = special.multigammaln((4 + count) / 2, 2) - np.log(count + 0.3)
    fits -= (4 + count) / 2 * np.linalg.slogdet(scatter).logabsdet
    assert_labels(sampled(model), members, fits.sum(1) + dirichlet(members, 1))


def test_occupancy():
    seen = np.array([0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 1, 3])
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("share", 1, 1), shape=12)
        pm.Binomial("seen", 4, z * pm.Beta("p", 1, 1), observed=seen)
    members = labellings(12, 2)
    count = members[:, 1].sum(1)
    logps = special.betaln(1 + count, 13 - count) + special.betaln(9, np.maximum(4 * count - 7, 1))
    logps[members[:, 0] @ seen > 0] = -np.inf
    assert_labels(sampled(model), members, logps)


def test_the_evidence_of_more_labels_than_can_be_enumerated():
    seen = np.repeat([0, 1, 2, 3], [35, 10, 10, 5])
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("share", 1, 1), shape=60)
        pm.Binomial("seen", 4, z * pm.Beta("p", 1, 1), observed=seen)

    def log_density(share, p):
        present = share[..., None] * stats.binom.pmf(seen, 4, p[..., None])
        return np.log(present + (1 - share[..., None]) * (seen == 0)).sum(-1)

    expected, _ = grid_posterior(log_density, midpoints(0, 1, 100), midpoints(0, 1, 100))
    assert conjmc.log_evidence(model) == pytest.approx(expected, abs=0.05)
