import numpy as np
import pymc as pm
import pytest
from scipy import integrate, special, stats

import conjmc
from conjmc.families.base import Message
from conjmc.families.beta import RisingFactorials


def message(kept, lost):
    return Message(np.array(kept, float), np.array(lost, float), np.zeros(len(kept)))


@pytest.mark.parametrize(("kept", "lost"), [([0, 3, 1, 3], [2, 0, 4, 1]), ([0, 0], [0, 0])])
def test_the_evidence_is_a_ratio_of_beta_functions(kept, lost):
    alpha, beta = np.array([[1e-9, 0.5, 3, 400], [2, 1e-3, 7, 900]])
    after = special.betaln(alpha[:, None] + kept, beta[:, None] + lost)
    expected = (after - special.betaln(alpha, beta)[:, None]).sum(1)
    found, _ = RisingFactorials.of(message(kept, lost)).log_evidence(alpha, beta)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize(("kept", "lost"), [([0.5, 1], [1, 1]), ([1000, 1], [1, 1]), ([], [])])
def test_other_messages_are_left_to_the_beta_function(kept, lost):
    assert RisingFactorials.of(message(kept, lost)) is None


@pytest.mark.parametrize("factor", [1.0, np.linspace(1, 3, 12)], ids=["shared", "by group"])
def test_a_hierarchys_evidence_is_the_integral_of_beta_binomials(factor):
    y = np.random.default_rng(0).binomial(8, 0.3, 12)
    with pm.Model():
        p = pm.Beta("p", pm.Exponential("a", 1) * factor, 4, shape=12)
        pm.Binomial("y", 8, p, observed=y)
        found = conjmc.log_evidence()

    def density(a):
        return np.exp(stats.betabinom.logpmf(y, 8, a * factor, 4).sum() - a - found)

    assert integrate.quad(density, 0, 50)[0] == pytest.approx(1, abs=1e-6)
