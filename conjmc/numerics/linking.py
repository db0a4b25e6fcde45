"""Connected components of graphs."""

from collections.abc import Hashable, Iterable, Set

import numpy as np
import scipy

from conjmc.numerics.arrays import Array


def connected[Name: Hashable](links: Iterable[Set[Name]]) -> list[set[Name]]:
    """Merge the sets that overlap. The result is in the order of the first link of each."""
    links, linked = list(links), dict[Name, set[Name]]()
    for names in links:
        largest, *others = sorted((linked.setdefault(n, {n}) for n in names), key=len, reverse=True)
        for name in set[Name]().union(*(other for other in others if other is not largest)):
            largest.add(name)
            linked[name] = largest
    return list(
        {id(found): found for found in (linked[next(iter(names))] for names in links)}.values()
    )


def component_labels(size: int, first: Array, second: Array) -> Array:
    """Number the components of `size` nodes from 0, where `first[i]` is linked to `second[i]`."""
    links = np.ones(len(first), dtype=bool), (first, second)
    graph = scipy.sparse.coo_array(links, shape=(size, size))
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1])
