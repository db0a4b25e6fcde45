"""The default priors' constants and data summaries; each follows a change of units.

A prior is left out in pairs: a centre with its weight, or a shape with its rate. Half a pair is
completed with what one observation is worth. A pair that is left out whole is set so that 95%
intervals cover.
"""

import numpy as np
import scipy

from conjmc.numerics.arrays import Array

# One Gaussian observation adds this much to the shape of its precision's Gamma.
UNIT_SHAPE = 0.5
# A tenth of that. Under a much smaller shape, draws from the prior underflow.
WEAK_SHAPE = 0.05
# The number of observations that a centre is worth if it is the data's own.
WEAK_WORTH = 0.01

# Of a default prior's matrix, whose density then keeps the digits that the guard asks for.
MOST_CONDITION = 1e7
# Below this eigenvalue of a correlation matrix, its inverse keeps fewer than six digits.
_COLLINEAR = 1e-10


def worth(centre: object) -> float:
    """Return how many observations a prior mean counts for; None stands for the data's own."""
    return WEAK_WORTH if centre is None else 1.0


def covering_scatter(posterior_df: float, residual_df: float) -> float:
    """Return the posterior's sum of squares, in residual variances, at which intervals cover.

    A proper conjugate prior leaves a Student-t with a degree of freedom for every row, even those
    that the fit used up. With this scatter its 95% interval is that of the classical t.
    """
    classical, conjugate = scipy.special.stdtrit([residual_df, posterior_df], 0.975)
    return float(posterior_df * (classical / conjugate) ** 2)


def covering_rate(variance: Array, n_rows: int, n_fitted: int) -> Array:
    """Return the rate for `WEAK_SHAPE`, given the unbiased variance about `n_fitted` weights."""
    residual_df = n_rows - n_fitted
    scatter = covering_scatter(n_rows + 2 * WEAK_SHAPE, residual_df)
    return variance * (scatter - residual_df) / 2


def covering_wishart_rows(n_rows: int, size: int, n_fitted: int) -> float:
    """Return how many rows' worth of the sample covariance a Wishart of `size` degrees needs.

    It is enough for the means to cover, and to centre the precision on its estimate: given the
    other columns, each has `size - 1` degrees of freedom fewer, where the posterior has more.
    """
    df = n_rows - n_fitted
    for_means = covering_scatter(n_rows + 1, df) / df
    for_precision = (n_rows + size) / (df - size + 1)
    return n_rows * (max(for_means, for_precision) - 1)


def needs_prior(cause: str, argument: str) -> ValueError:
    """Return the error for a default that the data cannot supply."""
    return ValueError(f"{cause}, so there is no default prior: pass `{argument}`.")


def require_rows(values: Array, argument: str) -> None:
    """Refuse to derive `argument` from a column that has no observation."""
    if np.isnan(values).all(axis=0).any():
        raise needs_prior("`y` has no observations to go by", argument)


def centre(values: Array, argument: str) -> Array:
    """Return the mean of each column's observed cells, as the default of `argument`."""
    require_rows(values, argument)
    # Averaging offsets keeps the digits of distant data, and returns a constant exactly.
    origin = np.nanmin(values, axis=0)
    return np.asarray(origin + np.nanmean(values - origin, axis=0))


def mean_square(deviations: Array, argument: str, name: str = "y") -> Array:
    """Return each column's mean square, as the scale of `argument`'s default."""
    require_rows(deviations, argument)
    squares = np.asarray(np.mean(deviations**2, axis=0))
    if (squares == 0).any():
        where = f" in column {np.argmin(squares)}" if squares.ndim else ""
        raise needs_prior(f"`{name}` does not vary{where}", argument)
    return squares


def variance(values: Array, argument: str) -> Array:
    """Return the mean square about the mean, as the scale of `argument`'s default."""
    return mean_square(values - centre(values, argument), argument)


def second_moments(deviations: Array, argument: str, name: str = "y") -> tuple[Array, bool]:
    """Return the mean outer product of the rows, and whether it is safely invertible."""
    scales = np.sqrt(mean_square(deviations, argument, name))
    moments = deviations.T @ deviations / len(deviations)
    smallest = np.linalg.eigvalsh(moments / np.outer(scales, scales))[0]
    return moments, bool(smallest > _COLLINEAR)


def inverse_moments(deviations: Array, argument: str) -> Array:
    """Return the inverse of the rows' mean outer product."""
    moments, invertible = second_moments(deviations, argument)
    if not invertible:
        cause = "`y` does not vary in some direction (too few rows, or collinear columns)"
        raise needs_prior(cause, argument)
    return np.asarray(
        scipy.linalg.cho_solve(scipy.linalg.cho_factor(moments), np.eye(len(moments)))
    )


def median_deviation(values: Array) -> Array:
    """Return the median absolute deviation, scaled to the standard deviation of Gaussian data."""
    return np.asarray(1.4826 * np.median(np.abs(values - np.median(values))))


def robust_scale(values: Array, argument: str) -> Array:
    """Return the scaled median absolute deviation, or the standard deviation if ties zero it."""
    standard_deviation = np.sqrt(variance(values, argument))
    return np.asarray(median_deviation(values) or standard_deviation)
