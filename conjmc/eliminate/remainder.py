"""Splits a component into what is integrated out and the least remainder, if that pays."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate import causes
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.marginal import Marginal
from conjmc.errors import ImproperError, Kind, Refusal, Refused, quoted
from conjmc.families.likelihoods import LIKELIHOODS
from conjmc.families.priors import PRIORS
from conjmc.graph.density.coordinates import (
    Coordinates,
    can_remain,
    may_have_atoms,
    shape_of_variable,
)
from conjmc.graph.density.transforms import is_increasing
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.supports import finite_support
from conjmc.numerics.arrays import Array, Shape

type Guess = Callable[[np.random.Generator, int], Mapping[str, Array]]


@dataclass(frozen=True)
class Case:
    """One value of the discrete remainder, and the density of the continuous one given it."""

    values: Mapping[str, Array]
    marginal: Marginal


@dataclass(frozen=True)
class Marginalised:
    """A component with its conjugate variables integrated out, and the remainder that is left.

    `guess`, if there is one, makes rough fits to search for modes from.
    """

    graph: ModelGraph
    integrated: frozenset[str]
    remainder: frozenset[str]
    cases: Sequence[Case]
    guess: Guess | None = None

    @property
    def dimension(self) -> int:
        return self.cases[0].marginal.dimension

    @property
    def is_continuous(self) -> bool:
        return self.dimension > 0 and not self.cases[0].values

    def describe(self, name: str) -> str:
        """Of a variable that is integrated out."""
        marginal = self.cases[0].marginal
        family = marginal.at(marginal.coordinates.any_point).closed_form.describe(name)
        return f"integrated out. {family}, in closed form given {quoted(self.remainder)}."


def all_shapes(graph: ModelGraph, known: Mapping[str, Shape]) -> dict[str, Shape]:
    shapes = {name: shape for name, shape in known.items() if name in graph.variables}
    for variable in graph.free:
        if variable.name not in shapes:
            shapes[variable.name] = shape_of_variable(graph, variable, shapes)
    return shapes


def marginalise(
    graph: ModelGraph,
    known_shapes: Mapping[str, Shape],
    most_alone: int = limits.MAX_QUADRATURE,
) -> Marginalised:
    """Move variables to the remainder until the rest can be integrated out.

    `most_alone` limits a remainder beside which nothing is integrated out. Raises `Refused` if the
    part is better left to PyMC.
    """
    _require_no_obstacle(graph)
    shapes, reasons = all_shapes(graph, known_shapes), list(causes.of_structure(graph))
    remainder = set[str]().union(*(reason.variables for reason in reasons))
    # What stays under such a link shows in the graph, without a pass over the rows.
    links = list(causes.of_links(graph, LIKELIHOODS))
    linked = _gaussian_in(graph, links)
    reasons, remainder = [*reasons, *links], remainder | linked | _dispersions(graph, linked)
    while True:
        remainder = with_parents(graph, remainder)
        try:
            cases = list(_cases(graph, remainder, shapes, most_alone))
        except _Blocked as blocked:
            reasons += blocked.refusals.values()
            remainder |= to_demote(graph, blocked.refusals, remainder, shapes)
            continue
        except _TooMany as excess:
            refusal = _too_many(graph, shapes, remainder, excess.count, most_alone, reasons)
        except Refused as refused:
            refusal = refused.refusal
        else:
            integrated = frozenset(v.name for v in graph.free) - remainder
            return Marginalised(graph, integrated, frozenset(remainder), cases)
        # What a smaller block would leave to the remainder is not the cause.
        decisive = (x for x in reasons if x.kind in (Kind.TOO_EXPENSIVE, Kind.IMPROPER))
        raise Refused.of(next(decisive, refusal))


def unmarginalised(
    graph: ModelGraph, known_shapes: Mapping[str, Shape], dequantise: bool = False
) -> Marginalised | None:
    """The component with all its variables as the remainder. None unless few and continuous.

    With `dequantise`, discrete variables of finite support get continuous coordinates. Raises
    `Refused` if the density cannot be written or run.
    """
    if not dequantise and any(variable.discrete for variable in graph.free):
        return None
    names = {variable.name for variable in graph.free}
    with contextlib.suppress(_Blocked, _TooMany):
        _require_no_obstacle(graph)
        shapes = all_shapes(graph, known_shapes)
        cases = list(_cases(graph, names, shapes, None))
        return Marginalised(graph, frozenset(), frozenset(names), cases)
    return None


def _require_no_obstacle(graph: ModelGraph) -> None:
    for variable in graph.variables.values():
        if variable.obstacle and not variable.transform:
            raise Refused.of(causes.of_obstacle(variable))


def _gaussian_in(graph: ModelGraph, refusals: Sequence[Refusal]) -> set[str]:
    return {n for x in refusals for n in x.variables if causes.is_gaussian(graph.variables[n])}


def _dispersions(graph: ModelGraph, linked: Set[str]) -> set[str]:
    """The variables in those parameters of the `linked` ones' outcomes that are never conjugate."""
    symbols = [
        symbol
        for variable in graph.variables.values()
        if variable.observed and variable.kind in LIKELIHOODS and variable.parents & linked
        for name, symbol in variable.parameters.items()
        if name != LIKELIHOODS[variable.kind].parameter
    ]
    return {n for n in free_ancestors(graph, symbols) if not graph.variables[n].discrete}


