"""The density of the continuous remainder, with the conjugate part integrated out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array, spans
from conjmc.errors import FAILURES, Refused, quoted
from conjmc.graph.coordinates import Coordinates
from conjmc.graph.model import ModelGraph
from conjmc.graph.program import Program
from conjmc.parallel import in_chunks
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.elimination import Elimination

_CHUNK_ELEMENTS = 2**18
_MOST_ROUNDING = 0.1


@dataclass(frozen=True)
class State:
    """The model at S points of the remainder's coordinates. `log_density` includes the Jacobian."""

    values: dict[str, Array]
    closed_form: ClosedForm
    log_density: Array
    log_jacobian: Array
    rounding: Array


class Marginal:
    """A log density: -inf where the model has no mass, and NaN where it cannot be computed."""

    def __init__(
        self, graph: ModelGraph, coordinates: Coordinates, elimination: Elimination
    ) -> None:
        self.graph, self.coordinates, self.dimension = graph, coordinates, coordinates.dimension
        self._names = [axis.variable.name for axis in coordinates.axes]
        self._unabsorbed = [v.name for v in elimination.unabsorbed if v.node is not None]
        try:
            terms, aliases = coordinates.log_terms(elimination.unabsorbed)
        except NotImplementedError as error:
            raise Refused(self._names, f"PyMC gives no density: {error}") from error
        outputs = [
            *(axis.value for axis in coordinates.axes),
            *(axis.log_jacobian for axis in coordinates.axes),
            *terms,
            *elimination.tape.sources,
        ]
        count = len(self._names)
        self._cuts = count, 2 * count, 2 * count + len(terms)
        point = coordinates.any_point
        try:
            self._program = Program(
                coordinates.split(point), outputs, graph.data, {**graph.observations, **aliases}
            )
        except (NotImplementedError, *FAILURES) as error:
            raise Refused(
                self._names,
                f"The density of {quoted(self._names)} cannot be computed in batches: {error}",
            ) from error
        if self.dimension and not self._is_valid(point, elimination):
            points = coordinates.scatter(np.random.default_rng(0), 32)[:, None]
            point = next((p for p in points if self._is_valid(p, elimination)), point)
        self.conjugate = elimination.finish(self._run(point)[3])

    @property
    def work(self) -> int:
        """About how many array elements one evaluation computes."""
        return self._program.work + self.conjugate.work

    def at(self, points: Array) -> State:
        with np.errstate(all="ignore"):
            values, log_jacobian, own, sources = self._run(points)
            closed_form = self.conjugate.at(sources, len(points))
            log_density = own + closed_form.log_evidence + log_jacobian
            rounding = closed_form.rounding + np.finfo(float).eps * np.abs(log_density)
            lost = ~(rounding < _MOST_ROUNDING + 1e-9 * np.abs(log_density))
        impossible = np.isneginf(own) | np.isneginf(closed_form.log_evidence)
        log_density = np.where(impossible, -np.inf, np.where(lost, np.nan, log_density))
        return State(values, closed_form, log_density, log_jacobian, rounding)

    def log_density(self, points: Array) -> Array:
        chunks = self.chunks(len(points), 1)
        heights = in_chunks(lambda rows: self.at(points[rows]).log_density, chunks)
        return np.concatenate([np.empty(0), *heights])

    def draw(self, points: Array, rng: np.random.Generator) -> tuple[dict[str, Array], Array]:
        """The remainder at the points with a draw of the rest given each, and the log densities."""
        sizes = {name: form.shape for name, form in self.conjugate.forms.items()}
        with np.errstate(all="ignore"):
            sizes |= {name: x.shape[1:] for name, x in self._run(points[:1])[0].items()}
        draws = {name: np.empty((len(points), *shape)) for name, shape in sizes.items()}
        chunks = self.chunks(len(points), sum(map(math.prod, sizes.values())))

        def fill(task: tuple[slice, np.random.Generator]) -> Array:
            state = self.at(points[task[0]])
            with np.errstate(all="ignore"):
                drawn = state.closed_form.draw(task[1], len(state.log_density))
            for name, values in (state.values | drawn).items():
                draws[name][task[0]] = values
            return state.log_density

        heights = in_chunks(fill, list(zip(chunks, rng.spawn(len(chunks)), strict=True)))
        return draws, np.concatenate(heights)

    def impossible(self, points: Array) -> set[str]:
        """The variables left to PyMC's formula whose density is zero at all of the points."""
        _, start, stop = self._cuts
        terms = self._program(list(self.coordinates.split(points).values()), len(points))[
            start:stop
        ]
        own = zip(self._unabsorbed, terms[len(self.graph.potentials) :], strict=True)
        return {name for name, term in own if not np.isfinite(term).any()}

    def recentre(self, point: Array) -> None:
        with np.errstate(all="ignore"):
            self.conjugate.recentre(self._run(point[None])[3])

    def chunks(self, count: int, size: int, elements: int = _CHUNK_ELEMENTS) -> list[slice]:
        """Split `count` points so that no array outgrows `elements`, with `size` more a point."""
        step = max(elements // max(self._program.peak, self.conjugate.peak, size), 1)
        return list(spans(count, step))

    def _run(self, points: Array) -> tuple[dict[str, Array], Array, Array, Sequence[Array]]:
        try:
            results = self._program(list(self.coordinates.split(points).values()), len(points))
        except FAILURES as error:
            raise Refused(
                self._names, f"The density of {quoted(self._names)} fails at some values: {error}"
            ) from error
        (first, second, third), zero = self._cuts, np.zeros(len(points))
        values = dict(zip(self._names, results, strict=False))
        return (
            values,
            sum(results[first:second], zero),
            sum(results[second:third], zero),
            results[third:],
        )

    def _is_valid(self, point: Array, elimination: Elimination) -> bool:
        _, _, own, sources = self._run(point)
        givens = elimination.tape.run(sources, 1)
        return bool(np.isfinite(own).all() and np.isfinite(givens).all())
