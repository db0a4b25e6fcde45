"""Turns an observed variable's rows into sufficient statistics, and those into pseudo-data."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pytensor.tensor as pt

from conjmc import limits
from conjmc.eliminate.elimination import Elimination
from conjmc.errors import FAILURES
from conjmc.graph.density.logp import logp_of
from conjmc.graph.density.variable import Density
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.distributions import distribution_of
from conjmc.graph.evaluate.recording import Recording
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read import hurdles
from conjmc.graph.read.rebuild import with_node
from conjmc.graph.rows.features import FeatureReader
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, spans
from conjmc.updating import reducers
from conjmc.updating.statistics import KeyedStats, Rows, SufficientStats, fold
from conjmc.updating.template import Observed, Template, with_observed

_MOST_UNFOLDED = 256


class Summariser:
    """Summarises one observed variable, and checks the result by PyMC's logp at one point.

    `reducers` is empty if the rows must be kept. `KeyedStats.part` is a place in it.
    """

    def __init__(self, template: Template) -> None:
        self.template, self.name, self.inputs = template, template.name, template.inputs
        graph, point = template.graph, template.point
        read = FeatureReader(graph, template.symbols, point)
        evaluate = functools.partial(template.evaluate, rows=template.probe, point=point)
        with np.errstate(all="ignore"):
            parts, fixed = _parts(template)
            chosen = [reducers.choose(part, read, evaluate) for part, _ in parts]
            self.reducers = [x for x in chosen if x is not None] if all(chosen) else []
            self._names = [part.name for part, _ in parts]
            outputs = [template.log_density, fixed]
            for reducer, (part, counted) in zip(self.reducers, parts, strict=False):
                outputs += [part.value, counted, *reducer.outputs]
            known = graph.known(point)
            self._recording = Recording(template.symbols, outputs, known, template.aliases)

    def stats(self, rows: Rows) -> tuple[SufficientStats, bool]:
        """What to keep of the rows, and whether they are sure to be possible."""
        stats, possible = SufficientStats(), True
        chunks = list(self._chunks(rows))
        # Each of many chunks is folded at once, so they can share their working memory.
        empty = functools.cache(np.empty) if len(chunks) > 1 else np.empty
        with np.errstate(all="ignore"):
            for chunk in chunks:
                added, finite = self._reduce(chunk, empty)
                stats, possible = stats + added, possible and finite
        return stats, possible

    def check(self, rows: Rows) -> None:
        """Raise the error that a model built on these rows would, if they are invalid."""
        graph = with_observed(self.template.graph, [self.template.observing(rows, self.name)])
        try:
            with np.errstate(all="ignore"):
                Elimination(graph, {variable.name for variable in graph.free})
        except ValueError as error:  # a place among these rows need not be one in the batch
            raise ValueError(str(error).partition(" at index ")[0]) from None

    def observed(self, stats: SufficientStats) -> tuple[list[Observed], float]:
        """Variables with the statistics' log likelihood, once the number is added to theirs."""
        variables, constant = self._checked_pseudo_data(stats, self.template.point)
        found: list[Observed] = [(variable, {}) for variable in variables]
        for rows in self.joined(stats.kept):
            name = f"{self.name} ({len(found) + 1})" if found else self.name
            found.append(self.template.observing(rows, name))
        return found, constant

    def verified(self, stats: SufficientStats, point: Mapping[str, Array]) -> SufficientStats:
        """Check statistics that another model made at its `point`, and move them to this one's."""
        if not stats.keyed:
            return stats
        variables, constant = self._checked_pseudo_data(stats, point)
        if all(np.array_equal(x, self.template.point[name]) for name, x in point.items()):
            return stats
        log_density, size = log_likelihood(self.template.graph, variables, self.template.point)
        log_density, size = log_density + constant, size + abs(constant)
        return dataclasses.replace(stats, log_density=log_density, size=size)

    def pseudo_data(self, keyed: KeyedStats) -> tuple[Variable, float]:
        """A variable whose log likelihood, less the number, is that of the statistics."""
        made = self.reducers[keyed.part].pseudo_data(keyed)
        variable = dataclasses.replace(
            with_node(self.template.original, made.node, pt.constant(made.value)),
            name=self._names[keyed.part],
            distribution=distribution_of(made.node.op),
            axes=tuple(range(made.value.ndim)),
            parents=frozenset(free_ancestors(self.template.graph, made.node.inputs)),
        )
        return variable, made.constant

    def _checked_pseudo_data(
        self, stats: SufficientStats, point: Mapping[str, Array]
    ) -> tuple[list[Variable], float]:
        """The pseudo-observations, which must give the logp that PyMC gave for the rows."""
        if not stats.keyed:
            return [], 0.0
        mismatch = ValueError(
            f"the statistics of `{self.name}` do not give its log density in this model; "
            "if they come from another, write its likelihood in the same way"
        )
        try:
            made = [self.pseudo_data(keyed) for keyed in stats.folded().keyed if len(keyed)]
            variables = [variable for variable, _ in made]
            log_density, size = log_likelihood(self.template.graph, variables, point)
        except FAILURES as error:
            raise mismatch from error
        constant = stats.constant - sum(shift for _, shift in made)
        gap = log_density + constant - stats.log_density
        rounding = 1e-12 * sum(abs(shift) for _, shift in made)
        if not abs(gap) <= 1e-6 + 1e-8 * (size + stats.size) + rounding:
            raise mismatch
        return variables, constant

    def _reduce(self, rows: Rows, empty: reducers.Empty) -> tuple[SufficientStats, bool]:
        arrays, seen = self.template.cells(rows)
        if (seen is not None and not seen.any()) or not all(x.size for x in arrays):
            return SufficientStats(), True
        try:
            terms, fixed, *values = self._recording.replay(arrays)
        except FAILURES:
            return _keeping(rows), False
        batch = terms.shape
        terms = terms if seen is None else terms[np.broadcast_to(seen, batch)]
        log_density = float(terms.sum())
        if not (self.reducers and math.isfinite(log_density)):
            return _keeping(rows), math.isfinite(log_density)

        there, by_reducer, outputs = np.asarray(True if seen is None else seen), [], iter(values)
        constant = float(np.broadcast_to(fixed, batch).sum(where=there)) if fixed.any() else 0.0
        for part, reducer in enumerate(self.reducers):
            y, counted, *arguments = itertools.islice(outputs, 2 + len(reducer.outputs))
            keyed, constants = reducer.reduce(np.asarray(y, float), arguments, batch, empty)
            constants = np.broadcast_to(constants, len(keyed))
            if not (keep := there & counted).all():
                keep = np.repeat(np.broadcast_to(keep, batch), len(keyed) // math.prod(batch))
                keyed, constants = keyed[keep], constants[keep]
            if not math.isfinite(constant := constant + float(constants.sum())):
                return _keeping(rows), True  # as under a negative factor
            is_long = len(keyed) > _MOST_UNFOLDED or empty is not np.empty
            keyed = fold([keyed], overwrite=True) if is_long else keyed
            by_reducer.append(KeyedStats(keyed.keys, keyed.sums, keyed.roots, np.int64(part)))
        size = float(np.abs(terms).sum())
        return SufficientStats(tuple(by_reducer), constant, log_density, size), True

    def _chunks(self, rows: Rows) -> Iterator[Rows]:
        """Small enough for the cache, yet far longer than wide, or an R factor saves nothing."""
        pairs = list(zip((input_.axis for input_ in self.inputs), rows, strict=True))
        count = next((values.shape[axis] for axis, values in pairs if axis is not None), 0)
        size = sum(values.size for values in rows)
        if size <= limits.CHUNK_ROWS or not (count and self.reducers) or self.template.mixing:
            yield rows
            return
        step = max(limits.CHUNK_ROWS * count // size, min(8 * size // count, 2**14), 1)
        for cut in spans(count, step):
            yield tuple(x if axis is None else x[(*[slice(None)] * axis, cut)] for axis, x in pairs)

    def joined(self, kept: Sequence[Rows]) -> list[Rows]:
        """Batches that differ only in their rows, end to end."""
        axes = [input_.axis for input_ in self.inputs]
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


@np.errstate(all="ignore")
def log_likelihood(
    graph: ModelGraph, observed: Sequence[Variable], point: Mapping[str, Array]
) -> tuple[float, float]:
    """PyMC's log density of these variables, and the sum of its terms' sizes."""
    evaluate = graph.evaluator(point)
    totals = [Density(v, graph).total(evaluate([v.value])[0], evaluate) for v in observed]
    return sum(log_density for log_density, _ in totals), sum(size for _, size in totals)


def _parts(template: Template) -> tuple[list[tuple[Variable, Symbol]], Symbol]:
    """Variables to reduce, each with the cells that count for it, and the rest of the log density.

    A hurdle has its halves. One that depends on no variable is part of the rest.
    """
    graph, variable = template.graph, template.variable
    everywhere, fixed = pt.constant(np.True_), pt.constant(0.0)
    if not hurdles.is_hurdle(variable):
        return [(variable, everywhere)], fixed
    gate, positive = hurdles.halves(graph, variable)
    if hurdles.doubtful_limits(graph, positive):  # the rows that are 0 then bear on it too
        return [], fixed
    halves = [(gate, everywhere), (positive, pt.neq(variable.value, 0))]
    for half, counted in halves:
        if not half.parents:
            fixed += pt.switch(counted, logp_of(graph, half, half.value)[0], 0)
    return [(half, counted) for half, counted in halves if half.parents], fixed


def _keeping(rows: Rows) -> SufficientStats:
    return SufficientStats(kept=(tuple(np.array(values, dtype=float) for values in rows),))
