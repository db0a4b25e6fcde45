"""Reduces rows that Dask holds, where they lie. Dask is imported only once it is met."""

import itertools
import math
import operator
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.arrays import Array, Shape
from conjmc.errors import quoted

type Key = Any
type Graph = dict[Key, Any]

_FAN_IN = 8


def is_lazy(values: Any) -> bool:
    """Whether `values` is a Dask collection, or an xarray object over one."""
    if not hasattr(type(values), "__dask_graph__"):
        return False
    return bool(values.chunks) if isinstance(values, xr.DataArray | xr.Dataset) else True


def reduce_rows[T](
    columns: Mapping[str, Any],
    reduce: Callable[[dict[str, Any]], T],
    combine: Callable[[Sequence[T]], T],
) -> T:
    """Reduce blocks of rows and combine the results in a tree, on the active Dask scheduler.

    Rows pair by position, and those that carry labels must carry the same. DataFrames with equally
    many partitions, and arrays with known chunks, are read once. Otherwise rows are counted first.

    Parameters
    ----------
    columns : mapping
        Lazy or in-memory arrays, Series, DataFrames or DataArrays, with rows along the first axis.
    reduce : callable
        Gets the same rows of each, in memory and with their labels; there may be none. Threads
        can call it at once, and a block whose worker died is reduced again.
    combine : callable
        Gets one or more consecutive results, in row order.

    Raises
    ------
    ValueError
        If the rows cannot be paired.
    """
    from dask.task_spec import TaskRef

    graph, level, _ = _apply(columns, reduce)
    shared = _share(graph, combine)
    while len(level) > 1:
        groups = itertools.batched(map(TaskRef, level), _FAN_IN)
        level = _add(graph, "combine", [(_on_results, shared, *group) for group in groups])
    result: T = _compute(graph, level[0])
    return result


def map_rows(
    columns: Mapping[str, Any],
    function: Callable[[dict[str, Any]], Sequence[Array]],
    row_shapes: Sequence[Shape],
) -> list[Any]:
    """Dask arrays of what `function` gives for each block: float arrays with a row for each row.

    Blocks are as in `reduce_rows`, and nothing is computed unless their rows must be counted.
    """
    import dask.array as da
    from dask.task_spec import Task, TaskRef

    graph, results, lengths = _apply(columns, function)
    arrays = []
    for place, shape in enumerate(row_shapes):
        name = _fresh("map")
        keys = [(name, i, *[0] * len(shape)) for i in range(len(results))]
        own = {
            k: Task(k, operator.getitem, TaskRef(r), place)
            for k, r in zip(keys, results, strict=True)
        }
        arrays.append(da.Array(graph | own, name, (lengths, *((n,) for n in shape)), dtype=float))
    return arrays


def _apply(
    columns: Mapping[str, Any], function: Callable[[dict[str, Any]], Any]
) -> tuple[Graph, list[Key], tuple[float, ...]]:
    """A graph that calls `function` on each block, their keys, and their lengths or NaN."""
    from dask.task_spec import TaskRef

    lazy = {name: values for name, values in columns.items() if is_lazy(values)}
    graph, keys = _blocks(lazy)
    if len(lazy) == len(columns) and _split_alike(lazy, keys):
        blocks = [list(map(TaskRef, keys[name])) for name in columns]
        first = next(iter(lazy.values()))
        lengths = (math.nan,) * len(blocks[0]) if _is_frame(first) else first.chunks[0]
    else:
        blocks, lengths = _cut_alike(columns, graph, keys)
    shared = _share(graph, function)
    calls = [(_on_block, shared, list(columns), *block) for block in zip(*blocks, strict=True)]
    return graph, _add(graph, "block", calls), lengths


def _share(graph: Graph, function: Callable[..., Any]) -> Any:
    """One node for all the tasks that need it. A fresh name spares Dask from hashing it."""
    from dask.task_spec import DataNode, TaskRef

    key = _fresh("function")
    graph[key] = DataNode(key, function)
    return TaskRef(key)


def _on_block[T](function: Callable[[dict[str, Any]], T], names: list[str], *values: Any) -> T:
    block = dict(zip(names, values, strict=True))
    _check_paired(block)
    return function(block)


def _on_results[T](combine: Callable[[Sequence[T]], T], *results: T) -> T:
    return combine(results)


