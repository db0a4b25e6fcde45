"""How many components a table of categorical cells supports.

Each number is scored by a variational bound on the evidence of the softmax model itself. The
spectrum of the indicators would not do: a linear method takes the curvature of the softmax for
further components (Guttman's horseshoe, and the "difficulty" factors of unbalanced columns).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.data.codes import GAP
from conjmc.likelihoods.softmax import Items, Softmax
from conjmc.likelihoods.table import TableLikelihood
from conjmc.models.estimators.categorical.softmax_scores import SoftmaxDraws, mean_log_likelihood
from conjmc.models.inputs.levels import Codes
from conjmc.numerics.arrays import Array

_MOST_COMPONENTS = 10
# In log evidence for each row. No real table follows the model exactly, so with enough rows the
# evidence would rise for ever, by components that predict next to nothing and are ill determined.
_LEAST_GAIN = 0.03
_MOST_ROWS = 3000
_STEPS, _RATE, _PAIRS = 150, 0.15, 8


@dataclass(frozen=True)
class _Approximation:
    """Independent Normals. Each array has their means and log standard deviations, stacked."""

    weights: Array  # (2, contrast, 1 + component), the offsets first
    scores: Array  # (2, component, row)


def choose_rank(
    codes: Codes, sizes: Sequence[int], loading_scale: float, offset_scale: float
) -> int:
    """Add components while each raises the evidence by a margin.

    Column j has `sizes[j]` levels, at least 2.
    """
    rng = np.random.default_rng(0)  # the choice depends on the table alone
    codes = codes[(codes != GAP).any(axis=1)]
    if len(codes) > _MOST_ROWS:
        codes = rng.choice(codes, _MOST_ROWS, replace=False)
    evidence = _Evidence(codes, sizes, (offset_scale, loading_scale), rng)
    # The largest column can share only the others' contrasts.
    most = int(np.clip(sum(sizes) - len(sizes) - (max(sizes) - 1), 1, _MOST_COMPONENTS))
    fit, last = evidence.start(), -np.inf
    for rank in range(most):
        fit = evidence.extended(fit)
        evidence.maximise(fit)
        if (bound := evidence.bound(fit)) < last + _LEAST_GAIN * len(codes):
            return rank
        last = bound
    return most


class _Evidence:
    """The variational bound. `scales` are those of the offsets' and the loadings' priors."""

    def __init__(
        self, codes: Codes, sizes: Sequence[int], scales: Sequence[float], rng: np.random.Generator
    ) -> None:
        self._rng, self._scales = rng, scales
        # The likelihood sees only contrasts, and orthonormal ones have the levels' own prior.
        self._basis = scipy.linalg.block_diag(*(scipy.linalg.helmert(n).T for n in sizes))
        starts, items = np.cumsum([0, *sizes[:-1]]), []
        for size in np.unique(sizes):
            chosen, levels = np.equal(sizes, size), np.arange(size)[:, None]
            counts = (codes.T[chosen] == levels[..., None]) * 1.0
            items.append(Items(starts[chosen] + levels, counts[1:], counts.sum(axis=0)))
        self._likelihood = TableLikelihood([Softmax(items, sum(sizes))], len(codes), np.float32)
        self._codes = codes
        self._runs = [slice(start, start + n) for start, n in zip(starts, sizes, strict=True)]

    def start(self) -> _Approximation:
        """Return a fit with no components, and offsets at the levels' frequencies."""
        cells = zip(self._codes.T, self._runs, strict=True)
        levels = np.concatenate([run.start + codes[codes != GAP] for codes, run in cells])
        counts = np.bincount(levels, minlength=len(self._basis)) + 0.5
        weights = [np.log(counts) @ self._basis, np.log(1 / counts @ self._basis**2) / 2]
        return _Approximation(np.array(weights)[..., None], np.zeros((2, 0, self._likelihood.rows)))

    def extended(self, fit: _Approximation) -> _Approximation:
        """Add a component, so small that it grows along the strongest residual pattern."""
        weights = np.concatenate([fit.weights, fit.weights[..., :1]], axis=2)
        weights[0, :, -1] = self._rng.normal(0, 0.1, len(weights[0]))
        return _Approximation(weights, np.pad(fit.scores, [(0, 0), (0, 1), (0, 0)]))

    def maximise(self, fit: _Approximation) -> None:
        """Adam on reparametrised gradients, in place (Kucukelbir et al., JMLR 18, 2017)."""
        blocks, priors = (fit.weights, fit.scores), self._prior_precisions(fit)
        moments = [np.zeros((2, *block.shape)) for block in blocks]
        for step in range(1, _STEPS + 1):
            deviations, point = self._mirrored_pair(fit)
            table, design, none = self._likelihood, point[1].astype(np.float32), np.zeros((2, 1))
            by_loadings = table.by_item(point[0], design, none, False)[1]
            by_design = table.by_row(table.slopes(point[0]), design, none, len(design[0]), False)[1]
            forces = self._basis.T @ by_loadings, by_design[:, 1:]
            rate = _RATE * min(2 * (1 - step / _STEPS), 1) * np.sqrt(1 - 0.95**step)
            for block, prior, deviation, (up, down), (first, second) in zip(
                blocks, priors, deviations, forces, moments, strict=True
            ):
                by_mean = (up + down) / 2 - prior * block[0]
                by_log_sd = (up - down) / 2 * deviation + 1 - prior * np.exp(2 * block[1])
                gradient = np.array([by_mean, by_log_sd])
                first += 0.2 * (gradient - first)
                second += 0.05 * (gradient**2 - second)
                block += rate * first / np.sqrt(second + 1e-12)

    def bound(self, fit: _Approximation) -> float:
        """The expected log likelihood of the weights, less their divergence from the prior.

        The scores are integrated out afresh. Their approximation is good enough to find the
        weights by, but its error would count against every component, in every row.
        """
        draws = np.concatenate([self._mirrored_pair(fit)[1][0] for _ in range(_PAIRS)])
        expected = mean_log_likelihood(
            SoftmaxDraws(draws[..., 1:], draws[..., 0], self._runs), self._codes
        )
        (mean, log_sd), prior = fit.weights, self._prior_precisions(fit)[0]
        variance = prior * np.exp(2 * log_sd)
        return expected - float(np.sum(prior * mean**2 + variance - 1 - np.log(variance))) / 2

    def _prior_precisions(self, fit: _Approximation) -> tuple[Array, Array]:
        return np.repeat(self._scales, [1, fit.scores.shape[1]]) ** -2.0, np.ones(1)

    def _mirrored_pair(self, fit: _Approximation) -> tuple[list[Array], tuple[Array, Array]]:
        """A draw's deviations from the means; and the loadings and design on either side."""
        blocks = (fit.weights, fit.scores)
        deviations = [np.exp(x[1]) * self._rng.standard_normal(x[1].shape) for x in blocks]
        weights, scores = (
            np.array([x[0] + d, x[0] - d]) for x, d in zip(blocks, deviations, strict=True)
        )
        design = np.concatenate([np.ones((2, 1, scores.shape[2])), scores], axis=1)
        return deviations, (self._basis @ weights, design)
