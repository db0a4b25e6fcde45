"""Improper posteriors under likelihoods that concentrate on one value as their shape grows.

On the scale of log y or logit y they then have a location and a scale like any other. The location
is not linear in the variables, so only data that is constant wherever the location is can be shown
to fit exactly.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
import scipy

from conjmc.eliminate.improper.exact_fit import ScalePaths, by_row, exact_fits, generic_points
from conjmc.eliminate.improper.linear import MOST_COLUMNS, Linear
from conjmc.eliminate.improper.prior import LOGS, POWERS, Point, along
from conjmc.eliminate.improper.regression import Fit, Regression, data_of
from conjmc.forms.monomial import ROUNDING
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import Variable
from conjmc.graph.walk import Symbol
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array

# The location and the scale, from the op's two parameters, as the scale nears 0.
_LIMITS: dict[str, Callable[..., tuple[Symbol, Symbol]]] = {
    "Beta": lambda alpha, beta: (pt.log(alpha / beta), pt.sqrt(1 / alpha + 1 / beta)),
    "Gamma": lambda alpha, scale: (pt.log(alpha * scale), alpha**-0.5),
    "InverseGamma": lambda alpha, beta: (pt.log(beta / alpha), alpha**-0.5),
    "Weibull": lambda alpha, beta: (pt.log(beta), 1 / alpha),
}
SHAPED = frozenset(_LIMITS)
_MOST_PAIRED = 8
_FAR = POWERS[37:39]  # so far along a path that it shows its limit
_SAME = 1e-10  # of two locations, which are logs


def check_concentration(linear: Linear, outcomes: Sequence[Variable]) -> None:
    graph = linear.graph
    if not outcomes:
        return
    data = [(v.kind, data_of(graph, v).astype(float).ravel()) for v in outcomes]
    targets = np.concatenate(
        [scipy.special.logit(y) if k == "Beta" else np.log(y) for k, y in data]
    )
    # Near 1, a logit magnifies the rounding of its argument.
    sizes = abs(targets) + np.concatenate([1 / (1 - y * (k == "Beta")) for k, y in data])
    ties = np.diff(np.sort(targets)) <= ROUNDING * sizes.max(initial=0)
    if not (ties.any() and np.isfinite(targets).all()):
        return
    limits = [_LIMITS[v.kind or ""](*v.parameters.values()) for v in outcomes]
    locations, scales = zip(*limits, strict=True)
    generic = generic_points(linear, 0.1)  # so small that a Beta's `sigma` is valid
    here = by_row(graph, outcomes, locations, generic[0])
    distinct, means = np.unique(here, return_inverse=True)
    if len(distinct) > max(linear.width, 1) or not np.isfinite(here).all():
        return
    ones = np.ones(len(targets))
    design = sparse.diagonal(np.ones(len(distinct)))
    regression = Regression(design, targets, sizes, means, ones, np.inf * ones)
    for fit in exact_fits(graph, outcomes, scales, generic, regression):
        _ShapePaths(linear, outcomes, scales, regression).check_at(locations, fit)


@dataclass(frozen=True)
class _Move:
    """Multiplies elements by a power of t, or adds a multiple of log t to them."""

    signs: Point
    additive: bool

    def __call__(self, point: Point, t: Array) -> dict[str, Array]:
        return {
            name: point[name] + np.log(along(t, x)) * x
            if self.additive
            else point[name] * along(t, x) ** x
            for name, x in self.signs.items()
        }

    @property
    def log_spacing(self) -> Array:
        return LOGS * (0 if self.additive else sum(x.sum() for x in self.signs.values()))


class _ShapePaths(ScalePaths):
    """Follows one or two elements at a time, on paths whose locations end at a fit."""

    def check_at(self, locations: Sequence[Symbol], fit: Fit) -> None:
        self._locations, self._fit = locations, fit
        self.check()

    def _paths(self) -> Iterator[tuple[Point, Array]]:
        coordinates = self._prior.coordinates
        starts = np.outer([0.5, -3], np.ones(coordinates.dimension))  # -3 is for a Beta's `sigma`
        locations, _ = self._by_column(self._locations, coordinates.values(starts))
        start = starts[np.argmax(np.isfinite(locations).all(1))]
        base = coordinates.values(start[None])
        for move in self._moves(self._prior.point):
            far = base | move(base, _FAR)
            far = {name: np.broadcast_to(x, (len(_FAR), *x.shape[1:])) for name, x in far.items()}
            fall = -np.diff(np.log(self._by_column(self._scales, far)[0]), axis=0)[0]
            if (
                (fall > 1).any()
                and self._keeps_form(far, fall)
                and (point := self._start_for(move, start))
            ):
                self._prior.point = {name: x[0] for name, x in point.items()}
                yield move(point, POWERS), move.log_spacing

    def _moves(self, point: Point) -> Iterator[_Move]:
        behind = free_ancestors(self._graph, [*self._scales, *self._locations])
        names = [v.name for v in self._prior.movable(behind) if not v.support_ndim]
        ends = np.cumsum([0, *(point[name].size for name in names)])
        if not 0 < ends[-1] <= MOST_COLUMNS:
            return
        eye = np.eye(ends[-1])
        moves = list(eye)
        if len(eye) <= _MOST_PAIRED:  # as of a shape and a rate, or a shape and a scale
            moves += [a + sign * b for a, b in itertools.combinations(eye, 2) for sign in (1, -1)]
        for move, sign, additive in itertools.product(moves, (1, -1), (False, True)):
            parts = zip(names, np.split(sign * move, ends[1:-1]), strict=True)
            yield _Move({n: x.reshape(point[n].shape) for n, x in parts if x.any()}, additive)

    def _start_for(self, move: _Move, start: Array) -> Point | None:
        """A valid point from which the move leads to the fit, by short Gauss-Newton steps."""
        regression, fit, point = self._regression, self._fit, start
        for _ in range(100):
            steps = 1e-7 * (1 + np.abs(point))
            values = self._prior.coordinates.values(np.vstack([point, point + np.diag(steps)]))
            locations, source = self._by_column(self._locations, values | move(values, _FAR[1:]))
            errors = locations[:, source[fit.exact]] - regression.targets[fit.exact]
            if not np.isfinite(errors).all():
                break
            if np.abs(errors[0]).max() <= fit.resolution:
                solution = {name: x[:1] for name, x in values.items()}
                return solution if np.isfinite(self._prior.logp(solution)).all() else None
            jacobian = (errors[1:] - errors[0]).T / steps
            point = point - np.linalg.lstsq(jacobian, errors[0].clip(-0.5, 0.5), 1e-12)[0]
        return None

    def _width(self, fit: Fit) -> int | None:
        return fit.rank if np.isin(fit.exact, self._fit.exact).all() else None

    def _keeps_form(self, end: Point, fall: Array) -> bool:
        """The limits say nothing of a location that moves, or of a scale that grows."""
        drift = np.ptp(self._by_column(self._locations, end)[0], axis=0)
        return bool(np.all(drift < _SAME) and np.all((fall > 1) | (abs(fall) < _SAME)))
