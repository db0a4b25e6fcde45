"""Proofs that a posterior is improper, for models that would otherwise be left to `pm.sample`.

Each is sufficient, and none is necessary: what is not shown improper is sampled.
"""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence, Set

import numpy as np
import scipy
from pytensor.scalar import Sigmoid

from conjmc import sparse
from conjmc.arrays import Array, Shape, Sparse, flatten
from conjmc.errors import ImproperError, quoted
from conjmc.forms.affine import Affine
from conjmc.forms.base import Opaque, Unsupported
from conjmc.graph.distributions import is_builtin
from conjmc.graph.evaluate import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.products import free_ancestors
from conjmc.graph.rules import FormReader
from conjmc.graph.walk import Symbol
from conjmc.planning.remainder import all_shapes

_ROUNDING = 32 * np.finfo(float).eps
_MOST_ENTRIES, _MOST_COLUMNS, _MOST_FOR_SEPARATION = 2_000_000, 500, 200_000
_EVERYWHERE = ("Flat", "Normal", "MvNormal", "StudentT", "Cauchy", "Laplace", "Logistic")
_POSITIVE_AT_ZERO = ("HalfFlat", "HalfNormal", "HalfCauchy", "HalfStudentT", "Exponential")


def check_algebraically(graph: ModelGraph, known_shapes: Mapping[str, Shape]) -> None:
    """Raise `ImproperError` if that can be shown of these variables and Potentials."""
    variables = graph.variables.values()
    if (
        graph.unreadable
        or graph.input_size > _MOST_ENTRIES
        or any(v.obstacle or v.node is None or not is_builtin(v.node.op) for v in variables)
    ):
        return
    flat = [variable for variable in graph.free if variable.kind == "Flat"]
    observed = [variable for variable in variables if variable.observed]
    one_normal = [v.kind for v in observed] == ["Normal"] and not graph.potentials
    if flat or one_normal:
        with contextlib.suppress(Unsupported, NotImplementedError), np.errstate(all="ignore"):
            linear = _Linear(graph, all_shapes(graph, known_shapes))
            if one_normal:
                _check_exact_fit(linear, observed[0])
            if flat:
                _check_flat(linear, flat)


class _Linear:
    """Reads expressions as affine maps of all the continuous variables, end to end."""

    def __init__(self, graph: ModelGraph, shapes: Mapping[str, Shape]) -> None:
        self.graph, self.shapes = graph, shapes
        ends = np.cumsum([0, *(math.prod(shapes[v.name]) for v in graph.free)])
        spans = zip(graph.free, itertools.pairwise(ends), strict=True)
        self.columns, self._width = {v.name: np.arange(*span) for v, span in spans}, int(ends[-1])
        eye, leaves = sparse.diagonal(np.ones(self._width)), dict(graph.data)
        for variable in graph.free:
            names, shape = frozenset([variable.name]), shapes[variable.name]
            leaves[variable.symbol] = (
                Opaque(names, None, shape)
                if variable.discrete
                else Affine.of_rows(names, np.zeros(()), eye[self.columns[variable.name]], shape)
            )
        self._read = FormReader(leaves, graph.observations, lambda: np.empty((2, 0)))

    def form(self, symbol: Symbol) -> Affine | None:
        try:
            [form] = self._read([symbol])
        except (ValueError, IndexError):  # that is for PyMC to report
            raise Unsupported from None
        if isinstance(form, np.ndarray):
            return Affine.constant(form)
        return form if isinstance(form, Affine) else None

    def rows(self, form: Affine, shape: Shape) -> Sparse:
        return sparse.widen(form.matrix, self._width)[flatten(form.pick, shape)]

    def children(self, names: Set[str]) -> list[Variable]:
        return [v for v in self.graph.variables.values() if v.parents & names]


def _check_flat(linear: _Linear, flat: Sequence[Variable]) -> None:
    """There is no finite mass along a line of Flat variables on which the density never falls."""
    graph, names = linear.graph, {variable.name for variable in flat}
    children, columns = (
        linear.children(names),
        np.concatenate([linear.columns[v.name] for v in flat]),
    )
    potentials = [p.symbol for p in graph.potentials.values() if p.parents & names]
    pending, seen = [*potentials, *(s for v in children for s in v.inputs)], set()
    uses = []  # the outermost affine expressions, through which alone the density sees them
    while pending:
        symbol = pending.pop()
        if symbol in seen or names.isdisjoint(free_ancestors(graph, [symbol])):
            continue
        seen.add(symbol)
        if (form := linear.form(symbol)) is None:
            pending += symbol.owner.inputs
        else:
            uses.append(linear.rows(form, form.shape)[:, columns])
    if not uses or not columns.size:
        return

    direction, why = _unseen(_dense(sparse.stack(uses))), "does not tell some values apart"
    if direction is None and not potentials and [v.kind for v in children] == ["Bernoulli"]:
        direction, why = _separating(linear, children[0], columns), "is separated"
    if direction is not None:
        moved = columns[np.abs(direction) > 1e-8 * np.abs(direction).max()]
        blamed = quoted(name for name in names if np.isin(linear.columns[name], moved).any())
        raise ImproperError(
            f"the posterior of {blamed} is improper: the prior is Flat, and the data {why}"
        )


def _unseen(design: Array) -> Array | None:
    """A direction that the design maps to zero."""
    rank, axes = _rank(design)
    return axes[-1] if rank < design.shape[1] else None


