"""Positive multipliers of a linear predictor, such as the discriminations in `a * (theta - b)`.

A scale, as in `sigma[kind] * z[group]`, has effects of its own, and is a hyperparameter.
Multipliers are *crossed* with the *scores* that they multiply: each ability meets many
discriminations. They stay in the field, and a row's density is a formula in both predictors.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Self

import numpy as np

from conjmc.errors import FAILURES
from conjmc.forms import nonlinear, scaled
from conjmc.forms.affine import Affine
from conjmc.forms.base import Unsupported
from conjmc.forms.expression import Expression, call, leaf, nodes, rebuilt
from conjmc.forms.monomial import Monomial
from conjmc.forms.nonlinear import Nonlinear, formula_of
from conjmc.forms.scaled import Scaled
from conjmc.forms.tape import Columns
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Symbol
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse

FEWEST = 4  # distinct multipliers, and scores. Fewer multipliers do well as hyperparameters.
_CROSSED = 1.5  # multipliers that a score meets, on average


def crossed(
    graph: ModelGraph,
    shapes: Mapping[str, Shape],
    multipliers: list[Symbol],
    predictor: Symbol,
    names: Set[str],
) -> Iterator[str]:
    """Those of the predictor's variables `names` that are scores.

    Equal elements are told by their values at a random point. Only the speed rests on this.
    """
    rng, symbols = np.random.default_rng(0), [predictor, *multipliers]
    used = sorted(free_ancestors(graph, symbols))
    point = {name: rng.uniform(0.2, 0.8, shapes[name]) for name in used}
    try:
        with np.errstate(all="ignore"):
            before, *factors = graph.evaluator(point)(symbols)
            values, multiplier = np.unique(factor := math.prod(factors), return_inverse=True)
            for name in sorted(names) if len(values) >= FEWEST else ():
                moved = point | {name: rng.uniform(0.2, 0.8, shapes[name])}
                change = np.round(graph.evaluator(moved)([predictor])[0] - before, 9)
                change, which = np.broadcast_arrays(change, multiplier.reshape(np.shape(factor)))
                scores, score = np.unique(change[change != 0], return_inverse=True)
                pairs = np.unique(score * len(values) + which[change != 0])
                if len(pairs) >= _CROSSED * len(scores) >= _CROSSED * FEWEST:
                    yield name
    except (*FAILURES, NotImplementedError):  # the reader will say what is wrong
        return


class Unit:
    """A `power` of the scores' prior scale, where hyperparameters set that.

    The data sees only products, so as the scale grows the multipliers shrink. Once the predictor
    is divided by the unit and the multiplier multiplied, one quadratic in the two suits all scales.
    Any power leaves the density as it is, and the warm-up sets it.

    `scale` is a key of the tape, and `logs` are the logs of the multipliers.
    """

    def __init__(self, columns: Columns, scale: Array) -> None:
        self.scale, self.power, self.logs = scale, 1.0, list[Affine]()
        inverse = columns.tape.apply(lambda x: x**-self.power, scale)
        self._inverse, log = (
            Scaled(frozenset([""]), Monomial.constant(np.ones(())), key, columns)
            for key in (inverse, columns.tape.apply(lambda x: -np.log(x), inverse))
        )
        self._log = formula_of(log)

    @classmethod
    def of(cls, columns: Columns, scores: Array, form: Affine, priors: Sparse) -> Self | None:
        """The size of the coefficients of some unknowns in a form, over that in their `priors`."""
        tape, sizes = columns.tape, []
        for matrix in (form.matrix, priors):
            own = np.isin(columns.unknown[matrix.indices], scores)
            squares = np.bincount(columns.key[matrix.indices[own]], matrix.data[own] ** 2)
            sizes.append(np.zeros((), dtype=int))
            if squares[1:].any():
                keys = np.flatnonzero(squares)[:, None]
                rows = sparse.from_rows(np.sqrt(squares / squares.sum())[keys], keys, tape.count)
                [sizes[-1]] = tape.sums_of_squares(rows, np.zeros(len(keys), dtype=int))
        scale = tape.product(tape.power(sizes[0], 0.5), tape.power(sizes[1], -0.5))
        return cls(columns, scale) if np.any(sizes) else None

    def product(self, log: Expression, predictor: Expression) -> Expression:
        self.logs.append(nonlinear.as_affine(log))
        divided = scaled.times_affine(self._inverse, nonlinear.as_affine(predictor))
        return call("exp", log + self._log) * leaf(divided)


def in_units(formula: Expression, unit_of: Callable[[Affine], Unit | None]) -> Expression:
    """A multiplier has one unit, from the first predictor of it that has any."""
    formula, units = nonlinear.collected(formula), dict[frozenset[str], Unit | None]()
    products, done = {}, dict[Expression, Expression]()
    for node in nodes([formula]):
        pair = nonlinear.factors(node)
        if pair and pair[0].op == "exp" and nonlinear.is_affine(log := pair[0].args[0]):
            products[node] = (names := Nonlinear(log, ()).names), log, pair[1]
            units[names] = units.get(names) or unit_of(nonlinear.as_affine(pair[1]))
        elif pair and not pair[0].is_constant and unit_of(nonlinear.as_affine(pair[1])):
            # With no unit, the guide fails where the scale is large, and chains miss that tail.
            raise Unsupported("a bounded multiplier of effects whose scale is unknown")
    for node in nodes([formula]):
        if node in products and (unit := units[products[node][0]]):
            done[node] = unit.product(*products[node][1:])
        else:
            done[node] = rebuilt(node, [done[x] for x in node.args]) if node.args else node
    return done[formula]
