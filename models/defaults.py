"""The data summaries behind the default priors; each follows a change of units."""

import numpy as np
import scipy

from conjmc.models.inputs import Array

# One Gaussian observation adds this much to the shape of its precision's Gamma.
UNIT_SHAPE = 0.5

# Below this eigenvalue of a correlation matrix, its inverse keeps fewer than six digits.
_COLLINEAR = 1e-10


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
        raise needs_prior(f"`{name}` has no spread{where}", argument)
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
        cause = "`y` has no spread in some direction (too few rows, or collinear columns)"
        raise needs_prior(cause, argument)
    return np.asarray(
        scipy.linalg.cho_solve(scipy.linalg.cho_factor(moments), np.eye(len(moments)))
    )


def robust_scale(values: Array, argument: str) -> Array:
    """Return the scaled median absolute deviation, or the standard deviation if ties zero it."""
    standard_deviation = np.sqrt(variance(values, argument))
    deviation = np.median(np.abs(values - np.median(values)))
    # The factor makes the two agree on Gaussian data.
    return np.asarray(1.4826 * deviation or standard_deviation)


def row_information(design: Array, argument: str, *, centred: bool) -> Array:
    """Return what an average row tells about the weights, per unit of noise precision."""
    moments, invertible = second_moments(_deviations(design, argument, centred), argument, "x")
    # Collinear columns say nothing along some direction, yet the prior must be proper there.
    return moments if invertible else np.diag(np.diag(moments))


def least_squares_weights(design: Array, y: Array, argument: str, *, centred: bool) -> Array:
    """Return the weights of `y` on `design`, beside a constant if `centred`."""
    return _least_squares(design, y, argument, centred)[0]


def noise_variance(design: Array, y: Array, argument: str, *, centred: bool) -> Array:
    """Return the least-squares residual variance, or that of `y` if the fit is exact."""
    weights, residuals, rank = _least_squares(design, y, argument, centred)
    degrees_of_freedom = len(y) - rank - centred
    rounding = 16 * np.finfo(float).eps * np.max(np.abs(y) + np.abs(design) @ np.abs(weights))
    if degrees_of_freedom < 1 or np.abs(residuals).max() <= rounding:
        return variance(y, argument)
    return np.asarray(residuals @ residuals / degrees_of_freedom)


def _deviations(values: Array, argument: str, centred: bool) -> Array:
    return values - centre(values, argument) if centred else values


def _least_squares(
    design: Array, y: Array, argument: str, centred: bool
) -> tuple[Array, Array, int]:
    """Return the weights, the residuals and the design's rank."""
    require_rows(y, argument)
    columns, target = _deviations(design, argument, centred), _deviations(y, argument, centred)
    # Unit columns make the rank, and the choice among equally good fits, free of units.
    norms = np.linalg.norm(columns, axis=0)
    norms[norms == 0] = 1
    solution, _, rank, _ = np.linalg.lstsq(columns / norms, target)
    weights = solution / norms
    return weights, target - columns @ weights, int(rank)
