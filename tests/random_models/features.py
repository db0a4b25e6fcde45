"""Bounded functions of draws, whose means have standard errors whatever the tails."""

import numpy as np

_BATCHES = 32
_MOST_PAIRS = 60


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
    first, second = (
        features(x, reference).reshape(-1, _BATCHES, x.shape[1] // _BATCHES).mean(2)
        for x in (draws, reference)
    )
    errors = np.sqrt((first.var(1, ddof=1) + second.var(1, ddof=1)) / _BATCHES)
    return np.max(np.abs(first.mean(1) - second.mean(1)) / (errors + 1e-4))
