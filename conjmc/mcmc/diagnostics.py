"""R-hat and the effective sample size, as in Vehtari et al., Bayesian Analysis 16, 2021.

The figures are ArviZ's, which takes longer to import than most models do to sample. Series are
laid out as (quantity, chain, draw).
"""

import numpy as np
import scipy

from conjmc import limits
from conjmc.numerics.arrays import Array, spans

_LEAST_DRAWS = 4


def varies(series: Array) -> Array:
    return np.asarray(np.ptp(series, axis=(1, 2)) != 0)


def rank_diagnostics(series: Array) -> tuple[Array, Array]:
    """The `r_hat` and `ess_bulk` of `az.summary`. NaN for a series that is constant or not finite.

    ArviZ declines a single chain, whose halves are compared here.
    """
    r_hat, ess = np.full((2, len(series)), np.nan)
    for rows in _usable(series):
        halves = _halves(series[rows])
        folded = np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True))
        scores = _normal_scores(np.concatenate([halves, folded]))
        r_hat[rows] = np.fmax(*_r_hat(scores).reshape(2, -1))
        ess[rows] = _ess(scores[: len(rows)])
    return r_hat, ess


def mean_ess(series: Array) -> Array:
    """The effective sample size of each mean. NaN for a series that is constant or not finite."""
    ess = np.full(len(series), np.nan)
    for rows in _usable(series):
        ess[rows] = _ess(_halves(series[rows]))
    return ess


def _usable(series: Array) -> list[Array]:
    """The indices of those that have diagnostics, in chunks."""
    if series.shape[2] < _LEAST_DRAWS:
        return []
    usable = np.flatnonzero(varies(series) & np.isfinite(series).all((1, 2)))
    step = max(limits.CHUNK_ELEMENTWISE // (series.shape[1] * series.shape[2]), 1)
    return [usable[span] for span in spans(len(usable), step)]


def _halves(series: Array) -> Array:
    half = series.shape[2] // 2
    return np.concatenate([series[..., :half], series[..., -half:]], axis=1, dtype=float)


@np.errstate(all="ignore")  # chains may be stuck, each at its own value
def _r_hat(series: Array) -> Array:
    between, within = series.mean(2).var(1, ddof=1), series.var(2, ddof=1).mean(1)
    return np.asarray(np.sqrt(between / within + 1 - 1 / series.shape[2]))


@np.errstate(all="ignore")
def _ess(series: Array) -> Array:
    """Autocorrelations are summed in pairs, for as long as those are positive (Geyer)."""
    _, chains, draws = series.shape
    means, size = series.mean(2), chains * draws
    length = 1 << (2 * draws - 1).bit_length()
    power = np.mean(np.abs(np.fft.rfft(series - means[..., None], length)) ** 2, axis=1)
    covariances = np.fft.irfft(power, length)[:, : max((draws - 1) // 2, 1) * 2] / draws
    within = covariances[:, :1] * draws / (draws - 1)
    total = covariances[:, :1] + means.var(1, ddof=1, keepdims=True)
    correlations = 1 - (within - covariances) / total
    correlations[:, 0] = 1
    pairs = correlations[:, ::2] + correlations[:, 1::2]
    is_summed = np.logical_and.accumulate(pairs > 0, axis=1)
    is_summed[:, -1] = False
    time = 2 * np.sum(np.minimum.accumulate(pairs, axis=1), axis=1, where=is_summed) - 1
    # Half of the next pair steadies the estimate for a chain that alternates.
    rows, end = np.arange(len(series)), is_summed.sum(1)
    even = correlations[rows, 2 * end]
    time += np.where((even > 0) | (pairs[rows, end] >= 0), even, 0)
    time = np.where(varies(series), np.maximum(time, 1 / np.log10(size)), 1)
    return np.asarray(size / time)


def _normal_scores(series: Array) -> Array:
    size = series[0].size
    scores = scipy.special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))
    return np.asarray(scores[doubled_ranks(series.reshape(len(series), -1))].reshape(series.shape))


def doubled_ranks(rows: Array) -> Array:
    """Twice each element's rank in its row, from 0. Ties share their mean rank."""
    size = rows.shape[1]
    order = (rows.argsort(1) + size * np.arange(len(rows))[:, None]).ravel()
    values = rows.ravel()[order]
    is_first = np.append(True, values[1:] != values[:-1])
    is_first[::size] = True
    counts = np.diff(firsts := np.flatnonzero(is_first), append=len(order))
    ranks = np.empty(len(order), dtype=int)
    ranks[order] = (2 * (firsts % size) + counts - 1).repeat(counts)
    return ranks.reshape(rows.shape)
