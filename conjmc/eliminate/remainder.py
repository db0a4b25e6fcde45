"""Chooses the least that must remain of one connected part of a model, and whether that pays."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate.composites import is_gaussian
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.marginal import Marginal
from conjmc.errors import ImproperError, Kind, Refusal, Refused, quoted
from conjmc.families.likelihoods import GAUSSIAN_LIKELIHOODS, LIKELIHOODS
from conjmc.families.priors import PRIORS
from conjmc.graph.density.coordinates import (
    Coordinates,
    can_remain,
    may_have_atoms,
    shape_of_variable,
)
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.composites import is_composite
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

    `reasons` says why the remainder cannot be integrated out too. `guess`, if there is one, makes
    rough fits to search for modes from.
    """

    graph: ModelGraph
    integrated: frozenset[str]
    remainder: frozenset[str]
    cases: Sequence[Case]
    reasons: Sequence[Refusal]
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
    given: frozenset[str] = frozenset(),
    most_alone: int = limits.MAX_QUADRATURE,
) -> Marginalised:
    """Move variables to the remainder until the rest can be integrated out.

    `given` stays whatever its size, as the caller updates it. `most_alone` limits a remainder
    beside which nothing is integrated out. Raises `Refused` if the part is better left to PyMC.
    """
    if blocked := [v.name for v in graph.variables.values() if v.obstacle and not v.transform]:
        raise Refused(blocked, f"{quoted(blocked)} cannot be read")
    shapes = all_shapes(graph, known_shapes)
    remainder = {
        v.name for v in graph.free if v.obstacle or not (v.kind in PRIORS or is_gaussian(v))
    }
    remainder = remainder.union(
        given, *(potential.parents for potential in graph.potentials.values())
    )
    for variable in graph.variables.values():
        readable = variable.kind in (*LIKELIHOODS, *GAUSSIAN_LIKELIHOODS) or is_composite(variable)
        if variable.observed and not readable:
            remainder |= variable.parents
    reasons: list[Refusal] = []
    while True:
        remainder = _with_parents(graph, remainder)
        try:
            cases = list(_cases(graph, remainder, shapes, given, most_alone))
        except _Blocked as blocked_by:
            reasons += blocked_by.refusals.values()
            remainder |= _to_demote(graph, blocked_by.refusals, remainder, shapes)
            continue
        except Refused as refused:
            # What a smaller block would leave to the remainder is not the cause.
            costly = (reason for reason in reasons if reason.kind is Kind.TOO_EXPENSIVE)
            raise Refused.of(next(costly, refused.refusal)) from None
        integrated = frozenset(v.name for v in graph.free) - remainder
        return Marginalised(graph, integrated, frozenset(remainder), cases, reasons)


@dataclass
class _Blocked(Exception):
    refusals: Mapping[str, Refusal]


def _cases(
    graph: ModelGraph,
    remainder: set[str],
    shapes: Mapping[str, Shape],
    given: frozenset[str],
    most_alone: int,
) -> Iterator[Case]:
    staying = [variable for variable in graph.free if variable.name in remainder]
    continuous = [variable for variable in staying if not variable.discrete]
    integrated = {variable.name for variable in graph.free} - remainder
    aside = sum(math.prod(shapes[name]) for name in given)
    size = sum(math.prod(shapes[variable.name]) for variable in continuous) - aside
    _require(size <= 2 * limits.MAX_COLLAPSED, remainder, _too_many(size))
    for variable in continuous:
        _require(can_remain(variable), {variable.name}, "a transform that conjmc cannot follow")
        _require(not may_have_atoms(graph, variable), {variable.name}, "mass at single values")
    coordinates = Coordinates(graph, [variable.name for variable in continuous], shapes)
    discrete = [variable for variable in staying if variable.discrete]
    most = limits.MAX_QUADRATURE if discrete else limits.MAX_COLLAPSED if integrated else most_alone
    _require(coordinates.dimension - aside <= most, remainder, _too_many(coordinates.dimension))

    budget = limits.INDEPENDENCE_GAIN * (
        limits.NUTS_START_WORK + limits.NUTS_WORK_PER_INPUT * graph.input_size
    )
    per_case = (
        limits.CONTINUOUS_CASE_WORK if continuous else limits.CASE_WORK
    ) + 30 * graph.input_size
    failure, found = None, False
    for values in _enumerate(graph, discrete, shapes, int(budget / per_case)):
        seen = graph.observing(values)
        own = coordinates.on(seen)
        try:
            elimination = Elimination(seen, integrated, own.values(own.any_point))
            if elimination.refusals:
                raise _Blocked(elimination.refusals)
            try:
                marginal = Marginal(seen, own, elimination)
            except Refused as refused:
                raise _Blocked({"": refused.refusal}) from refused
        except ImproperError:
            raise
        except ValueError as error:  # the data rules this value out
            failure = error
            continue
        blocks = sum(group.block.work for group in marginal.conjugate.varying)
        work = limits.MARGINAL_EVALUATIONS * (blocks - 100 * marginal.conjugate.tape.count)
        if work > budget:
            raise Refused(
                integrated,
                f"Integrating out {quoted(integrated)} would take about "
                f"{limits.INDEPENDENCE_GAIN * work / budget:,.0f} times as long as sampling "
                f"them, and pays up to {limits.INDEPENDENCE_GAIN} times",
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
    _require(log_count <= math.log(max(most, 1)), set(names), "too many values to list")
    each = [
        itertools.product(values, repeat=size) for size, values in zip(sizes, ranges, strict=True)
    ]
    for choice in itertools.product(*each):
        yield {
            name: np.reshape(x, shapes[name]).astype(np.int64)
            for name, x in zip(names, choice, strict=True)
        }


def _too_many(elements: int) -> str:
    return f"{elements:,} elements that cannot be integrated out, which is too many"


def _require(holds: bool, names: set[str], what: str) -> None:
    if not holds:
        raise Refused(names, f"{quoted(names)} {'have' if len(names) > 1 else 'has'} {what}")


def _with_parents(graph: ModelGraph, names: set[str]) -> set[str]:
    """A discrete variable is as good as observed, so its parents may still be integrated out."""
    names = set(names)
    for variable in reversed(graph.free):
        if variable.name in names and not variable.discrete:
            names |= variable.parents
    return names


def _to_demote(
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
        gaussian = {name for name in blamed if is_gaussian(graph.variables[name])}
        if gaussian and gaussian != blamed:
            blamed = min(blamed - gaussian, gaussian, key=size)
        elif len(blamed) > 1:
            blamed.remove(max(sorted(blamed), key=lambda name: size({name})))
        demoted |= blamed
    if not demoted:
        refusal = next(iter(refusals.values()))
        raise Refused.of(refusal)
    return demoted
