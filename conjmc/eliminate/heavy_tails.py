"""Rough fits of a small regression with heavy-tailed noise, to search for its modes from."""

import contextlib
import functools
import math
from collections.abc import Mapping

import numpy as np

from conjmc import limits
from conjmc.eliminate.causes import is_gaussian
from conjmc.eliminate.remainder import Guess, all_shapes
from conjmc.errors import FAILURES
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.program import Program
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array, Shape


def subset_fits(graph: ModelGraph, shapes: Mapping[str, Shape]) -> Guess | None:
    """A maker of fits, if it is a small regression with Student-t noise.

    They are only starts, so a probe is enough to show that the mean is linear.
    """
    heavy = [v for v in graph.variables.values() if v.observed and v.kind == "StudentT"]
    if not heavy or any(v.obstacle for v in heavy) or any(v.parents for v in graph.free):
        return None
    means, shapes = [v.parameters["mu"] for v in heavy], all_shapes(graph, shapes)
    used = [graph.variables[name] for name in sorted(free_ancestors(graph, means))]
    own = {variable.name: shapes[variable.name] for variable in used}
    size = sum(map(math.prod, own.values()))
    if not 0 < size <= limits.MAX_STUDENT_T_REGRESSION or not all(map(is_gaussian, used)):
        return None
    values, probe = [graph.observed_value(variable) for variable in heavy], np.cos(np.arange(size))
    points = np.vstack([np.zeros(size), np.eye(size), 3 * probe])
    inputs = dict(zip((v.symbol for v in used), _split(points, own).values(), strict=True))
    with contextlib.suppress(NotImplementedError, *FAILURES):
        program = Program(inputs, means, graph.data, graph.observations)
        pairs = zip(values, program(list(inputs.values()), len(points)), strict=True)
        residuals = np.hstack([(y - mu).reshape(len(points), -1) for y, mu in pairs])
        changes = residuals[0] - residuals[1:]
        error = np.abs(3 * probe @ changes[:-1] - changes[-1])
        if error.size and error.max() <= 1e-4 * np.abs(changes).max():
            return functools.partial(_fits, changes[:-1].T, residuals[0], own)
    return None


def _fits(
    design: Array, y: Array, shapes: Mapping[str, Shape], rng: np.random.Generator, count: int
) -> dict[str, Array]:
    """Least squares on random subsets of the rows, as small ones are often free of outliers."""
    size, units = design.shape[1], np.abs(design).max(0) + 1e-100
    rows = rng.integers(len(y), size=(count, 4 * (size + 1), 1))
    is_used = np.arange(rows.shape[1]) < (size + 1) * 2 ** rng.uniform(0, 2, (count, 1))
    subsets = design[rows[..., 0]] / units * is_used[..., None]
    return _split((np.linalg.pinv(subsets) @ y[rows])[..., 0] / units, shapes)


def _split(points: Array, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    parts = np.split(points, np.cumsum([math.prod(x) for x in shapes.values()])[:-1], axis=1)
    return {k: x.reshape(len(x), *shapes[k]) for k, x in zip(shapes, parts, strict=True)}
