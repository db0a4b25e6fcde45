import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import conjmc


@pytest.mark.parametrize("centre", [13.6, 14.2, 15.0, 15.6])
def test_a_far_mode_with_next_to_no_mass_counts_in_the_moments(centre):
    """Either the noise is large, or the mean is far out in its prior and the precision is huge."""
    y = centre + 1e-6 * np.array([-1.2, 0.3, 1.1, -0.4, 0.2])
    with pm.Model() as model:
        tau = pm.Gamma("tau", 0.001, 1e-14)
        pm.Normal("y", pm.Normal("mu", 0, 1), tau=tau, observed=y)
    post = conjmc.posterior(model)

    taus = np.exp(np.linspace(-25, 40, 20_001))
    log_weights = (
        stats.gamma.logpdf(taus, 0.001, scale=1e14)
        + (1 + (len(y) - 1) / 2) * np.log(taus)
        - taus * len(y) * y.var() / 2
        + stats.norm.logpdf(y.mean(), 0, np.sqrt(1 + 1 / (len(y) * taus)))
    )
    weights = special.softmax(log_weights)
    mean = weights @ taus
    sd = np.sqrt(weights @ (taus - mean) ** 2)
    assert weights[taus > 1e6].sum() < 1e-10
    assert sd > 3 * np.sqrt(weights @ np.where(taus < 1e6, taus, 0) ** 2)
    assert post["tau"].mean() == pytest.approx(mean, rel=1e-3)
    assert post["tau"].std() == pytest.approx(sd, rel=1e-3)


def two_bumps(depth, centre, log_near):
    """Of log x: a density about 0, and a Normal one `depth` below it."""
    with pm.Model() as model:
        u = pm.math.log(pm.HalfFlat("x"))
        pm.Potential("bumps", pm.math.logaddexp(log_near(u), -depth - (u - centre) ** 2 / 8) - u)
    return conjmc.posterior(model)["x"]


@pytest.mark.parametrize(("depth", "centre"), [(18, 16), (24, 18), (45, 28), (58, 30), (72, 36)])
def test_a_mode_beyond_a_shallow_valley_is_no_sign_of_an_infinite_moment(depth, centre):
    x = two_bumps(depth, centre, lambda u: -(u**2) / 8)
    weights, bumps = special.softmax([0, -depth]), stats.lognorm(2, scale=np.exp([0, centre]))
    mean = weights @ bumps.mean()
    assert x.mean() == pytest.approx(mean, rel=1e-3)
    assert x.var() == pytest.approx(weights @ bumps.moment(2) - mean**2, rel=5e-3)


def test_a_tail_that_cannot_be_followed_far_still_has_no_variance():
    def power_law(u):
        return 1.5 * (u - 2 * pm.math.log1pexp(u)) + 1e-9 * pm.math.sqrt(30 - u)

    assert two_bumps(21, 18, power_law).var() == np.inf
