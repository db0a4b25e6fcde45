"""Computes a special function only at the elements where a `switch` takes its result.

PyMC's log CDFs have a formula for each tail. Those not taken cost the most, and overflow.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np
import pytensor.scalar as ps

from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.evaluate.recording import Call
from conjmc.numerics.arrays import Array, Shape

type Conditions = frozenset[tuple[int, bool]]  # registers, and the truth that each must have

_SLOW = (ps.Erf, ps.Erfc, ps.Erfcx)


def conditions_of(
    calls: Sequence[Call], outputs: Sequence[int], shapes: Mapping[int, Shape]
) -> dict[int, Conditions]:
    """By a slow call's register: the conditions, known before it, under which it is used.

    `shapes` has the registers that are not constants.
    """
    none: Conditions = frozenset()
    used_if, found = dict.fromkeys(outputs, none), dict[int, Conditions]()
    for call in reversed(calls):
        result, op = cast(slice, call.sets).start, core_op(call.node.op)
        own, is_ufunc = used_if.get(result, none), isinstance(call.function, np.ufunc)
        passed = [none] * len(call.uses)
        if isinstance(op, ps.Switch):
            passed[1:] = (own | {(call.uses[0], truth)} for truth in (True, False))
        elif is_ufunc and not isinstance(op, ps.GammaLn):  # its rounding is read from all elements
            passed = [own] * len(call.uses)
        for index, conditions in zip(call.uses, passed, strict=True):
            kept = conditions if shapes.get(index) == shapes[result] else none
            used_if[index] = used_if.get(index, kept) & kept
        known = frozenset(x for x in own if x[0] < result or x[0] not in shapes)
        if known and is_ufunc and isinstance(op, _SLOW):
            found[result] = known
    return found


def where_used(call: Call, conditions: Conditions, values: Sequence[Any]) -> Array:
    """The call's result, with NaN at the elements that nothing uses."""
    [operand] = (values[index] for index in call.uses)
    is_used = np.ones_like(operand, dtype=bool)
    for index, truth in conditions:
        is_used &= np.asarray(values[index], dtype=bool) == truth
    order: Literal["F", "C"] = "F" if operand.flags.f_contiguous else "C"
    result = np.full(operand.shape, np.nan, order=order)
    places = np.flatnonzero(is_used.ravel(order))
    result.ravel(order)[places] = call.function(operand.ravel(order)[places], dtype=float)
    return result
