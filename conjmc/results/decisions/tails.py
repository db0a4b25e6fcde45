"""Finds infinite moments, which draws are too few to show, by following the variables' tails.

Each variable in turn is moved out through its quantiles, while the others stay at a draw. A moment
diverges if a result grows at least as fast as its probability falls.
"""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import scipy

from conjmc.arrays import Array, Sparse
from conjmc.errors import NotConjugateError
from conjmc.families.base import Frozen
from conjmc.families.gamma import Gamma
from conjmc.graph.model import Variable
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.groups import FixedGroup
from conjmc.results.distributions import Distributions
from conjmc.solvers.pieces import lengths
from conjmc.solvers.solution import Solution

LEVELS = 10.0 ** -np.arange(2, 13)
_TABULATED = 0.5e-7  # quadrature's marginals hold down to here
_PATHS, _MOST_COLOURS = 32, 8
_CHUNK_ELEMENTS = 2**21


def paths(
    solution: Solution, distributions: Distributions, sources: Mapping[str, Sparse], remainder: bool
) -> Iterator[tuple[dict[str, Array], int]]:
    """Values of the free variables along some paths, level by level, with their number.

    They follow the variables behind `sources` that have a closed form, or those of the `remainder`.
    """
    closed_form, ladders = solution.plan.closed_form, []
    groups = [
        group
        for group in closed_form.groups
        if not (group.block.wishart or sources.keys().isdisjoint(group.forms))
    ]
    scaled = {
        x: [g for g in groups if x in _precisions(closed_form, g)] for x in solution.any_point
    }
    for variable in _movable(solution, remainder):
        if variable.name in sources or scaled[variable.name]:
            with contextlib.suppress(NotConjugateError):
                colours = _colours(sources.get(variable.name), variable, solution)
                for ladder in _ladders(distributions.marginal(variable), variable, remainder):
                    ladders.append((variable.name, ladder, colours))
    rng, size = np.random.default_rng(0), sum(x.size for x in solution.any_point.values())
    step = max(_CHUNK_ELEMENTS // (len(LEVELS) * max(size, 1)), 1)
    for count in lengths(_PATHS, step) if ladders else ():
        drawn = solution.draw(rng, count)
        start = {name: np.concatenate([x] * len(LEVELS)) for name, x in drawn.items()}
        for name, ladder, colours in ladders:
            for colour in np.unique(colours):
                # Some stay behind, or arms with one prior would move in step.
                moved = (colours == colour) & (rng.random(drawn[name].shape) < 0.5)
                values = np.where(moved, ladder[:, None], drawn[name])
                point = start | {name: values.reshape(start[name].shape)}
                for group in scaled[name]:
                    point |= _given_precisions(closed_form, group, point, count, rng)
                yield point, len(LEVELS) * count


def diverges(steps: Array, values: Array, order: int = 1) -> Array:
    """Whether a result's moment of this order is infinite, going by its upper tail.

    `steps` (levels - 1, paths, ...) are its rises from level to level, and `values` the sizes of
    what they were computed from.
    """
    steps = np.where(np.isfinite(steps) & (abs(steps) <= 1e-12 * values), 0, steps)  # rounding
    known = np.logical_and.accumulate(np.isfinite(steps)).sum(0)
    first, second, third = np.take_along_axis(steps, np.add.outer([-3, -2, -1], known), axis=0)
    least = 0.999 * 10 ** (1 / order)
    # Twice running, as a kink gives one such step.
    grows = (first > 0) & (second >= least * first) & (third >= least * second)
    overflows = np.take_along_axis(steps, np.minimum(known, 2)[None], axis=0)[0] == np.inf
    return np.asarray(np.where(known >= 3, grows, overflows).any(0))


def _movable(solution: Solution, remainder: bool) -> list[Variable]:
    if remainder:
        names = set[str]().union(*(x.part.remainder for x in solution.quadratures))
    else:
        roots = (variable.name for variable in solution.plan.forward if not variable.parents)
        names = {*solution.plan.closed_form.families, *roots}
    free = solution.graph.free
    return [v for v in free if v.name in names and not v.discrete and v.support_ndim < 2]


def _ladders(marginal: Frozen, variable: Variable, tabulated: bool) -> Iterator[Array]:
    """The quantiles at `LEVELS` of each tail, as far as floats tell them from its end."""
    levels = LEVELS.reshape(-1, *[1] * len(variable.axes))
    for quantile in (marginal.ppf, marginal.isf):
        x, end = quantile(levels), quantile(0.0)
        if tabulated:
            usable = levels > _TABULATED
        else:
            usable = np.isinf(end) | (abs(x - end) > np.maximum(0.5e-12 * abs(end), 1e-100))
        x = np.where(usable & (abs(x) < 1e100), x, np.nan)
        yield x.transpose(0, *np.argsort(variable.axes) + 1)


def _colours(uses: Sparse | None, variable: Variable, solution: Solution) -> Array:
    """Elements of a colour move together. Those that meet in a result must not, or a product of
    two light tails would look like a heavy one."""
    shape = solution.any_point[variable.name].shape
    if uses is None:
        return np.zeros(shape, dtype=int)
    linked = scipy.sparse.block_array([[None, uses.T], [uses, None]])
    component = scipy.sparse.csgraph.connected_components(linked)[1][: uses.shape[1]]
    order = np.argsort(component, kind="stable")
    rank = np.argsort(order) - np.searchsorted(component[order], component)
    return np.asarray(rank % _MOST_COLOURS).reshape(shape)


def _precisions(closed_form: ClosedForm, group: FixedGroup) -> list[str]:
    return closed_form.slots.owners(group.block.slot)


def _given_precisions(
    closed_form: ClosedForm,
    group: FixedGroup,
    point: Mapping[str, Array],
    count: int,
    rng: np.random.Generator,
) -> dict[str, Array]:
    """A Gaussian group, with the same noise all along each of `count` paths."""
    block, families = group.block, closed_form.families.items()
    rates = {name: x.rate(point[name]) for name, x in families if isinstance(x, Gamma)}
    precision = closed_form.slots.look_up(block.slot, rates, (len(LEVELS) * count,))
    noise = np.tile(rng.standard_normal((*block.columns.shape, count)), len(LEVELS))
    return group.variables(block.draw(noise, precision.T[..., None, None]))
