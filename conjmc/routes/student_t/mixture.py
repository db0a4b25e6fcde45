"""Reads a model with Student-t noise as a scale mixture of normals."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.heavy_tails import given_weights, noise_variables, student_t_outcomes
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import Marginalised, all_shapes
from conjmc.errors import Kind, Refused, quoted
from conjmc.graph.density.coordinates import Coordinates
from conjmc.graph.evaluate.program import Program
from conjmc.graph.model import ModelGraph, Variable
from conjmc.numerics.arrays import Array, Shape


@dataclass(frozen=True)
class ScaleMixture:
    """Given each observation's standard deviation, the model is linear with normal noise.

    Attributes
    ----------
    given
        That model. Its coordinates are the `scales` of its remainder, then the deviations.
    noise
        The prior of the variables that the noise's scale and degrees of freedom depend on.
    """

    graph: ModelGraph
    given: Marginalised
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


def rough_sds(values: Sequence[Array]) -> Array:
    return np.concatenate([np.full(y.size, y.std() or 1.0) for y in values])


def read_mixture(graph: ModelGraph, known_shapes: Mapping[str, Shape]) -> ScaleMixture | None:
    """None unless the component is such a model."""
    try:
        given = given_weights(graph, known_shapes)
    except (Refused, NotImplementedError):
        return None
    with contextlib.suppress(NotImplementedError):
        return _mixture(graph, given, all_shapes(graph, known_shapes)) if given else None
    return None


def _mixture(graph: ModelGraph, given: Marginalised, shapes: Mapping[str, Shape]) -> ScaleMixture:
    heavy, noise = student_t_outcomes(graph), noise_variables(graph)
    values = [graph.observed_value(variable) for variable in heavy]
    scales = given.dimension - sum(y.size for y in values)
    prior = graph.restricted({variable.name for variable in noise})
    coordinates = Coordinates(prior, list(prior.variables), all_shapes(prior, shapes))
    if (count := max(scales, coordinates.dimension)) > limits.MAX_STUDENT_T_SCALES:
        names = graph.variables.keys() & (given.remainder if count == scales else prior.variables)
        raise Refused(
            names,
            f"Under Student-t noise, {count} unknowns of {quoted(names)} have no closed form, and "
            f"the limit is {limits.MAX_STUDENT_T_SCALES}",
            kind=Kind.TOO_MANY_UNKNOWNS,
        )
    elimination = Elimination(prior, set(), coordinates.values(coordinates.any_point))
    marginal = Marginal(prior, coordinates, elimination)

    def program(inputs: Sequence[Variable], *parameters: str) -> Program:
        trial = {variable.symbol: np.ones((1, *shapes[variable.name])) for variable in inputs}
        outputs = [variable.parameters[name] for variable in heavy for name in parameters]
        return Program(trial, outputs, graph.data, graph.observations)

    means = program([variable for variable in given.graph.free if variable.node], "mu")
    nu_and_sigma = program(noise, "nu", "sigma")
    return ScaleMixture(graph, given, scales, marginal, values, means, nu_and_sigma)
