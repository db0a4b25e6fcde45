"""Finds how relabelling acts on the parameters, and under which relabellings the prior is the same.

A guess of the action is made from which components each element changes, and is then held to the
likelihood. Arrays have a last axis of chains.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, spans
from conjmc.routes.mixture.parameters import Layout
from conjmc.routes.mixture.read.labels import Labels

_NUDGE = 1e-6  # so small that weights still pass for summing to 1

# From values to whatever decides each component's likelihood: (component, anything, chain).
type Signature = Callable[[Array], Array]


@dataclass(frozen=True)
class Action:
    """Components that can trade places, with a row of `places` in the values for each.

    Where there are two, their weights may be one number, which a trade turns into `flip` less it.
    """

    components: Sequence[int]
    places: Array
    flipped: Array
    flip: Array

    def applied(self, values: Array, order: Array) -> Array:
        """Each component takes the values of the one in its place of `order` (place, chain)."""
        result, chains = values.copy(), np.arange(values.shape[1])
        result[self.places] = values[self.places[order].transpose(0, 2, 1), chains]
        if len(self.flipped):
            before = values[self.flipped]
            result[self.flipped] = np.where(order[0] == 0, before, self.flip[:, None] - before)
        return result

    def traded(self, values: Array, first: int, second: int) -> Array:
        order = np.arange(len(self.places))
        order[[first, second]] = second, first
        return self.applied(values, np.broadcast_to(order[:, None], (len(order), values.shape[1])))

    def shuffled(self, values: Array, rng: np.random.Generator) -> Array:
        return self.applied(values, rng.random((len(self.places), values.shape[1])).argsort(0))

    def keeps_digits(self, values: Array) -> Array:
        """Whether a weight is far enough from 0 and 1 to be flipped."""
        shares = values[self.flipped[self.flip == 1]]
        return np.asarray(np.all(np.minimum(shares, 1 - shares) > 1e-8, axis=0))

    def among(self, rows: Sequence[int]) -> "Action":
        components = [self.components[row] for row in rows]
        return Action(components, self.places[list(rows)], self.flipped, self.flip)

    def role_of(self, places: Array) -> int | None:
        """The column of `self.places` that these are, if any."""
        columns = (i for i, x in enumerate(self.places.T) if np.array_equal(x, places))
        return next(columns, None)

    def sorted_by(self, values: Array, role: int) -> Array:
        return self.applied(values, values[self.places[:, role]].argsort(0))


def find_actions(
    labels: Labels,
    layout: Layout,
    signature: Signature,
    values: Array,
    probes: Array | None = None,
    terms: tuple[Callable[[Array], Array], Sparse] | None = None,
) -> list[Action]:
    """The sets of components whose trades leave the likelihood at these `values` as it is.

    With `probes`, signatures are compared by their products with those. `terms` gives what they
    are summed from, and which of those each component has: a sum may round a small change away.
    """
    before = signature(values)
    whose = sparse.summing(np.repeat(np.arange(len(before)), before.shape[1]), len(before))
    changed = _changes(layout, *terms or (signature, whose), values[:, :1])
    kinds = np.empty(layout.size, dtype=object)
    for variable in labels.rest.free:
        span, shape = layout.spans[variable.name], layout.shapes[variable.name]
        kinds[span] = variable.label
        # A vector or matrix moves whole, though no row may depend on some of its elements.
        size = int(np.prod(shape[len(shape) - variable.support_ndim :]))
        blocks = changed[span].reshape(-1, max(size, 1), len(before))
        whole = blocks.any(1, keepdims=True)
        changed[span] = np.where(whole.sum(2, keepdims=True) == 1, whole, blocks).reshape(
            -1, len(before)
        )
    is_own = changed.sum(1) == 1
    own = [np.flatnonzero(is_own & mask) for mask in changed.T]
    shared = np.concatenate([np.empty(0, dtype=int), *map(layout.places, sorted(labels.weights))])
    shared = shared[~is_own[shared]] if len(before) == 2 else shared[:0]
    is_share = np.isin(kinds[shared], ["Beta", "Uniform", "Kumaraswamy"])

    def action(components: Sequence[int]) -> Action | None:
        """Listed components may have been declared in any order."""
        for by_kind, flips in itertools.product((False, True), (shared[:0], shared)):
            rows = [
                own[k][np.argsort(kinds[own[k]], kind="stable")] if by_kind else own[k]
                for k in components
            ]
            found = Action(components, np.stack(rows), flips, 1.0 * is_share[: len(flips)])
            order = np.arange(len(before))
            order[[components[0], components[-1]]] = components[-1], components[0]
            pair = signature(found.traded(values, 0, len(components) - 1))[order], before
            if _same(*(x if probes is None else probes @ x for x in pair)):
                return found
        return None

    found: list[Action] = []
    for component, places in enumerate(own):
        for index, other in enumerate(found):
            is_like = len(places) == other.places.shape[1]
            joined = action([*other.components, component]) if is_like else None
            if joined and (
                len(other.places) == 1 or np.array_equal(joined.places[:-1], other.places)
            ):
                found[index] = joined
                break
        else:
            found.append(Action([component], places[None], shared[:0], np.empty(0)))
    return [x for x in found if len(x.components) > 1]


def alike(action: Action, log_prior: Callable[[Array], Array], values: Array) -> list[Action]:
    """The action's sets of components whose trades leave the prior as it is too."""
    before, sets = log_prior(values), list[list[int]]()
    for row in range(len(action.places)):
        homes = (x for x in sets if _same(log_prior(action.traded(values, x[0], row)), before))
        if (home := next(homes, None)) is None:
            sets.append(home := [])
        home.append(row)
    return [action.among(rows) for rows in sets if len(rows) > 1]


def _same(first: Array, second: Array) -> bool:
    return bool(np.all(np.isclose(first, second, rtol=1e-8, atol=1e-8)))


def _changes(
    layout: Layout, terms: Callable[[Array], Array], whose: Sparse, values: Array
) -> Array:
    """(element, component): whether a small change in the one changes the other."""
    changed = np.empty((layout.size, whose.shape[0]), dtype=bool)
    for span in spans(layout.size, max(limits.CHUNK_STACK // max(whose.shape[1], layout.size), 1)):
        moved = np.repeat(values, span.stop - span.start + 1, axis=1)
        moved[np.arange(span.start, span.stop), np.arange(1, moved.shape[1])] *= 1 - _NUDGE
        after = terms(moved).reshape(whose.shape[1], -1)
        is_same = np.isclose(after[..., 1:], after[..., :1], rtol=1e-13, atol=0)
        changed[span] = (whose @ (1.0 - is_same)).T > 0
    return changed


def reordered(actions: Sequence[Action], values: Array, order: Array) -> Array:
    """Each component takes the values of the one that `order` (component, chain) names."""
    for action in actions:
        components, row = list(action.components), np.zeros(len(order), dtype=int)
        row[components] = np.arange(len(components))
        values = action.applied(values, row[order[components]])
    return values


def invariants(layout: Layout, actions: Sequence[Action], values: Array) -> Array:
    """The values with each role sorted over the components, and any flipped one folded."""
    result = values.copy()
    for action in actions:
        result[action.places] = np.sort(values[action.places], axis=0)
        result[action.flipped] = np.abs(values[action.flipped] - action.flip[:, None] / 2)
    return result


def moved_names(layout: Layout, actions: Sequence[Action]) -> set[str]:
    moved = np.zeros(layout.size, dtype=bool)
    for action in actions:
        moved[action.places], moved[action.flipped] = True, True
    return {name for name, span in layout.spans.items() if moved[span].any()}
