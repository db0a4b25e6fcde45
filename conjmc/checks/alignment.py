"""From labelled posteriors to arrays of (element, chain, draw) that list elements alike."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from conjmc.checks.ranks import Draws
from conjmc.checks.two_sample import MIN_DRAWS_PER_CHAIN
from conjmc.results.tree import element_labels, posterior_group

SAMPLE_DIMS = ("chain", "draw")


@dataclass(frozen=True)
class AlignedVariable:
    """One variable's draws in both samples, with an ArviZ-style label for each element."""

    name: str
    labels: list[str]
    candidate: Draws
    reference: Draws


@dataclass(frozen=True)
class Layout:
    """A variable's dims and their labels, as the model has them."""

    name: str
    dims: list[Hashable]
    indexes: list["pd.Index[Any]"]

    @classmethod
    def of(cls, name: str, values: xr.DataArray) -> "Layout":
        dims = [dim for dim in values.dims if dim not in SAMPLE_DIMS]
        return cls(name, dims, [values.get_index(dim) for dim in dims])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indexes))

    @property
    def labels(self) -> list[str]:
        return element_labels(self.name, self.indexes)

    def arrange(self, draws: xr.DataArray) -> Draws:
        """Put the elements of `draws` in this order, by dim name and by label."""
        values, given_dims = _samples_last(self.name, draws, self.dims)
        if values.shape[:-2] != self.shape:
            raise ValueError(
                f"`{self.name}` has shape {values.shape[:-2]} in `idata`, "
                f"but {self.shape} in the model."
            )
        axes = zip(self.dims, given_dims, self.indexes, strict=True)
        for axis, (dim, given_dim, wanted) in enumerate(axes):
            given = draws.get_index(given_dim)
            # ArviZ counts from 0 for want of labels, unless the model's are the same.
            unlabelled = given.equals(pd.RangeIndex(len(given))) and (
                given_dim != dim or not given.isin(wanted).all()
            )
            if not unlabelled and not given.equals(wanted):
                values = values.take(_positions(self.name, dim, given, wanted), axis=axis)
        return values.reshape(math.prod(self.shape), *values.shape[-2:])


def names_to_compare(
    model: pm.Model, var_names: str | Iterable[str] | None, idata: xr.DataTree | None
) -> list[str]:
    """Resolve `var_names`, and refuse bad ones before any time is spent on sampling."""
    free = [variable.name for variable in model.free_RVs]
    known = free + [variable.name for variable in model.deterministics]
    available = set(known if idata is None else posterior_group(idata).data_vars)
    if var_names is None:
        names = [name for name in known if name in available or name in free]
    else:
        names = [var_names] if isinstance(var_names, str) else list(dict.fromkeys(var_names))
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"`var_names` {unknown} are not among the model's free variables and "
            f"Deterministics, {known}."
        )
    if missing := [name for name in names if name not in available]:
        raise ValueError(
            f"The posterior in `idata` lacks {missing}. Use `var_names` to compare the rest."
        )
    if not names:
        raise ValueError("There is nothing to compare: no variable is selected.")
    return names


def align(name: str, candidate: xr.DataArray, reference: xr.DataArray) -> AlignedVariable:
    """Put the candidate's elements in the reference's order, by dim name and by label."""
    layout = Layout.of(name, reference)
    return AlignedVariable(name, layout.labels, *map(layout.arrange, (candidate, reference)))


def _samples_last(
    name: str, draws: xr.DataArray, dims: Sequence[Hashable]
) -> tuple[Draws, list[Hashable]]:
    """Transpose to (*dims, chain, draw); dims under other names fill the gaps in their order."""
    if not set(SAMPLE_DIMS) <= set(draws.dims) or draws.ndim != len(dims) + 2:
        raise ValueError(
            f"`{name}` has dims {draws.dims} in `idata`, but {(*SAMPLE_DIMS, *dims)} in the model."
        )
    if draws.sizes["draw"] < MIN_DRAWS_PER_CHAIN:
        raise ValueError(
            f"`{name}` has {draws.sizes['draw']} draws per chain; "
            f"a comparison needs at least {MIN_DRAWS_PER_CHAIN}."
        )
    # By axis number, because a square matrix may use one dim twice.
    unclaimed = dict(enumerate(draws.dims))
    matches = []
    for dim in (*dims, *SAMPLE_DIMS):
        axis = next((axis for axis, other in unclaimed.items() if other == dim), None)
        if axis is not None:
            del unclaimed[axis]
        matches.append(axis)
    spare = iter(unclaimed)
    axes = [next(spare) if axis is None else axis for axis in matches]
    return np.transpose(draws.values, axes), [draws.dims[axis] for axis in axes[:-2]]


def _positions(
    name: str, dim: Hashable, given: "pd.Index[Any]", wanted: "pd.Index[Any]"
) -> list[int]:
    # As text, because samplers and file formats do not all keep the type of a label.
    given_text, wanted_text = list(map(str, given)), list(map(str, wanted))
    if given_text == wanted_text:
        return list(range(len(given)))
    position = {label: index for index, label in enumerate(given_text)}
    if missing := [label for label in wanted_text if label not in position]:
        raise ValueError(f"`{name}` in `idata` lacks the labels {missing[:5]} along `{dim}`.")
    if len(position) < len(given):
        raise ValueError(f"`{name}` cannot be aligned along `{dim}`, whose labels repeat.")
    return [position[label] for label in wanted_text]
