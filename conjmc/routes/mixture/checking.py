"""Holds a density by labels to PyMC's, with explicit labels drawn and the others summed out."""

from collections.abc import Mapping

import numpy as np

from conjmc.eliminate import guard
from conjmc.errors import quoted
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.labelling import draw_labels
from conjmc.routes.mixture.parameters import is_possible
from conjmc.routes.mixture.read.labels import Labels

# PyMC allows such values as long as no row has that label, which no sum over the labels can follow.
INVALID = "Some values of {} make a component's parameters invalid"


def check_density(
    graph: ModelGraph, labels: Labels, values: Mapping[str, Array], rest: Array, logits: Array
) -> None:
    """At a batch of `values`. `rest` has all the terms but the (component, label) `logits`."""
    # Any possible label will do, and unlikely ones test more of the terms.
    drawn = draw_labels(np.where(is_possible(logits), 0, -np.inf), np.random.default_rng(0))
    count = sum(x.size for x in labels.explicit.values())
    logps = rest + np.take_along_axis(logits, drawn[None], 0)[0, :count].sum(0)
    logps += np.logaddexp.reduce(logits[:, count:]).sum(0)
    usable = np.flatnonzero(np.isfinite(logps) | (np.arange(len(logps)) == 0))
    for index in usable[::-1][: guard.points_for(graph)]:
        point = {name: x[index, ...] for name, x in values.items()}
        point |= {name: drawn[x, index].astype(np.int64) for name, x in labels.explicit.items()}
        guard.check_joint(graph, point, logps[index], f"The density of {quoted(point)}")
