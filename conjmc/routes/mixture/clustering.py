"""Random clusterings of a table's rows, of several kinds, so that they lead to different modes."""

import enum

import numpy as np

from conjmc.numerics.arrays import Array

_LLOYD_STEPS = 4


class Clustering(enum.Enum):
    K_MEANS = enum.auto()  # from the centres of k-means++
    FEW_COLUMNS = enum.auto()  # the same, with most columns counting for little
    ROUGH = enum.auto()  # about those centres as they are, and perhaps with fewer
    RANDOM = enum.auto()
    EMPTY = enum.auto()  # it leaves a component or more with no rows
    TINY = enum.auto()  # it gives those a few rows that are close together
    ANY_CENTRES = enum.auto()  # about rows that are taken at random
    SLICES = enum.auto()  # across some direction


USUAL = Clustering.K_MEANS, Clustering.FEW_COLUMNS, Clustering.ROUGH, Clustering.RANDOM
RARE = Clustering.EMPTY, *[Clustering.TINY] * 2, Clustering.ANY_CENTRES, *[Clustering.SLICES] * 2


def cluster(table: Array, components: int, kind: Clustering, rng: np.random.Generator) -> Array:
    """A label for each row. The columns are standardised."""
    if kind is Clustering.RANDOM:
        return rng.choice(components, len(table), p=rng.dirichlet(np.ones(components)))
    if kind is Clustering.SLICES:
        places = table @ rng.standard_normal(table.shape[1]) ** 3
        cuts = np.sort(rng.choice(places, components - 1))
        return np.asarray(rng.permutation(components)[np.searchsorted(cuts, places)])
    if kind in (Clustering.FEW_COLUMNS, Clustering.ROUGH):
        table = table * rng.exponential(size=table.shape[1]) ** 2
    count = components
    if kind is Clustering.ROUGH:
        count = int(rng.integers((components + 1) // 2, components + 1))
    elif kind in (Clustering.EMPTY, Clustering.TINY):
        count = max(components - int(rng.geometric(0.7)), 1)
    means = _centres(table, count, kind is not Clustering.ANY_CENTRES, rng)
    for _ in range(1 + _LLOYD_STEPS * (kind not in (Clustering.ROUGH, Clustering.ANY_CENTRES))):
        labels = np.argmax(2 * table @ means.T - np.sum(means**2, axis=1), axis=1)
        members = labels == np.arange(count)[:, None]
        means = members @ table / np.maximum(members.sum(1, keepdims=True), 1)
    for spare in range(count, components) if kind is Clustering.TINY else ():
        misfits = np.sum((table - means[labels % count]) ** 2, axis=1) * (labels < count)
        seed = np.argmax(misfits * rng.exponential(size=len(table)) ** 2)
        gaps = np.sum((table - table[seed]) ** 2, axis=1)
        labels[np.argsort(gaps)[: rng.geometric(0.45)]] = spare
        if rng.random() < 0.4:
            break
    return np.asarray(rng.permutation(components)[labels])


def _centres(table: Array, count: int, far_apart: bool, rng: np.random.Generator) -> Array:
    """Random rows. If `far_apart`, a row's odds are its squared distance from those before."""
    centres, nearest = [], np.ones(len(table))
    for _ in range(count):
        odds = nearest * far_apart + 1e-9 * (nearest.mean() + 1e-100)
        row = np.searchsorted(odds.cumsum(), rng.random() * odds.sum()) % len(table)
        centres.append(table[row])
        gaps = np.sum((table - centres[-1]) ** 2, axis=1)
        nearest = np.minimum(nearest, gaps) if centres[1:] else gaps
    return np.array(centres)
