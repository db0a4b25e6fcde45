"""Improper posteriors in which an MvNormal's covariance becomes singular, in either of two ways.

While its correlations hold, its standard deviations act as the scales of independent Normals.
Otherwise a contrast of its columns loses its variance.
"""

import math
from collections.abc import Iterator

import numpy as np

from conjmc.eliminate.improper.linear import Linear, dense, entries, largest, value_ancestors
from conjmc.eliminate.improper.prior import LOGS, POWERS, Point, PriorDensity, along
from conjmc.eliminate.improper.regression import NOISE, Regression, data_of
from conjmc.errors import ImproperError
from conjmc.forms.monomial import ROUNDING
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable
from conjmc.numerics.arrays import Array

MATRICES = ("LKJCholeskyCov", "Wishart")


def row_paths(variable: Variable, value: Array) -> Iterator[tuple[Point, Array]]:
    """Paths that scale one coordinate of a random matrix, with their log spacings."""
    if variable.label not in MATRICES or value.ndim != variable.support_ndim:
        return
    packed = value.ndim == 1
    width = math.isqrt(2 * len(value)) if packed else len(value)
    for row in np.eye(width, dtype=int):
        powers = row[np.tril_indices(width)[0]] if packed else np.add.outer(row, row)
        count = (powers if packed else np.tril(powers)).sum()
        yield {variable.name: value * along(POWERS, value) ** powers}, count * LOGS


def correlations_hold(covs: Array) -> bool:
    """Whether they are the same at these points of a path, and far from singular."""
    sds = np.sqrt(np.diagonal(covs, axis1=-2, axis2=-1))
    correlations = covs / sds[..., None] / sds[..., None, :]
    return bool(
        np.allclose(correlations, correlations[-1], rtol=0, atol=NOISE / 100)
        and np.linalg.eigvalsh(correlations[-1]).min() > NOISE
    )


def check_collinear(linear: Linear, outcome: Variable) -> None:
    """Raise `ImproperError` if collinear columns give a singular covariance infinite mass.

    Let a mean of rank r fit a contrast of p columns in all n rows, and s be the contrast's sd.
    The likelihood grows as s^-n. The mean and the contrast, which must be within s of that fit,
    have a volume of s^(r + p - 1). A prior of det^a has the mass s^(2 a + 2) below s.
    """
    graph, cov = linear.graph, outcome.parameters["cov"]
    sources = [graph.variables[name] for name in free_ancestors(graph, [cov])]
    if [v.label in MATRICES for v in sources] != [True]:
        return
    [matrix], width = sources, data_of(graph, outcome).shape[-1]
    if len(linear.shapes[matrix.name]) != matrix.support_ndim:
        return
    regression = Regression.of(linear, [outcome])
    units = largest(regression.sizes.reshape(-1, width), axis=0)[0]
    if (contrast := _null_contrast(regression, units)) is None:
        return
    combined = regression.combined(contrast / units)
    if (fit := combined.fit(np.arange(len(combined.targets)))) is None:
        return
    count, power = combined.counts[fit.exact].sum(), _determinant_power(graph, matrix, width)
    prior = PriorDensity(linear, [outcome])
    if (
        matrix.name not in value_ancestors(graph, [outcome.parameters["mu"]])
        and prior.movable({matrix.name})
        and _reaches(prior, matrix, outcome, contrast, units)
        and (rank := prior.width(fit)) is not None
        and count > rank + width + 2 * power + 1 - 1e-9
    ):
        raise ImproperError(
            f"the posterior of `{matrix.name}` is improper: the columns of `{outcome.name}` are "
            f"collinear in all {count:,.0f} rows, and the prior of `{matrix.name}` does not keep "
            "their covariance from being singular"
        )


def _null_contrast(regression: Regression, units: Array) -> Array | None:
    """Weights, in these units, of two or more columns that leave only what their means can span."""
    design, means = regression.design, regression.means
    columns = np.unique(design.indices[entries(design, means)[1]])
    spans = dense(design, means, columns).reshape(len(means) // len(units), -1)
    spans = spans[:, spans.any(0)]
    basis, values, _ = np.linalg.svd(spans / largest(spans, axis=0), full_matrices=False)
    basis = basis[:, values > ROUNDING * values.max(initial=0)]
    residuals = regression.targets.reshape(-1, len(units)) / units
    for _ in range(2):
        residuals = residuals - basis @ (basis.T @ residuals)
    _, values, axes = np.linalg.svd(residuals, full_matrices=False)
    null = axes[values <= ROUNDING * np.sqrt(len(residuals))]
    # Rounding picks the basis of a null space, but not the projection of a fixed vector on it.
    contrast = null.T @ (null @ np.sqrt(2 + np.arange(len(units))))
    contrast = np.where(np.abs(contrast) > NOISE, contrast, 0)
    return contrast if np.count_nonzero(contrast) > 1 else None


def _determinant_power(graph: ModelGraph, matrix: Variable, width: int) -> float:
    assert matrix.node is not None
    if matrix.kind == "Wishart":
        return float(graph.evaluator()([matrix.parameters["nu"]])[0] - width - 1) / 2
    _, _, eta, _ = matrix.node.inputs
    return float(graph.evaluator()([eta])[0]) - 1


def _reaches(
    prior: PriorDensity, matrix: Variable, outcome: Variable, contrast: Array, units: Array
) -> bool:
    """Whether the covariance is a multiple of the matrix, and may have this contrast near null."""
    near = np.eye(len(units)) - 0.999 * np.outer(contrast, contrast) / (contrast @ contrast)
    root = np.linalg.cholesky(near) * units[:, None] / units.max()
    cov = root @ root.T
    value = cov if matrix.kind == "Wishart" else root[np.tril_indices(len(root))]
    point = {matrix.name: prior.valid_multiple(matrix.name, value)[None]}
    # A floor that is far below the prior's scale shows only in a much smaller matrix.
    both = {matrix.name: np.concatenate([point[matrix.name], 1e-30 * point[matrix.name]])}
    covs = prior.evaluate([outcome.parameters["cov"]], both)[0].reshape(-1, *cov.shape)
    sds = np.sqrt(np.diag(cov))
    errors = (covs / covs[:, :1, :1] * cov[0, 0] - cov) / np.outer(sds, sds)
    return bool(np.abs(errors).max() < ROUNDING and np.isfinite(prior.logp(point, [matrix.name])))
