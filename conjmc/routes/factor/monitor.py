"""What a factor model's convergence is judged by: quantities that no rotation changes."""

from dataclasses import replace

import numpy as np

from conjmc.errors import quoted
from conjmc.mcmc.convergence import Quantity
from conjmc.mcmc.naming import Names
from conjmc.mcmc.stream import end_to_end
from conjmc.mcmc.trials import most_disputed
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.factor.kernels.invariants import Selection, profiles, unrotated
from conjmc.routes.factor.read.component import FactorComponent

_COLUMNS = 8
_DISPUTED = 0.5  # a variance between chains, over that within them


class Monitor:
    """Evenly spaced columns and scales, and whatever the chains disputed in the warm-up."""

    def __init__(self, part: FactorComponent) -> None:
        self._part, self._selection = part, Selection.of(part.model, _COLUMNS)
        self._columns = self._kinds = np.empty(0, dtype=int)

    def add_disputed(self, loadings: Array, tau: Array) -> None:
        """Also monitor what these draws (chain, draw, ...) differ in, in any column."""
        found = profiles(self._part.model, end_to_end(loadings), end_to_end(tau), slice(None))
        worst = most_disputed(found.reshape(*tau.shape[:2], -1), _COLUMNS, _DISPUTED)
        self._columns, self._kinds = np.unravel_index(worst, found.shape[1:])

    def series(self, loadings: Array, tau: Array) -> Array:
        """As (chain, draw, quantity)."""
        shape, loadings, tau = tau.shape[:2], end_to_end(loadings), end_to_end(tau)
        disputed = profiles(self._part.model, loadings, tau, self._columns)
        found = [
            *self._selection.implied(loadings, tau).values(),
            *self._selection.others(loadings, tau),
            disputed[:, np.arange(len(self._kinds)), self._kinds],
        ]
        return np.hstack(found).reshape(*shape, -1)

    def quantities(self, names: Names) -> list[Quantity]:
        """In the order of `series`."""
        chosen, words = self._selection, _Words(self._part, names)
        rows = {int(column): words.loadings(column) for column in (*chosen.columns, *chosen.far)}
        implied = [f"the variance implied by {rows[column]}" for column in chosen.columns] + [
            f"the covariance implied by {rows[column]} and {rows[far]}"
            for column, far in zip(chosen.columns, chosen.far, strict=True)
        ]
        quantities = [
            *map(Quantity, implied),
            *map(words.noise, chosen.noise),
            *map(words.loading, *chosen.unrotated),
            *(words.ranked(scales, rank) for scales, ranks in chosen.scales for rank in ranks),
            *map(words.profile, self._columns, self._kinds),
        ]
        return [replace(x, predictive=x.predictive is None) for x in quantities]


class _Words:
    """Goes from the sampler's columns and precisions back to the model's variables."""

    def __init__(self, part: FactorComponent, names: Names) -> None:
        self._part, self._names = part, names

    def loading(self, column: int, component: int) -> Quantity:
        slot = self._part.places.loadings[column, component]
        return self._element(slot) if slot else Quantity(f"a fixed loading of column {column}")

    def loadings(self, column: int, components: Array | None = None) -> str:
        """A column's loadings on these components, or on all."""
        slots = self._part.places.loadings[column, : self._part.model.latent]
        slots = slots if components is None else slots[components]
        found = []
        for name, shape, positions in self._by_variable(slots):
            index = np.unravel_index(positions, shape) if shape else ()
            shared = [None if np.ptp(i) else int(i[0]) for i in index]
            found.append(self._names.element(name, shape, shared))
        more = f" and {len(found) - 2} more" if len(found) > 2 else ""
        return " with ".join(found[:2]) + more or f"the fixed loadings of column {column}"

    def noise(self, unknown: int) -> Quantity:
        return self._element(unknown) if unknown else Quantity("a fixed noise")

    def ranked(self, unknowns: Array, rank: int) -> Quantity:
        """One of some prior scales, which are sorted since components can swap them."""
        if len(unknowns) == 1:
            scale, items = self._element(unknowns[0]), self._part.items
            if items and unknowns[0] in items.auxiliary.places:
                return scale
            return Quantity(f"the prior scale {scale.name}", False, scale.element)
        names, count = quoted(self._part.owners(unknowns)), len(unknowns)
        return Quantity(f"the prior scale ranked {rank + 1} of {count} by width in {names}", False)

    def profile(self, column: int, kind: int) -> Quantity:
        """One of the quantities of `profiles`."""
        model = self._part.model
        if (past := kind - len(model.blocks)) < 0:
            return Quantity(f"the variance implied by {self.loadings(column, model.blocks[kind])}")
        if past == 0:
            return Quantity(f"the covariance with all columns implied by {self.loadings(column)}")
        if past == 1:
            return self.noise(model.noise.index[column])
        return self.loading(column, np.flatnonzero(unrotated(model))[past - 2])

    def _element(self, slot: int) -> Quantity:
        [(name, shape, [position])] = self._by_variable(np.array([slot]))
        return self._names.at(name, shape, position)

    def _by_variable(self, slots: Array) -> list[tuple[str, Shape, Array]]:
        """The variables that hold these slots, with their shapes and the positions in them."""
        reading = self._part.reading
        found = ((name, x, reading.find(name, slots)[1]) for name, (_, x) in reading.spans.items())
        return [(name, shape, positions) for name, shape, positions in found if len(positions)]
