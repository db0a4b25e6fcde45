"""Lays draws out as `pm.sample` does."""

import datetime
import functools
import importlib.metadata
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.backends.arviz import (
    coords_and_dims_for_inferencedata,
    dict_to_dataset_drop_incompatible_coords,
)
from xarray.indexes import PandasIndex

from conjmc.data.labels import flattened
from conjmc.errors import quoted
from conjmc.graph.compat import aligned_dataset, with_groups
from conjmc.graph.density.forward import compute_deterministics
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array
from conjmc.results.index_origin import index_origin
from conjmc.run import Run


@dataclass(frozen=True)
class Labels:
    """A model's coords, and the dims of its variables. `tuples` are those that became text."""

    coords: Mapping[str, Any]
    dims: Mapping[str, Any]
    tuples: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, coords: Any = None, dims: Any = None) -> "Labels":
        own_coords, own_dims = coords_and_dims_for_inferencedata(model)
        # PyMC makes a matrix of tuples, such as a pivot's columns, which xarray refuses.
        tuples = {dim: model.coords[dim] for dim, x in own_coords.items() if np.ndim(x) > 1}
        own_coords |= {dim: flattened(labels).to_numpy() for dim, labels in tuples.items()}
        return cls(own_coords | dict(coords or {}), own_dims | dict(dims or {}), tuples)

    def dataset(self, arrays: Mapping[str, Array], sample_dims: Sequence[str] = ()) -> xr.Dataset:
        attrs = library_attrs()
        dims, lengths, fits = {}, dict[str, int](), True
        for name, values in arrays.items():
            dims[name] = dim_names(name, self.dims.get(name, ()), values.ndim - len(sample_dims))
            fits &= len(sample_dims) + len(dims[name]) == values.ndim
            for dim, length in zip([*sample_dims, *dims[name]], values.shape, strict=False):
                coord = self.coords.get(dim, range(length))
                fits &= lengths.setdefault(dim, length) == length == len(coord)
        if not fits:  # PyMC pads such variables, and warns
            padded: xr.Dataset = dict_to_dataset_drop_incompatible_coords(
                dict(arrays),
                coords=dict(self.coords),
                dims=dims,
                sample_dims=list(sample_dims),
                attrs=attrs,
                check_conventions=False,
            )
            return padded
        # ArviZ would copy every coord for each variable, and then align them all.
        variables = {n: xr.Variable([*sample_dims, *dims[n]], x) for n, x in arrays.items()}
        if both := variables.keys() & lengths.keys():
            raise ValueError(f"{quoted(both)} cannot be the name of both a variable and a dim")
        indexes = {dim: self._index(dim, length) for dim, length in lengths.items()}
        created = {
            "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
            "creation_library": "conjmc",
            "creation_library_version": version(),
            "creation_library_language": "Python",
            "sample_dims": list(sample_dims),
        }
        return aligned_dataset(variables, indexes, created | attrs)

    def _index(self, dim: str, length: int) -> PandasIndex:
        if dim in self.coords:
            labels = xr.Variable([dim], self.coords[dim]).to_index_variable()
            return PandasIndex.from_variables({dim: labels}, options={})
        first = index_origin()
        return PandasIndex(pd.RangeIndex(first, first + length, name=dim), dim, np.dtype(np.int64))


def dim_names(name: str, given: Sequence[str | None], ndim: int) -> list[str]:
    """As in PyMC, the axes that have no dim are numbered among themselves."""
    unnamed = (f"{name}_dim_{number}" for number in itertools.count())
    return [dim or next(unnamed) for dim in (*given, *[None] * (ndim - len(given)))]


def element_labels(name: str, indexes: Iterable[Iterable[Any]]) -> list[str]:
    """As ArviZ writes them, in C order, from the labels along each axis."""
    keys = itertools.product(*indexes)
    return [f"{name}[{', '.join(map(str, key))}]" if key else name for key in keys]


def library_attrs() -> dict[str, str]:
    return {"inference_library": "conjmc", "inference_library_version": version()}


@functools.cache
def version() -> str:
    return importlib.metadata.version("conjmc")


def name_list(var_names: Iterable[str]) -> list[str]:
    wanted = list(var_names) if isinstance(var_names, Iterable) else [var_names]
    wanted = [var_names] if isinstance(var_names, str) else wanted
    if not wanted or not all(isinstance(name, str) for name in wanted):
        raise ValueError(f"`var_names` must be a list of one or more names, not {var_names!r}")
    return wanted


def stored_names(graph: ModelGraph, var_names: Iterable[str] | None = None) -> list[str]:
    available = [*(variable.name for variable in graph.free), *graph.deterministics]
    if var_names is None:
        return available
    wanted = name_list(var_names)
    if unknown := set(wanted).difference(available):
        raise ValueError(
            f"`var_names` has {quoted(unknown)}, but the free variables and Deterministics are "
            f"{quoted(available)}"
        )
    return [name for name in available if name in wanted]


def named_arrays(
    graph: ModelGraph, names: list[str], draws: Mapping[str, Array], count: int
) -> dict[str, Array]:
    """The draws of free variables and Deterministics, with the axes that the user gave them."""
    computed = [name for name in names if name in graph.deterministics]
    arrays = compute_deterministics(graph, computed, draws, count)
    for name in set(names).difference(computed):
        arrays[name] = graph.variables[name].to_user_axes(draws[name])
    return {name: arrays[name] for name in names}


def posterior_group(idata: xr.DataTree) -> xr.Dataset:
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"`idata` must be a DataTree, not {type(idata).__name__}.")
    if "posterior" not in idata.children:
        raise ValueError("`idata` has no posterior group.")
    return idata.children["posterior"].to_dataset()


def user_draws(graph: ModelGraph, run: Run) -> dict[str, Array]:
    """With the axes that the user gave them."""
    free = {variable.name: variable for variable in graph.free}
    return {
        name: free[name].to_user_axes(x) if name in free else x for name, x in run.draws.items()
    }


def to_tree(graph: ModelGraph, labels: Labels, run: Run) -> xr.DataTree:
    groups = {"posterior": labels.dataset(user_draws(graph, run), ["chain", "draw"])}
    groups["posterior"].attrs.update(run.attrs)
    # Scripts count divergences whatever the sampler, and one without trajectories has none.
    shape = tuple(groups["posterior"].sizes.get(dim, 0) for dim in ("chain", "draw"))
    stats = {"diverging": np.zeros(shape, bool), **run.stats}
    groups["sample_stats"] = Labels({}, {}).dataset(stats, ["chain", "draw"])
    groups["observed_data"] = labels.dataset(graph.observed_data())
    groups["constant_data"] = labels.dataset(graph.constant_data())
    return with_groups(groups)