@dataclass
class _Blocked(Exception):
    refusals: Mapping[str, Refusal]


@dataclass
class _TooMany(Exception):
    count: int


def _limit(graph: ModelGraph, remainder: Set[str], most_alone: int | None) -> tuple[int, str]:
    """The most continuous unknowns that may remain, and why that limit applies."""
    if any(graph.variables[name].discrete for name in remainder):
        return limits.MAX_QUADRATURE, "beside a discrete variable"
    if len(remainder) < len(graph.free):
        return limits.MAX_COLLAPSED, "even if the rest is integrated out"
    if most_alone is None:
        return limits.MAX_COLLAPSED, "where nothing is integrated out"
    return most_alone, "for quadrature"


def _too_many(
    graph: ModelGraph,
    shapes: Mapping[str, Shape],
    remainder: Set[str],
    count: int,
    most_alone: int,
    reasons: Sequence[Refusal],
) -> Refusal:
    """The figure, its limit, and the one reason that accounts for the most unknowns."""

    def size(names: Set[str]) -> int:
        return sum(math.prod(shapes[name]) for name in names & continuous)

    # Planning stops at the first excess, which may be before it has met the link.
    links, continuous = list(causes.of_links(graph)), {v.name for v in graph.free if not v.discrete}
    staying = with_parents(graph, _gaussian_in(graph, links).union(remainder))
    main = max([*links, *reasons], key=lambda x: size(x.variables & staying))
    count += size(staying - remainder)
    most, where = _limit(graph, staying, most_alone if count <= limits.MAX_COLLAPSED else None)
    subject = "That leaves" if main.variables == staying else causes.having(staying & continuous)
    reason = (
        f"{main.reason}. {subject} {count:,} unknowns with no closed form, and the limit is "
        f"{most} {where}"
    )
    return Refusal(frozenset(staying), reason, kind=Kind.TOO_MANY_UNKNOWNS)


def _cases(
    graph: ModelGraph,
    remainder: set[str],
    shapes: Mapping[str, Shape],
    most_alone: int | None,
) -> Iterator[Case]:
    """With no `most_alone`, nothing is integrated out or enumerated."""
    staying = [variable for variable in graph.free if variable.name in remainder]
    discrete = [] if most_alone is None else [variable for variable in staying if variable.discrete]
    continuous = [variable for variable in staying if most_alone is None or not variable.discrete]
    integrated = {variable.name for variable in graph.free} - remainder
    size = sum(math.prod(shapes[variable.name]) for variable in continuous)
    if size > 2 * limits.MAX_COLLAPSED:  # even if constraints take half, so build nothing
        raise _TooMany(size)
    for variable in continuous:
        _require(can_remain(variable), {variable.name}, "a transform that conjmc cannot follow")
        _require(not may_have_atoms(graph, variable), {variable.name}, "mass at single values")
    most = limits.MAX_COLLAPSED if most_alone is None else _limit(graph, remainder, most_alone)[0]
    if all(
        v.kind == "Dirichlet" or is_increasing(v) or not (v.support_ndim or v.transform)
        for v in continuous
    ):
        free = size - sum(math.prod(shapes[v.name][:-1]) for v in continuous if v.support_ndim)
        if free > most:
            raise _TooMany(free)
    supports = {v.name: finite_support(graph, v) for v in continuous if v.discrete}
    coordinates = Coordinates(graph, [variable.name for variable in continuous], shapes, supports)
    if coordinates.dimension > most:
        raise _TooMany(coordinates.dimension)

    budget = limits.INDEPENDENCE_GAIN * (
        limits.NUTS_START_WORK + limits.NUTS_WORK_PER_INPUT * graph.input_size
    )
    per_case = limits.CONTINUOUS_CASE_WORK if continuous else limits.CASE_WORK
    per_case += limits.CASE_WORK_PER_INPUT * graph.input_size
    failure, found = None, False
    for values in _enumerate(graph, discrete, shapes, int(budget / per_case)):
        seen = graph.observing(values)
        axes = coordinates.on(seen)
        try:
            elimination = Elimination(seen, integrated, axes.values(axes.any_point))
            if elimination.refusals:
                raise _Blocked(elimination.refusals)
            try:
                marginal = Marginal(seen, axes, elimination)
            except Refused as refused:
                raise _Blocked({"": refused.refusal}) from refused
        except ImproperError:
            raise
        except ValueError as error:  # the data rules this value out
            failure = error
            continue
        blocks = sum(group.block.work for group in marginal.conjugate.varying)
        blocks -= limits.NUTS_WORK_PER_VALUE * marginal.conjugate.tape.count
        work = limits.MARGINAL_EVALUATIONS * blocks
        if work > budget:
            raise Refused(
                integrated,
                f"Integrating out {quoted(integrated)} would take about "
                f"{limits.INDEPENDENCE_GAIN * work / budget:,.0f} times as long as sampling "
                f"them, and the limit is {limits.INDEPENDENCE_GAIN} times",
                kind=Kind.TOO_EXPENSIVE,
            )
        found = True
        yield Case(values, marginal)
    if failure and not found:
        raise failure


