"""Plans a linear model with Student-t noise that has too many unknowns for quadrature."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import Part, all_shapes, plan_part
from conjmc.errors import Refused
from conjmc.graph.density.coordinates import Coordinates, can_remain
from conjmc.graph.dependence import free_ancestors, has_product
from conjmc.graph.evaluate.program import Program
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.scale_mixture import given_spreads
from conjmc.numerics.arrays import Array, Shape

_INSIDE, _OUTSIDE = 0.03, 1e4  # the noise of rows in a subset and of the rest, in that of the data


@dataclass(frozen=True)
class MixturePart:
    """Given each observation's standard deviation, the model is linear with normal noise.

    Attributes
    ----------
    given
        That model. Its coordinates are the `scales` of its remainder, then the deviations.
    noise
        The prior of the variables that the noise's scale and degrees of freedom depend on.
    """

    graph: ModelGraph
    given: Part
    scales: int
    noise: Marginal
    values: Sequence[Array]
    _find_means: Program
    _find_noise: Program

    def inputs(self, draws: Mapping[str, Array]) -> list[Array]:
        """The draws of the variables that the mean may depend on, in order."""
        return [draws[variable.name] for variable in self.given.graph.free if variable.node]

    def residuals(self, draws: Mapping[str, Array]) -> Array:
        """(S, observations)."""
        inputs = self.inputs(draws)
        pairs = zip(self.values, self._find_means(inputs, len(inputs[0])), strict=True)
        return np.hstack([(y - mu).reshape(len(mu), -1) for y, mu in pairs])

    def noise_parameters(self, values: Mapping[str, Array], count: int) -> list[Array]:
        """nu and sigma, each (S, observations), or (S, 1) if all observations share it."""
        results = self._find_noise(list(values.values()), count)
        return [self._by_observation(results[start::2], count) for start in (0, 1)]

    def _by_observation(self, parts: Sequence[Array], count: int) -> Array:
        if len(parts) == 1 and parts[0].size == count:
            return parts[0].reshape(count, 1)
        pairs = zip(parts, self.values, strict=True)
        return np.hstack(
            [np.broadcast_to(x, (count, *y.shape)).reshape(count, -1) for x, y in pairs]
        )


def plan_heavy_tails(
    graph: ModelGraph, known_shapes: Mapping[str, Shape]
) -> Part | MixturePart | None:
    """None unless the part is such a model.

    A plain regression has a nearly normal posterior, so it is cheapest to integrate the Gamma
    weights out and propose all its variables at once. A hierarchy has funnels, and keeps them.
    """
    heavy = [v for v in graph.variables.values() if v.observed and v.kind == "StudentT"]
    if not heavy or any(v.obstacle or v.value is not graph.observations[v.symbol] for v in heavy):
        return None
    mixed, spreads = given_spreads(graph, heavy)
    of_noise = free_ancestors(
        graph, [v.parameters[name] for v in heavy for name in ("nu", "sigma")]
    )
    others = [v.parents for v in mixed.variables.values()] + [
        p.parents for p in graph.potentials.values()
    ]
    noise = [variable for variable in graph.free if variable.name in of_noise]
    shared = of_noise & frozenset[str]().union(*others)
    if shared or any(v.discrete or not can_remain(v) for v in noise):
        return None
    try:
        shapes = all_shapes(graph, known_shapes)
        rest = mixed.restricted({*mixed.variables, *mixed.potentials} - of_noise)
        given = plan_part(rest, shapes, given=frozenset(spreads))
        if not given.integrated or given.cases[0].values:
            return None
        scaled = has_product(graph, [variable.parameters["mu"] for variable in heavy], graph.free)
        is_plain = not scaled and not any(variable.parents for variable in graph.free)
        if is_plain and sum(map(math.prod, shapes.values())) <= limits.MAX_STUDENT_T_REGRESSION:
            direct = plan_part(graph, shapes, most_alone=limits.MAX_STUDENT_T_REGRESSION)
            values = [graph.observed_value(variable) for variable in heavy]
            return dataclasses.replace(direct, guess=functools.partial(_subset_fits, given, values))
        return _mixture(graph, given, heavy, noise, shapes)
    except (Refused, NotImplementedError):
        return None


def rough_spreads(values: Sequence[Array]) -> Array:
    return np.concatenate([np.full(y.size, y.std() or 1.0) for y in values])


def _subset_fits(
    given: Part, values: Sequence[Array], rng: np.random.Generator, count: int
) -> dict[str, Array]:
    """Normal fits to random subsets of the rows, as small ones are often free of outliers."""
    marginal, rows = given.cases[0].marginal, sum(y.size for y in values)
    unknowns = sum(math.prod(form.shape) for form in marginal.conjugate.forms.values())
    sizes = (unknowns + 1) * 2 ** rng.uniform(0, 2, (count, 1))
    spread = np.concatenate(
        [np.full(y.size, np.ptp(np.quantile(y, [0.3, 0.7])) or 1) for y in values]
    )
    others = np.tile(marginal.coordinates.any_point[:, : given.dimension - rows], (count, 1))
    fits = []
    for span in marginal.chunks(count, rows):
        inside = rng.random((span.stop - span.start, rows)) < sizes[span] / rows
        spreads = spread * np.where(inside, _INSIDE, _OUTSIDE)
        fits.append(marginal.draw(np.hstack([others[span], spreads]), rng)[0])
    return {name: np.concatenate([fit[name] for fit in fits]) for name in given.integrated}


def _mixture(
    graph: ModelGraph,
    given: Part,
    heavy: Sequence[Variable],
    noise: Sequence[Variable],
    shapes: Mapping[str, Shape],
) -> MixturePart | None:
    values = [graph.observed_value(variable) for variable in heavy]
    scales = given.dimension - sum(y.size for y in values)
    prior = graph.restricted({variable.name for variable in noise})
    coordinates = Coordinates(prior, list(prior.variables), all_shapes(prior, shapes))
    if max(scales, coordinates.dimension) > limits.MAX_STUDENT_T_SCALES:
        return None
    marginal = Marginal(
        prior, coordinates, Elimination(prior, set(), coordinates.values(coordinates.any_point))
    )

    def program(inputs: Sequence[Variable], *parameters: str) -> Program:
        trial = {variable.symbol: np.ones((1, *shapes[variable.name])) for variable in inputs}
        outputs = [variable.parameters[name] for variable in heavy for name in parameters]
        return Program(trial, outputs, graph.data, graph.observations)

    means = program([variable for variable in given.graph.free if variable.node], "mu")
    return MixturePart(graph, given, scales, marginal, values, means, program(noise, "nu", "sigma"))
