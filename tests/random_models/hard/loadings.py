"""Small factor models whose signs are free, or are fixed by an item that says little."""

import itertools

import numpy as np
import pytensor.tensor as pt

from tests.random_models import expressions as ex
from tests.random_models.hard.pieces import normal, scale
from tests.random_models.hard.symmetries import signed


class _Scores:
    """The scores' distribution given the rest, with the methods that the oracle asks of SciPy's.

    `y` is (batch, rows, columns). The others are (columns, rank) and scalar, before their batch
    axes.
    """

    def __init__(self, y, w, sigma):
        w = np.moveaxis((w / sigma)[..., 0], -1, 0)
        w = np.where(np.abs(w) < 1e6, w, np.nan)  # the precision would be singular in floats
        self._precision = np.eye(w.shape[-1]) + w.mT @ w
        self._cov = np.linalg.inv(self._precision)
        self._mean = y @ (w @ self._cov / sigma.reshape(-1, 1, 1))

    def mean(self):
        return _batch_last(self._mean)

    def var(self):
        return _batch_last(np.diagonal(self._cov, 0, 1, 2)[:, None] + 0 * self._mean)

    def logpdf(self, x):
        moved = np.moveaxis(x[..., 0], -1, 0) - self._mean
        constant = np.linalg.slogdet(self._precision / (2 * np.pi))[1]
        return _batch_last(constant[:, None] - np.vecdot(moved @ self._precision, moved)) / 2

    def rvs(self, _, rng):
        noise = rng.standard_normal(self._mean.shape) @ np.linalg.cholesky(self._cov).mT
        return _batch_last(self._mean + noise)


def _batch_last(x):
    return np.moveaxis(x, 0, -1)[..., None]


def _truth(d, columns, rank, unit):
    """Lower triangular loadings. The first item, which sets a sign, is often weak."""
    w = d.rng.uniform(1, 2.5, (columns, rank)) * d.rng.choice([-1, 1], (columns, rank))
    w[np.diag_indices(rank)] = np.abs(np.diagonal(w))
    w[0] *= d.choose(weak=lambda: 0.1, middling=lambda: 0.3, strong=lambda: 1)
    return unit * np.tril(w)


def _observe(d, w, truth, unit):
    """The scores are not compared, but the covariances with the first item are."""
    rows, (columns, rank), sigma = d.pick(15, 25, 40), truth.shape, scale(d, unit, known=0.2)
    y = d.rng.normal(size=(rows, rank)) @ truth.T + unit * d.rng.normal(size=(rows, columns))
    z = d.variable("Normal", (rows, rank), sigma=1.0)
    scores = d.node(z)
    del d.reported[scores.name]
    mean = ex.matmul(z, w.T)
    offset = ex.lift(0.0)
    if "hierarchical" not in d.tags:  # with both, the oracle has too many unknowns
        offset = d.choose(no_offset=lambda: offset, shared_offset=lambda: normal(d, unit, (), 0.0))
    scores.is_linear = False
    scores.guess = lambda v: _Scores(
        y - offset.array(v).reshape(-1, 1, 1), w.array(v), sigma.array(v)
    )
    if offset.names:
        mean, d.node(offset).is_linear = mean + offset, False
    d.named(ex.matmul(w, w[0]))
    if d.chance(0.3):
        d.observe("Normal", y.T.shape, data=y.T, mu=mean.T, sigma=sigma)
    else:
        d.observe("Normal", y.shape, data=y, mu=mean, sigma=sigma)


def _placed(shape, *parts):
    """Zeros, but for each (index, values)."""

    def symbolic(*values):
        matrix = pt.zeros(shape)
        for (index, _), own in zip(parts, values, strict=True):
            matrix = matrix[index].set(own)
        return matrix

    def numeric(*values):
        matrix = np.zeros(shape + np.broadcast_shapes(*(x.shape[-2:] for x in values)))
        for (index, _), own in zip(parts, values, strict=True):
            matrix[index] = own
        return matrix

    return ex.affine(symbolic, numeric, *(values for _, values in parts))


def outer_product(d, _):
    """The scores are integrated out by hand, and the sign of the loadings is free."""
    rows, columns, unit = d.pick(15, 30, 60), d.pick(2, 4, 6, 8), d.unit()
    truth = _truth(d, columns, 1, unit)[::-1, 0]
    w, sigma = signed(d, truth), scale(d, unit, known=0.3)
    d.start((w, -truth))
    outer = d.pick(
        lambda: ex.curved(lambda x: pt.outer(x, x), lambda x: x[:, None] * x, w),
        lambda: w[:, None] * w[None, :],
    )()
    mean = normal(d, unit) * np.ones(columns)
    d.observe("MvNormal", (rows, columns), mu=mean, cov=outer + sigma**2 * np.eye(columns))


def one_factor(d, _):
    columns, unit = d.pick(3, 4, 6), d.unit()
    truth = _truth(d, columns, 1, unit)
    kind = d.choose(
        free=lambda: 0, fixed_first=lambda: 1, positive_first=lambda: 2, positive=lambda: 3
    )
    if kind == 0:
        w = signed(d, truth)
        d.start((w, -truth))
    elif kind == 3:  # items of the other sign contest which ones the factor is to explain
        w = d.set_truth(d.variable("HalfNormal", truth.shape, sigma=3 * unit), np.abs(truth))
        for sign in (1, -1):
            d.start((w, np.maximum(sign * truth, 0.1 * unit)))
    else:
        first = truth[0, 0] if kind == 1 else scale(d, truth[0, 0])
        rest = normal(d, 2 * unit, (columns - 1,), truth[1:, 0])
        w = _placed(truth.shape, ((0, 0), first), (np.s_[1:, 0], rest))
        d.start((rest, -truth[1:, 0]))
    _observe(d, w, truth, unit)


def triangular_loadings(d, _):
    columns, unit = d.pick(4, 4, 5), d.unit()
    truth, below = _truth(d, columns, 2, unit), np.tril_indices(columns, -1, 2)
    family = d.choose(positive_diagonal=lambda: "HalfNormal", signed_diagonal=lambda: "Normal")
    sd = d.choose(fixed_scale=lambda: 3 * unit, hierarchical=lambda: scale(d, 2 * unit))
    diagonal = d.set_truth(d.variable(family, (2,), sigma=sd), np.diagonal(truth))
    rest = normal(d, 2 * unit, below[0].shape, truth[below])
    for signs in itertools.product([1, -1], repeat=2):
        own = np.diagonal(truth) * (signs if family == "Normal" else 1)
        d.start((rest, (truth * signs)[below]), (diagonal, own))
    _observe(d, _placed(truth.shape, (below, rest), (np.diag_indices(2), diagonal)), truth, unit)
