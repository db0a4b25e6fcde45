"""Detects floating-point overflow and underflow, and replaces the values lost."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.tensor.math import Prod

from conjmc.graph.evaluate.interpreter import core_op, reduced_axes
from conjmc.graph.walk import Node
from conjmc.numerics.arrays import Array

_LARGEST = np.finfo(float).max
_TINY = 1e-200  # still positive after a product with a weight
# SciPy's functions clear the processor's flags.
_SILENT = (ps.Gamma, ps.I0, ps.I1, ps.Erfcx, ps.Hyp2F1)
_POSITIVE = (ps.Exp, ps.Sigmoid, ps.Softplus, ps.Erfc)
_PRODUCTS = (ps.Mul, ps.TrueDiv, ps.Sqr, ps.Pow)


class FloatErrors:
    """Flags that NumPy sets, in place of warning, within `active()`."""

    overflow = underflow = False

    def active(self) -> np.errstate:
        return np.errstate(all="ignore", over="call", under="call", call=self._note)

    def _note(self, kind: str, _: Any) -> None:
        setattr(self, kind, True)


def overflows_silently(node: Node) -> bool:
    return isinstance(core_op(node.op), _SILENT)


def has_infinity(values: Array) -> Array:
    """Whether each draw has an infinite element."""
    return np.asarray(np.isinf(values).any(tuple(range(1, values.ndim))))


def capped(values: Array) -> Array:
    """Replace each infinity by the largest float."""
    return np.clip(values, -_LARGEST, _LARGEST) if values.dtype.kind == "f" else values


def floored(node: Node, inputs: Sequence[Any], values: Array) -> Array:
    """Replace each zero that can only have come from an underflow by a tiny number."""
    if isinstance(core_op(node.op), _POSITIVE):
        nonzero = np.isfinite(inputs[0])
    elif isinstance(core_op(node.op), _PRODUCTS) and values.dtype.kind == "f":
        nonzero = functools.reduce(np.logical_and, (np.isfinite(x) & (x != 0) for x in inputs))
    elif isinstance(node.op, Prod) and values.dtype.kind == "f":
        nonzero = np.all(inputs[0] > 0, tuple(axis + 1 for axis in reduced_axes(node)))
    else:
        return values
    return np.where(nonzero & (values == 0), np.copysign(_TINY, values), values)
