"""The density of the continuous remainder, with the conjugate part integrated out."""

import functools
import math
from collections.abc import Sequence, Set
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.elimination import Elimination
from conjmc.errors import FAILURES, Kind, Refused, quoted
from conjmc.graph.density.coordinates import Coordinates
from conjmc.graph.density.logp import own_logp
from conjmc.graph.evaluate.program import Outputs, Program
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks

_NEGLIGIBLE = -1e100  # a log density
_OVERFLOWING = 1e100  # a given value whose powers may overflow


@dataclass(frozen=True)
class Evaluation:
    """The model at S points of the remainder's coordinates. `log_density` includes the Jacobian."""

    values: dict[str, Array]
    closed_form: ClosedForm
    log_density: Array
    log_jacobian: Array
    rounding: Array


class Marginal:
    """The remainder's log density: -inf where it has no mass, NaN where it cannot be computed."""

    def __init__(
        self, graph: ModelGraph, coordinates: Coordinates, elimination: Elimination
    ) -> None:
        self.graph, self.coordinates, self.dimension = graph, coordinates, coordinates.dimension
        self._names = [axis.variable.name for axis in coordinates.axes]
        self._unabsorbed = [v.name for v in elimination.unabsorbed if v.node is not None]
        try:
            terms, aliases = coordinates.log_terms(elimination.unabsorbed)
        except NotImplementedError as error:
            raise self._refuse(f"is not one that PyMC gives: {error}", Kind.UNSUPPORTED) from error
        outputs = [
            *(axis.value for axis in coordinates.axes),
            *(axis.log_jacobian for axis in coordinates.axes),
            *terms,
            *elimination.tape.sources,
        ]
        count = len(self._names)
        self._jacobians = slice(count, 2 * count)
        self._terms = slice(2 * count, 2 * count + len(terms))
        self._givens = slice(self._terms.stop, None)
        point = coordinates.any_point
        try:
            self._program = Program(
                coordinates.split(point), outputs, graph.data, {**graph.observations, **aliases}
            )
        except (NotImplementedError, *FAILURES) as error:
            raise self._refuse(f"cannot be vectorised: {error}", Kind.UNSUPPORTED) from error
        if self.dimension and not self._is_valid(point, elimination):
            points = coordinates.scatter(np.random.default_rng(0), 32)[:, None]
            point = next((p for p in points if self._is_valid(p, elimination)), point)
        outputs = self._run(point).outputs
        self._shapes = {name: x.shape[1:] for name, x in zip(self._names, outputs, strict=False)}
        self.conjugate = elimination.finish(outputs[self._givens])

    @property
    def work(self) -> int:
        """About how many array elements one evaluation computes."""
        return self._program.work + self.conjugate.work

    @property
    def loops(self) -> int:
        """The ops that one evaluation calls from Python, which `work` does not count."""
        return self._program.loops

    def at(self, points: Array, rough: bool = False) -> Evaluation:
        with np.errstate(all="ignore"):
            run = self._run(points)
            state = self._state(run, len(points))
            if all(x is None for x in run.overflowed) and np.isfinite(state.log_density).all():
                return state
            doubtful = _any(run.overflowed, len(points))
            if (zero := state.log_density == -np.inf).any():
                doubtful = (
                    doubtful & ~zero
                    if rough
                    else doubtful | zero & (run.underflowed | _may_overflow(state))
                )
            if (doubtful := doubtful & ~np.isnan(state.log_density)).any():
                found = state.log_density[doubtful]
                state.log_density[doubtful] = self._despite_overflow(points[doubtful], found)
        return state

    def log_density(self, points: Array, rough: bool = False) -> Array:
        """If `rough`, -inf may stand for NaN, which saves a second run where a search overflows."""
        chunks = self.chunks(len(points), 1)
        logps = in_chunks(lambda rows: self.at(points[rows], rough).log_density, chunks)
        return np.concatenate([np.empty(0), *logps])

    def without_priors(self, names: Set[str], points: Array, with_jacobians: bool = True) -> Array:
        """The log density if these variables of the remainder had flat priors."""
        logps, first = np.empty(len(points)), self._terms.stop - len(self._unabsorbed)
        with np.errstate(all="ignore"):
            for rows in self.chunks(len(points), 1):
                run = self._run(some := points[rows])
                for place, name in enumerate(self._unabsorbed, first):
                    if name in names:  # to subtract it would leave only rounding far out
                        run.outputs[place] = np.zeros(len(some))
                state = self._state(run, len(some))
                logps[rows] = state.log_density - (0 if with_jacobians else state.log_jacobian)
        return logps

    def draw(self, points: Array, rng: np.random.Generator) -> tuple[dict[str, Array], Array]:
        """The remainder at the points with a draw of the rest given each, and the log densities."""
        return self._draw(points, rng, is_for_draws=False)

    def completed(self, points: Array, rng: np.random.Generator) -> dict[str, Array]:
        """The same draws without the densities, which may cost more than they do."""
        return self._draw(points, rng, is_for_draws=True)[0]

    def _draw(
        self, points: Array, rng: np.random.Generator, is_for_draws: bool
    ) -> tuple[dict[str, Array], Array]:
        sizes = {name: form.shape for name, form in self.conjugate.forms.items()} | self._shapes
        whole = {v.name: v.symbol.dtype for v in self.graph.free if v.discrete}
        draws = {name: np.empty((len(points), *x), whole.get(name)) for name, x in sizes.items()}
        chunks = self.chunks(len(points), sum(map(math.prod, sizes.values())))

        def fill(task: tuple[slice, np.random.Generator]) -> Array:
            some = points[task[0]]
            with np.errstate(all="ignore"):
                if is_for_draws:
                    outputs = self._run(some).outputs
                    closed_form = self.conjugate.at(outputs[self._givens], len(some), True)
                    values, logps = dict(zip(self._names, outputs, strict=False)), np.empty(0)
                else:
                    state = self.at(some)
                    closed_form, values, logps = state.closed_form, state.values, state.log_density
                drawn = closed_form.draw(task[1], len(some))
            for name, x in (values | drawn).items():
                draws[name][task[0]] = x
            return logps

        logps = in_chunks(fill, list(zip(chunks, rng.spawn(len(chunks)), strict=True)))
        return draws, np.concatenate(logps)

    def impossible(self, points: Array) -> set[str]:
        """The variables left to PyMC's formula with an element of zero density at all the points.

        That the elements are never possible together may only mean that the points are too few.
        """
        graph, coordinates, found = self.graph, self.coordinates, set[str]()
        for name in self._unabsorbed:
            term, aliases = own_logp(graph, graph.variables[name])
            aliases = {**graph.observations, **aliases, **coordinates.aliases()}
            program = Program(coordinates.split(points[:1]), [term], graph.data, aliases)
            batches = (points[rows] for rows in self.chunks(len(points), 1))
            terms = (program(list(coordinates.split(x).values()), len(x))[0] for x in batches)
            if not functools.reduce(np.logical_or, (np.isfinite(x).any(0) for x in terms)).all():
                found.add(name)
        return found

    def recentre(self, point: Array, keep: bool = False) -> None:
        with np.errstate(all="ignore"):
            self.conjugate.recentre(self._run(point[None]).outputs[self._givens], keep)

    def chunks(self, count: int, size: int, elements: int = limits.CHUNK_MARGINAL) -> list[slice]:
        """Split `count` points so that no array outgrows `elements`, with `size` more a point."""
        step = max(elements // max(self._program.peak, self.conjugate.peak, size), 1)
        return list(spans(count, step))

    @functools.cached_property
    def _rows(self) -> int:
        """About how many terms are left to PyMC's formula."""
        variables = (self.graph.variables[name] for name in self._unabsorbed)
        rows = sum(self.graph.observed_value(v).size for v in variables if v.observed)
        return max(rows, self._program.peak)  # a Potential has no observations to count

    def _run(self, points: Array, saturate: bool = False) -> Outputs:
        inputs = list(self.coordinates.split(points).values())
        try:
            return self._program.run(inputs, len(points), saturate)
        except FAILURES as error:
            raise self._refuse(f"fails at some values: {error}", Kind.NUMERICAL) from error

    def _refuse(self, what: str, kind: Kind) -> Refused:
        return Refused(self._names, f"The density of {quoted(self._names)} {what}", kind=kind)

    def _state(self, run: Outputs, count: int) -> Evaluation:
        log_jacobian = sum(run.outputs[self._jacobians], np.zeros(count))
        unabsorbed = sum(run.outputs[self._terms], np.zeros(count))
        closed_form = self.conjugate.at(run.outputs[self._givens], count)
        log_density = unabsorbed + closed_form.log_evidence + log_jacobian
        rounding = closed_form.rounding + np.finfo(float).eps * np.abs(log_density)
        # A huge concentration, as under a Pareto prior, would make false modes of the rounding.
        error = rounding if run.cancellation is None else rounding + run.cancellation * self._rows
        if not (error < limits.MAX_ROUNDING).all():  # as wherever a term is not finite
            lost = ~(error < limits.MAX_ROUNDING + 1e-9 * np.abs(log_density))
            impossible = (unabsorbed == -np.inf) | (closed_form.log_evidence == -np.inf)
            log_density = np.where(impossible, -np.inf, np.where(lost, np.nan, log_density))
        values = dict(zip(self._names, run.outputs, strict=False))
        return Evaluation(values, closed_form, log_density, log_jacobian, rounding)

    def _despite_overflow(self, points: Array, found: Array) -> Array:
        """The log densities `found` where a run that saturates bears them out, and else NaN.

        That tells `-exp(x)`, which is negligible, from `-log(2 + exp(x))`.
        """
        run, count = self._run(points, saturate=True), len(points)
        terms = run.outputs[self._terms], run.overflowed[self._terms]
        zero = _any(list(map(_has_no_mass, *terms)), count)
        if zero.all():
            return np.full(count, -np.inf)
        state = self._state(run, count)
        overflowed = _any(run.overflowed[self._givens], count) | _may_overflow(state)
        zero |= _has_no_mass(state.closed_form.log_evidence, overflowed)
        same = np.isfinite(found) & np.isclose(state.log_density, found, rtol=1e-12, atol=1e-9)
        return np.where(zero, -np.inf, np.where(same, found, np.nan))

    def _is_valid(self, point: Array, elimination: Elimination) -> bool:
        outputs = self._run(point).outputs
        givens = elimination.tape.run(outputs[self._givens], 1)
        return bool(np.isfinite(outputs[self._terms]).all() and np.isfinite(givens).all())


def _any(masks: Sequence[Array | None], count: int) -> Array:
    found = (mask for mask in masks if mask is not None)
    return functools.reduce(np.logical_or, found, np.zeros(count, dtype=bool))


def _has_no_mass(term: Array, overflowed: Array | None) -> Array:
    """Where a term of a saturated run is negligible, or is -inf by no fault of an overflow."""
    negligible = term < _NEGLIGIBLE
    return negligible if overflowed is None else negligible & ~(overflowed & np.isinf(term))


def _may_overflow(state: Evaluation) -> Array:
    """Where the conjugate part is given huge values. Infinite ones come from a division by zero."""
    sizes = np.abs(state.closed_form.givens)
    return np.asarray(np.any((sizes > _OVERFLOWING) & (sizes < np.inf), axis=0))
