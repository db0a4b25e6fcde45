"""Labels that reach a Potential, and rows that have no label, beside an enumeration."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special

from tests.routes.mixture.test_enumerated import (
    OVERLAPPING,
    assert_labels,
    assert_mean,
    labellings,
    normal_mean,
    sampled,
)


def logp(mu, y):
    return pm.logp(pm.Normal.dist(mu, 0.8), y)


def two_sums(z, mu, y):
    return ((1 - z) * logp(mu[0], y)).sum() + (z * logp(mu[1], y)).sum()


def indexed(z, mu, y):
    return logp(mu[z], y)


def with_an_empty_term(z, mu, y):
    return indexed(z, mu, y).sum() + (z[:0] * y[:0]).sum()


@pytest.mark.parametrize("fit", [two_sums, indexed, with_an_empty_term])
def test_a_likelihood_written_as_a_potential(fit):
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3, shape=12)
        pm.Potential("fit", fit(z, pm.Normal("mu", 0, 2.5, shape=2), OVERLAPPING))
    members, posterior = labellings(12, 2), sampled(model, "collapsed")
    fits, centres, _ = normal_mean(members, OVERLAPPING, 0, 2.5, 0.8)
    assert_labels(posterior, members, logps := fits.sum(1) + members.sum(2) @ np.log([0.7, 0.3]))
    assert_mean(posterior["mu"], special.softmax(logps) @ centres)


@pytest.mark.parametrize("is_potential", [False, True])
def test_rows_whose_component_is_known_break_the_symmetry(is_potential):
    known = np.array([-1.0, -1.3])
    y = np.concatenate([known, OVERLAPPING])
    with pm.Model() as model:
        z, mu = pm.Bernoulli("z", 0.5, shape=12), pm.Normal("mu", 0, 2.5, shape=2)
        if is_potential:
            pm.Potential("fit", logp(mu[0], known).sum() + two_sums(z, mu, OVERLAPPING))
        else:
            pm.Normal("y", mu[pt.concatenate([np.zeros(2, dtype=int), z])], 0.8, observed=y)
    members, posterior = labellings(12, 2), sampled(model, "collapsed")
    first = np.broadcast_to([[1.0], [0.0]], (len(members), 2, 2))
    fits, centres, _ = normal_mean(np.dstack([first, members]), y, 0, 2.5, 0.8)
    assert_labels(posterior, members, fits.sum(1))
    assert_mean(posterior["mu"], special.softmax(fits.sum(1)) @ centres)
