"""Differentiates formulas, and runs them on arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conjmc.forms.expression import Expression, call, combination, nodes, of, product
from conjmc.forms.functions import FUNCTIONS
from conjmc.numerics.arrays import Array

_STEP = 1e-5


def _normal_density_over(x: Expression, log_mass: Expression) -> Expression:
    return call("exp", _power(x, 2) * -0.5 - math.log(2 * math.pi) / 2 - log_mass)


def _power(x: Expression, exponent: float) -> Expression:
    """As it stands: through `exp` and `log` it would only be slower."""
    return x if exponent == 1 else Expression("power", [x], float(exponent))


def _differences(y: Expression, *args: Expression) -> list[Expression]:
    """For functions of positive values. A derivative only shapes proposals, so may be rough."""

    def stretched(index: int, factor: float) -> Expression:
        return call(y.op, *(x * factor if i == index else x for i, x in enumerate(args)))

    changes = (stretched(i, 1 + _STEP) - stretched(i, 1 - _STEP) for i in range(len(args)))
    return [change / (x * (2 * _STEP)) for change, x in zip(changes, args, strict=True)]


# The derivatives in each argument, from the result and the arguments.
_PARTIALS: dict[str, Callable[..., Sequence[Expression]]] = {
    "abs": lambda _, x: [call("sign", x)],
    "exp": lambda y, _: [y],
    "gammaln": lambda _, x: [call("digamma", x)],
    "log": lambda _, x: [_power(x, -1)],
    "log1mexp": lambda y, x: [-call("exp", x - y)],
    "log_ndtr": lambda y, x: [_normal_density_over(x, y)],
    "log_ndtr_between": lambda y, a, b: [-_normal_density_over(a, y), _normal_density_over(b, y)],
    "logsumexp": lambda y, *terms: [call("exp", x - y) for x in terms],
    "power": lambda y, x: [_power(x, y.value - 1) * y.value],
    "product": lambda _, *x: [product([*x[:i], *x[i + 1 :]]) for i in range(len(x))],
    "sigmoid": lambda y, _: [y * (1 - y)],
    # The curvature of a kink is spread about it.
    "sign": lambda _, x: [call("exp", -call("abs", x))],
    "softplus": lambda _, x: [call("sigmoid", x)],
    "sum": lambda y, *_: list(map(of, y.value[0])),
}
_STEPS = ("is_nonnegative", "is_positive", "require")


def derivative(root: Expression, leaf: Expression) -> Expression:
    """With respect to a leaf, or to any other part as if it were one."""

    @functools.cache
    def visit(node: Expression) -> Expression:
        if not node.args or node.op in _STEPS or node == leaf:
            return of(float(node == leaf))
        if node.op == "switch":
            return call("switch", node.args[0], *map(visit, node.args[1:]))
        inner = list(map(visit, node.args))
        if all(x.number == 0 for x in inner):
            return of(0.0)
        pairs = zip(_PARTIALS.get(node.op, _differences)(node, *node.args), inner, strict=True)
        return combination((outer * x, 1.0) for outer, x in pairs if x.number != 0)

    return visit(root)


class Function:
    """Computes formulas whose leaves are the positions of its arguments. Parts are shared."""

    def __init__(self, outputs: Sequence[Expression]) -> None:
        order = nodes(outputs)
        place = {node: index for index, node in enumerate(order)}
        last_use = {arg: node for node in order for arg in node.args}
        self._start = [node.value if node.is_constant else None for node in order]
        self._inputs = [(place[node], node.value) for node in order if node.op == "leaf"]
        self._outputs = [place[node] for node in outputs]
        self._steps = []
        for node in (node for node in order if node.args):
            # Freed at once, a temporary's memory is reused while it is still in the cache.
            spent = [place[x] for x in node.args if last_use[x] == node and x not in outputs]
            self._steps.append((place[node], _numpy(node), [place[x] for x in node.args], spent))

    def __len__(self) -> int:
        return len(self._steps)

    def __call__(self, arguments: Sequence[Array]) -> list[Any]:
        values = self._start.copy()
        for index, position in self._inputs:
            values[index] = arguments[position]
        for index, function, uses, spent in self._steps:
            values[index] = function(*[values[i] for i in uses])
            for i in spent:
                values[i] = None
        return [values[i] for i in self._outputs]


def _numpy(node: Expression) -> Callable[..., Any]:
    if node.op == "sum":
        return functools.partial(_combine, list(map(float, node.value[0])), float(node.value[1]))
    if node.op == "product":
        return lambda *factors: functools.reduce(np.multiply, factors)
    if node.op == "power":
        return (lambda x: 1 / (x * x)) if node.value == -2 else lambda x: x**node.value
    return FUNCTIONS[node.op]


def _combine(coefficients: Sequence[float], number: float, *terms: Array) -> Array:
    total: Any = number or None
    for coefficient, term in zip(coefficients, terms, strict=True):
        if total is not None and coefficient == -1:
            total = total - term
        else:
            scaled = term if coefficient == 1 else coefficient * term
            total = scaled if total is None else total + scaled
    return np.asarray(total)
