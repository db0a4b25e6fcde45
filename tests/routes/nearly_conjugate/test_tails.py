"""Mass that lies far from the Gaussian model, beside integration over each independent level."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import conjmc
from tests.routes.nearly_conjugate.test_posterior import assert_follows, sampled

STEP = 1e-3
NODES = np.sinh(np.arange(-12, 3, STEP))
WIDTHS = np.hypot(1, NODES) * STEP


def with_an_empty_level(levels, nu):
    """The model, and each level's mass at each node."""
    counts = np.random.default_rng(0).poisson(3, (10, levels)) * (np.arange(levels) != 1)
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.StudentT("d", nu, sigma=2.5, shape=levels)), observed=counts)
    logs = np.outer(counts.sum(0), NODES) - 10 * np.exp(NODES)
    logs += stats.poisson.logpmf(counts, 1).sum(0)[:, None] + 10
    return model, np.exp(logs) * stats.t.pdf(NODES, nu, 0, 2.5) * WIDTHS


def test_one_of_many_levels_has_its_cauchy_tail():
    model, masses = with_an_empty_level(100, nu=1)
    assert_follows(sampled(model)["d"][..., 1], NODES, masses[1] / masses[1].sum())


@pytest.mark.parametrize("nu", [1, 3])
def test_the_evidence_counts_a_long_tail(nu):
    model, masses = with_an_empty_level(6, nu)
    assert conjmc.log_evidence(model) == pytest.approx(np.log(masses.sum(1)).sum(), abs=0.05)


def test_the_evidence_counts_a_groups_second_mode():
    y = np.random.default_rng(0).normal(0, 0.3, (4, 50))
    y[:, 0] = [0, 0.1, 5, 5.2]
    with pm.Model() as model:
        pm.StudentT("y", nu=4, mu=pm.Normal("d", 0, 5, shape=50), sigma=0.3, observed=y)
    nodes = np.linspace(-8, 8, 1601)[:, None, None]
    densities = stats.t.pdf(y, 4, nodes, 0.3).prod(1) * stats.norm.pdf(nodes[:, 0], 0, 5)
    expected = np.log(densities.sum(0) * 0.01).sum()
    assert conjmc.log_evidence(model) == pytest.approx(expected, abs=0.05)
