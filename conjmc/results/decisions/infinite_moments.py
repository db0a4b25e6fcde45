"""Finds infinite moments, which draws are too few to show, by following the variables' tails.

Each variable in turn is moved out through its quantiles, while the others stay at a draw. A moment
diverges if a result grows at least as fast as its probability falls.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import scipy

from conjmc import limits
from conjmc.data.long_form import occurrences
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.groups import FixedGroup
from conjmc.errors import NotConjugateError, Refused
from conjmc.families.base import Frozen
from conjmc.families.gamma import Gamma
from conjmc.graph.model import Variable
from conjmc.mcmc.stream import lengths
from conjmc.numerics.arrays import Array, Sparse
from conjmc.plan import Plan
from conjmc.results.decisions.element_sources import Sources
from conjmc.results.decisions.huge_draws import OVERFLOW
from conjmc.results.distributions import Distributions
from conjmc.results.tree import named_arrays
from conjmc.routes.component import Point

LEVELS = 10.0 ** -np.arange(2, 13)
_TABULATED = 0.5e-7  # quadrature's marginals hold down to here
_PATHS, _FEWEST_PATHS, _MOST_COLOURS = 32, 2, 8
_PATH_ELEMENTS = 2**14
# Where a moment is infinite, the largest draw keeps a share of the sum however many there are.
LARGEST_SHARE = 0.01


def mean_of(frozen: Frozen) -> Array:
    """SciPy calls the mean of a t with heavy tails on both sides infinite; it is undefined."""
    mean = frozen.mean()
    if not isinstance(getattr(frozen, "args", None), tuple):  # it is not SciPy's
        return np.asarray(mean)
    return np.where(np.isinf(mean) & np.isinf(frozen.support()).all(0), np.nan, mean)


def infinite_losses(means: Array) -> Array:
    """From the means (segments, arms) of what is to be largest.

    An arm whose lower tail has no mean has an infinite loss. One whose upper tail has none makes
    its rivals' infinite, and gets the same, or it would win by its tail alone.
    """
    return np.asarray((means == -np.inf) | ~(means < np.inf).all(1, keepdims=True))


def along_tails(
    distributions: Distributions, name: str, sources: Sources, remainder: bool, apart: int = 0
) -> Iterator[Array]:
    """Values (levels, paths, ...) of `name`, as variables move out along their tails.

    Those are the variables behind `sources` that have a closed form, or those of the `remainder`.
    `apart` is the number of its elements, if they are not to be compared with each other. They
    may then move in step, and few paths do.
    """
    for point, count in _paths(distributions, sources, remainder, apart):
        try:
            values = named_arrays(distributions.plan.graph, [name], point, count)[name]
        except Refused:  # an op cannot take values so far out
            continue
        yield values.astype(float, copy=False).reshape(len(LEVELS), -1, *values.shape[1:])


def overflowed(draws: Array, axis: int) -> Array:
    """As `infinite_by_tails`, going by draws that are beyond the floats."""
    rises, falls = draws.max(axis) > OVERFLOW, draws.min(axis) < -OVERFLOW
    return np.stack([rises, falls, rises | falls])


def infinite_by_tails(values: Array, sizes: Array) -> Array:
    """Whether the upper tail has no mean, whether the lower has none, and whether either no sd."""
    steps = np.diff(values, axis=0)
    tests = (steps, 1), (-steps, 1), (abs(steps), 2)
    return np.stack([diverges(rises, sizes, order) for rises, order in tests])


def with_infinite(mean: Array, sd: Array, infinite: Array) -> tuple[Array, Array]:
    """The moments of draws, corrected by what `infinite_by_tails` found."""
    rises, falls, wide = infinite
    mean = np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf], mean)
    return mean, np.where(wide, np.inf, sd)


def _paths(
    distributions: Distributions, sources: Sources, remainder: bool, apart: int
) -> Iterator[tuple[dict[str, Array], int]]:
    """Values of the free variables along some paths, level by level, with their number."""
    plan, ladders = distributions.plan, []
    closed_form, owners = plan.closed_form, plan.closed_form.slots.owners
    groups = [g for g in closed_form.groups if not g.block.wishart and sources.keys() & g.forms]
    scaled = {name: [g for g in groups if name in owners(g.block.slot)] for name in plan.any_point}
    for variable in _movable(plan, remainder):
        if variable.name in sources or scaled[variable.name]:
            with contextlib.suppress(NotConjugateError):
                colours = _colours(sources.get(variable.name), variable, plan)
                for ladder in _ladders(distributions.marginal(variable), variable, remainder):
                    ladders.append((variable.name, ladder, colours))
    rng, size = np.random.default_rng(0), sum(x.size for x in plan.any_point.values())
    step = max(limits.CHUNK_DECISION // (len(LEVELS) * max(size + apart, 1)), 1)
    total = int(np.clip(_PATH_ELEMENTS // max(apart, 1), _FEWEST_PATHS, _PATHS))
    share_moved = 1 if apart else 0.5  # or arms with one prior would move in step
    for count in lengths(total, step) if ladders else ():
        drawn = plan.draw(rng, count)
        start = {name: np.concatenate([x] * len(LEVELS)) for name, x in drawn.items()}
        for name, ladder, colours in ladders:
            for colour in np.unique(colours):
                moved = (colours == colour) & (rng.random(drawn[name].shape) < share_moved)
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


def _movable(plan: Plan, remainder: bool) -> list[Variable]:
    if remainder:
        names = set[str]().union(*(x.marginalised.remainder for x in plan.quadratures))
    else:
        roots = (variable.name for variable in plan.forward if not variable.parents)
        names = {*plan.closed_form.families, *roots}
    free = plan.graph.free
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
        yield variable.from_user_axes(x)


def _colours(uses: Sparse | None, variable: Variable, plan: Plan) -> Array:
    """Elements of a colour move together. Those that meet in a result must not, or a product of
    two light tails would look like a heavy one."""
    shape = plan.any_point[variable.name].shape
    if uses is None:
        return np.zeros(shape, dtype=int)
    linked = scipy.sparse.block_array([[None, uses.T], [uses, None]])
    component = scipy.sparse.csgraph.connected_components(linked)[1][: uses.shape[1]]
    return (occurrences(component) % _MOST_COLOURS).reshape(shape)


def _given_precisions(
    closed_form: ClosedForm, group: FixedGroup, point: Point, count: int, rng: np.random.Generator
) -> dict[str, Array]:
    """A Gaussian group, with the same noise all along each of `count` paths."""
    block, families = group.block, closed_form.families.items()
    rates = {name: x.rate(point[name]) for name, x in families if isinstance(x, Gamma)}
    precision = closed_form.slots.look_up(block.slot, rates, (len(LEVELS) * count,))
    noise = np.tile(rng.standard_normal((*block.columns.shape, count)), len(LEVELS))
    return group.variables(block.draw(noise, precision.T[..., None, None]))
