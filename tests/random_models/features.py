"""Bounded functions of draws, whose means have standard errors whatever the tails."""

import numpy as np
from scipy import special

LARGEST_Z = 6.3  # Student's t with about 60 degrees of freedom: 4e-8 for each feature
_BATCHES = 32
_MOST_PAIRS = 60
_LEVELS = np.array([0.003, *np.arange(1, 100) / 100, 0.997])
_SLOWEST = 10  # autocorrelation time: slower chains get no wider allowance


def features(draws, like=None):
    """Location, spread, tails and dependence of (elements, draws), in the units of `like`."""
    like = draws if like is None else like
    low, centre, high = np.quantile(like, [0.16, 0.5, 0.84], axis=1, keepdims=True)
    # An element that is constant but for rounding is to stay near zero.
    scale = np.where(high > low, high - low, like.std(1, keepdims=True)) / 2
    z = (draws - centre) / np.maximum(scale, 1e-300 + 1e-11 * np.abs(centre))
    squashed = np.tanh(z / 1.5)
    first, second = np.triu_indices(len(draws), 1)
    pairs = np.random.default_rng(0).permutation(len(first))[:_MOST_PAIRS]
    products = squashed[first[pairs]] * squashed[second[pairs]]
    return np.concatenate([squashed, squashed**2, np.tanh(z / 4) ** 2, products])


def largest_z(draws, reference):
    """How far the features' means differ, in standard errors from batches of adjacent draws."""
    first, second = (_batched(features(x, reference)).mean(2) for x in (draws, reference))
    errors = np.sqrt((first.var(1, ddof=1) + second.var(1, ddof=1)) / _BATCHES)
    return np.max(np.abs(first.mean(1) - second.mean(1)) / (errors + 1e-4))


def interval_z(draws, reference, levels=_LEVELS):
    """For each element, the largest z of the share of draws between two percentiles or beyond one.

    Unlike a moment, a share shows a light mode that is lost, wherever it lies.
    """
    edges, found = percentiles(reference, levels), []
    low, high = np.triu_indices(len(levels) + 2, 1)
    for *samples, own in zip(draws, reference, edges, strict=True):
        ends = np.concatenate([[-np.inf], own, [np.inf]])[:, None, None]
        below = ((_batched(x) <= ends).sum(2) for x in samples)
        counts = [
            (x[high] - x[low], len(y) // _BATCHES) for x, y in zip(below, samples, strict=True)
        ]
        found.append(_share_z(*counts, _SLOWEST).max())
    return np.array(found)


def tail_z(draws, reference):
    """The same for the two tails of all elements together, which shows a smaller shortfall."""
    edges, counts = percentiles(reference), []
    for x in (draws, reference):
        outside = [(x <= edges[:, [i]]) | (x > edges[:, [-1 - i]]) for i in (0, 1, 3)]
        own = _batched(np.sum(outside, 1))
        counts.append((own.sum(2), len(x) * own.shape[2]))
    return _share_z(*counts, _SLOWEST * len(draws)).max()


def percentiles(reference, levels=_LEVELS):
    """(elements, levels). Values that only rounding tells apart fall on the same side of each."""
    edges = np.quantile(reference, levels, axis=1).T
    return edges + 1e-10 * np.abs(edges).max(1, keepdims=True) + 1e-300


def _share_z(first, second, slowest):
    """The root of the likelihood-ratio statistic, which unlike Wald's holds for a count of zero.

    Each sample is its counts, (events, batches), and the trials in a batch. They are deflated by
    the scatter between batches.
    """
    shares, sizes = [], []
    for counts, trials in (first, second):
        share = counts.mean(1) / trials
        varies = (share > 0) & (share < 1)
        times = counts.var(1, ddof=1) / np.where(varies, trials * share * (1 - share), 1)
        typical = np.median(times[varies]) if varies.any() else 1
        sizes.append(_BATCHES * trials / np.clip(np.maximum(times, typical), 1, slowest))
        shares.append(share)
    shares = np.array(shares)
    pooled = np.average(shares, 0, sizes)
    gaps = special.rel_entr(shares, pooled) + special.rel_entr(1 - shares, 1 - pooled)
    return np.sqrt(2 * np.abs((sizes * gaps).sum(0)))


def _batched(x):
    return x.reshape(*x.shape[:-1], _BATCHES, -1)
