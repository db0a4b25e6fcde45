"""Any likelihood that is a formula in one predictor, such as that of a count or a rating."""

import copy
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from conjmc.forms.calculus import Function, derivative
from conjmc.forms.expression import Expression, addends, combination, leaf, nodes
from conjmc.likelihoods.base import Family, Real, Terms
from conjmc.numerics.arrays import Array, Sparse
from conjmc.numerics.sparse import summing

PREDICTOR = leaf(0)


class Elementwise(Family):
    """Each item is one of the `columns`, and each of its cells has the log density `logp`.

    That formula's leaves are the predictor, then the auxiliary parameters that `slots` name, then
    the `constants`. Those are (items, n), or (items, 1) if the same in all rows, and hold valid
    values in the cells that are not `seen` too.
    """

    def __init__(
        self,
        logp: Expression,
        slots: Sequence[Array],
        constants: Sequence[Array],
        seen: Array,
        columns: Array,
        width: int,
    ) -> None:
        self.count, self.owners = len(columns), np.arange(len(columns))
        self.contrasts = np.eye(width, dtype=np.float32)[columns]
        self._slots, self._constants, self._rows = slots, constants, seen.shape[1]
        self._seen = None if seen.all() else seen
        self._sums: list[Sparse] = []
        leaves = [leaf(1 + index) for index in range(len(slots))]
        terms = addends(logp)[0]
        live = combination(x for x in terms if PREDICTOR in nodes([x[0]]))
        slope = derivative(live, PREDICTOR)
        others = [derivative(live, x) for x in leaves]
        self._functions = {
            (with_logp, with_others): Function([slope, *[live] * with_logp, *others * with_others])
            for with_logp in (False, True)
            for with_others in (False, True)
        }
        self._curvature = Function([-derivative(slope, PREDICTOR)])
        self._by_auxiliary = Function([derivative(logp, x) for x in leaves])
        rest = combination(
            x for x in terms if PREDICTOR not in (found := nodes([x[0]])) and {*found} & {*leaves}
        )
        self._rest = None if rest.is_constant else _Rest(rest, slots, constants, seen)

    def block(self, rows: slice, dtype: Real) -> Self:
        def cut(table: Array) -> Array:
            return table if table.shape[1] == 1 else table[:, rows]

        block = copy.copy(self)
        block._slots, block._sums = [cut(x).copy() for x in self._slots], []
        block._constants = [cut(x).astype(dtype, order="C") for x in self._constants]
        block._rows = rows.stop - rows.start
        block._seen = None if self._seen is None else self._seen[:, rows].astype(dtype, order="C")
        return block

    def terms(
        self, predictors: Array, auxiliary: Array, with_logp: bool, with_auxiliary: bool
    ) -> Terms:
        slopes, *others = self._run(
            self._functions[with_logp, with_auxiliary], predictors, auxiliary
        )
        logp = others.pop(0) if with_logp else None
        if not others:
            return Terms(logp, slopes)
        if not self._sums:
            self._sums = [
                summing(x.ravel(), auxiliary.shape[1]).astype(slopes.dtype) for x in self._slots
            ]
        total = np.zeros(auxiliary.shape)
        for values, slots, add in zip(others, self._slots, self._sums, strict=True):
            values = values.sum(-1) if slots.shape[1] == 1 else values.reshape(len(values), -1)
            total += (add @ values.T).T
        return Terms(logp, slopes, total)

    def curvatures(self, predictors: Array, auxiliary: Array, steps: Array) -> tuple[Array, Array]:
        [bends], latent = self._run(self._curvature, predictors, auxiliary), steps.shape[-1]
        bends = np.fmax(bends, 0)
        products = (steps[..., None] * steps[..., None, :]).reshape(*steps.shape[:2], -1)
        return (bends.mT @ products).reshape(len(steps), -1, latent, latent), bends.sum(-1)

    def rest(self, auxiliary: Array) -> tuple[Array, Array] | None:
        return self._rest(auxiliary, self.count) if self._rest else None

    def auxiliary_by_row(self, predictors: Array, auxiliary: Array) -> Array | None:
        if not self._slots:
            return None
        (chains, count), rows = auxiliary.shape, self._rows
        total, starts = np.zeros(chains * count * rows), np.arange(chains)[:, None, None] * count
        slopes = self._run(self._by_auxiliary, predictors, auxiliary)
        for values, slots in zip(slopes, self._slots, strict=True):
            places = (starts + slots) * rows + np.arange(rows)
            total += np.bincount(places.ravel(), values.ravel(), len(total))
        return total.reshape(chains, count, rows)

    def links(self) -> Sequence[tuple[int, int]]:
        by_item = ((item, np.unique(x)) for slots in self._slots for item, x in enumerate(slots))
        return [(item, int(slot)) for item, slots in by_item for slot in slots if slot]

    def _run(self, function: Function, predictors: Array, auxiliary: Array) -> list[Array]:
        if self._seen is not None:
            predictors *= self._seen  # so that a gap cannot overflow
        auxiliary = auxiliary.astype(predictors.dtype, copy=False)
        taken = (auxiliary.take(x, axis=1, mode="wrap") for x in self._slots)  # the quickest mode
        results = function([predictors, *taken, *self._constants])
        if self._seen is not None:
            results = [x * self._seen for x in results]
        return [np.broadcast_to(x, predictors.shape) for x in results]


class _Rest:
    """Terms with no predictor, such as a gamma function of a dispersion. Like cells are pooled."""

    def __init__(
        self, logp: Expression, slots: Sequence[Array], constants: Sequence[Array], seen: Array
    ) -> None:
        used, count = {x.value - 1 for x in nodes([logp]) if x.op == "leaf"}, len(slots)
        cells = [
            np.broadcast_to(x if index in used else 0, seen.shape)[seen]
            for index, x in enumerate([*slots, *constants])
        ]
        kinds = items = np.nonzero(seen)[0]
        for values in cells:
            which = np.unique(values, return_inverse=True)[1]
            kinds = np.unique(kinds * (which.max() + 1) + which, return_inverse=True)[1]
        _, first, self._weights = np.unique(kinds, return_index=True, return_counts=True)
        self._items, self._slots = items[first], [x[first] for x in cells[:count]]
        self._constants = [x[first] for x in cells[count:]]
        self._function = Function([logp, *(derivative(logp, leaf(1 + i)) for i in range(count))])

    def __call__(self, auxiliary: Array, count: int) -> tuple[Array, Array]:
        taken = [auxiliary[:, x] for x in self._slots]
        logp, *slopes = self._function([auxiliary, *taken, *self._constants])
        pairs = zip(slopes, self._slots, strict=True)
        gradients = (self._sum(x, slots, *auxiliary.shape) for x, slots in pairs)
        return self._sum(logp, self._items, len(auxiliary), count), functools.reduce(
            np.add, gradients
        )

    def _sum(self, values: Array, groups: Array, chains: int, count: int) -> Array:
        places = groups + count * np.arange(chains)[:, None]
        weighted = np.broadcast_to(values * self._weights, places.shape)
        return np.bincount(places.ravel(), weighted.ravel(), chains * count).reshape(chains, count)
