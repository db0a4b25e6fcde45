"""Cuts collections into blocks that hold the same rows of each."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.cluster.tasks import Graph, Key, add_tasks, compute_key
from conjmc.errors import quoted
from conjmc.numerics.arrays import is_permutation


def is_lazy(values: Any) -> bool:
    """Whether `values` is a Dask collection, or an xarray object over one."""
    if not hasattr(type(values), "__dask_graph__"):
        return False
    return bool(values.chunks) if isinstance(values, xr.DataArray | xr.Dataset) else True


def blocks_of(lazy: Mapping[str, Any]) -> tuple[Graph, dict[str, list[Key]]]:
    """One graph for all, so that a common source is read once, and the keys of their blocks."""
    from dask.base import collections_to_expr
    from dask.core import flatten

    frames = {name: values for name, values in lazy.items() if is_frame(values)}
    arrays = {name: _whole_rows(name, lazy[name]) for name in lazy if name not in frames}
    plans = []
    if frames:
        # The optimiser less its tuning, which merges more partitions the fewer columns it reads.
        plan = collections_to_expr(list(frames.values())).simplify()
        plans.append((frames, plan.lower_completely().simplify()))
    if arrays:
        plans.append((arrays, collections_to_expr(list(arrays.values())).optimize()))
    graph: Graph = {}
    keys: dict[str, list[Key]] = {}
    for names, plan in plans:
        graph.update(plan.__dask_graph__())
        nested = plan.__dask_keys__() if len(names) > 1 else [plan.__dask_keys__()]
        keys |= {name: list(flatten(blocks)) for name, blocks in zip(names, nested, strict=True)}
    return graph, keys


def is_frame(values: Any) -> bool:
    return hasattr(type(values), "map_partitions") and values.ndim > 0


def _whole_rows(name: str, values: Any) -> Any:
    """The Dask array, chunked along its first axis alone."""
    array = values.data if isinstance(values, xr.DataArray) else values
    if not hasattr(type(array), "rechunk") or array.ndim == 0:
        raise ValueError(f"`{name}` has no rows: it must be an array, a Series or a DataFrame.")
    if any(map(math.isnan, array.shape[1:])):
        raise ValueError(f"`{name}` has rows of unknown size. Call its `compute_chunk_sizes()`.")
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1))


def split_alike(lazy: Mapping[str, Any], keys: Mapping[str, list[Key]]) -> bool:
    """Whether blocks can be paired uncounted. Each pair is checked when it is reduced."""
    if all(map(is_frame, lazy.values())):
        return len(set(map(len, keys.values()))) == 1
    return len(lazy) == 1 and not any(isinstance(x, xr.DataArray) for x in lazy.values())


def cut_alike(
    columns: Mapping[str, Any], graph: Graph, keys: Mapping[str, list[Key]]
) -> tuple[list[list[Any]], tuple[float, ...]]:
    """The blocks of every variable, cut wherever a block of any ends, and their lengths."""
    from dask.task_spec import TaskRef

    lengths = _lengths(columns, graph, keys)
    totals = {name: sum(lengths[name]) for name in columns}
    if len(set(totals.values())) > 1:
        counts = ", ".join(f"`{name}` has {total}" for name, total in totals.items())
        raise ValueError(f"The numbers of rows differ: {counts}.")
    runs = list(_runs(lengths))
    cut = []
    for name, values in columns.items():
        if name not in keys:
            cut.append([_slice(values, rows) for rows, _ in runs])
            continue
        calls = []
        for rows, places in runs:
            block, within = places[name]
            labels = _labels_of(values, rows)
            source = TaskRef(keys[name][block])
            calls.append((_cut, name, source, lengths[name][block], within, labels))
        cut.append(list(map(TaskRef, add_tasks(graph, "rows", calls))))
    return cut, tuple(rows.stop - rows.start for rows, _ in runs)


def _lengths(
    columns: Mapping[str, Any], graph: Graph, keys: Mapping[str, list[Key]]
) -> dict[str, Sequence[int]]:
    """The number of rows in each block. Those that Dask does not know are counted."""
    from dask.task_spec import List, TaskRef

    lengths: dict[str, Sequence[int]] = {}
    counts = {}
    for name, values in columns.items():
        if name not in keys:
            if np.ndim(values) == 0:
                raise ValueError(f"`{name}` has no rows: it is a single value.")
            lengths[name] = [len(values)]
        elif is_frame(values) or math.isnan(values.shape[0]):
            counted = add_tasks(graph, "count", [(len, TaskRef(key)) for key in keys[name]])
            counts[name] = List(*map(TaskRef, counted))
        else:
            lengths[name] = values.chunks[0]
    if counts:
        found = compute_key(graph, *add_tasks(graph, "counts", [(list, List(*counts.values()))]))
        lengths.update(zip(counts, found, strict=True))
    return lengths


def _runs(
    lengths: Mapping[str, Sequence[int]],
) -> Iterator[tuple[slice, dict[str, tuple[int, slice]]]]:
    """Runs of rows that lie in one block of each variable: overall, and which block and where."""
    block, used = dict.fromkeys(lengths, 0), dict.fromkeys(lengths, 0)
    start, more = 0, True
    while more:
        size = min(lengths[name][block[name]] - used[name] for name in lengths)
        places = {name: (block[name], slice(used[name], used[name] + size)) for name in lengths}
        yield slice(start, start + size), places
        start, more = start + size, False
        for name, sizes in lengths.items():
            used[name] += size
            if used[name] == sizes[block[name]] and block[name] + 1 < len(sizes):
                block[name], used[name], more = block[name] + 1, 0, True


def _slice(values: Any, rows: slice) -> Any:
    return values.iloc[rows] if isinstance(values, pd.Series | pd.DataFrame) else values[rows]


def _labels_of(values: Any, rows: slice) -> dict[str, Any] | None:
    """What makes a DataArray of these rows, less any coords that are lazy themselves."""
    if not isinstance(values, xr.DataArray):
        return None
    coords = values.coords.to_dataset()
    coords = coords.drop_vars([name for name in coords.coords if is_lazy(coords[name])])
    coords = coords.isel({values.dims[0]: rows}, missing_dims="ignore")
    return {"coords": coords.coords, "dims": values.dims, "name": values.name}


def _cut(name: str, block: Any, length: int, rows: slice, labels: dict[str, Any] | None) -> Any:
    if len(block) != length:
        raise ValueError(
            f"A block of `{name}` has {len(block)} rows, where {length} were expected."
        )
    return _slice(block, rows) if labels is None else xr.DataArray(block[rows], **labels)


def in_declared_order(name: str, partition: Any, columns: Any) -> Any:
    """Dask does not hold a partition to its frame's `columns`: each file may have its own order."""
    found = partition.columns
    if found.equals(columns):
        return partition
    if not is_permutation(found, columns):
        raise ValueError(
            f"A partition of `{name}` has the columns {found.tolist()}, "
            f"where its DataFrame has {columns.tolist()}."
        )
    return partition.iloc[:, found.get_indexer(columns)]


def check_paired(block: Mapping[str, Any], by_label: bool) -> None:
    """`by_label` if nothing but the labels shows that the rows are in one order."""
    if len(set(map(len, block.values()))) > 1:
        counts = ", ".join(f"`{name}` has {len(values)}" for name, values in block.items())
        raise ValueError(
            f"The numbers of rows in a partition differ: {counts}. "
            "Take them from one DataFrame, after any filtering."
        )
    indexes = [(name, i) for name, values in block.items() if (i := _index(values)) is not None]
    for (first, left), (second, right) in itertools.pairwise(indexes):
        if len(left) and not left.equals(right):
            raise ValueError(
                f"The rows of {quoted([first, second])} have different labels, or another order. "
                "Take them from one DataFrame, or pass arrays to pair them by position."
            )
    if by_label and not all(index.is_unique for _, index in indexes):
        raise ValueError(
            f"The rows of {quoted(block)} come from different Dask shuffles, and repeated labels "
            "cannot pair them. Take them from one DataFrame, after `set_index` and `persist()`."
        )


def _index(values: Any) -> Any:
    if isinstance(values, xr.DataArray):
        return values.indexes.get(values.dims[0])
    return values.index if isinstance(values, pd.Series | pd.DataFrame) else None
