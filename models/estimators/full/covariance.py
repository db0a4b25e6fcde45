"""A covariance under an inverse Wishart prior, which shrinks it towards the identity."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import bartlett_factors, solve_triangular

_LEAST_DOF = 2.0
# Standardising makes the variances look known, so the evidence alone would be sure of them.
_MOST_DOF_A_COLUMN = 4
_DOFS, _HALVINGS = 12, 24
FLOOR = 1e-12  # of the variance, as for the noise of a factor model


@dataclass(frozen=True)
class Scatter:
    """The sums of squares of `x`, and of `y` beside it. All arrays have a first axis of tables.

    About its `mean`, `x` is ``U @ diag(sqrt(values)) @ axes.T`` for an orthonormal U. `cross` is
    ``U.T @ y``, and `rest` the scatter of `y` that U leaves.
    """

    count: int
    mean: Array
    values: Array
    axes: Array
    cross: Array
    rest: Array

    @classmethod
    def of(cls, count: int, mean: Array, root: Array, width: int) -> "Scatter":
        """Decompose the `root` of `RowStats`, whose first `width` columns are those of `x`."""
        scores, deviations, axes = np.linalg.svd(root[..., :width], full_matrices=False)
        cross = scores.mT @ root[..., width:]
        rest = root[..., width:] - scores @ cross
        return cls(count, mean, deviations**2, axes.mT, cross, rest.mT @ rest)

    def in_units(self, unit: Array) -> "Scatter":
        """Return it with each column of `y` divided by its `unit`, but for the mean."""
        return replace(self, cross=self.cross / unit, rest=self.rest / np.outer(unit, unit))

    @property
    def width(self) -> int:
        return int(self.axes.shape[1])

    @property
    def dof(self) -> int:
        return self.count - 1


@dataclass(frozen=True)
class InverseWishart:
    """The inverse Wishart with the matrix ``scale * I``. Each variance has `dof` degrees."""

    dof: float
    scale: float

    @classmethod
    def of_most_evidence(cls, values: Array, dof: float, width: int) -> "InverseWishart":
        """Return the prior of most evidence, given the eigenvalues of a scatter matrix."""
        return most_evidence(values[None], dof, width, np.zeros(1))[0]

    def weakened(self, most: float, dof: float) -> "InverseWishart":
        """Return it with a scale of at `most` this, and as many fewer degrees, beside `dof`."""
        share = min(max(most, FLOOR * dof) / self.scale, 1)
        return InverseWishart(max(self.dof * share, _LEAST_DOF), self.scale * share)

    def power(self, scatter: Scatter, vectors: Array, exponent: float) -> Array:
        """Return the posterior's matrix, ``scale * I + scatter``, to a power times `vectors`."""
        along = scatter.axes.mT @ vectors
        result = scatter.axes @ ((self.scale + scatter.values[..., None]) ** exponent * along)
        if scatter.values.shape[1] < scatter.width:
            result += self.scale**exponent * (vectors - scatter.axes @ along)
        return np.asarray(result)


def most_evidence(
    values: Array, dof: float, width: int, offsets: Array
) -> tuple[InverseWishart, int]:
    """Return the best prior, and which of several scatter matrices suits it best.

    Each row of `values` has one's eigenvalues, and `offsets` adds to its log evidence.
    """
    most = max(_MOST_DOF_A_COLUMN * (width - 1), _LEAST_DOF)
    dofs = np.unique(np.geomspace(_LEAST_DOF, most, _DOFS))[:, None]
    power = dofs + dof + width - 1
    # The best scale for each is where a sum that falls with it is dof * width.
    low, high = (np.full((len(dofs), len(values)), np.log(x * dof)) for x in (FLOOR, 1e3 * width))
    for _ in range(_HALVINGS):
        logs = (low + high) / 2
        shares = np.sum(values / (np.exp(logs)[..., None] + values), axis=-1)
        too_low = power * shares > dof * width
        low, high = np.where(too_low, logs, low), np.where(too_low, high, logs)
    degrees = (dofs + np.arange(width)) / 2
    gammas = scipy.special.gammaln(degrees + dof / 2) - scipy.special.gammaln(degrees)
    evidence = gammas.sum(axis=1, keepdims=True) - dof * width / 2 * logs + offsets
    evidence -= power / 2 * np.log1p(values / np.exp(logs)[..., None]).sum(axis=-1)
    row, column = np.unravel_index(evidence.argmax(), evidence.shape)
    return InverseWishart(float(dofs[row, 0]), float(np.exp(logs[row, column]))), int(column)


def bartlett(dof: float, width: int, count: int, rng: np.random.Generator) -> Array:
    """Draw triangles L, where ``inv(L @ L.T)`` is an inverse Wishart about the identity."""
    return bartlett_factors(dof + width - 1 - np.arange(width), (count,), rng)


def inverse_root(triangles: Array) -> Array:
    """Return a root of the inverse of each ``L @ L.T``."""
    return solve_triangular(triangles, np.eye(triangles.shape[-1])).mT


@dataclass(frozen=True)
class Projection:
    """Draws of the covariance, as far as it concerns some linear scores of the columns.

    Attributes
    ----------
    loadings
        The columns' covariances with uncorrelated scores of variance 1 that span the same space.
    coordinates
        The given scores, as sums of those.
    rest
        The variance of each column that they leave. Columns' draws of it are independent.
    """

    loadings: Array
    coordinates: Array
    rest: Array

    @classmethod
    def drawn(
        cls, scatter: Scatter, prior: InverseWishart, weights: Array, rng: np.random.Generator
    ) -> "Projection":
        """Draw it for `weights` (draw, column, score), with no columns-by-columns matrix."""
        dof = prior.dof + scatter.dof
        basis, coordinates = np.linalg.qr(prior.power(scatter, weights, 0.5))
        count, width, depth = basis.shape
        # In whitened units, the scores' own covariance and the columns' slopes are independent.
        root = inverse_root(bartlett(dof, depth, count, rng))
        slopes = rng.standard_normal(basis.shape)
        slopes -= basis @ (basis.mT @ slopes)
        slopes = slopes @ inverse_root(bartlett(dof + depth, depth, count, rng)).mT
        along, errors = np.split(prior.power(scatter, np.dstack([basis, slopes]), 0.5), 2, axis=2)
        diagonal = prior.scale + np.matvec(scatter.axes**2, scatter.values)
        rest = np.maximum(diagonal - np.sum(along**2, axis=2), 0)
        rest /= rng.chisquare(dof + depth, (count, width))
        return cls((along + errors) @ root, root.mT @ coordinates, rest)
