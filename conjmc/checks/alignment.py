"""From labelled posteriors to arrays of (element, chain, draw) that list elements alike."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.checks.ranks import Draws
from conjmc.checks.two_sample import MIN_DRAWS_PER_CHAIN

SAMPLE_DIMS = ("chain", "draw")


@dataclass(frozen=True)
class AlignedVariable:
    """One variable's draws in both samples, with an ArviZ-style label for each element."""

    name: str
    labels: list[str]
    candidate: Draws
    reference: Draws


def posterior_group(idata: xr.DataTree) -> xr.Dataset:
    """Take the posterior draws out of `idata`."""
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"`idata` must be a DataTree, not {type(idata).__name__}.")
    if "posterior" not in idata.children:
        raise ValueError("`idata` has no posterior group.")
    return idata.children["posterior"].to_dataset()


def align(name: str, candidate: xr.DataArray, reference: xr.DataArray) -> AlignedVariable:
    """Put the candidate's elements in the reference's order, by dim name and by label."""
    dims = [dim for dim in reference.dims if dim not in SAMPLE_DIMS]
    found, found_dims = _samples_last(name, candidate, dims)
    expected, _ = _samples_last(name, reference, dims)
    if found.shape[:-2] != expected.shape[:-2]:
        raise ValueError(
            f"`{name}` has shape {found.shape[:-2]} in `idata`, "
            f"but {expected.shape[:-2]} in the model."
        )
    indexes = [reference.get_index(dim) for dim in dims]
    for axis, (dim, found_dim, wanted) in enumerate(zip(dims, found_dims, indexes, strict=True)):
        given = candidate.get_index(found_dim)
        # Counting from 0 is what ArviZ does for want of labels, unless the model's are the same.
        unlabelled = given.equals(pd.RangeIndex(len(given))) and (
            found_dim != dim or not given.isin(wanted).all()
        )
        if not unlabelled and not given.equals(wanted):
            found = found.take(_positions(name, dim, given, wanted), axis=axis)
    labels = [
        f"{name}[{', '.join(map(str, key))}]" if key else name
        for key in itertools.product(*indexes)
    ]
    return AlignedVariable(
        name,
        labels,
        candidate=found.reshape(len(labels), *found.shape[-2:]),
        reference=expected.reshape(len(labels), *expected.shape[-2:]),
    )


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
