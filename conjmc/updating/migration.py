"""Reads what files of format 1 describe in another way."""

import dataclasses
import re
from collections.abc import Mapping

from conjmc.graph.read.hurdles import is_hurdle
from conjmc.updating import signature
from conjmc.updating.signature import Signature
from conjmc.updating.statistics import SufficientStats
from conjmc.updating.updatable import UpdatableModel


def with_current_coords(saved: Signature, updatable: UpdatableModel) -> Signature:
    """Format 1 spells a label of several levels, as from a pivot table, as NumPy prints a row.

    It also lacks the labels of a dim that no variable has, so the model's are taken on trust.
    """
    texts = dict(saved.texts)
    for dim, labels in updatable.coords.items():
        rows = texts.get(("coords", dim), [])
        levels = (re.findall(r"'(.*?)'|([-\d.]+)(?=[ \]])", row) for row in rows)
        flat = [", ".join(filter(None, map("".join, x))).replace(" 00:00:00", "") for x in levels]
        if rows and all(row.startswith("[") for row in rows) and flat == list(labels):
            texts["coords", dim] = flat
    texts.update(signature.picked(updatable, [dim for about, dim in texts if about == "coords"]))
    return dataclasses.replace(saved, texts=texts)


def from_mixtures(
    saved: Signature, statistics: Mapping[str, SufficientStats], updatable: UpdatableModel
) -> dict[str, SufficientStats] | None:
    """Format 1 describes a hurdle as the mixture that PyMC holds, and keeps its rows.

    Returns the statistics in the layout of `updatable`; None unless the file is such a one.
    """
    graph = updatable.graph
    mixtures = {
        name: dataclasses.replace(v, node=v.symbol.owner, distribution=None, size=None)
        for name, v in graph.variables.items()
        if is_hurdle(v) and name in updatable.summarisers
    }
    if not mixtures:
        return None
    graph = dataclasses.replace(graph, variables={**graph.variables, **mixtures})
    earlier = UpdatableModel(graph, updatable.coords, updatable.dims)
    if signature.difference(saved, earlier):
        return None
    moved = dict(statistics)
    for name in mixtures.keys() & statistics.keys():
        symbols = [input_.symbol for input_ in earlier.summarisers[name].inputs]
        batches = (dict(zip(symbols, rows, strict=True)) for rows in statistics[name].kept)
        inputs = updatable.summarisers[name].inputs
        kept = (tuple(batch.get(x.symbol, x.data) for x in inputs) for batch in batches)
        moved[name] = SufficientStats(kept=tuple(kept))
    return moved
