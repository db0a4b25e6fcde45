"""What all forms share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array, Shape


class Unsupported(Exception):
    """The result of an operation is not of any form that conjmc knows."""


class Form:
    """An array-valued expression of free variables. A constant is a plain array instead."""

    names: frozenset[str]

    @property
    def shape(self) -> Shape:
        raise Unsupported

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def rearranged(self, move: Callable[[Array], Array]) -> "Form":
        """The form of `move(self)`, where `move` only moves, repeats or drops elements."""
        raise Unsupported


@dataclass(frozen=True, eq=False)
class Opaque(Form):
    """An expression of unknown form.

    `through` names the first operation that was not understood. It is None where the variables
    themselves are not being integrated out.
    """

    names: frozenset[str]
    through: str | None = None
    known_shape: Shape | None = None
    size = 0  # it holds no numbers

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise Unsupported
        return self.known_shape

    def rearranged(self, move: Callable[[Array], Array]) -> "Opaque":
        return Opaque(self.names, self.through, move(np.broadcast_to(False, self.shape)).shape)
