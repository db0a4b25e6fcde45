"""Any likelihood that is a formula in one predictor, such as that of a count or a rating."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from conjmc.forms.calculus import Function, derivative
from conjmc.forms.expression import Expression, addends, combination, leaf, nodes
from conjmc.likelihoods.base import ItemFamily, Pass, Terms
from conjmc.numerics.arrays import Array, Sparse
from conjmc.numerics.sparse import summing

PREDICTOR = leaf(0)


class Elementwise(ItemFamily):
    """Each item is one of the `columns`, and each of its cells has the log density `logp`.

    That formula's leaves are the predictor, then the auxiliary parameters that `slots` name, then
    the `constants`. Those are (items, n), or (items, 1) if the same in all rows, and hold valid
    values in the cells that are not `seen` too. An auxiliary parameter past the `limits` counts as
    at them.
    """

    def __init__(
        self,
        logp: Expression,
        slots: Sequence[Array],
        constants: Sequence[Array],
        seen: Array,
        columns: Array,
        width: int,
        limits: tuple[float, float] = (-np.inf, np.inf),
    ) -> None:
        self.count, self.owners = len(columns), np.arange(len(columns))
        self.contrasts = np.eye(width)[columns]
        self._slots, self._constants, self._rows = slots, constants, seen.shape[1]
        self._seen, self._limits = None if seen.all() else seen, limits
        self._sums: list[Sparse] = []
        leaves = [leaf(1 + index) for index in range(len(slots))]
        terms = addends(logp)[0]
        live = combination(x for x in terms if PREDICTOR in nodes([x[0]]))
        slope = derivative(live, PREDICTOR)
        others = [derivative(live, x) for x in leaves]
        self._outputs = {
            (with_logp, with_others): [slope, *[live] * with_logp, *others * with_others]
            for with_logp in (False, True)
            for with_others in (False, True)
        }
        self._functions = {key: Function(outputs) for key, outputs in self._outputs.items()}
        self._curvature = Function([-derivative(slope, PREDICTOR)])
        self._by_auxiliary = Function([derivative(logp, x) for x in leaves])
        rest = combination(
            x for x in terms if PREDICTOR not in (found := nodes([x[0]])) and {*found} & {*leaves}
        )
        self._rest = None if rest.is_constant else _Rest(rest, slots, constants, seen)

    def block(self, rows: slice) -> Self:
        def cut(table: Array) -> Array:
            return table if table.shape[1] == 1 else table[:, rows].copy()

        block = copy.copy(self)
        block._slots, block._constants = [*map(cut, self._slots)], [*map(cut, self._constants)]
        block._rows, block._sums = len(range(self._rows)[rows]), []
        block._seen = None if self._seen is None else self._seen[:, rows] * 1.0
        return block

    def compiled(self) -> Pass | None:
        from conjmc.likelihoods.compiled import formula_pass  # Numba is slow to import
        from conjmc.likelihoods.encoding import encoded

        def stacked(tables: Sequence[Array], dtype: type) -> Array:
            whole: Array = np.empty((len(tables), self.count, self._rows), dtype)
            for out, table in zip(whole, tables, strict=True):
                out[...] = table
            return whole

        count = 1 + len(self._slots) + len(self._constants)
        programs = {key: encoded(outputs, count) for key, outputs in self._outputs.items()}
        if not all(programs.values()):
            return None
        data = (
            stacked(self._slots, np.uint32),
            np.array([x.shape[1] == 1 for x in self._slots], dtype=bool),
            stacked(self._constants, np.float32),
            stacked([np.ones(()) if self._seen is None else self._seen], np.float32)[0],
        )

        def add(slopes: Array, design: Array, by_row: bool, logp: Array, *rest: Array) -> None:
            (gradient, auxiliary, sums), program = rest, programs[logp.size > 0, not by_row]
            arrays = [gradient, auxiliary.clip(*self._limits), sums, *data, *program]
            formula_pass(slopes, design, by_row, logp, *arrays)

        return add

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
            self._sums = [summing(x.ravel(), auxiliary.shape[1]) for x in self._slots]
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

    def add_rest(self, auxiliary: Array, logp: Array, by_auxiliary: Array) -> None:
        if self._rest:
            self._rest(auxiliary.clip(*self._limits), logp, by_auxiliary)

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
        taken = (auxiliary.clip(*self._limits).take(x, axis=1) for x in self._slots)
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
        self._logp = Function([logp])
        slopes = {i: x for i in range(count) if (x := derivative(logp, leaf(1 + i))).number != 0}
        self._slopes = Function(list(slopes.values()))
        self._sloped = [self._slots[i] for i in slopes]

    def __call__(self, auxiliary: Array, logp: Array, gradient: Array) -> None:
        arguments = [auxiliary, *(auxiliary.take(x, axis=1) for x in self._slots), *self._constants]
        if logp.size:
            self._add(logp, self._items, *self._logp(arguments))
        for slots, slopes in zip(self._sloped, self._slopes(arguments), strict=True):
            self._add(gradient, slots, slopes)

    def _add(self, total: Array, places: Array, values: Array) -> None:
        cells = places + np.arange(0, total.size, total.shape[1])[:, None]
        weighted = np.multiply(values, self._weights, out=np.empty(cells.shape))
        total += np.bincount(cells.ravel(), weighted.ravel(), total.size).reshape(total.shape)
