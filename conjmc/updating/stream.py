"""Turns one observed variable's rows into a tally, and a tally back into observed variables."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pytensor.tensor as pt

from conjmc.arrays import Array, spans
from conjmc.errors import FAILURES
from conjmc.graph.density import Density
from conjmc.graph.distributions import distribution_of
from conjmc.graph.features import FeatureReader
from conjmc.graph.model import Variable
from conjmc.graph.products import free_ancestors
from conjmc.graph.rebuild import with_node
from conjmc.graph.recipe import Recipe
from conjmc.planning.elimination import Elimination
from conjmc.updating import reducers
from conjmc.updating.tables import fold
from conjmc.updating.tally import Rows, Tally
from conjmc.updating.template import Observed, Template, with_observed

_PIECE = 2**17
_MOST_UNFOLDED = 256


class Stream:
    """PyMC's density at the template's point checks each batch, and then the statistics.

    `reducer` is None if the rows must be kept.
    """

    def __init__(self, template: Template) -> None:
        self.template, self.name, self.inputs = template, template.name, template.inputs
        graph, variable, point = template.graph, template.variable, template.point
        log_density, aliases = template.log_density, template.aliases
        with np.errstate(all="ignore"):
            self.reducer = reducers.choose(
                variable,
                FeatureReader(graph, template.symbols, point),
                lambda symbols: template.evaluate(symbols, template.probe, point),
            )
            outputs = [variable.value, log_density, *(self.reducer.outputs if self.reducer else ())]
            self._recipe = Recipe(template.symbols, outputs, graph.known(point), aliases)

    def tally(self, rows: Rows) -> tuple[Tally, bool]:
        """What to keep of the rows, and whether they are sure to be possible."""
        tally, possible = Tally(), True
        pieces = list(self._pieces(rows))
        # Each of many pieces is folded at once, so they can share their working memory.
        room = functools.cache(np.empty) if len(pieces) > 1 else np.empty
        with np.errstate(all="ignore"):
            for piece in pieces:
                own, finite = self._tally(piece, room)
                tally, possible = tally + own, possible and finite
        return tally, possible

    def check(self, rows: Rows) -> None:
        """Raise the error that a model built on these rows would, if they are invalid."""
        graph = with_observed(self.template.graph, [self.template.observing(rows, self.name)])
        try:
            with np.errstate(all="ignore"):
                Elimination(graph, {variable.name for variable in graph.free})
        except ValueError as error:  # a place among these rows need not be one in the batch
            raise ValueError(str(error).partition(" at index ")[0]) from None

    def observed(self, tally: Tally) -> tuple[list[Observed], float]:
        """Variables with the tally's log likelihood, once the number is added to theirs."""
        found: list[Observed] = []
        constant = 0.0
        if tally.tables:
            variable, constant = self._stand_in(tally, self.template.point)
            found.append((variable, {}))
        for rows in self.joined(tally.kept):
            name = f"{self.name} ({len(found) + 1})" if found else self.name
            found.append(self.template.observing(rows, name))
        return found, constant

    def verified(self, tally: Tally, point: Mapping[str, Array]) -> Tally:
        """Check a tally that another model made at its own `point`, and move it to this one's."""
        if not tally.tables:
            return tally
        variable, constant = self._stand_in(tally, point)
        if all(np.array_equal(x, self.template.point[name]) for name, x in point.items()):
            return tally
        log_density, size = self._log_density(variable, self.template.point)
        return dataclasses.replace(
            tally, log_density=log_density + constant, size=size + abs(constant)
        )

    def variable(self, made: reducers.StandIn) -> Variable:
        """The observed variable for the reducer's stand-in observations."""
        return dataclasses.replace(
            with_node(self.template.original, made.node, pt.constant(made.value)),
            distribution=distribution_of(made.node.op),
            axes=tuple(range(made.value.ndim)),
            parents=frozenset(free_ancestors(self.template.graph, made.node.inputs)),
        )

    def _stand_in(self, tally: Tally, point: Mapping[str, Array]) -> tuple[Variable, float]:
        """The guard is here: the tables must give the density that PyMC gave for their rows."""
        mismatch = ValueError(
            f"the statistics of `{self.name}` do not give its log density in this model; "
            "if they come from another, write its likelihood in the same way"
        )
        if self.reducer is None:
            raise mismatch
        try:
            made = self.reducer.stand_in(fold(tally.tables))
            variable = self.variable(made)
            log_density, size = self._log_density(variable, point)
        except FAILURES as error:
            raise mismatch from error
        constant = tally.constant - made.constant
        gap = log_density + constant - tally.log_density
        if not abs(gap) <= 1e-6 + 1e-8 * (size + tally.size) + 1e-12 * abs(made.constant):
            raise mismatch
        return variable, constant

    def _log_density(self, variable: Variable, point: Mapping[str, Array]) -> tuple[float, float]:
        graph = self.template.graph
        evaluate = graph.evaluator(point)
        with np.errstate(all="ignore"):
            return Density(variable, graph).total(evaluate([variable.value])[0], evaluate)

    def _tally(self, rows: Rows, room: reducers.Room) -> tuple[Tally, bool]:
        arrays, seen = self.template.cells(rows)
        if (seen is not None and not seen.any()) or not all(x.size for x in arrays):
            return Tally(), True
        try:
            y, terms, *values = self._recipe(arrays)
        except FAILURES:
            return _keeping(rows), False
        batch = terms.shape
        keep = None if seen is None else np.broadcast_to(seen, batch).reshape(-1)
        terms = terms if keep is None else terms.reshape(-1)[keep]
        log_density = float(terms.sum())
        if not (self.reducer and math.isfinite(log_density)):
            return _keeping(rows), math.isfinite(log_density)

        table, constants = self.reducer.reduce(y.astype(float, copy=False), values, batch, room)
        constants = np.broadcast_to(constants, len(table))
        if keep is not None:
            keep = np.repeat(keep, len(table) // len(keep))
            table, constants = table[keep], constants[keep]
        if not math.isfinite(constant := float(constants.sum())):  # as under a negative factor
            return _keeping(rows), True
        is_long = len(table) > _MOST_UNFOLDED or room is not np.empty
        table = fold([table], overwrite=True) if is_long else table
        return Tally((table,), constant, log_density, float(np.abs(terms).sum())), True

    def _pieces(self, rows: Rows) -> Iterator[Rows]:
        """Small enough for the cache, yet far longer than wide, or an R factor saves nothing."""
        pairs = list(zip((own.axis for own in self.inputs), rows, strict=True))
        count = next((values.shape[axis] for axis, values in pairs if axis is not None), 0)
        size = sum(values.size for values in rows)
        if size <= _PIECE or not (count and self.reducer) or self.template.mixing:
            yield rows
            return
        step = max(_PIECE * count // size, min(8 * size // count, 2**14), 1)
        for cut in spans(count, step):
            yield tuple(x if axis is None else x[(*[slice(None)] * axis, cut)] for axis, x in pairs)

    def joined(self, kept: Sequence[Rows]) -> list[Rows]:
        """Batches that differ only in their rows, end to end."""
        axes = [own.axis for own in self.inputs]
        if self.template.mixing or all(axis is None for axis in axes):
            return list(kept)
        alike: dict[tuple[bytes, ...], list[Rows]] = {}
        for rows in kept:
            shared = (x.tobytes() for axis, x in zip(axes, rows, strict=True) if axis is None)
            alike.setdefault(tuple(shared), []).append(rows)
        return [
            tuple(
                parts[0] if axis is None else np.concatenate(parts, axis)
                for axis, parts in zip(axes, zip(*batches, strict=True), strict=True)
            )
            for batches in alike.values()
        ]


def _keeping(rows: Rows) -> Tally:
    return Tally(kept=(tuple(np.array(values, dtype=float) for values in rows),))
