"""Where a plot's distributions come from: a `Posterior`, draws, or a model's prior."""

import dataclasses
import functools
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors

from conjmc.errors import NotConjugateError
from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.graph.model import ModelGraph
from conjmc.planning.plan import make_plan
from conjmc.plots.marginals import Drawn, Exact, Marginals
from conjmc.plots.selection import Selection
from conjmc.results.posterior import Posterior
from conjmc.results.tree import Labels
from conjmc.solvers.solution import solve

_DRAWS, _FEWEST_DRAWS, _DRAWN_ELEMENTS = 8000, 400, 30_000_000


class Solved:
    """A `Posterior`'s exact marginals, and its draws for whatever has none."""

    def __init__(self, posterior: Posterior, rng: np.random.Generator) -> None:
        self._posterior, self._rng = posterior, rng
        self.layout = self._sample(1)

    def is_free(self, name: str) -> bool:
        return name in self._posterior._graph.variables

    def marginals(self, selection: Selection) -> Marginals:
        frozen, one = self._exact(selection.name), self.layout[selection.name]
        if frozen is None:
            return from_draws(self._draws, selection)
        chosen = reshaped(frozen, lambda x: x.ravel()[selection.places], one.shape[2:])
        return Exact(chosen, len(selection.places), one.dtype.kind != "f")

    def _exact(self, name: str) -> Frozen | None:
        try:
            return self._posterior[name] if self.is_free(name) else None
        except NotConjugateError:
            return None

    @functools.cached_property
    def _draws(self) -> xr.Dataset:
        size = sum(values.size for values in self.layout.values())
        return self._sample(int(np.clip(_DRAWN_ELEMENTS // size, _FEWEST_DRAWS, _DRAWS)))

    def _sample(self, count: int) -> xr.Dataset:
        return self._posterior.sample(count, chains=1, random_seed=self._rng)["posterior"].dataset


def from_draws(draws: Any, selection: Selection) -> Drawn:
    """`draws` is a dataset over chain and draw, which is matched to the selection by label."""
    values = draws[selection.name]
    for dim, labels in selection.indexes.items():
        if dim in values.indexes and not values.indexes[dim].equals(labels):
            values = values.sel({dim: labels})
    table = values.transpose("chain", "draw", *selection.indexes).to_numpy()
    table = table.reshape(table.shape[0] * table.shape[1], -1)[:, selection.places]
    return Drawn(table.astype(float), table.dtype.kind != "f")


def prior_of(graph: ModelGraph, name: str, labels: Labels) -> Posterior | None:
    """The prior of a variable and its ancestors; None if it is improper or needs a sampler."""
    computed = {name: graph.deterministics[name]} if name in graph.deterministics else {}
    read = set(ancestors(computed.values(), blockers=graph.symbols))
    names = {v.name for v in graph.free if v.name == name or v.symbol in read}
    for variable in reversed(graph.free):
        if variable.name in names:
            names |= variable.parents
    if names & graph.carried.names:  # they are one joint prior
        names |= graph.carried.names
    try:
        solution = solve(
            make_plan(dataclasses.replace(graph.restricted(names), deterministics=computed))
        )
    except ValueError:
        return None
    return None if solution.runs_chains else Posterior(solution, labels)
