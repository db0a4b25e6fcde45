"""Connected components of named things."""

from collections.abc import Iterable, Set


def connected(links: Iterable[Set[str]]) -> list[set[str]]:
    """Merge the sets that overlap. The result is in the order of the first link of each."""
    links, linked = list(links), dict[str, set[str]]()
    for names in links:
        largest, *others = sorted((linked.setdefault(n, {n}) for n in names), key=len, reverse=True)
        for name in set[str]().union(*(other for other in others if other is not largest)):
            largest.add(name)
            linked[name] = largest
    return list({id(found): found for found in (linked[min(names)] for names in links)}.values())