def _blocks(lazy: Mapping[str, Any]) -> tuple[Graph, dict[str, list[Key]]]:
    """One graph for all, so that a common source is read once, and the keys of their blocks."""
    from dask.base import collections_to_expr
    from dask.core import flatten

    frames = {name: values for name, values in lazy.items() if _is_frame(values)}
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
        keys |= {name: list(flatten(own)) for name, own in zip(names, nested, strict=True)}
    return graph, keys


def _is_frame(values: Any) -> bool:
    return hasattr(type(values), "map_partitions") and values.ndim > 0


def _whole_rows(name: str, values: Any) -> Any:
    """The Dask array, chunked along its first axis alone."""
    array = values.data if isinstance(values, xr.DataArray) else values
    if not hasattr(type(array), "rechunk") or array.ndim == 0:
        raise ValueError(f"`{name}` has no rows: it must be an array, a Series or a DataFrame.")
    if any(map(math.isnan, array.shape[1:])):
        raise ValueError(f"`{name}` has rows of unknown size. Call its `compute_chunk_sizes()`.")
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1))


def _split_alike(lazy: Mapping[str, Any], keys: Mapping[str, list[Key]]) -> bool:
    """Whether blocks can be paired uncounted. Each pair is checked when it is reduced."""
    if all(map(_is_frame, lazy.values())):
        return len(set(map(len, keys.values()))) == 1
    return len(lazy) == 1 and not any(isinstance(x, xr.DataArray) for x in lazy.values())


def _cut_alike(
    columns: Mapping[str, Any], graph: Graph, keys: Mapping[str, list[Key]]
) -> tuple[list[list[Any]], tuple[float, ...]]:
    """Cut every variable wherever a block of any of them ends. The pieces' lengths come second."""
    from dask.task_spec import TaskRef

    lengths = _lengths(columns, graph, keys)
    totals = {name: sum(lengths[name]) for name in columns}
    if len(set(totals.values())) > 1:
        counts = ", ".join(f"`{name}` has {total}" for name, total in totals.items())
        raise ValueError(f"The numbers of rows differ: {counts}.")
    pieces = list(_pieces(lengths))
    cut = []
    for name, values in columns.items():
        if name not in keys:
            cut.append([_slice(values, rows) for rows, _ in pieces])
            continue
        calls = []
        for rows, places in pieces:
            block, within = places[name]
            labels = _labels_of(values, rows)
            source = TaskRef(keys[name][block])
            calls.append((_piece, name, source, lengths[name][block], within, labels))
        cut.append(list(map(TaskRef, _add(graph, "rows", calls))))
    return cut, tuple(rows.stop - rows.start for rows, _ in pieces)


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
        elif _is_frame(values) or math.isnan(values.shape[0]):
            counted = _add(graph, "count", [(len, TaskRef(key)) for key in keys[name]])
            counts[name] = List(*map(TaskRef, counted))
        else:
            lengths[name] = values.chunks[0]
    if counts:
        found = _compute(graph, *_add(graph, "counts", [(list, List(*counts.values()))]))
        lengths.update(zip(counts, found, strict=True))
    return lengths


def _pieces(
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
        for name, own in lengths.items():
            used[name] += size
            if used[name] == own[block[name]] and block[name] + 1 < len(own):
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


def _piece(name: str, block: Any, length: int, rows: slice, labels: dict[str, Any] | None) -> Any:
    if len(block) != length:
        raise ValueError(
            f"A block of `{name}` has {len(block)} rows, where {length} were expected."
        )
    return _slice(block, rows) if labels is None else xr.DataArray(block[rows], **labels)


def _check_paired(block: Mapping[str, Any]) -> None:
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


def _index(values: Any) -> Any:
    if isinstance(values, xr.DataArray):
        return values.indexes.get(values.dims[0])
    return values.index if isinstance(values, pd.Series | pd.DataFrame) else None


def _fresh(label: str) -> str:
    return f"conjmc_{label}-{uuid.uuid4().hex}"


def _add(graph: Graph, label: str, calls: Sequence[tuple[Any, ...]]) -> list[Key]:
    """Add a task for each function with its arguments, and return their keys."""
    from dask.task_spec import Task

    name = _fresh(label)
    tasks = {(name, i): Task((name, i), *call) for i, call in enumerate(calls)}
    graph.update(tasks)
    return list(tasks)


def _compute(graph: Graph, key: Key) -> Any:
    from dask.delayed import Delayed

    return Delayed(key, graph).compute()