def _enumerate(
    graph: ModelGraph, variables: Sequence[Variable], shapes: Mapping[str, Shape], most: int
) -> Iterator[dict[str, Array]]:
    names = [variable.name for variable in variables]
    supports = [finite_support(graph, variable) for variable in variables]
    ranges = [support for support in supports if support is not None]
    _require(len(ranges) == len(names), set(names), "no fixed, finite list of values")
    sizes = [math.prod(shapes[name]) for name in names]
    log_count = sum(
        size * math.log(len(values)) for size, values in zip(sizes, ranges, strict=True)
    )
    if log_count > math.log(most := max(most, 1)):
        digits = log_count / math.log(10)
        count = f"{10**digits:,.0f}" if digits < 9 else f"about 10^{digits:.0f}"
        reason = f"{count} possible values, and the limit for enumerating them is {most:,}"
        raise Refused(names, f"{causes.having(set(names))} {reason}", kind=Kind.TOO_MANY_UNKNOWNS)
    each = [
        itertools.product(values, repeat=size) for size, values in zip(sizes, ranges, strict=True)
    ]
    for choice in itertools.product(*each):
        yield {
            name: np.reshape(x, shapes[name]).astype(np.int64)
            for name, x in zip(names, choice, strict=True)
        }


def _require(holds: bool, names: Set[str], what: str) -> None:
    if not holds:
        raise Refused(names, f"{causes.having(names)} {what}", kind=Kind.UNSUPPORTED)


def with_parents(graph: ModelGraph, names: set[str]) -> set[str]:
    """A discrete variable is as good as observed, so its parents may still be integrated out."""
    names = set(names)
    for variable in reversed(graph.free):
        if variable.name in names and not variable.discrete:
            names |= variable.parents
    return names


def to_demote(
    graph: ModelGraph,
    refusals: Mapping[str, Refusal],
    remainder: set[str],
    shapes: Mapping[str, Shape],
) -> set[str]:
    """For each refusal, the fewest elements whose staying may lift it."""

    def size(names: set[str]) -> int:
        # A mean can be integrated out under any covariance, but no Wishart under any mean.
        return sum(math.prod(shapes[n]) for n in names if graph.variables[n].kind != "Wishart")

    undeclared = {
        n
        for n in refusals
        if n and graph.variables[n].kind in PRIORS and not graph.variables[n].observed
    }
    demoted: set[str] = set()
    for at, refusal in refusals.items():
        blamed = {name for name in refusal.variables if name in shapes} - remainder
        if (blamed - {at}) & undeclared:
            continue  # it follows from the refusal of a parent's prior
        if not blamed and at in shapes and at not in remainder:
            blamed = {at}
        elif not blamed and at:
            blamed = set(graph.variables[at].parents) - remainder
        gaussian = {name for name in blamed if causes.is_gaussian(graph.variables[name])}
        if gaussian and gaussian != blamed:
            blamed = min(blamed - gaussian, gaussian, key=size)
        elif len(blamed) > 1:
            blamed.remove(max(sorted(blamed), key=lambda name: size({name})))
        demoted |= blamed
    if not demoted:
        raise Refused.of(next(iter(refusals.values())))
    return demoted
