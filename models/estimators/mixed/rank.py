"""How many components a mixed table supports.

Each number is scored by a variational bound on the evidence of the model itself. The spectrum of
the indicators would not do: a linear method takes the curvature of the softmax for further
components (Guttman's horseshoe, and the "difficulty" factors of unbalanced columns).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.models.builders.mixed import contrast_counts
from conjmc.models.builders.mixed_priors import Priors
from conjmc.models.estimators.mixed.likelihood import Likelihood, Parameters
from conjmc.models.estimators.mixed.scores import Predictive
from conjmc.models.inputs.columns import AnyColumn
from conjmc.numerics.arrays import Array

_MOST_COMPONENTS = 10
# In log evidence for each row. No real table follows the model exactly, so with enough rows the
# evidence would rise for ever, by components that predict next to nothing and are ill determined.
_LEAST_GAIN = 0.03
_MOST_ROWS = 3000
_STEPS, _RATE = 150, 0.15
# The bound's error does not grow with the rows, and the margin does: long tables need few draws.
_PAIRS, _LONG_PAIRS, _LONG = 8, 2, 1000
# The logarithms of scales and steps stay where single precision can tell their effect.
_LARGEST_FREE = 8.0


@dataclass(frozen=True)
class _Approximation:
    """Independent Normals, as their means and log standard deviations, stacked.

    The families' own parameters are as many at any rank, so a point does for them.
    """

    weights: Array  # (2, contrast, 1 + component), the offsets first
    scores: Array  # (2, component, row)
    free: dict[str, Array]


def choose_rank(columns: Sequence[AnyColumn], cells: Array, priors: Priors) -> int:
    """Add components while each raises the evidence by a margin.

    Every column varies, those of one kind stand together, and numbers are standardised.
    """
    rng = np.random.default_rng(0)  # the choice depends on the table alone
    cells = cells[~np.isnan(cells).all(axis=1)]
    if len(cells) > _MOST_ROWS:
        cells = rng.choice(cells, _MOST_ROWS, replace=False)
    # The largest column can share only the others' contrasts.
    contrasts = contrast_counts(columns)
    most = int(np.clip(contrasts.sum() - contrasts.max(), 1, _MOST_COMPONENTS))
    evidence = _Evidence(columns, cells, priors, rng)
    fit, last = evidence.start(), -np.inf
    for rank in range(most):
        fit = evidence.extended(fit)
        evidence.maximise(fit)
        if (bound := evidence.bound(fit)) < last + _LEAST_GAIN * len(cells):
            return rank
        last = bound
    return most


class _Evidence:
    """The variational bound."""

    def __init__(
        self, columns: Sequence[AnyColumn], cells: Array, priors: Priors, rng: np.random.Generator
    ) -> None:
        self._columns, self._cells, self._priors, self._rng = columns, cells, priors, rng
        # Gradients are noisy anyway, so they are in single precision.
        self._likelihood = Likelihood.of(columns, cells.astype(np.float32))
        # A softmax sees only contrasts, and orthonormal ones have the labels' own prior.
        blocks = [
            scipy.linalg.helmert(len(x.levels)).T if x.kind == "categorical" else np.ones((1, 1))
            for x in columns
        ]
        self._basis = scipy.sparse.block_diag(list(map(scipy.sparse.coo_array, blocks)), "csr")
        self._offset_means = priors.offset_means(columns)
        self._least_log_sds = np.log(priors.noise_floors(columns, cells))

    def start(self) -> _Approximation:
        """Return a fit with no components."""
        families = self._likelihood.families
        offsets, precisions, free = zip(*(x.start() for x in families.values()), strict=True)
        means = (np.concatenate(offsets) - self._offset_means) @ self._basis
        log_sds = np.log(1 / np.concatenate(precisions) @ self._basis**2) / 2
        scores = np.zeros((2, 0, len(self._cells)), np.float32)
        own = {kind: x.astype(float) for kind, x in zip(families, free, strict=True)}
        return _Approximation(np.array([means, log_sds])[..., None], scores, own)

    def extended(self, fit: _Approximation) -> _Approximation:
        """Add a component, so small that it grows along the strongest residual pattern."""
        weights = np.concatenate([fit.weights, fit.weights[..., :1]], axis=2)
        weights[0, :, -1] = self._rng.normal(0, 0.1, len(weights[0]))
        return _Approximation(weights, np.pad(fit.scores, [(0, 0), (0, 1), (0, 0)]), fit.free)

    def maximise(self, fit: _Approximation) -> None:
        """Adam on reparametrised gradients, in place (Kucukelbir et al., JMLR 18, 2017)."""
        blocks, precisions = [fit.weights, fit.scores, *fit.free.values()], self._precisions(fit)
        moments = [np.zeros((2, *block.shape), block.dtype) for block in blocks]
        for step in range(1, _STEPS + 1):
            rate = _RATE * min(2 * (1 - step / _STEPS), 1) * (1 - 0.95**step) ** 0.5
            gradients = self._gradients(fit, precisions)
            for block, gradient, (first, second) in zip(blocks, gradients, moments, strict=True):
                first += 0.2 * (gradient - first)
                second += 0.05 * (gradient**2 - second)
                block += rate * first / np.sqrt(second + 1e-12)
            for kind, free in fit.free.items():
                least = self._least_log_sds if kind == "normal" else -_LARGEST_FREE
                np.clip(free, least, _LARGEST_FREE, out=free)

    def bound(self, fit: _Approximation) -> float:
        """The expected log likelihood of the weights, less their divergence from the prior.

        The scores are integrated out afresh. Their approximation is good enough to find the
        weights by, but its error would count against every component, in every row.
        """
        (mean, log_sd), prior = fit.weights, self._precisions(fit)
        pairs = _LONG_PAIRS if len(self._cells) > _LONG else _PAIRS
        deviations = np.array([self._deviation(fit.weights) for _ in range(pairs)])
        weights = np.array([self._weights(mean + x) for x in (*deviations, *-deviations)])
        extras = {kind: np.array([x] * len(weights)) for kind, x in self._extras(fit).items()}
        draws = Parameters(weights[..., 1:], weights[..., 0], extras)
        expected = Predictive(self._columns, draws).mean_log_likelihood(self._cells)
        variance = prior * np.exp(2 * log_sd)
        return expected - float(np.sum(prior * mean**2 + variance - 1 - np.log(variance))) / 2

    def _gradients(self, fit: _Approximation, precisions: Array) -> list[Array]:
        """Of the bound in the weights, the scores and each `free`, from two mirrored draws."""
        blocks, extras = (fit.weights, fit.scores), self._extras(fit)
        deviations = [self._deviation(block) for block in blocks]
        weights, scores = fit.weights[0], fit.scores[0]
        up = self._forces(weights + deviations[0], scores + deviations[1], extras)
        down = self._forces(weights - deviations[0], scores - deviations[1], extras)
        gradients = [(a + b) / 2 for a, b in zip(up, down, strict=True)]
        for i, ((mean, log_sd), prior) in enumerate(zip(blocks, (precisions, 1), strict=True)):
            by_log_sd = (up[i] - down[i]) / 2 * deviations[i] + 1 - prior * np.exp(2 * log_sd)
            gradients[i] = np.array([gradients[i] - prior * mean, by_log_sd])
        return gradients

    def _forces(self, contrasts: Array, scores: Array, extras: dict[str, Array]) -> list[Array]:
        """The gradients of the log likelihood at one point."""
        weights, design = self._weights(contrasts), np.vstack([np.ones_like(scores[0]), scores])
        by_weights, by_scores, by_free = [], np.zeros_like(scores), []
        given = Parameters(weights[:, 1:], weights[:, 0], extras)
        for family, eta, extra, loadings in self._likelihood.by_family(scores, given):
            by_eta = family.derivatives(eta, extra)[0]
            by_weights.append(by_eta @ design.T)
            by_scores += loadings.T @ by_eta
            by_free.append(family.free_gradient(eta, extra, by_eta))
        return [self._basis.T @ np.vstack(by_weights), by_scores, *by_free]

    def _weights(self, contrasts: Array) -> Array:
        weights: Array = self._basis @ contrasts
        weights[:, 0] += self._offset_means
        return weights

    def _extras(self, fit: _Approximation) -> dict[str, Array]:
        families = self._likelihood.families
        return {kind: families[kind].constrained(free) for kind, free in fit.free.items()}

    def _precisions(self, fit: _Approximation) -> Array:
        """Those of the weights' priors."""
        rank = fit.scores.shape[1]
        variances = self._priors.loading_sds(self._columns, rank) ** 2 @ self._basis**2
        offsets = np.full(len(variances), self._priors.offset_scale**2)
        return np.asarray(1 / np.column_stack([offsets, *[variances] * rank]))

    def _deviation(self, block: Array) -> Array:
        noise = self._rng.standard_normal(block[1].shape, dtype=block.dtype)
        return np.asarray(np.exp(block[1]) * noise)
