"""Linear models with Student-t noise, which are normal given a weight for each observation."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import Guess, Marginalised, all_shapes, marginalise
from conjmc.errors import Refused
from conjmc.graph.density.coordinates import can_remain
from conjmc.graph.dependence import free_ancestors, has_product
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.scale_mixture import given_scales
from conjmc.numerics.arrays import Array, Shape

_INSIDE, _OUTSIDE = 0.03, 1e4  # the noise of rows in a subset and of the rest, in that of the data


def student_t_outcomes(graph: ModelGraph) -> list[Variable]:
    return [v for v in graph.variables.values() if v.observed and v.kind == "StudentT"]


def noise_variables(graph: ModelGraph) -> list[Variable]:
    """Those that the noise's scale and degrees of freedom depend on."""
    symbols = [v.parameters[name] for v in student_t_outcomes(graph) for name in ("nu", "sigma")]
    names = free_ancestors(graph, symbols)
    return [variable for variable in graph.free if variable.name in names]


def given_weights(graph: ModelGraph, shapes: Mapping[str, Shape]) -> Marginalised | None:
    """The model given each observation's standard deviation, if that leaves it conjugate.

    None also for a small, plain regression, whose variables can all be proposed at once.
    """
    return None if _is_small_regression(graph, shapes) else _given_weights(graph, shapes)


def _given_weights(graph: ModelGraph, shapes: Mapping[str, Shape]) -> Marginalised | None:
    heavy = student_t_outcomes(graph)
    if not heavy or any(v.obstacle or v.value is not graph.observations[v.symbol] for v in heavy):
        return None
    (mixed, sds), noise = given_scales(graph, heavy), noise_variables(graph)
    of_noise = {variable.name for variable in noise}
    is_shared = any(of_noise & x.parents for x in mixed.variables.values()) or any(
        of_noise & x.parents for x in graph.potentials.values()
    )
    if is_shared or any(v.discrete or not can_remain(v) for v in noise):
        return None
    rest = mixed.restricted({*mixed.variables, *mixed.potentials} - of_noise)
    given = marginalise(rest, all_shapes(graph, shapes), given=frozenset(sds))
    return given if given.integrated and not given.cases[0].values else None


def subset_fits(graph: ModelGraph, shapes: Mapping[str, Shape]) -> Guess | None:
    """Rough fits to search for modes from, if it is a small regression with Student-t noise."""
    with contextlib.suppress(Refused, NotImplementedError):
        if _is_small_regression(graph, shapes) and (given := _given_weights(graph, shapes)):
            values = [graph.observed_value(variable) for variable in student_t_outcomes(graph)]
            return functools.partial(_subset_fits, given, values)
    return None


def _is_small_regression(graph: ModelGraph, shapes: Mapping[str, Shape]) -> bool:
    heavy = student_t_outcomes(graph)
    if not heavy or any(v.obstacle for v in heavy) or any(v.parents for v in graph.free):
        return False
    size = sum(map(math.prod, all_shapes(graph, shapes).values()))
    means = [variable.parameters["mu"] for variable in heavy]
    return size <= limits.MAX_STUDENT_T_REGRESSION and not has_product(graph, means, graph.free)


def _subset_fits(
    given: Marginalised, values: Sequence[Array], rng: np.random.Generator, count: int
) -> dict[str, Array]:
    """Normal fits to random subsets of the rows, as small ones are often free of outliers."""
    marginal, rows = given.cases[0].marginal, sum(y.size for y in values)
    unknowns = sum(math.prod(form.shape) for form in marginal.conjugate.forms.values())
    sizes = (unknowns + 1) * 2 ** rng.uniform(0, 2, (count, 1))
    widths = [np.ptp(np.quantile(y, [0.3, 0.7])) or 1 for y in values]
    scale = np.repeat(widths, [y.size for y in values])
    others = np.tile(marginal.coordinates.any_point[:, : given.dimension - rows], (count, 1))
    fits = []
    for span in marginal.chunks(count, rows):
        inside = rng.random((span.stop - span.start, rows)) < sizes[span] / rows
        sds = scale * np.where(inside, _INSIDE, _OUTSIDE)
        fits.append(marginal.draw(np.hstack([others[span], sds]), rng)[0])
    return {name: np.concatenate([fit[name] for fit in fits]) for name in given.integrated}
