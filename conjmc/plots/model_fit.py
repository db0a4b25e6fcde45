"""A model's prior and posterior as plots read them: in closed form, or from draws."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from conjmc import queries
from conjmc.errors import NotConjugateError, quoted
from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.pymc_model import read_model
from conjmc.options import generator
from conjmc.plots.internals import model_of
from conjmc.plots.marginals import Drawn, Exact, Marginals
from conjmc.plots.selection import Selection, select
from conjmc.results.posterior import Posterior, solve
from conjmc.results.shared_model import SharedModel
from conjmc.results.tree import Labels, posterior_group

NO_PRIOR = "prior improper, or cannot be drawn"
_DRAWS, _FEWEST_DRAWS, _DRAWN_ELEMENTS = 8000, 400, 30_000_000


class Solved:
    """A `Posterior`'s exact marginals, and its draws for whatever has none."""

    def __init__(self, posterior: Posterior, rng: np.random.Generator) -> None:
        self.posterior, self._rng = posterior, rng
        self.layout, (self.graph, _) = self._sample(1), model_of(posterior)

    def marginals(self, selection: Selection) -> Marginals:
        frozen, one = self._exact(selection.name), self.layout[selection.name]
        if frozen is None:
            return self.drawn(selection)
        chosen = reshaped(frozen, lambda x: x.ravel()[selection.places], one.shape[2:])
        return Exact(chosen, len(selection.places), one.dtype.kind != "f")

    def drawn(self, selection: Selection) -> Drawn:
        """The elements' draws. Every call reads the same joint draws."""
        return Sampled(self._draws).drawn(selection)

    def _exact(self, name: str) -> Frozen | None:
        try:
            return self.posterior[name] if name in self.graph.variables else None
        except NotConjugateError:
            return None

    @functools.cached_property
    def _draws(self) -> xr.Dataset:
        size = sum(values.size for values in self.layout.values())
        return self._sample(int(np.clip(_DRAWN_ELEMENTS // size, _FEWEST_DRAWS, _DRAWS)))

    def _sample(self, count: int) -> xr.Dataset:
        return self.posterior.sample(count, chains=1, random_seed=self._rng)["posterior"].dataset


@dataclasses.dataclass(frozen=True)
class Sampled:
    """A dataset over chain and draw, which is matched to a selection by label."""

    layout: xr.Dataset

    def marginals(self, selection: Selection) -> Marginals:
        return self.drawn(selection)

    def drawn(self, selection: Selection) -> Drawn:
        values = self.layout[selection.name]
        for dim, labels in selection.indexes.items():
            if dim in values.indexes and not values.indexes[dim].equals(labels):
                values = values.sel({dim: labels})
        table = values.transpose("chain", "draw", *selection.indexes).to_numpy()
        table = table.reshape(table.shape[0] * table.shape[1], -1)[:, selection.places]
        return Drawn(table.astype(float), table.dtype.kind != "f")


type Source = Solved | Sampled


class Fit:
    """A model with its posterior: one that is solved, or the draws in `idata`."""

    def __init__(self, given: Any, idata: xr.DataTree | None, random_seed: Any) -> None:
        given = pm.modelcontext(None) if given is None else given
        if not isinstance(given, Posterior | pm.Model):
            raise TypeError(
                f"expected a PyMC model or a Posterior, not {type(given).__name__}; "
                "draws go in `idata`, beside their model"
            )
        self._idata, self._rng = idata, generator(random_seed)
        self.posterior: Source
        if idata is None:
            post = given if isinstance(given, Posterior) else _solve(given)
            self.graph, self._labels = model_of(post)
            self.posterior = Solved(post, self._rng)
        elif isinstance(given, Posterior):
            raise ValueError("`idata` goes with a model; a Posterior needs no draws")
        else:
            self.graph, self._labels = read_model(given), Labels.of(given)
            self.posterior = Sampled(_draws_of(given, idata))

    def select(self, *choice: Any) -> list[Selection]:
        """Select by `var_names`, `filter_vars`, `coords` and `labeller`."""
        return select(self.posterior.layout, self.graph.variables, *choice)

    @property
    def prior_label(self) -> str:
        """Nothing says whether a Potential is part of the prior or of the likelihood."""
        return "prior, without Potentials" if self.graph.potentials else "prior"

    def prior(self, names: Sequence[str]) -> Source | None:
        """The prior of these variables alone, so that another's improper one cannot hide it."""
        if prior := _prior_of(self.graph, names, self._labels):
            return Solved(prior, self._rng)
        if self._idata is None or not set(names) <= set(self._idata.children.get("prior", ())):
            return None
        return Sampled(self._idata["prior"].dataset)


def _solve(model: Any) -> Posterior:
    try:
        return queries.posterior(model)
    except NotConjugateError as error:
        raise NotConjugateError(
            f"pass its draws, as `idata=conjmc.sample(model=model)`: {error}"
        ) from None


def _draws_of(model: Any, idata: xr.DataTree) -> xr.Dataset:
    draws = posterior_group(idata)
    names = [v.name for v in (*model.free_RVs, *model.deterministics) if v.name in draws]
    if not names:
        raise ValueError(f"`idata` has {quoted(map(str, draws))}, and no variable of this model")
    return draws[names]


def _prior_of(graph: ModelGraph, wanted: Sequence[str], labels: Labels) -> Posterior | None:
    """The prior of variables and their ancestors; None if it is improper or needs a sampler."""
    computed = {name: x for name, x in graph.deterministics.items() if name in wanted}
    read = set(ancestors(computed.values(), blockers=graph.symbols))
    names = {v.name for v in graph.free if v.name in wanted or v.symbol in read}
    for variable in reversed(graph.free):
        if variable.name in names:
            names |= variable.parents
    if names & graph.carried.names:  # they are one joint prior
        names |= graph.carried.names
    prior = dataclasses.replace(graph.restricted(names), deterministics=computed)
    try:
        return solve(SharedModel(prior, labels))
    except ValueError:
        return None
