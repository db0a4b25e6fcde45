"""Probabilities that are the softmax of polynomials."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.forms.base import Form, Unsupported
from conjmc.forms.polynomial import Polynomial
from conjmc.numerics.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class Linked(Form):
    """Entry `level` of the softmax of `logits`, elementwise."""

    logits: Sequence[Polynomial]
    level: Array

    @classmethod
    def softmax(cls, form: Polynomial, axis: int) -> "Linked":
        shape, before = form.shape, (slice(None),) * axis
        slices = (operator.itemgetter((*before, slice(k, k + 1))) for k in range(shape[axis]))
        level = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
        logits = [form.rearranged(pick).broadcast(shape) for pick in slices]
        return cls(logits, np.broadcast_to(level, shape))

    @property
    def names(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset[str]().union(*(logit.names for logit in self.logits))

    @property
    def shape(self) -> Shape:
        return self.logits[0].shape

    def rearranged(self, move: Callable[[Array], Array]) -> "Linked":
        return Linked([logit.rearranged(move) for logit in self.logits], move(self.level))

    def by_level(self) -> list[Polynomial]:
        """The logits of each vector along the last axis, if it is one whole softmax in order."""
        factors = (f for logit in self.logits for product in logit.products for f in product)
        fields = (np.atleast_1d(x) for factor in factors for x in factor.fields())
        in_order = np.array_equal(
            np.unique(self.level.reshape(-1, self.shape[-1]), axis=0), [range(len(self.logits))]
        )
        if not in_order or any(np.any(x != x[..., :1]) for x in fields):
            raise Unsupported("probabilities that are not a whole softmax")
        return [logit.rearranged(operator.itemgetter((..., 0))) for logit in self.logits]
