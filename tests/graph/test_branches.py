"""A special function is computed only where a switch takes it, and no result changes."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from conjmc.eliminate.remainder import unmarginalised
from conjmc.graph.evaluate.program import Program
from conjmc.graph.read.pymc_model import read_model

MASK = np.arange(6) % 2 == 0
FORMULAS = {
    "nested": lambda x, f, where: where(x > 1, f(x), where(x < -1, 2 * f(-x), f(x / 2) + x)),
    "in both branches": lambda x, f, where: where(x > 0, y := f(x), -y),
    "also outside": lambda x, f, where: where(x > 0, y := f(x), 0) + y,
    "summed in a branch": lambda x, f, where: where(x > 0, f(x).sum(), 0),
    "moved in a branch": lambda x, f, where: where(x > 0, f(x)[::-1], 0),
    "broadcast": lambda x, f, where: where(x[:, None] > 0, f(x), 0),
    "in a condition": lambda x, f, where: where(x > 0, where(f(x) > 0.5, f(2 * x), 1), 0),
    "before its condition": lambda x, f, where: 0 * (y := f(x)) + where(x > 0, y, 0),
    "a constant condition": lambda x, f, where: where(MASK, f(x), x),
}


@pytest.mark.parametrize("count", [1, 3, 20])
@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_switches_agree_with_numpy(formula, count):
    x, values = pt.dvector(), 2 * np.random.default_rng(0).normal(size=(count, 6))
    program = Program({x: values[:1]}, [formula(x, pt.erfc, pt.switch)], {}, {})
    assert_allclose(
        program([values], count)[0], [formula(v, special.erfc, np.where) for v in values]
    )


def test_an_overflow_counts_only_in_the_branch_that_is_taken():
    x, values = pt.dvector(), np.array([[-40.0, 1], [-60, 1]])
    taken = pt.switch((x > 0) | (x < -50), 1 / pt.erfcx(x), 0)
    run = Program({x: values[:1]}, [taken], {}, {}).run([values], 2)
    assert run.overflowed[0].tolist() == [False, True]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("upper", [3, np.inf])
def test_a_truncated_density_is_scipys_in_each_tail(upper):
    x, y = np.linspace(-1, 1, 9), np.linspace(0.1, 2.9, 9)
    with pm.Model() as model:
        pm.TruncatedNormal("y", pm.Flat("b") * x, 1, lower=0, upper=upper, observed=y)
    b = np.array([[0], [1], [-8], [45.0]])
    expected = stats.truncnorm.logpdf(y, -b * x, upper - b * x, b * x).sum(1)
    marginal = unmarginalised(read_model(model), {}).cases[0].marginal
    assert_allclose(marginal.log_density(b), expected)
