"""All of a model's density but that of some outcomes, on batches of points."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pytensor.tensor as pt

from conjmc.eliminate.improper.linear import Linear, children
from conjmc.eliminate.improper.regression import Fit
from conjmc.errors import FAILURES
from conjmc.forms.base import Unsupported
from conjmc.graph.density.coordinates import Coordinates
from conjmc.graph.density.logp import Aliases, logp_of, runnable, total_logp
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.model import Variable
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array

type Point = Mapping[str, Array]

POWERS = 2.0 ** (-14 * np.arange(-30, 31))  # of two, so that 1 - x is exact
LOGS = np.log(POWERS)


class PriorDensity:
    """The density without the `outcomes`. A variable that a batch leaves out is at `point`."""

    def __init__(self, linear: Linear, outcomes: Sequence[Variable]) -> None:
        self._graph, self._linear = linear.graph, linear
        with as_unsupported():
            self.coordinates = Coordinates(self._graph, linear.columns, linear.shapes)
            valid = self.coordinates.values(self.coordinates.any_point)
        self.point = {name: x[0] for name, x in valid.items()} | dict(linear.fixed)
        others = self._graph.variables.keys() - {outcome.name for outcome in outcomes}
        self._terms = {n: _term(linear, self._graph.variables[n]) for n in sorted(others)}
        for name, potential in self._graph.potentials.items():
            [term], aliases = runnable(self._graph, [potential.symbol.sum()])
            self._terms[name] = term, aliases
        for name in (v.name for v in self._graph.free if v.label == "LKJCholeskyCov"):
            self.point[name] = self.valid_multiple(name, self.point[name])

    def valid_multiple(self, name: str, value: Array) -> Array:
        """The nearest multiple with any density, as a bounded `sd_dist` rules out others."""
        multiples = value * along(2.0 ** np.array(sorted(range(-40, 41), key=abs)), value)
        return np.asarray(multiples[np.argmax(np.isfinite(self.logp({name: multiples}, [name])))])

    def movable(self, names: set[str]) -> list[Variable]:
        """The variables that can run to an end without making a funnel in any other."""
        graph = self._graph
        shared = (p.parents for p in graph.potentials.values() if p.parents - names)
        return [
            graph.variables[name]
            for name in sorted(names.difference(*shared))
            if {v.name for v in children(graph, {name})}.isdisjoint(self._terms)
        ]

    def width(self, fit: Fit) -> int | None:
        """The power of the scale in the prior mass around the fit; None if there is no mass."""
        ends = np.concatenate([np.ravel(self.point[name]) for name in self._linear.columns])
        points = np.tile(ends, (4, 1))
        points[:, fit.columns] = fit.values + np.outer([-2, -4, 2, 4], fit.slack)
        logp = self.logp(self._linear.values(points))
        if np.isfinite(logp).all() and np.ptp(logp) < 0.1 + 1e-6 * np.abs(logp).max():
            return fit.rank
        # On the edge of the support, the fit may be the only one that the prior allows.
        is_edge = (np.abs(np.diff(logp)[::2]) < 0.1).any()
        return len(fit.columns) if is_edge else None

    def logp(self, points: Point, names: Iterable[str] | None = None) -> Array:
        """The sum of these variables' and Potentials' terms, by default of all."""
        terms = [self._terms[name] for name in (self._terms if names is None else names)]
        aliases = {k: x for _, needed in terms for k, x in needed.items()}
        return np.sum(self.evaluate([term for term, _ in terms], points, aliases), 0)

    def evaluate(
        self,
        symbols: Sequence[Symbol],
        points: Point,
        aliases: Mapping[Symbol, Symbol] | None = None,
    ) -> list[Array]:
        count = len(next(iter(points.values())))
        known = self._graph.known(self.point | {name: Batch(x) for name, x in points.items()})
        aliases = {**self._graph.observations, **(aliases or {})}
        with as_unsupported():
            values = batch_evaluator(known, count, None, aliases)(symbols)
        return [per_draw(x, count) for x in values]


def _term(linear: Linear, variable: Variable) -> tuple[Symbol, Aliases]:
    """A variable's log density; for a packed Cholesky factor, without that of its correlations.

    PyMC takes the lengths of that one's rows from a running sum, in which a short row is lost.
    """
    shape, node = linear.shapes.get(variable.name, ()), variable.node
    if variable.label != "LKJCholeskyCov" or len(shape) != 1 or node is None:
        return total_logp(linear.graph, variable)
    sd_dist, width = node.inputs[-1], math.isqrt(2 * shape[0])
    sds, rows = sd_dist.type(), np.eye(width)[np.tril_indices(width)[0]]
    of_sds = dataclasses.replace(variable, symbol=sd_dist, node=sd_dist.owner)
    term, aliases = logp_of(linear.graph, of_sds, sds)
    lengths = pt.sqrt(variable.symbol**2 @ rows)
    return term.sum() - pt.log(sds) @ np.arange(width), {sds: lengths, **aliases}


def along(values: Array, like: Array) -> Array:
    """A path's values, with axes to broadcast against a variable."""
    return values.reshape(-1, *[1] * like.ndim)


@contextlib.contextmanager
def as_unsupported() -> Iterator[None]:
    """An op that fails at an odd value proves nothing."""
    try:
        yield
    except FAILURES:
        raise Unsupported from None
