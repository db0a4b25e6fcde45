"""Writes a posterior as the prior of another model.

The families come first. Each Gaussian variable follows, given them and the Gaussian variables
before it. Where no PyMC distribution fits a variable, it gets a helper of white noise.
What quadrature solved has no family, so is carried over as its prior and likelihood.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from conjmc import limits
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.groups import FixedGroup
from conjmc.errors import NotConjugateError, quoted
from conjmc.families.base import Family
from conjmc.families.gamma import Gamma
from conjmc.families.wishart import Wishart
from conjmc.gaussian.cholesky import TooLarge
from conjmc.graph.model import ModelGraph
from conjmc.graph.ops.wishart import BatchedWishartRV
from conjmc.graph.walk import Symbol
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse, flat_indices
from conjmc.plan import Plan
from conjmc.results.as_prior import carrying, distribution
from conjmc.results.as_prior.rebuilding import Rebuilder
from conjmc.results.conditionals import Conditional, chain, components
from conjmc.results.tree import Labels
from conjmc.updating.absorbed import AbsorbedData

HELPER = "_as_prior"
_MOST_INFLATION = 1e9
_SHORT = 200  # a covariance matrix this wide may be mostly zeros


@dataclass(frozen=True)
class _Step:
    """Variables that own the same rows of a block: a single one, unless they share vectors.

    If `direct`, the variable is those rows as they stand.
    """

    names: Sequence[str]
    conditional: Conditional
    direct: bool


def write_prior(plan: Plan, labels: Labels, absorbed: Callable[[], AbsorbedData]) -> dict[str, Any]:
    """Add the free variables to the model in context, and return them by name."""
    graph, closed_form = plan.graph, plan.closed_form
    new = Rebuilder(pm.modelcontext(None), graph, labels)
    carried = carrying.carry(plan, absorbed)
    needed = set(carried.point if carried else ())
    dropped = _dropped(plan) - needed
    new.renamed = {name: _helper(graph, name) for name in needed if _holds_gaps(graph, name)}
    chains = [(group, _steps(group, dropped)) for group in closed_form.groups]
    free = [v.name for v in graph.free if v.name not in dropped]
    # An earlier `as_prior` made these, and they stand for free variables.
    named = graph.variables.keys() | graph.deterministics.keys()
    computed = [name for name in graph.deterministics if name + HELPER in named]
    point = graph.evaluator(plan.any_point)([graph.deterministics[name] for name in computed])
    values = plan.any_point | dict(zip(computed, point, strict=True))
    new.add_dims({name: np.shape(values[name]) for name in free + computed})

    for name, family in closed_form.families.items():
        new.random(name, _family(family))
    for group, steps in chains:
        _add_group(new, closed_form, group, steps)
    if carried:
        distribution.add_variables(new, carried)
    for name in (name for name in free if name not in new.created):
        new.random(name, new.copied(graph.variables[name].symbol))
    for name in (name for name in computed if name not in new.created):
        new.deterministic(name, new.copied(graph.deterministics[name]))
    shown = (name for name in free + computed if not new.renamed.get(name, name).endswith(HELPER))
    return {name: new.created[name] for name in shown}


def _dropped(plan: Plan) -> set[str]:
    """What is integrated out: the old data's gaps, and the helpers of free variables."""
    graph = plan.graph
    helpers = {name + HELPER for name in graph.variables}
    dropped = {v.name for v in graph.free if v.name in helpers or _holds_gaps(graph, v.name)}
    for variable in reversed(plan.forward):
        if variable.name not in dropped:
            dropped -= variable.parents
    return dropped


def _holds_gaps(graph: ModelGraph, name: str) -> bool:
    return name.endswith("_unobserved") and name.removesuffix("_unobserved") in graph.deterministics


def _helper(graph: ModelGraph, name: str) -> str:
    """Another name, as the new data may have gaps of its own."""
    names = (f"{name}_{count}{HELPER}" for count in itertools.count(1))
    return next(helper for helper in names if helper not in graph.variables)


