"""Applies functions to blocks of rows, where they lie."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from conjmc.cluster.pairing import (
    blocks_of,
    check_paired,
    cut_alike,
    in_declared_order,
    is_frame,
    is_lazy,
    split_alike,
)
from conjmc.cluster.shuffles import check_shuffles
from conjmc.cluster.tasks import Graph, Key, add_tasks, compute_key, fresh_key
from conjmc.numerics.arrays import Array, Shape

_FAN_IN = 8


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
        level = add_tasks(graph, "combine", [(_on_results, shared, *group) for group in groups])
    result: T = compute_key(graph, level[0])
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
        name = fresh_key("map")
        keys = [(name, i, *[0] * len(shape)) for i in range(len(results))]
        tasks = {
            k: Task(k, operator.getitem, TaskRef(r), place)
            for k, r in zip(keys, results, strict=True)
        }
        arrays.append(da.Array(graph | tasks, name, (lengths, *((n,) for n in shape)), dtype=float))
    return arrays


def _apply(
    columns: Mapping[str, Any], function: Callable[[dict[str, Any]], Any]
) -> tuple[Graph, list[Key], tuple[float, ...]]:
    """A graph that calls `function` on each block, their keys, and their lengths or NaN."""
    from dask.task_spec import TaskRef

    lazy = {name: values for name, values in columns.items() if is_lazy(values)}
    graph, keys = blocks_of(lazy)
    by_label = check_shuffles(columns, graph, keys)
    if len(lazy) == len(columns) and split_alike(lazy, keys):
        blocks = [list(map(TaskRef, keys[name])) for name in columns]
        first = next(iter(lazy.values()))
        lengths = (math.nan,) * len(blocks[0]) if is_frame(first) else first.chunks[0]
    else:
        blocks, lengths = cut_alike(columns, graph, keys)
    headers = {name: x.columns for name, x in lazy.items() if is_frame(x) and x.ndim == 2}
    shared = _share(graph, functools.partial(_on_block, function, list(columns), headers, by_label))
    calls = [(operator.call, shared, *block) for block in zip(*blocks, strict=True)]
    return graph, add_tasks(graph, "block", calls), lengths


def _share(graph: Graph, function: Callable[..., Any]) -> Any:
    """One node for all the tasks that need it. A fresh name spares Dask from hashing it."""
    from dask.task_spec import DataNode, TaskRef

    key = fresh_key("function")
    graph[key] = DataNode(key, function)
    return TaskRef(key)


def _on_block[T](
    function: Callable[[dict[str, Any]], T],
    names: list[str],
    headers: Mapping[str, Any],
    by_label: bool,
    *values: Any,
) -> T:
    """`headers` has the columns of each Dask DataFrame."""
    block = dict(zip(names, values, strict=True))
    for name, columns in headers.items():
        block[name] = in_declared_order(name, block[name], columns)
    check_paired(block, by_label)
    return function(block)


def _on_results[T](combine: Callable[[Sequence[T]], T], *results: T) -> T:
    return combine(results)
