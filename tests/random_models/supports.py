"""Maps from unconstrained coordinates to the values that a variable can take."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from tests.random_models.densities import cholesky


@dataclass(frozen=True)
class Support:
    """`forward` takes (size, N, P) coordinates to values and their log Jacobian.

    `inverse` takes one value, with its two batch axes, to `size` coordinates in any shape.
    """

    forward: Callable
    inverse: Callable


def _shaped(u, shape):
    return u.reshape(shape + u.shape[-2:])


def real(shape):
    return Support(lambda u: (_shaped(u, shape), 0), lambda x: x)


def heavy_tailed(shape):
    """The real line, in coordinates where a power law falls off exponentially."""
    return Support(lambda u: (np.sinh(_shaped(u, shape)), np.log(np.cosh(u)).sum(0)), np.arcsinh)


def above(shape, lower=0.0):
    return Support(
        lambda u: (lower + np.exp(_shaped(u, shape)), u.sum(0)), lambda x: np.log(x - lower)
    )


def between(shape, lower=0.0, upper=1.0):
    width = upper - lower

    def forward(u):
        slopes = np.log(width) + special.log_expit(u) + special.log_expit(-u)
        return lower + width * special.expit(_shaped(u, shape)), slopes.sum(0)

    return Support(forward, lambda x: special.logit((x - lower) / width))


def ordered():
    def forward(u):
        return np.concatenate([u[:1], np.exp(u[1:])]).cumsum(0), u[1:].sum(0)

    return Support(forward, lambda x: np.concatenate([x[:1], np.log(np.diff(x, axis=0))]))


def zero_sum(shape):
    basis = linalg.null_space(np.ones((1, *shape)))
    return Support(lambda u: (np.tensordot(basis, u, 1), 0), lambda x: np.tensordot(basis.T, x, 1))


def simplex(shape):
    """By stick breaking: each coordinate is the log odds of one cell against all later ones."""

    def forward(u):
        u = _shaped(u, (*shape[:-1], shape[-1] - 1))
        zero = np.zeros_like(u[..., :1, :, :])
        left = np.concatenate([zero, special.log_expit(-u).cumsum(-3)], -3)
        logs = left + np.concatenate([special.log_expit(u), zero], -3)
        return np.exp(logs), logs.reshape(-1, *u.shape[-2:]).sum(0)

    def inverse(x):
        later = np.flip(np.flip(x, -3).cumsum(-3), -3)
        return np.log(x[..., :-1, :, :] / later[..., 1:, :, :])

    return Support(forward, inverse)


def packed_factor():
    """A 2 by 2 Cholesky factor, by its standard deviations and correlation."""

    def forward(u):
        second, root = np.exp(u[1]), 1 / np.cosh(u[2])
        values = np.stack([np.exp(u[0]), second * np.tanh(u[2]), second * root])
        return values, u[0] + 2 * u[1] + np.log(root)

    return Support(
        forward,
        lambda x: np.stack([np.log(x[0]), np.log(np.hypot(x[1], x[2])), np.arcsinh(x[1] / x[2])]),
    )


def positive_definite(width):
    """As L L', with each column of L relative to its diagonal."""
    below, diagonal = np.tril_indices(width, -1), np.diag_indices(width)

    def forward(u):
        unit = np.zeros((width, width, *u.shape[1:]))
        unit[diagonal], unit[below] = 1, u[width:]
        values = (unit[:, None] * unit * np.exp(u[:width])).sum(2)
        return values, np.tensordot(np.arange(width, 0, -1), u[:width], 1)

    def inverse(x):
        lower = cholesky(x)
        return np.concatenate([2 * np.log(lower[diagonal]), (lower / lower[diagonal])[below]])

    return Support(forward, inverse)


def default_support(family, shape, fixed):
    """`fixed` gives the value of a parameter that no free variable is in."""
    match family:
        case "Beta":
            return between(shape)
        case "Uniform":
            return between(shape, fixed("lower"), fixed("upper"))
        case "TruncatedNormal":
            return above(shape, fixed("lower"))
        case "Dirichlet":
            return simplex(shape)
        case "ZeroSumNormal":
            return zero_sum(shape)
        case "Wishart":
            return positive_definite(shape[0])
        case "LKJCholeskyCov":
            return packed_factor()
        case "Normal" | "MvNormal" | "Flat" | "Laplace" | "StudentT" | "Cauchy" | "NormalMixture":
            return real(shape)
    return above(shape)