def _family(family: Family) -> Symbol:
    if isinstance(family, Wishart):
        nu, root = np.unique(family.nu), _constant(np.linalg.cholesky(family.scale()))
        if len(nu) == 1:
            return pm.Wishart.dist(_constant(nu[0]), scale_chol=root)
        return BatchedWishartRV.rv_op(_constant(family.nu), root)
    parameters = family.parameters()
    kind = getattr(pm, parameters.pop("family"))
    return kind.dist(**{key: _constant(values) for key, values in parameters.items()})


def _steps(group: FixedGroup, dropped: set[str]) -> list[_Step]:
    block, width = group.block, group.block.columns.shape[1]
    direct, sharing = {}, {}
    for name, form in group.forms.items():
        matrix = group.local(form.matrix)
        places, aligned = matrix.indices, not block.wishart or form.shape[-1:] == (width,)
        # Two levels that sum to zero have one entry each too, but are one unknown and its negative.
        if aligned and len(places) == form.size > 0 and np.all(matrix.data == 1):
            rows = places[::width] // width
            if np.array_equal(places, (rows[:, None] * width + np.arange(width)).ravel()):
                direct[name] = rows
                continue
        if len(places):
            sharing[name] = np.unique(places // width)
    alone = direct if block.wishart else direct | sharing
    sets: dict[tuple[str, ...], Array] = {(name,): rows for name, rows in alone.items()}
    if block.wishart and sharing:
        sets[tuple(sharing)] = np.unique(np.concatenate(list(sharing.values())))
    order = sorted(sets, key=lambda names: (dropped.issuperset(names), len(sets[names])))
    try:
        conditionals = chain(block, [sets[names] for names in order])
    except TooLarge:
        raise NotConjugateError(
            f"more than {limits.MAX_DENSE:,} elements of {quoted(group.forms)} all depend on "
            "each other, which is too many for `as_prior`. Use `update`."
        ) from None
    return [
        _Step(kept, x, direct=names[0] in direct and x.inflation < _MOST_INFLATION)
        for names, x in zip(order, conditionals, strict=True)
        if (kept := [name for name in names if name not in dropped])
    ]


def _add_group(
    new: Rebuilder, closed_form: ClosedForm, group: FixedGroup, steps: Sequence[_Step]
) -> None:
    block, deviations = group.block, list[Symbol]()
    core = block.columns.shape[1:] if block.wishart else ()
    for step in steps:
        conditional, (name, *others) = step.conditional, step.names
        rows = conditional.rows
        mean = block.mean[rows].reshape(-1, *core)
        shift = [_times(conditional.slope, pt.concatenate(deviations))] if deviations else []
        noise = _Noise(new.tensors, closed_form, block.slot[rows], core)
        if step.direct:
            centre = sum(shift, _constant(mean))
            variable = _add_direct(new, name, group.forms[name].shape, centre, conditional, noise)
            deviations.append(variable.reshape(mean.shape) - mean)
            continue
        helper = new.random(name + HELPER, noise.white())
        deviations.append(sum(shift, _times(conditional.root, helper)))
        for other in others:  # it marks them, for the next `as_prior`
            new.deterministic(other + HELPER, helper)
        places = flat_indices(block.columns.shape)[rows].ravel()
        for name in step.names:
            form = group.forms[name]
            elements = _times(group.local(form.matrix)[:, places], (mean + deviations[-1]).ravel())
            new.deterministic(name, elements.reshape(form.shape))


def _add_direct(
    new: Rebuilder, name: str, shape: Shape, mean: Symbol, conditional: Conditional, noise: "_Noise"
) -> Symbol:
    covariance = conditional.covariance
    largest = int(np.bincount(components(conditional.precision)).max())
    if largest == 1:
        return new.random(name, noise.independent(mean, covariance.diagonal(), shape))
    width, entries = shape[-1], covariance.tocoo()
    within = np.array_equal(entries.row // width, entries.col // width)
    if within and not noise.core and width <= max(_SHORT, 4 * largest):
        matrices = np.zeros((covariance.shape[0], width))
        matrices[entries.row, entries.col % width] = entries.data
        return new.random(name, noise.correlated(mean, matrices.reshape(*shape, width)))
    variances, loadings = conditional.split()
    mean = mean + _times(loadings, new.random(name + HELPER, noise.white()))
    return new.random(name, noise.independent(mean, variances, shape))


@dataclass(frozen=True)
class _Noise:
    """Distributions for rows of the shape `core`, whose precisions are multiples of `slot`'s."""

    tensors: Mapping[str, Symbol]
    closed_form: ClosedForm
    slot: Array
    core: Shape

    def white(self) -> Symbol:
        shape = (len(self.slot), *self.core)
        return self.independent(_constant(np.zeros(shape)), np.ones(len(self.slot)), shape)

    def independent(self, mean: Symbol, variances: Array, shape: Shape) -> Symbol:
        batch = shape[: len(shape) - len(self.core)]
        variances, mean = variances.reshape(batch), mean.reshape(shape)
        if self.core:
            # Not `tau`: PyMC's density for a batch of precision matrices is wrong.
            root = pt.linalg.cholesky(pt.linalg.inv(self._precision(batch)))
            chol = root * _constant(np.sqrt(variances)[..., None, None])
            return pm.MvNormal.dist(mean, chol=chol, shape=shape)
        return pm.Normal.dist(mean, self._scaled(np.sqrt(variances), shape), shape=shape)

    def correlated(self, mean: Symbol, covariances: Array) -> Symbol:
        shape = covariances.shape[:-1]
        chol = self._scaled(np.linalg.cholesky(covariances), (*shape, 1))
        return pm.MvNormal.dist(mean.reshape(shape), chol=chol, shape=shape)

    def _scaled(self, scale: Array, shape: Shape) -> Symbol:
        unit = _constant(scale)
        return unit / pt.sqrt(self._precision(shape)) if self.slot.any() else unit

    def _precision(self, shape: Shape) -> Symbol:
        slots, size = self.closed_form.slots, math.prod(self.core) ** 2
        # Slot 0 is the number 1.
        parts = [] if self.slot.all() else [_constant(np.ones(1))]
        index, count = np.zeros(len(self.slot), dtype=int), len(parts)
        for name in slots.owners(self.slot):
            family, span = self.closed_form.families[name], slots.span(name)
            value = self.tensors[name]
            value = family.rate(value) if isinstance(family, Gamma) else value
            mask = (self.slot >= span.start) & (self.slot < span.stop)
            if mask.all() and value.ndim == 2 * len(self.core):
                return value
            length = (span.stop - span.start) // size
            parts.append(value.reshape((length, *self.core, *self.core)))
            index[mask] = count + (self.slot[mask] - span.start) // size
            count += length
        return pt.concatenate(parts)[index.reshape(shape)]


def _times(matrix: Sparse, rows: Symbol) -> Symbol:
    """`matrix @ rows`. Sparse rows are gathered, which every backend of PyTensor can do."""
    most = max(np.diff(matrix.indptr).max(), 1)
    if 2 * most >= matrix.shape[1]:
        return pt.dot(_constant(matrix.toarray()), rows)
    row = sparse.entry_rows(matrix)
    place = row, np.arange(matrix.nnz) - matrix.indptr[row]
    weights, index = (np.zeros((matrix.shape[0], most), dtype) for dtype in (float, int))
    weights[place], index[place] = matrix.data, matrix.indices
    return (_constant(weights.reshape(index.shape + (1,) * (rows.ndim - 1))) * rows[index]).sum(1)


def _constant(values: Array) -> Symbol:
    """PyTensor would narrow a Python float to float32, and PyMC cut a Wishart's `nu` to a whole."""
    return pt.constant(np.array(values, dtype=float), dtype="float64")
