"""Improper posteriors in which a mean fits the data exactly, and the scale runs to 0.

If a mean of rank r fits n values, the likelihood of their scale grows as s^(r - n), which has no
finite integral at 0 unless the prior falls faster. The scale may be any expression, so it is
followed towards 0 with the prior's density. The data enters that only by n and r.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.tensor as pt
import scipy

from conjmc.eliminate.improper.covariance import MATRICES, correlations_hold, row_paths
from conjmc.eliminate.improper.linear import MOST_COLUMNS, MOST_ENTRIES, Linear, value_ancestors
from conjmc.eliminate.improper.prior import LOGS, POWERS, Point, PriorDensity, along, as_unsupported
from conjmc.eliminate.improper.regression import LOCATION_SCALE, Fit, Regression, data_of
from conjmc.errors import ImproperError, quoted
from conjmc.forms.base import Unsupported
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.composites import densities_of
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, flatten

_REAL = ("Flat", "Normal", "MvNormal", "ZeroSumNormal", "StudentT", "Cauchy", "Laplace", "Logistic")
# Values that run to 0, to 1, and to infinity by factors and by steps, with their log spacings.
_PATHS = (
    (POWERS, LOGS),
    (1 - POWERS, LOGS),
    (1 / POWERS, -LOGS),
    (LOGS, 0 * LOGS),
    (-LOGS, 0 * LOGS),
)
_LEAST_LOG = -690.0  # below it, floats lose digits
_LEVEL = 1e-3  # a change of log density in one step that counts as none
_STILL = 1e-9  # and one of a log scale
_MOST_UNRESOLVED = 1e-3


def outcomes_of(graph: ModelGraph, variable: Variable) -> list[Variable]:
    """An observed variable, or a series' start and steps, if they have a location and scale."""
    terms = [variable]
    if variable.label in ("RandomWalk", "AutoRegressive", "EulerMaruyama"):
        terms = [term for term in densities_of(graph, variable) if term.parents]
    return terms if all(term.kind in LOCATION_SCALE for term in terms) else []


def scale_of(outcome: Variable) -> Symbol:
    return outcome.parameters[LOCATION_SCALE[outcome.kind or ""][1]]


def check_exact_fit(linear: Linear, outcomes: Sequence[Variable]) -> None:
    graph, shapes = linear.graph, linear.shapes
    if not outcomes:
        return
    generic = generic_points(linear)
    try:
        regression = Regression.of(linear, outcomes)
    except Unsupported:
        # A non-centred mean is linear given its scales. A fit at generic ones is a fit at all.
        scalars = (v for v in graph.free if v.label not in MATRICES)
        bounded = {v.name: generic[0][v.name] for v in scalars if v.kind not in _REAL}
        linear = Linear(graph, shapes, bounded)
        regression = Regression.of(linear, outcomes)
    scales = [
        pt.sqrt(pt.diagonal(scale_of(v), axis1=-2, axis2=-1)) if v.support_ndim else scale_of(v)
        for v in outcomes
    ]
    if any(exact_fits(graph, outcomes, scales, generic, regression)):
        ScalePaths(linear, outcomes, scales, regression).check()


def generic_points(linear: Linear, size: float = 1.0) -> list[Point]:
    rng, shapes = np.random.default_rng(0), linear.shapes
    return [{n: size * rng.uniform(0.2, 0.8, shapes[n]) for n in linear.columns} for _ in "ab"]


def by_row(
    graph: ModelGraph, outcomes: Sequence[Variable], symbols: Sequence[Symbol], point: Point
) -> Array:
    """An expression for each outcome, at each of its values, end to end."""
    with as_unsupported():
        pairs = zip(graph.evaluator(point)(symbols), outcomes, strict=True)
        return np.concatenate([flatten(x, data_of(graph, outcome).shape) for x, outcome in pairs])


def exact_fits(
    graph: ModelGraph,
    outcomes: Sequence[Variable],
    scales: Sequence[Symbol],
    generic: Sequence[Point],
    regression: Regression,
) -> Iterator[Fit]:
    """The exact fits of rows that share a scale, and outnumber the rank of their mean."""
    for rows in _sharing_a_scale(graph, outcomes, scales, generic, len(regression.targets)):
        fit = regression.fit(rows)
        if fit and regression.counts[fit.exact].sum() > fit.rank:
            yield fit


