"""The importance-sampling estimate of a log evidence, on weights whose mean is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from conjmc.errors import Refused
from conjmc.mcmc.importance import log_mean_weight


def weights_of(target, proposal, seed):
    rng = np.random.default_rng(seed)

    def log_weights(count):
        x = proposal.rvs(count, random_state=rng)
        return target.logpdf(x) - proposal.logpdf(x)

    return log_weights


@given(st.floats(-1.5, 1.5), st.floats(0.3, 1.5), st.floats(-1e6, 1e6), st.integers(0, 1000))
def test_the_error_covers_the_truth(mean, sd, level, seed):
    log_weights = weights_of(stats.norm(mean, sd), stats.t(4), seed)
    value, error = log_mean_weight(lambda count: level + log_weights(count), ["x"])
    assert abs(value - level) < 4.5 * error < 0.05


def test_the_error_is_not_overstated():
    target, proposal = stats.norm(1, 0.7), stats.t(4)
    found = [log_mean_weight(weights_of(target, proposal, seed), ["x"], 1e6) for seed in range(60)]
    assert 0.6 < np.std([value / error for value, error in found]) < 1.4


@pytest.mark.parametrize(
    "target", [stats.norm(0, 4), stats.norm(5), stats.cauchy(), stats.expon(9)]
)
def test_a_proposal_that_seldom_reaches_the_mass_is_refused(target):
    for seed in range(3):
        with pytest.raises(Refused, match=r"over `x` leaves an error of .* limit is 0\.0125"):
            log_mean_weight(weights_of(target, stats.norm(), seed), ["x"], 1e6)


def test_weights_that_cannot_be_computed_are_refused():
    with pytest.raises(Refused, match="Rounding hides"):
        log_mean_weight(lambda count: np.where(np.arange(count) % 10, 0, np.nan), ["x"])
