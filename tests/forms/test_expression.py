"""Formulas simplify as they are built, and must keep the value that plain NumPy gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from conjmc.forms.calculus import Function, derivative
from conjmc.forms.expression import call, leaf, nodes, normal_cdf, of, power, sigmoid, sign

VALUES = np.random.default_rng(0).uniform(-2, 2, (2, 40))
DATA = np.random.default_rng(1).uniform(0.5, 2, 40)
UNARY = [
    (lambda x: -x, np.negative),
    (lambda x: 1 - x, lambda x: 1 - x),
    (lambda x: x * 0.5 + 1, lambda x: x / 2 + 1),
    (lambda x: x * DATA, lambda x: x * DATA),
    (lambda x: call("exp", x), np.exp),
    (lambda x: call("log", x), np.log),
    (lambda x: call("softplus", x), lambda x: np.logaddexp(0, x)),
    (lambda x: call("abs", x), np.abs),
    (lambda x: power(x, of(-1.0)), np.reciprocal),
    (lambda x: power(x, of(2.0)), np.square),
    (sigmoid, special.expit),
    (normal_cdf, special.ndtr),
]
BINARY = [
    (lambda x, y: x + y, np.add),
    (lambda x, y: x - y, np.subtract),
    (lambda x, y: x * y, np.multiply),
    (lambda x, y: call("switch", DATA > 1, x, y), lambda x, y: np.where(DATA > 1, x, y)),
]


@np.errstate(all="ignore")
def applied(functions, *operands):
    """The formula, its value, and where every step to that was of moderate size."""
    formulas, values, masks = zip(*operands, strict=True)
    value = functions[1](*values)
    moderate = (np.abs(value) < 20) & (np.abs(value) > 1e-3)
    return functions[0](*formulas), value, np.all([moderate, *masks], axis=0)


FORMULAS = st.recursive(
    st.sampled_from([(leaf(i), x, np.full(40, True)) for i, x in enumerate(VALUES)]),
    lambda inner: (
        st.builds(applied, st.sampled_from(UNARY), inner)
        | st.builds(applied, st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=5,
)


@np.errstate(all="ignore")
def run(formula, values=VALUES):
    return np.broadcast_to(Function([formula])(list(values))[0], 40)


@settings(max_examples=300)
@given(FORMULAS, st.sampled_from(UNARY), st.sampled_from(UNARY))
def test_simplifying_keeps_the_value_and_the_sign(inner, first, second):
    formula, value, moderate = applied(second, applied(first, inner))
    np.testing.assert_allclose(run(formula)[moderate], value[moderate], rtol=1e-6)
    if (known := sign(formula)) is not None:
        assert np.all((known == np.sign(value))[moderate])


@settings(max_examples=100)
@given(FORMULAS)
def test_a_derivative_is_the_limit_of_differences(built):
    formula, _, moderate = built
    step = np.array([[1e-7], [0]])
    with np.errstate(all="ignore"):
        expected = (run(formula, VALUES + step) - run(formula, VALUES - step)) / 2e-7
        found = run(derivative(formula, leaf(0)))
    np.testing.assert_allclose(found[moderate], expected[moderate], rtol=1e-3, atol=1e-4)


def test_a_link_cancels_and_so_does_not_overflow():
    x = leaf(0)
    failure = call("log", 1 - of(1.0) / (1 + call("exp", -x)))
    assert {node.op for node in nodes([failure])} <= {"leaf", "sum", "softplus"}
    assert run(failure, [np.full(40, 900.0)]) == pytest.approx(-900)
