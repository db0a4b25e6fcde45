"""Elementwise formulas in polynomials and scales, such as the inverse link of a factor model."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conjmc.forms.algebra import Value
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.expression import Expression, call, leaf, mapped, of
from conjmc.forms.monomial import Monomial, Ratio
from conjmc.forms.nonlinear import Nonlinear
from conjmc.forms.polynomial import Polynomial
from conjmc.numerics.arrays import Array, moved


@dataclass(frozen=True, eq=False)
class Curved(Nonlinear):
    """A leaf is a `Polynomial`, or a `Monomial` that stands for the logs of its slots' values."""

    def rearranged(self, move: Callable[[Array], Array]) -> "Curved":
        def replace(node: Expression) -> Expression:
            if node.is_constant:
                return of(moved(node.value, self.shape, move))
            return leaf(node.value.rearranged(lambda x: move(np.broadcast_to(x, self.shape))))

        shape = np.shape(move(np.broadcast_to(False, self.shape)))
        return Curved(mapped(self.formula, replace), shape)


def curve_of(value: Value) -> Expression:
    """The formula of a constant or a form."""
    if isinstance(value, Curved):
        return value.formula
    if isinstance(value, Polynomial):
        return leaf(value)
    if isinstance(value, Ratio):
        ratio = curve_of(value.above) / curve_of(value.below)
        return call("log", ratio) if value.logged else ratio
    if isinstance(value, Monomial) and value.live.any():
        offset, coefficient, slot, power = value.fields()
        slots = np.broadcast_to(np.where(value.live, slot, 0), value.shape)
        logs = leaf(dataclasses.replace(Monomial.of_slots("", slots), names=value.names))
        return call("exp", logs * power) * coefficient + offset
    if isinstance(value, Form) and not isinstance(value, Monomial):
        raise Unsupported
    return of(value.offset if isinstance(value, Monomial) else value)
