"""What relabelling changes in a result, and what `validate` compares in its place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.graph.density.forward import compute_deterministics
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture import symmetry
from conjmc.routes.mixture.parameters import Layout
from conjmc.routes.mixture.read.labels import Labels
from conjmc.routes.mixture.symmetry import Action


@dataclass(frozen=True)
class Identified:
    """A mixture's symmetries.

    Attributes
    ----------
    likely
        A few values of the parameters, at which Deterministics are tried.
    logits, work
        From values to the (component, label, draw) logits of some labels or of all, and the size
        of what that holds for each draw.
    """

    labels: Labels
    layout: Layout
    symmetries: Sequence[Action]
    likely: Array
    logits: Callable[[Array, Array | None], Array]
    work: int

    def changed(self, graph: ModelGraph) -> set[str]:
        """The variables that a symmetry moves, and all that depends on them."""
        if not self.symmetries:
            return set()
        names = symmetry.moved_names(self.layout, self.symmetries) | self.labels.explicit.keys()
        for variable in graph.free:
            names |= {variable.name} if variable.parents & names else set()
        known, computed = {*self.layout.shapes, *self.labels.explicit}, list[str]()
        for name, symbol in graph.deterministics.items():
            if (parents := free_ancestors(graph, [symbol])) & names:
                computed += [name] if parents <= known else []
                names |= set() if parents <= known else {name}
        return names | self._changing(graph, computed)

    @np.errstate(all="ignore")
    def _changing(self, graph: ModelGraph, names: list[str]) -> set[str]:
        count, changed = self.likely.shape[1], set[str]()
        labels = np.random.default_rng(0).integers(
            self.labels.components, size=(count, self.labels.count)
        )

        def computed(values: Array, order: Array) -> dict[str, Array]:
            explicit = {name: order[labels[:, x]] for name, x in self.labels.explicit.items()}
            return compute_deterministics(graph, names, self.layout.split(values) | explicit, count)

        before = computed(self.likely, np.arange(self.labels.components))
        for action in self.symmetries if names else ():
            for row, component in enumerate(action.components[1:], 1):
                order, first = np.arange(self.labels.components), action.components[0]
                order[[first, component]] = component, first
                after = computed(action.traded(self.likely, 0, row), order)
                changed |= {x for x in names if not np.allclose(before[x], after[x], 1e-9, 0)}
        return changed

    def invariants(self, draws: Mapping[str, Array]) -> dict[str, Array]:
        """Each variable that moves, with each of its roles sorted over the components."""
        if not (self.symmetries and self.layout.shapes.keys() <= draws.keys()):
            return {}
        values = self.layout.joined(draws)
        stable = self.layout.split(symmetry.invariants(self.layout, self.symmetries, values))
        moved = sorted(symmetry.moved_names(self.layout, self.symmetries))
        return {f"sorted_{name}": stable[name] for name in moved}
