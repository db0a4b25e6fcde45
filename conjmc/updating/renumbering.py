"""Statistics under the codes that a model with more labels gives to the same elements."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from conjmc.errors import FAILURES
from conjmc.forms.base import Unsupported
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.rows.axes import Tracer
from conjmc.graph.rows.terms import Feature
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array
from conjmc.updating.label_map import Places, PlacesByName, refusal
from conjmc.updating.row_moves import Pair
from conjmc.updating.statistics import SufficientStats
from conjmc.updating.summariser import Summariser


class Renumbering:
    """Recodes one observed variable's statistics. `core` has the places within a vector."""

    def __init__(self, pair: Pair, places: PlacesByName, core: Places) -> None:
        self._pair, self._places, self._core = pair, places, core
        self._old = pair.old.graph.evaluator(pair.old.point)
        self._new = pair.new.graph.evaluator(pair.new_point)

    def recoded(self, stats: SufficientStats, old: Summariser, new: Summariser) -> SufficientStats:
        """The new statistics must give the log density that PyMC gave for the old rows."""
        if not stats.keyed:
            return stats
        try:
            if list(map(type, new.reducers)) != list(map(type, old.reducers)):
                raise Unsupported
            recoded = []
            for keyed in stats.folded().keyed:
                before, after = old.reducers[keyed.part], new.reducers[keyed.part]
                with np.errstate(all="ignore"):
                    recoded.append(after.renumbered(keyed, before, self._recode, self._core))
            stats = dataclasses.replace(stats, keyed=tuple(recoded))
            return new.verified(stats, self._pair.new_point)
        except (Unsupported, *FAILURES) as error:
            raise refusal(
                f"the statistics of `{new.name}` cannot be matched to the new model. Write its "
                "likelihood in the same way in both, and keep the old labels first, in their order."
            ) from error

    def _recode(self, old: Feature, new: Feature, codes: Array) -> Array:
        if (len(old.parts), old.end_to_end, old.core) != (len(new.parts), new.end_to_end, new.core):
            raise Unsupported
        if not old.parts:
            return np.asarray(self._leaf_codes(old, new)[codes])
        pairs = list(zip(old.parts, new.parts, strict=True))
        if old.end_to_end:
            first, found = codes < old.parts[0].size, np.empty_like(codes)
            found[first] = self._recode(*pairs[0], codes[first])
            rest = self._recode(*pairs[1], codes[~first] - old.parts[0].size)
            found[~first] = rest + new.parts[0].size
            return found
        parts = np.unravel_index(codes, [part.size for part in old.parts])
        recoded = tuple(self._recode(*both, x) for both, x in zip(pairs, parts, strict=True))
        return np.asarray(np.ravel_multi_index(recoded, [part.size for part in new.parts]))

    def _leaf_codes(self, old: Feature, new: Feature) -> Array:
        """The new code of each old element, which is found by its value."""
        before, after = np.asarray(self._old([old.leaf])[0]), np.asarray(self._new([new.leaf])[0])
        matches = self._pair.label_map.matches(before, after, [self._core] * old.core)
        if len(matches) > 1 and free_ancestors(self._pair.new.graph, [new.leaf]):
            # Elements may be alike at this point and no other, as under a `clip`.
            matches = [places for places in matches if self._follows_variables(new.leaf, places)]
            if len(matches) > 1:
                raise Unsupported
        if not matches or before.ndim != after.ndim:
            raise Unsupported
        codes = np.arange(new.size).reshape(after.shape[: after.ndim - new.core])
        return np.ravel(codes[np.ix_(*matches[0])])

    def _follows_variables(self, leaf: Symbol, places: Sequence[Places]) -> bool:
        """Whether each axis has the places of the free variables that it comes from."""
        graph = self._pair.new.graph
        tracer = Tracer(graph, [leaf], self._pair.new_point)
        free = {graph.variables[name].symbol: axes for name, axes in self._places.items()}
        return all(
            np.array_equal(free[symbol][source], along)
            for axis, along in enumerate(places)
            for symbol, source in tracer.trace([(leaf, axis)], tracer.shape(leaf)[axis]).passed
            if symbol in free
        )
