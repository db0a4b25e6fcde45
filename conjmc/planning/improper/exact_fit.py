"""If a mean of rank r fits n values exactly, the likelihood of their scale grows as s^(r - n).

That has no finite integral at 0 unless the prior falls faster. The scale may be spelled in any way,
so it is followed towards 0 with the prior's own density. The data enters that only by n and r.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy

from conjmc.arrays import Array, flatten
from conjmc.errors import FAILURES, ImproperError, quoted
from conjmc.forms.base import Unsupported
from conjmc.graph.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.coordinates import Coordinates
from conjmc.graph.logp import runnable, total_logp
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.pieces import pieces_of
from conjmc.graph.products import free_ancestors
from conjmc.graph.walk import Symbol
from conjmc.planning.improper.linear import MOST_COLUMNS, MOST_ENTRIES, Linear, children
from conjmc.planning.improper.regression import LOCATION_SCALE, Fit, Regression, data_of

type Point = Mapping[str, Array]

_REAL = ("Flat", "Normal", "MvNormal", "ZeroSumNormal", "StudentT", "Cauchy", "Laplace", "Logistic")
_POWERS = 2.0 ** (-14 * np.arange(-30, 31))  # of two, so that 1 - x is exact
_LOGS = np.log(_POWERS)
# Values that run to 0, to 1, and to infinity by factors and by steps, with their log spacings.
_PATHS = (
    (_POWERS, _LOGS),
    (1 - _POWERS, _LOGS),
    (1 / _POWERS, -_LOGS),
    (_LOGS, 0 * _LOGS),
    (-_LOGS, 0 * _LOGS),
)
_LEAST_LOG = -690.0  # below it, floats lose digits
_LEVEL = 1e-3  # a change of log density in one step that counts as none
_MOST_UNRESOLVED = 1e-3


def outcomes_of(graph: ModelGraph, variable: Variable) -> list[Variable]:
    """An observed variable, or the start and steps of a path, if they have a location and scale."""
    parts = [variable]
    if variable.label in ("RandomWalk", "AutoRegressive"):
        parts = [piece for piece in pieces_of(graph, variable) if piece.parents]
    return parts if all(part.kind in LOCATION_SCALE for part in parts) else []


def scale_of(outcome: Variable) -> Symbol:
    return outcome.parameters[LOCATION_SCALE[outcome.kind or ""][1]]


def check_exact_fit(linear: Linear, outcomes: Sequence[Variable]) -> None:
    graph, shapes = linear.graph, linear.shapes
    if not outcomes or any(variable.discrete for variable in graph.free):
        return
    rng = np.random.default_rng(0)
    generic = [{v.name: rng.uniform(0.2, 0.8, shapes[v.name]) for v in graph.free} for _ in "ab"]
    try:
        regression = Regression.of(linear, outcomes)
    except Unsupported:
        # A non-centred mean is linear given its scales. A fit at generic ones is a fit at all.
        bounded = {v.name: generic[0][v.name] for v in graph.free if v.kind not in _REAL}
        linear = Linear(graph, shapes, bounded)
        regression = Regression.of(linear, outcomes)
    for rows in _sharing_a_scale(graph, outcomes, generic, len(regression.targets)):
        fit = regression.fit(rows)
        if fit and regression.counts[fit.exact].sum() > fit.rank:
            _Scales(linear, outcomes, regression).check()
            return


def _sharing_a_scale(
    graph: ModelGraph, outcomes: Sequence[Variable], generic: Sequence[Point], count: int
) -> Iterator[Array]:
    """All the rows, and each set whose scales are multiples of one expression."""
    if count:
        yield np.arange(count)
    scales = [scale_of(outcome) for outcome in outcomes]
    if len(scales) == 1 and all(scales[0].type.broadcastable):
        return
    with _as_unsupported():
        here, there = (graph.evaluator(point)(scales) for point in generic)
        shapes = [data_of(graph, outcome).shape for outcome in outcomes]
        ratios = np.concatenate(
            [
                flatten(x, shape)
                for x, shape in zip(map(np.divide, here, there), shapes, strict=True)
            ]
        )
    order = np.argsort(ratios)
    starts = np.flatnonzero(np.diff(np.log(ratios[order]), prepend=-np.inf) > 1e-10)
    lengths = np.diff(starts, append=count)
    if len(starts) > 1 and np.sum(lengths > 1) <= MOST_COLUMNS:
        yield from (
            order[i : i + n] for i, n in zip(starts[lengths > 1], lengths[lengths > 1], strict=True)
        )


class _Scales:
    """Follows the variables behind the scales to each end of their range."""

    def __init__(
        self, linear: Linear, outcomes: Sequence[Variable], regression: Regression
    ) -> None:
        self._graph, self._linear, self._regression = linear.graph, linear, regression
        self._outcomes, self._fits = outcomes, dict[bytes, Fit | None]()
        with _as_unsupported():
            coordinates = Coordinates(self._graph, linear.columns, linear.shapes)
            valid = coordinates.values(coordinates.any_point)
        self._point = {name: x[0] for name, x in valid.items()} | dict(linear.fixed)
        others = self._graph.variables.keys() - {outcome.name for outcome in outcomes}
        self._terms = {n: total_logp(self._graph, self._graph.variables[n]) for n in sorted(others)}
        for name, potential in self._graph.potentials.items():
            [term], aliases = runnable(self._graph, [potential.symbol.sum()])
            self._terms[name] = term, aliases
        self._shapes = [data_of(self._graph, outcome).shape for outcome in outcomes]

    def check(self) -> None:
        for moved in self._moves():
            for values, log_spacing in _PATHS:
                path = {
                    name: np.where(mask, values.reshape(-1, *[1] * mask.ndim), self._point[name])
                    for name, mask in moved.items()
                }
                count = sum(int(mask.sum()) for mask in moved.values())
                self._follow(path, count * log_spacing)

    def _moves(self) -> Iterator[dict[str, Array]]:
        """Masks of each element that only scales depend on, then of all, as in a sum of squares."""
        graph, outcomes = self._graph, self._outcomes
        scales = [scale_of(outcome) for outcome in outcomes]
        others = (
            x
            for v in outcomes
            for k, x in v.parameters.items()
            if k != LOCATION_SCALE[v.kind or ""][1]
        )
        names = free_ancestors(graph, scales) - free_ancestors(graph, others)
        # Along the way, the density must not be a funnel in any other variable.
        names = names.difference(
            *(p.parents for p in graph.potentials.values() if p.parents - names)
        )
        masks = {
            name: np.ones(self._point[name].shape, dtype=bool)
            for name in sorted(names)
            if {v.name for v in children(graph, {name})}.isdisjoint(self._terms)
            and not graph.variables[name].support_ndim
        }
        count = sum(mask.size for mask in masks.values())
        if count <= MOST_COLUMNS:
            for name, mask in masks.items():
                yield from ({name: x.reshape(mask.shape)} for x in np.eye(mask.size, dtype=bool))
        if count > 1:
            yield masks

    def _follow(self, path: Point, log_spacing: Array) -> None:
        log_scales, source = self._log_scales(path)
        usable = np.all((log_scales > _LEAST_LOG) & (log_scales < np.inf), axis=1)
        log_scales = log_scales[usable]
        if len(log_scales) < 3:
            return
        earlier, fall = -np.diff(log_scales[-3:], axis=0)
        vanishing = fall > 1
        # Only a scale that falls by a steady factor can be trusted to go on so.
        if not vanishing.any() or not np.allclose(earlier[vanishing], fall[vanishing], rtol=0.01):
            return
        regression, rows = self._regression, np.flatnonzero(vanishing[source])
        if (key := vanishing.tobytes()) not in self._fits:
            self._fits[key] = regression.fit(rows)
        if (fit := self._fits[key]) is None or (width := self._width(fit)) is None:
            return

        # The likelihood, integrated over the means that are within one scale of the fit.
        powers, outliers = -regression.counts.astype(float), np.setdiff1d(rows, fit.exact)
        powers[outliers] = regression.tails[outliers]
        least = log_scales[:, vanishing].min(axis=1)
        logp = log_scales @ np.bincount(source, powers, len(vanishing)) + width * least
        potentials = [n for n, p in self._graph.potentials.items() if p.parents & path.keys()]
        logp += (self._logp([*path, *potentials], path) + log_spacing)[usable]
        before, last = np.diff(logp[-3:])
        fitted = quoted(v.name for v in self._outcomes if v.parents & path.keys())
        cause = (
            f"the mean can fit {regression.counts[fit.exact].sum():,.0f} values of {fitted} exactly"
        )
        if last > max(before, 0) - _LEVEL:
            raise ImproperError(
                f"the posterior of {quoted(path)} is improper: {cause}, and the prior of "
                f"{quoted(path)} does not keep their scale from 0"
            )
        unresolved = log_scales[:, vanishing].max(axis=1) < np.log(fit.resolution)
        if scipy.special.softmax(logp)[unresolved].sum() > _MOST_UNRESOLVED:
            raise ImproperError(
                f"the posterior of {quoted(path)} is improper in floating point: {cause}, and the "
                f"prior of {quoted(path)} lets their scale fall to the size of their rounding"
            )

    def _width(self, fit: Fit) -> int | None:
        """The power of the scale in the prior mass around the fit; None if there is no mass."""
        ends = np.concatenate([np.ravel(self._point[name]) for name in self._linear.columns])
        points = np.tile(ends, (4, 1))
        points[:, fit.columns] = fit.values + np.outer([-2, -4, 2, 4], fit.slack)
        logp = self._logp(list(self._terms), self._linear.values(points))
        if np.isfinite(logp).all() and np.ptp(logp) < 0.1 + 1e-6 * np.abs(logp).max():
            return fit.rank
        # On the edge of the support, the fit may be the only one that the prior allows.
        is_edge = (np.abs(np.diff(logp)[::2]) < 0.1).any()
        return len(fit.columns) if is_edge else None

    def _log_scales(self, path: Point) -> tuple[Array, Array]:
        """A row for each point, and the column that each observation takes."""
        if len(self._regression.targets) * len(_POWERS) > 10 * MOST_ENTRIES:
            raise Unsupported
        scales = self._evaluate([scale_of(outcome) for outcome in self._outcomes], {}, path)
        sources, first = [], 0
        for scale, shape in zip(scales, self._shapes, strict=True):
            columns = first + np.arange(math.prod(scale.shape[1:])).reshape(scale.shape[1:])
            sources.append(flatten(columns, shape))
            first += columns.size
        return np.log(np.hstack([x.reshape(len(x), -1) for x in scales])), np.concatenate(sources)

    def _logp(self, names: Sequence[str], points: Point) -> Array:
        aliases = {k: x for name in names for k, x in self._terms[name][1].items()}
        return np.sum(self._evaluate([self._terms[name][0] for name in names], aliases, points), 0)

    def _evaluate(
        self, symbols: Sequence[Symbol], aliases: Mapping[Symbol, Symbol], points: Point
    ) -> list[Array]:
        count = len(next(iter(points.values())))
        known = self._graph.known(self._point | {name: Batch(x) for name, x in points.items()})
        evaluate = batch_evaluator(known, count, None, {**self._graph.observations, **aliases})
        with _as_unsupported():
            return [per_draw(x, count) for x in evaluate(symbols)]


@contextlib.contextmanager
def _as_unsupported() -> Iterator[None]:
    """An op that fails at an odd value proves nothing."""
    try:
        yield
    except FAILURES:
        raise Unsupported from None
