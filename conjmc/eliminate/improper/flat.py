"""Improper posteriors under Flat priors: coefficients that are unidentified, or separated data."""

from collections.abc import Sequence

import numpy as np
import scipy
from pytensor.scalar import Exp, Sigmoid

from conjmc.eliminate.improper.linear import Linear, balanced, children, null_direction
from conjmc.errors import ImproperError, quoted
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import Variable
from conjmc.numerics.arrays import Array, flatten

_MOST_FOR_SEPARATION = 200_000
_TIE = 1e-11  # a row this near to the separating plane lies on it
# The parameter that holds a linear predictor, and its inverse link.
_LINKS = {"Bernoulli": ("p", Sigmoid), "Binomial": ("p", Sigmoid), "Poisson": ("mu", Exp)}


def check_flat(linear: Linear, flat: Sequence[Variable]) -> None:
    if not flat:
        return
    graph, names = linear.graph, {variable.name for variable in flat}
    below = children(graph, names)
    columns = np.concatenate([linear.columns[variable.name] for variable in flat])
    potentials = [p.symbol for p in graph.potentials.values() if p.parents & names]
    pending, seen = [*potentials, *(s for v in below for s in v.inputs)], set()
    uses = []  # the outermost affine expressions, through which alone the density sees them
    while pending:
        symbol = pending.pop()
        if symbol in seen or names.isdisjoint(free_ancestors(graph, [symbol])):
            continue
        seen.add(symbol)
        if (form := linear.form(symbol)) is None:
            pending += symbol.owner.inputs
        else:
            uses.append(linear.design(form, form.shape, columns))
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
