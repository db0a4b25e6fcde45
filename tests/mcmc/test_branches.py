"""Diagnostics for short runs that are put end to end."""

import numpy as np
import pytest
from scipy import signal

from conjmc.mcmc import branches
from conjmc.mcmc.driver import Chains
from tests.mcmc.test_kernels import Count, Counting

BRANCHES = 32


def layout(draws, max_draws):
    """Each draw's branch, as the states have it and as the driver says."""
    start = Count(10_000 * np.arange(BRANCHES))
    chains = Chains(Counting(), [start], np.random.default_rng(0), branches=BRANCHES)
    chunks = list(chains.chunks(draws, vars, max_draws))
    told = np.concatenate([chains.branch_numbers(chunk.length) for chunk in chunks])
    return np.concatenate([chunk.draws["x"][0] // 10_000 for chunk in chunks]), told


@pytest.mark.parametrize(("draws", "max_draws"), [(1000, 1000), (1000, 90), (3000, 3000), (999, 9)])
def test_any_branch_that_is_stuck_elsewhere_is_found(draws, max_draws):
    actual, told = layout(draws, max_draws)
    series = np.random.default_rng(0).normal(size=(3, 4, draws))
    assert not branches.has_outlier(series, told)
    for stuck in range(actual.max() - 1):
        moved = series.copy()
        moved[1, 2, actual == stuck] += 10
        assert branches.has_outlier(moved, told)


def test_the_few_draws_before_an_interrupt_have_no_outlier():
    series = np.random.default_rng(0).standard_cauchy((3, 4, 5))
    assert not branches.has_outlier(series, layout(1000, 5)[1][:5])


@pytest.mark.parametrize("shape", [(4, 100), (400, 1)])
def test_the_autocorrelation_time_of_an_autoregression(shape):
    noise = np.random.default_rng(0).normal(size=(*shape, 450, 1))
    series = signal.lfilter([1], [1, -0.6], noise, axis=2)[:, :, 50:]
    assert branches.autocorrelation_times(series) == pytest.approx(1.6 / 0.4, rel=0.25)
