"""The least-squares fit, and the default priors of a regression that follow from it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from conjmc.models.builders import defaults
from conjmc.models.builders.defaults import MOST_CONDITION
from conjmc.numerics.arrays import Array

# A direction in which the columns vary less than this, beside the widest, is only rounding.
_NO_VARIATION = 1e-11
# Below this, weights that only fit the noise are so large that their sum keeps too few digits.
_FAINT = 1e-7
# Signal-to-noise ratios, evenly spaced in the logarithm.
_RATIOS = np.logspace(-4, 10, 281)


@dataclass(frozen=True)
class WeightPrior:
    """The prior ``w ~ N(mean, inv(precision * relative))``, and a rate for `precision`."""

    mean: Array
    relative: Array
    rate: Array | None = None


@dataclass(frozen=True)
class _Spectrum:
    """The singular values and right vectors of the unit columns, and `y` along the left ones."""

    units: Array
    values: Array
    vectors: Array
    projections: Array


class LeastSquares:
    """The fit of `y` on `design`, beside a constant if `centred`. Nothing is computed until used.

    Its errors ask for `argument`.
    """

    def __init__(self, design: Array, y: Array, argument: str, *, centred: bool) -> None:
        self._design, self._y, self._argument, self._centred = design, y, argument, centred

    @cached_property
    def weights(self) -> Array:
        """The fitted weights: among equally good ones, the smallest on unit columns."""
        svd = self._spectrum
        return np.asarray(svd.vectors @ (svd.projections / svd.values) / svd.units)

    def noise_variance(self, argument: str) -> Array:
        """Return the residual variance, or that of `y` if the fit is exact."""
        defaults.require_rows(self._y, argument)
        return self._residual_variance or defaults.variance(self._y, argument)

    def covering_rate(self, argument: str) -> Array:
        """Return the rate of the noise's precision, for weights whose prior is all but flat."""
        variance = self.noise_variance(argument)
        n_fitted = len(self._y) - self._residual_df if self._residual_variance else 0
        return defaults.covering_rate(variance, len(self._y), n_fitted)

    def rate_beside(self, prior: WeightPrior, argument: str) -> Array:
        """Return `covering_rate`, less what the user's prior on the weights adds by itself.

        One that is as wide as the weights adds a variance for each. A far wider one adds nothing.
        """
        if not self._residual_variance:
            return np.zeros(())
        svd = self._spectrum
        to_fit = svd.values[:, None] * svd.vectors.T * svd.units
        prior_root = scipy.linalg.solve_triangular(
            np.linalg.cholesky(prior.relative), to_fit.T, lower=True
        )
        root = np.linalg.qr(np.vstack([prior_root, np.eye(len(to_fit))]), mode="r")
        misfit = np.linalg.solve(root.T, svd.projections - to_fit @ prior.mean)
        return np.asarray(self.covering_rate(argument) - misfit @ misfit / 2)

    def row_information(self, argument: str) -> Array:
        """Return what an average row tells about the weights, per unit of noise precision."""
        columns = self._deviations(self._design, argument)
        moments, invertible = defaults.second_moments(columns, argument, "x")
        # Collinear columns say nothing along some direction, yet the prior must be proper there.
        if not invertible:
            return np.diag(np.diag(moments))
        scales = np.sqrt(np.diag(moments))
        least, most = np.linalg.eigvalsh(moments / np.outer(scales, scales))[[0, -1]]
        return np.asarray(moments + max(most / MOST_CONDITION - least, 0) * np.diag(scales**2))

    def weight_prior(self) -> WeightPrior:
        """Return a prior that is all but flat, or a ridge if no row is left to show the noise."""
        defaults.mean_square(self._columns, "w_precision", "x")
        return self._flat_prior() if self._residual_df else self._ridge_prior()

    def _flat_prior(self) -> WeightPrior:
        """Return a prior worth `WEAK_WORTH` of an average row in every direction, or less."""
        svd, n_rows = self._spectrum, len(self._y)
        seen = defaults.WEAK_WORTH * svd.values**2 / n_rows
        unseen, width = float(seen.min()), len(svd.units)
        if len(seen) < width:
            # Where the rows say nothing, the weights may be as large as they are elsewhere,
            size = np.sum((self.weights * svd.units) ** 2)
            if self._residual_variance and size:
                unseen = min(unseen, float(defaults.WEAK_WORTH * self._residual_variance / size))
            # but not so large that the rounding of the rows would count.
            rounding = np.sum((1e-12 * self._design / svd.units) ** 2)
            unseen = max(unseen, rounding, min(_FAINT**2 * n_rows, svd.values.min() ** 2))
        seen = np.clip(seen, unseen / MOST_CONDITION, MOST_CONDITION * min(unseen, seen.min()))
        relative = unseen * np.eye(width) + (svd.vectors * (seen - unseen)) @ svd.vectors.T
        return WeightPrior(self.weights, relative * np.outer(svd.units, svd.units))

    def _ridge_prior(self) -> WeightPrior:
        """Return a ridge prior about zero.

        So few rows hardly tell the weights' variance from that of the noise. Each is therefore set
        to its 90% quantile, under a uniform prior on the share of `y` that the columns explain.
        """
        svd, n_rows = self._spectrum, len(self._y)
        defaults.mean_square(self._target, "w_precision")
        df, width = len(svd.values), len(svd.units)
        inflation = 1 + np.outer(_RATIOS / width, svd.values**2)
        noise = np.mean(svd.projections**2 / inflation, axis=1)
        log_mass = np.log(_RATIOS) - 2 * np.log1p(_RATIOS)
        log_mass -= (np.log(inflation).sum(axis=1) + df * np.log(noise)) / 2
        mass = scipy.special.softmax(log_mass)
        variance, signal = (
            np.quantile(x, 0.9, weights=mass, method="inverted_cdf")
            for x in (noise, noise * _RATIOS)
        )
        penalty = width * variance / signal
        scatter = np.sum(svd.projections**2 / (1 + svd.values**2 / penalty))
        rate = defaults.covering_rate(np.asarray(variance), n_rows, n_rows - df)
        rate = rate + max(df * variance - scatter, 0) / 2
        return WeightPrior(np.zeros(width), penalty * svd.units**2, rate)

    @cached_property
    def _columns(self) -> Array:
        return self._deviations(self._design, self._argument)

    @cached_property
    def _target(self) -> Array:
        return self._deviations(self._y, self._argument)

    @cached_property
    def _spectrum(self) -> _Spectrum:
        # Unit columns make the rank, and the choice among equally good fits, free of units.
        units = np.sqrt(np.mean(self._columns**2, axis=0))
        units[units == 0] = 1
        root = np.linalg.qr(np.column_stack([self._columns / units, self._target]), mode="r")
        left, values, right = np.linalg.svd(root[:, :-1], full_matrices=False)
        n_rows, projections = len(self._y), root[:, -1] @ left
        rank = min(np.sum(values > _NO_VARIATION * values[0]), n_rows - self._centred)
        if residual_df := n_rows - self._centred - rank:
            residuals = root[:, -1] - left[:, :rank] @ projections[:rank]
            shows = projections**2 > 4 * residuals @ residuals / residual_df
            counts = shows | (values > _FAINT * np.sqrt(n_rows))
            rank = np.flatnonzero(counts[:rank]).max(initial=-1) + 1
        return _Spectrum(units, values[:rank], right[:rank].T, projections[:rank])

    @property
    def _residual_df(self) -> int:
        return len(self._y) - len(self._spectrum.values) - self._centred

    @cached_property
    def _residual_variance(self) -> Array:
        """Zero if the fit is exact."""
        residuals = self._target - self._columns @ self.weights
        size = np.max(np.abs(self._y) + np.abs(self._design) @ np.abs(self.weights))
        if not self._residual_df or np.abs(residuals).max() <= 64 * np.finfo(float).eps * size:
            return np.zeros(())
        return np.asarray(residuals @ residuals / self._residual_df)

    def _deviations(self, values: Array, argument: str) -> Array:
        defaults.require_rows(values, argument)
        return values - defaults.centre(values, argument) if self._centred else values
