"""Moves absorbed data to a model that has more labels.

Nothing is taken on trust. The old model's check point is set among other values for the new
elements. There the priors and likelihoods of the old elements must be what they were, and the
renumbered statistics must give the log density that PyMC gave for the old rows.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from conjmc.errors import FAILURES
from conjmc.graph.density.logp import own_logp
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.rows.inputs import is_held_as_it_is, parameters_of
from conjmc.numerics.arrays import Array
from conjmc.routes.component import Point
from conjmc.updating import row_moves, signature
from conjmc.updating.absorbed import AbsorbedData
from conjmc.updating.label_map import LabelMap, Places, PlacesByName, holds, refusal
from conjmc.updating.renumbering import Renumbering
from conjmc.updating.row_moves import Pair, RowMove
from conjmc.updating.statistics import Rows
from conjmc.updating.template import Template
from conjmc.updating.updatable import UpdatableModel


def extended(absorbed: AbsorbedData, new: UpdatableModel) -> tuple[AbsorbedData, list[str]]:
    """The data under `new`, and the observed variables whose rows in `new` it may lack."""
    old = absorbed.updatable
    if difference := signature.structural_difference(old, new):
        raise refusal(f"the two differ in {difference}")
    label_map = LabelMap(old, new)
    places = {v.name: _places(label_map, v) for v in old.structure}
    point = {v.name: _embedded(old, new, v, places[v.name]) for v in new.structure}
    _check_priors(label_map, point, places)

    statistics, left_out = {}, []
    for name, summariser in new.summarisers.items():
        known = [0.0]
        if stats := absorbed.statistics.get(name):
            old.check_separable(name)
            new.check_separable(name)
            pair = Pair(old.summarisers[name].template, summariser.template, label_map, point)
            move = row_moves.proved(pair, stats.kept)
            for key, _ in set(move.reordered_axes()).intersection(absorbed.columns):
                raise refusal(
                    f"batches gave `{key}` labels that are not the model's. Keep the old labels "
                    "first, in their order."
                )
            stats = dataclasses.replace(stats, kept=tuple(_kept(pair, move, x) for x in stats.kept))
            renumbering = Renumbering(pair, places, move.core)
            statistics[name] = stats = renumbering.recoded(stats, old.summarisers[name], summariser)
            known += [
                stats.log_density + _log_density(summariser.template, stats.kept),
                _log_density(summariser.template, [move(pair.old.model_rows)]),
            ]
        of_model_rows = _log_density(summariser.template, [summariser.template.model_rows])
        if not np.isclose(of_model_rows, known, rtol=1e-10, atol=0).any():
            left_out.append(name)
    return dataclasses.replace(absorbed, updatable=new, statistics=statistics), left_out


def _places(label_map: LabelMap, variable: Variable) -> list[Places]:
    """For each axis of the variable's symbol."""
    old, new = label_map.old, label_map.new
    name, found = variable.name, []
    before, after = old.point[name].shape, new.point[name].shape
    if len(before) != len(after) or variable.axes != new.graph.variables[name].axes:
        raise refusal(f"`{name}` has other axes")
    for axis, lengths in enumerate(zip(before, after, strict=True)):
        places = label_map.declared([(name, variable.axes.index(axis))], *lengths)
        if places is None and lengths[0] > lengths[1]:
            raise refusal(f"`{name}` shrinks from the shape {before} to {after}")
        if places is None and lengths[0] < lengths[1] and (dims := label_map.reordered(*lengths)):
            raise refusal(
                f"`{name}` has no labels, so it is unclear whether it follows the new order of "
                f"`{min(dims)}`. Keep the old labels first, in their order."
            )
        found.append(np.arange(lengths[0]) if places is None else places)
    if variable.discrete and before:  # its elements are all alike at the check point
        codes = np.ravel_multi_index(np.ix_(*found), after).ravel()
        if np.any(codes != np.arange(len(codes))):
            raise refusal(f"`{name}` is discrete, so its old elements must stay first, in order")
    return found


def _embedded(
    old: UpdatableModel, new: UpdatableModel, variable: Variable, places: Sequence[Places]
) -> Array:
    """The old point among valid values that repeat none of it, as the new model's own would."""
    values = np.array(new.point[variable.name] * (1 if variable.discrete else 0.97))
    if variable.kind == "Dirichlet":  # new categories get nothing, so old vectors still sum to 1
        values = np.sqrt(values) * np.isin(np.arange(values.shape[-1]), places[-1])
        values /= values.sum(-1, keepdims=True)
    values[np.ix_(*places)] = old.point[variable.name]
    return values