def _separating(linear: _Linear, outcome: Variable, columns: Array) -> Array | None:
    """A direction that makes no outcome less likely."""
    node = outcome.parameters["p"].owner
    is_logit = outcome.observed and node and isinstance(core_op(node.op), Sigmoid)
    if not is_logit or (logit := linear.form(node.inputs[0])) is None:
        return None
    signs = 2.0 * linear.graph.observed_value(outcome) - 1
    shape = np.broadcast_shapes(signs.shape, logit.shape)
    design = _dense(linear.rows(logit, shape)[:, columns]) * flatten(signs, shape)[:, None]
    if design.size > _MOST_FOR_SEPARATION:
        return None
    design = _balanced(design)
    found = scipy.optimize.linprog(-design.sum(0), -design, np.zeros(len(design)), bounds=(-1, 1))
    if not found.success:
        return None
    gains = design @ found.x
    return found.x if gains.max() > 1e-3 and gains.min() > -1000 * _ROUNDING else None


def _check_exact_fit(linear: _Linear, outcome: Variable) -> None:
    """If a mean of rank r fits n values exactly, the likelihood of their scale grows as s^(r - n).

    That has no finite integral at 0 under a prior like s^(a - 1), unless a is above n - r.
    """
    graph, y = linear.graph, linear.graph.observed_value(outcome)
    mean, spread = (linear.form(outcome.parameters[name]) for name in ("mu", "sigma"))
    if mean is None or spread is None or len(spread.names) != 1 or np.any(spread.offset):
        return
    used, [name] = mean.names | spread.names, spread.names
    if name in mean.names or any(v is not outcome for v in linear.children(used)):
        return
    power = _power_at_zero(linear, graph.variables[name])
    bounds = [_bounds(linear, graph.variables[other]) for other in sorted(mean.names)]
    shape = np.broadcast_shapes(y.shape, mean.shape, spread.shape)
    scales = linear.rows(spread, shape)[:, linear.columns[name]]
    if (
        np.any(np.diff(scales.indptr) != 1)
        or np.any(scales.data <= 0)
        or len(power) > _MOST_COLUMNS
    ):
        return
    columns = np.concatenate([np.empty(0, int), *(linear.columns[x] for x in sorted(mean.names))])
    lower, upper = np.hstack([np.empty((2, 0)), *bounds])
    design, targets = linear.rows(mean, shape)[:, columns], flatten(y - mean.offset, shape)

    for element in np.unique(scales.indices):
        rows = np.flatnonzero(scales.indices == element)
        reached = np.unique(design[rows].indices)
        own = _dense(design[rows][:, reached])
        if (fit := _exact_fit(own, targets[rows])) is None:
            continue
        inside = np.all((lower[reached] < fit) & (fit < upper[reached]))
        if inside and len(rows) - _rank(own)[0] >= power[element]:
            raise ImproperError(
                f"the posterior of `{name}` is improper: the mean can fit {len(rows)} values of "
                f"`{outcome.name}` exactly, and the prior of `{name}` does not keep it from 0"
            )


def _exact_fit(design: Array, targets: Array) -> Array | None:
    units = _largest(design, axis=0)[0]
    inverse = np.linalg.pinv(design / units) / units[:, None]
    fit = inverse @ targets
    fit += inverse @ (targets - design @ fit)
    sizes = np.abs(design) @ np.abs(fit) + np.abs(targets) + _ROUNDING * np.abs(targets).max()
    return np.asarray(fit) if np.all(np.abs(targets - design @ fit) <= _ROUNDING * sizes) else None


def _power_at_zero(linear: _Linear, scale: Variable) -> Array:
    """For each element, the a of a prior that is like s^(a - 1) near 0."""
    if scale.label in _POSITIVE_AT_ZERO or (
        scale.label == "Uniform" and not _bounds(linear, scale)[0].any()
    ):
        return np.ones(len(linear.columns[scale.name]))
    if scale.kind == "Gamma":
        return np.asarray(_constants(linear, scale)[0])
    raise Unsupported


def _bounds(linear: _Linear, variable: Variable) -> Array:
    """Between these, its prior density is above zero."""
    if variable.label in _EVERYWHERE:
        return np.outer([-np.inf, np.inf], np.ones(len(linear.columns[variable.name])))
    if variable.label == "Uniform":
        return _constants(linear, variable)
    raise Unsupported


def _constants(linear: _Linear, variable: Variable) -> Array:
    if variable.parents or variable.node is None:
        raise Unsupported
    values = linear.graph.evaluator()(variable.node.op.dist_params(variable.node))
    return np.array([flatten(x, linear.shapes[variable.name]) for x in values])


def _dense(matrix: Sparse) -> Array:
    if math.prod(matrix.shape) > _MOST_ENTRIES or matrix.shape[1] > _MOST_COLUMNS:
        raise Unsupported
    if not np.isfinite(matrix.data).all():
        raise Unsupported
    return np.asarray(matrix.toarray())


def _largest(design: Array, axis: int) -> Array:
    largest = np.abs(design).max(axis, initial=0, keepdims=True)
    return np.where(largest > 0, largest, 1)


def _balanced(design: Array) -> Array:
    """In units that make the largest entry of each column and row about 1."""
    design = design / _largest(design, axis=0)
    return np.asarray(design / _largest(design, axis=1))


def _rank(design: Array) -> tuple[int, Array]:
    """Also the right singular vectors of the balanced design."""
    _, values, axes = np.linalg.svd(np.linalg.qr(_balanced(design), mode="r"))
    return int(np.sum(values > _ROUNDING * values.max(initial=0))), axes
