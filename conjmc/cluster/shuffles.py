"""Refuses to pair rows by position unless Dask is known to keep them in one order.

A shuffle's rows come in the order in which its tasks finish, or in one that depends on which
columns are read. Whatever Dask calls it, it needs a task that gathers several blocks of one
collection. So each such task counts as a shuffle, unless it is known to be none.
"""

import re
from collections.abc import Mapping
from typing import Any

from conjmc.cluster.pairing import is_frame
from conjmc.cluster.tasks import Graph, Key
from conjmc.errors import quoted

# Reductions, and tasks that join neighbouring blocks.
_KEEPS_ORDER = re.compile(
    r".+-(tree|partial|aggregate)|seriesquantile(dask|tdigest)"
    r"|repartition(tofewer|divisions|size)|from-dask-array"
)


def check_shuffles(columns: Mapping[str, Any], graph: Graph, keys: Mapping[str, list[Key]]) -> bool:
    """Whether only their labels pair the rows, as the columns come from different shuffles.

    `graph` has the blocks `keys` of the lazy ones. Labels can prove the order only in sorted
    indexes, as a merge numbers its rows anew. With any others, this raises.
    """
    if len(columns) < 2:
        return False
    found = dict.fromkeys(columns, frozenset[Key]())
    for name, blocks in keys.items():
        if is_frame(values := columns[name]):
            found[name] = _shuffles(graph, blocks)
        else:  # optimising has merged its layers
            found[name] = _shuffles(layered := values.__dask_graph__(), list(layered))
    is_parted = len(set(found.values())) > 1
    if is_parted and not all(is_frame(x) and x.known_divisions for x in columns.values()):
        raise ValueError(
            f"The rows of {quoted(name for name in found if found[name])} come from a Dask "
            "shuffle, merge or sort of their own, or from a step that may be one, so their order "
            "need not be that of the others. Pass the columns of one DataFrame as they are, or "
            "`persist()` it before taking them."
        )
    return is_parted


def _shuffles(graph: Any, keys: list[Key]) -> frozenset[Key]:
    """The tasks behind `keys` that gather blocks, and are not known to keep their order."""
    from dask.optimization import cull
    from dask.utils import key_split

    found = set()
    for key, inputs in cull(dict(graph), keys)[1].items():
        sources = [x[0] if isinstance(x, tuple) else key_split(x) for x in set(inputs)]
        if len(set(sources)) < len(sources) and not (
            _KEEPS_ORDER.fullmatch(key_split(key))
            or _is_array_operation(graph, key)
            or set(map(key_split, sources)) == {"rechunk-transfer"}
        ):
            found.add(key)
    return frozenset(found)


def _is_array_operation(graph: Any, key: Key) -> bool:
    """Whether it makes a block of a Dask array from other collections, and so goes by position."""
    layer = getattr(graph, "layers", {}).get(name := key[0] if isinstance(key, tuple) else key)
    kind = (getattr(layer, "collection_annotations", None) or {}).get("type")
    return kind == "dask.array.core.Array" and bool(graph.dependencies[name])
