"""Improper posteriors under Flat priors: coefficients that are unidentified, or separated data."""

from collections.abc import Iterator, Sequence, Set

import numpy as np
import scipy
from pytensor.graph.traversal import toposort
from pytensor.scalar import Exp, Sigmoid

from conjmc.eliminate.improper.linear import Linear, balanced, null_direction
from conjmc.eliminate.improper.regression import LOCATION_SCALE
from conjmc.errors import ImproperError, quoted
from conjmc.forms.affine import Affine
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import Variable
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, flatten

_MOST_FOR_SEPARATION = 200_000
_TIE = 1e-11  # a row this near to the separating plane lies on it
# The parameter that holds a linear predictor, and its inverse link.
_LINKS = {"Bernoulli": ("p", Sigmoid), "Binomial": ("p", Sigmoid), "Poisson": ("mu", Exp)}


def check_flat(linear: Linear, flat: Sequence[Variable]) -> None:
    if not flat:
        return
    graph, names = linear.graph, {variable.name for variable in flat}
    linear = Linear(graph, linear.shapes, {})  # its own, as it will read some symbols otherwise
    columns = np.concatenate([linear.columns[variable.name] for variable in flat])
    moving, below = set(names), list[Variable]()
    for variable in graph.variables.values():
        if variable.parents & moving:
            _hold_others(linear, variable.inputs, moving)
            if (location := _location(linear, variable, moving)) is None:
                below.append(variable)
            else:  # effects keep their density if they move with their prior's mean
                linear.tie(variable, location)
                moving.add(variable.name)
    potentials = [p.symbol for p in graph.potentials.values() if p.parents & moving]
    _hold_others(linear, potentials, moving)
    forms = _outermost_forms(linear, [*potentials, *(x for v in below for x in v.inputs)], moving)
    uses = [linear.design(form, form.shape, columns) for form in forms]
    if not uses or not columns.size:
        return

    direction, why = null_direction(np.concatenate(uses)), "does not tell some values apart"
    if direction is None and not potentials and len(below) == 1:
        direction, why = _separating(linear, below[0], columns), "is separated"
    if direction is not None:
        moved = columns[np.abs(direction) > 1e-8 * np.abs(direction).max()]
        blamed = quoted(name for name in names if np.isin(linear.columns[name], moved).any())
        raise ImproperError(
            f"the posterior of {blamed} is improper: the prior is Flat, and the data {why}"
        )


def _location(linear: Linear, variable: Variable, moving: Set[str]) -> Affine | None:
    """That of a free variable, if all that the `moving` variables do is to shift it."""
    if variable.observed or variable.kind not in LOCATION_SCALE or variable.kind == "LogNormal":
        return None
    others = dict(variable.parameters)
    location = others.pop(LOCATION_SCALE[variable.kind][0])
    return None if free_ancestors(linear.graph, others.values()) & moving else linear.form(location)


def _hold_others(linear: Linear, symbols: Sequence[Symbol], moving: Set[str]) -> None:
    """A term in the other variables, such as `tau * z`, must not hide the sum that it is in."""
    graph, moves = linear.graph, {linear.graph.variables[name].symbol for name in moving}
    for node in toposort(symbols, blockers=graph.symbols):
        if not moves.isdisjoint(node.inputs):
            for symbol in (x for x in node.inputs if x not in moves):
                linear.hold(symbol)
            moves.update(node.outputs)


def _outermost_forms(
    linear: Linear, symbols: Sequence[Symbol], moving: Set[str]
) -> Iterator[Affine]:
    """The affine expressions through which alone the symbols see the `moving` variables."""
    pending, seen = list(symbols), set()
    while pending:
        symbol = pending.pop()
        if symbol in seen or moving.isdisjoint(free_ancestors(linear.graph, [symbol])):
            continue
        seen.add(symbol)
        if (form := linear.form(symbol)) is None:
            pending += symbol.owner.inputs
        else:
            yield form


def _separating(linear: Linear, outcome: Variable, columns: Array) -> Array | None:
    """A direction that makes no outcome less likely."""
    if not outcome.observed or outcome.kind not in _LINKS:
        return None
    parameter, link = _LINKS[outcome.kind]
    node = outcome.parameters[parameter].owner
    if not (node and isinstance(core_op(node.op), link)):
        return None
    if (predictor := linear.form(node.inputs[0])) is None:
        return None
    y, most = linear.graph.observed_value(outcome), np.inf if link is Exp else 1
    if outcome.kind == "Binomial":
        [most] = linear.graph.evaluator()([outcome.parameters["n"]])
    shape = np.broadcast_shapes(y.shape, predictor.shape, np.shape(most))
    design = linear.design(predictor, shape, columns)
    # A success keeps its row's predictor from falling, and a failure keeps it from rising.
    successes, failures = flatten(y > 0, shape), flatten(y < most, shape)
    if design.size > _MOST_FOR_SEPARATION or null_direction(design[successes & failures]) is None:
        return None
    design = balanced(np.concatenate([design[successes], -design[failures]]))
    best = scipy.optimize.linprog(-design.sum(0), -design, np.zeros(len(design)), bounds=(-1, 1))
    if not best.success:
        return None
    gains = design @ best.x
    return best.x if gains.max() > 1e-3 and gains.min() > -_TIE else None
