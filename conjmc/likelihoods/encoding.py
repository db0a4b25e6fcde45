"""Writes formulas as the steps that `compiled.formula_pass` runs."""

import functools
from collections.abc import Sequence

import numpy as np

from conjmc.forms.expression import Expression, addends, nodes
from conjmc.likelihoods import compiled
from conjmc.numerics.arrays import Array

_FUNCTIONS = {"exp": compiled.EXP, "sigmoid": compiled.SIGMOID, "softplus": compiled.SOFTPLUS}


def encoded(outputs: Sequence[Expression], leaves: int) -> tuple[Array, ...]:
    """The steps, their numbers, and the places of the outputs; nothing if an op has no step."""
    steps, numbers, place = list[list[int]](), list[list[float]](), dict[Expression, int]()

    def step(operation: int, x: int, y: int, *coefficients: float) -> int:
        steps.append([operation, x, y])
        numbers.append([*coefficients, 0, 0, 0][:3])
        return leaves + len(steps) - 1

    for node in nodes(outputs):
        operands = [place[x] for x in node.args]
        if node.op == "leaf":
            place[node] = node.value
        elif node.op == "product":
            place[node] = functools.reduce(functools.partial(step, compiled.PRODUCT), operands)
        elif node.op in _FUNCTIONS:
            place[node] = step(_FUNCTIONS[node.op], operands[0], operands[0])
        elif node.op in ("sum", "constant"):
            terms, number = addends(node)
            (total, factor), *others = [(place[x], c) for x, c in terms] or [(0, 0.0)]
            for operand, coefficient in others or [(total, 0.0)]:
                total = step(compiled.LINEAR, total, operand, factor, coefficient, number)
                factor, number = 1.0, 0.0
            place[node] = total
        else:
            return ()
    places = np.array([place[x] for x in outputs])
    return np.array(steps, int).reshape(-1, 3), np.array(numbers, np.float32).reshape(-1, 3), places
