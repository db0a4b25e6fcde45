"""Independent draws of a mixture's posterior, from a sum over every labelling.

Up to a dozen labels are enumerated. Of more, which take two values, a dynamic programme counts the
labellings that give each number of members and total. Scales are integrated over narrow cells.
"""

import itertools

import numpy as np
from scipy import special

from tests.random_models.integration import Unsure
from tests.random_models.mixtures.columns import Normal
from tests.random_models.mixtures.priors import TINY

DRAWS = 8000
_MOST_ENUMERATED, _MOST_TRIES, _WATCHED = 12, 100, 10
_COARSE, _NEGLIGIBLE = 8, 16.0  # every so many cells are tried, and kept within so much log mass


def solve(draft, rng):
    """The weights, the parameters and the watched labels, each with a first axis of draws."""
    statistics = label_statistics(draft)
    count, components = len(statistics[0]), len(draft.weights.a)
    if count <= _MOST_ENUMERATED:
        sums, members, subsets, logps = _enumerated(statistics, components)
    else:
        sums, members, subsets, logps = _counted(draft.columns[0], *statistics)
    logps = logps + draft.weights.log_evidence(members[subsets])
    shared = None
    for column, own in zip(draft.columns, sums, strict=True):
        if isinstance(column, Normal) and column.is_shared:
            shared = column, own
        else:
            logps += sum(column.log_evidence(own, k)[x] for k, x in enumerate(subsets.T))
    cells, table = _over_scale(*shared, subsets, logps) if shared else (None, logps[:, None])
    cumulative = special.softmax(table).cumsum()

    def draw():
        found = np.searchsorted(cumulative[:-1], rng.random(DRAWS))
        state, cell = np.divmod(found, table.shape[1])
        values = {"w": draft.weights.draw(members[subsets[state]], rng)}
        for column, own in zip(draft.columns, sums, strict=True):
            is_shared = shared and column is shared[0]
            given = [column.scale.draw(0, cells[cell], False, rng)] if is_shared else []
            each = [column.draw(own, x, k, rng, *given) for k, x in enumerate(subsets[state].T)]
            values |= {name: np.stack([x[name] for x in each], 1) for name in each[0]}
        return values

    values = _in_order(draw, draft.spelling.ordered) if draft.spelling.ordered else draw()
    odds = logits(draft, values).transpose(0, 2, 1).reshape(-1, components)
    return values | {"z": np.argmax(odds + rng.gumbel(size=odds.shape), 1).reshape(DRAWS, -1)}


def label_statistics(draft):
    owners = draft.spelling.owners
    return [
        (np.arange(owners.max() + 1)[:, None] == owners) @ x.statistics() for x in draft.columns
    ]


def watched(draft):
    """The labels that are compared. Any outliers are among them, as they come last."""
    count = draft.spelling.owners.max() + 1
    return np.arange(count) if count <= _WATCHED else np.r_[: _WATCHED - 2, count - 2 : count]


def logits(draft, values):
    """(draw, component, watched label)."""
    pairs = zip(draft.columns, label_statistics(draft), strict=True)
    terms = (column.log_likelihood(values, sums[watched(draft)]) for column, sums in pairs)
    return np.log(np.maximum(values["w"], TINY))[..., None] + sum(terms)


def _enumerated(statistics, components):
    """Each subset's sums and size; each labelling's subsets; and the log of its copies."""
    count = len(statistics[0])
    bits = np.arange(2**count)[:, None] >> np.arange(count) & 1
    labels = np.array(list(itertools.product(range(components), repeat=count)))
    subsets = np.column_stack([(labels == k) @ 2 ** np.arange(count) for k in range(components)])
    return [bits @ x for x in statistics], bits.sum(1), subsets, np.zeros(len(labels))


def _counted(column, statistics):
    """The same where each statistic is linear in y, but for squares whose sum alone matters."""
    y = column.y[:, 0, 1] if column.y.ndim > 1 else column.y
    steps = np.round((y - y.min()) / (0.5 if isinstance(column, Normal) else 1)).astype(int)
    copies, reach = np.zeros((len(y) + 1, steps.sum() + 1)), 1
    copies[0, 0] = 1
    for done, step in enumerate(np.sort(steps), 1):
        copies[1 : done + 1, step : step + reach] += copies[:done, :reach].copy()
        reach += step
    members, total = np.nonzero(copies)
    fit = np.linalg.lstsq(np.column_stack([np.ones(len(y)), steps]), statistics)[0]
    sums = np.round(np.column_stack([members, total]) @ fit, 6)
    if isinstance(column, Normal):  # all the scatter goes to the larger, or is shared
        between = sums[:, 2] ** 2 / np.maximum(members, 1)
        within = statistics[:, 3].sum() - between - between[::-1]
        sums[:, 3] = between + within * (1 + np.sign(2 * members - len(y))) / 2
    index = np.arange(len(sums))  # the complements are in the opposite order
    return [sums], members, np.column_stack([index, index[::-1]]), np.log(copies[members, total])


def _over_scale(column, sums, subsets, logps):
    """The cells of a shared scale that matter, and the (labelling, cell) log masses."""
    scales = column.scale.cells

    def table(cells):
        total = logps[:, None] + column.scale.log_masses(0)[cells]
        for k, own in enumerate(subsets.T):
            total += column.given_scale(sums.T[..., None], k, scales[cells])[0][own]
        return total

    coarse = np.arange(0, len(scales), _COARSE)
    masses = table(coarse).max(0)
    kept = coarse[masses > masses.max() - _NEGLIGIBLE]
    cells = np.arange(max(kept[0] - _COARSE, 0), min(kept[-1] + _COARSE, len(scales)))
    return cells, table(cells)


def _in_order(draw, name):
    """An order only cuts the posterior short."""
    kept = []
    while sum(len(x[name]) for x in kept) < DRAWS:
        if len(kept) == _MOST_TRIES:
            raise Unsure("too few draws are in order")
        values = draw()
        holds = np.all(np.diff(values[name]) > 0, axis=1)
        kept.append({key: x[holds] for key, x in values.items()})
    return {key: np.concatenate([x[key] for x in kept])[:DRAWS] for key in kept[0]}
