"""Adds tasks to a Dask graph, and computes one."""

import uuid
from collections.abc import Sequence
from typing import Any

type Key = Any
type Graph = dict[Key, Any]


def fresh_key(label: str) -> str:
    return f"conjmc_{label}-{uuid.uuid4().hex}"


def add_tasks(graph: Graph, label: str, calls: Sequence[tuple[Any, ...]]) -> list[Key]:
    """Add a task for each function with its arguments, and return their keys."""
    from dask.task_spec import Task

    name = fresh_key(label)
    tasks = {(name, i): Task((name, i), *call) for i, call in enumerate(calls)}
    graph.update(tasks)
    return list(tasks)


def compute_key(graph: Graph, key: Key) -> Any:
    from dask.delayed import Delayed

    return Delayed(key, graph).compute()