def _sharing_a_scale(
    graph: ModelGraph,
    outcomes: Sequence[Variable],
    scales: Sequence[Symbol],
    generic: Sequence[Point],
    count: int,
) -> Iterator[Array]:
    """All the rows, and each set whose scales are multiples of one expression."""
    if count:
        yield np.arange(count)
    if len(scales) == 1 and all(scales[0].type.broadcastable):
        return
    ratios = np.divide(*(by_row(graph, outcomes, scales, point) for point in generic))
    order = np.argsort(ratios)
    starts = np.flatnonzero(np.diff(np.log(ratios[order]), prepend=-np.inf) > 1e-10)
    lengths = np.diff(starts, append=count)
    if len(starts) > 1 and np.sum(lengths > 1) <= MOST_COLUMNS:
        for start, length in zip(starts[lengths > 1], lengths[lengths > 1], strict=True):
            yield order[start : start + length]


class ScalePaths:
    """Follows the variables behind the scales to each end of their range."""

    def __init__(
        self,
        linear: Linear,
        outcomes: Sequence[Variable],
        scales: Sequence[Symbol],
        regression: Regression,
    ) -> None:
        self._graph, self._prior = linear.graph, PriorDensity(linear, outcomes)
        self._outcomes, self._scales, self._regression = outcomes, scales, regression
        self._shapes = [data_of(self._graph, outcome).shape for outcome in outcomes]
        self._fits = dict[bytes, Fit | None]()
        widths = (s[-1] for v, s in zip(outcomes, self._shapes, strict=True) if v.support_ndim)
        cells = len(regression.targets) * max([1, *widths])  # a covariance has a row a value
        if cells * len(POWERS) > 10 * MOST_ENTRIES:
            raise Unsupported

    def check(self) -> None:
        for path, log_spacing in self._paths():
            self._follow(path, log_spacing)

    def _paths(self) -> Iterator[tuple[Point, Array]]:
        """A path for each element that only scales depend on, then for all together."""
        graph, point = self._graph, self._prior.point
        others = (
            x
            for v in self._outcomes
            for k, x in v.parameters.items()
            if k != LOCATION_SCALE[v.kind or ""][1]
        )
        names = free_ancestors(graph, self._scales) - value_ancestors(graph, others)
        movable = self._prior.movable(names)
        masks = {v.name: np.ones(point[v.name].shape, bool) for v in movable if not v.support_ndim}
        count = sum(mask.size for mask in masks.values())
        moves = [
            {name: x.reshape(mask.shape)}
            for name, mask in (masks.items() if count <= MOST_COLUMNS else ())
            for x in np.eye(mask.size, dtype=bool)
        ]
        for moved in moves + [masks] * (count > 1):
            for values, log_spacing in _PATHS:
                path = {
                    n: np.where(mask, along(values, mask), point[n]) for n, mask in moved.items()
                }
                yield path, sum(int(mask.sum()) for mask in moved.values()) * log_spacing
        for variable in movable:
            yield from row_paths(variable, point[variable.name])

    def _follow(self, path: Point, log_spacing: Array) -> None:
        scales, source = self._by_column(self._scales, path)
        log_scales = np.log(scales)
        usable = np.all((log_scales > _LEAST_LOG) & (log_scales < np.inf), axis=1)
        log_scales = log_scales[usable]
        if len(log_scales) < 3:
            return
        earlier, fall = -np.diff(log_scales[-3:], axis=0)
        vanishing = fall > _STILL  # however slowly, as the rate depends on the units
        # Only a scale that falls by a steady factor can be trusted to go on so.
        if not vanishing.any() or not np.allclose(earlier[vanishing], fall[vanishing], rtol=0.01):
            return
        if not self._keeps_form({name: x[usable][-3:] for name, x in path.items()}, fall):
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
        logp += (self._prior.logp(path, [*path, *potentials]) + log_spacing)[usable]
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
        return self._prior.width(fit)

    def _keeps_form(self, end: Point, fall: Array) -> bool:
        """Whether only the scales matter at the end of a path, where their logs drop by `fall`."""
        covs = [scale_of(outcome) for outcome in self._outcomes if outcome.support_ndim]
        return all(map(correlations_hold, self._prior.evaluate(covs, end)))

    def _by_column(self, symbols: Sequence[Symbol], points: Point) -> tuple[Array, Array]:
        """The outcomes' expressions, a row for each point, and the column of each observation."""
        values, sources, first = self._prior.evaluate(symbols, points), [], 0
        for x, shape in zip(values, self._shapes, strict=True):
            columns = first + np.arange(math.prod(x.shape[1:])).reshape(x.shape[1:])
            sources.append(flatten(columns, shape))
            first += columns.size
        return np.hstack([x.reshape(len(x), -1) for x in values]), np.concatenate(sources)
