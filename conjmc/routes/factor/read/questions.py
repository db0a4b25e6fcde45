"""Gathers the columns of a categorical factor model into the softmaxes that they belong to."""

import numpy as np

from conjmc.forms.base import Unsupported
from conjmc.likelihoods.softmax import Items, Softmax
from conjmc.routes.factor.kernels.model import Table
from conjmc.routes.factor.read.layout import Layout
from conjmc.routes.factor.read.reading import Reading


def gather_items(reading: Reading, layout: Layout, side: int, table: Table) -> Softmax:
    rows, columns = layout.places[side], layout.places[1 - side]
    count, width = table.values.shape
    references, found = np.zeros((count, width)), set[tuple[int, ...]]()
    for question in reading.questions:
        first, shape = question.views[0], reading.views[question.views[0]].values.shape
        if any(np.any(rows[view] != rows[first]) for view in question.views):
            raise Unsupported("levels of one answer that have different scores")
        levels = np.stack(np.broadcast_arrays(*(columns[view] for view in question.views)), axis=-1)
        implicit = () if question.reference is None else (-1,)
        found |= {
            implicit + tuple(item)
            for item in np.unique(levels.reshape(-1, levels.shape[-1]), axis=0).tolist()
        }
        if question.reference is not None:
            cells = tuple(np.broadcast_to(x[first], shape) for x in (rows, columns))
            np.add.at(references, cells, question.reference)
    if sum(column >= 0 for item in found for column in item) != width:
        raise Unsupported("loadings that several softmaxes share")

    items = []
    for size in sorted({len(item) for item in found} - {1}):
        item_columns = np.array(sorted(item for item in found if len(item) == size)).T
        counts = table.weighted.T[item_columns]
        counts[0] = np.where(item_columns[0, :, None] < 0, references.T[item_columns[1]], counts[0])
        items.append(Items(item_columns, np.ascontiguousarray(counts[1:]), counts.sum(0)))
    if not items or any(len(item) == 1 for item in found):
        raise Unsupported("a variable with a single level")
    return Softmax(items, width)