def _check_priors(label_map: LabelMap, point: Point, places: PlacesByName) -> None:
    """The statistics would suit any prior, but another is most often an array left unordered."""
    old, new = label_map.old, label_map.new
    for name in (variable.name for variable in old.structure if variable.node):
        if not _same_prior(label_map, name, point, places[name]):
            raise refusal(
                f"the prior of `{name}` is another for its old elements. An array in it must "
                "follow the new order of the labels, and nothing in it may depend on their number."
            )
    if old.graph.earlier:
        sums = signature.earlier(old.graph, old.point), signature.earlier(new.graph, point)
        if not all(map(signature.close, *sums)):
            raise refusal("the prior that `as_prior` made comes from other data")
    for name in old.graph.potentials:
        with np.errstate(all="ignore"):
            first, second = [
                np.asarray(x.graph.evaluator(at)([x.graph.potentials[name].symbol])[0])
                for x, at in ((old, old.point), (new, point))
            ]
        if not label_map.matches(first, second):
            raise refusal(
                f"the Potential `{name}` is another for the old elements, or sums over new ones"
            )


def _prior(graph: ModelGraph, name: str, point: Point) -> list[Array]:
    """The parameters; and first, if they are of no known meaning, each element's log density."""
    variable = graph.variables[name]
    symbols, aliases = parameters_of(variable), dict(graph.observations)
    if not (variable.distribution or variable.support_ndim):
        density, more = own_logp(graph, variable)
        symbols, aliases = [density, *symbols], aliases | more
    with np.errstate(all="ignore"):
        values = list(map(np.asarray, evaluator(graph.known(point), aliases)(symbols)))
    if variable.kind == "Wishart":  # a triangular factor does not follow the labels
        values[1] = values[1] @ values[1].mT
    return values


def _same_prior(label_map: LabelMap, name: str, point: Point, places: Sequence[Places]) -> bool:
    old_graph, old_point = label_map.old.graph, label_map.old.point
    before, after = _prior(old_graph, name, old_point), _prior(label_map.new.graph, name, point)
    if len(before) != len(after):
        return False
    variable = old_graph.variables[name]
    growth = set(np.subtract(point[name].shape, old_point[name].shape))
    distribution, ndim = variable.distribution, variable.support_ndim
    cores = distribution.core_ndims if distribution else [None if ndim else 0]
    for old, new, core in zip(before, after, [*cores, *[None] * len(before)], strict=False):
        is_length = ndim and old.dtype.kind == "i" and old.shape == new.shape
        if is_length and set(np.ravel(new - old)) <= growth:  # as a ZeroSumNormal's or a walk's
            continue
        if core is None or (core and not ndim):
            if not label_map.matches(old, new):
                return False
        elif not holds(old, new, [*places[: len(places) - ndim], *places[-1:] * core]):
            return False
    return True


def _kept(pair: Pair, move: RowMove, rows: Rows) -> Rows:
    """The moved rows, if the model can skip the new cells in them."""
    moved, variable = move(rows), pair.new.variable
    has_gaps = any(np.isnan(values).any() for values in moved)
    can_skip = variable.distribution and is_held_as_it_is(pair.new.graph, pair.new.original)
    if (has_gaps and not can_skip) or _count(pair.old, rows) != _count(pair.new, moved):
        raise refusal(
            f"the old rows of `{variable.name}` ({variable.label}) have no value for a new label, "
            "and this likelihood cannot skip one. Give the label of each row by an index."
        )
    return moved


def _count(template: Template, rows: Rows) -> int:
    """How many observations the rows hold."""
    if (seen := template.cells(rows)[1]) is not None:
        return int(seen.sum())
    shape = template.evaluate([template.variable.value], rows, {})[0].shape
    return math.prod(shape[: len(shape) - template.variable.support_ndim])


def _log_density(template: Template, batches: Sequence[Rows]) -> float:
    """At the template's point; NaN if the rows are invalid."""
    total = 0.0
    for rows in (rows for rows in batches if all(values.size for values in rows)):
        try:
            [terms] = template.evaluate([template.log_density], rows, template.point)
            seen = template.cells(rows)[1]
            total += float(np.sum(terms, where=True if seen is None else seen))
        except FAILURES:
            return np.nan
    return total
