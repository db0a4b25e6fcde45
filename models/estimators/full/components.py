"""Sums up the draws as loadings, slopes and the predictive distribution of a row.

Shared components are the canonical variates of each draw. The others are scores on the principal
axes of what those leave in the mean covariance. Each is shrunk as a factor model would have it, so
that a view's loadings leave it a valid noise covariance.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.models.builders.blocks import Structure
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.estimators.algebra.gaussian import Gaussian
from conjmc.models.estimators.algebra.prediction import Slopes
from conjmc.models.estimators.full.covariance import InverseWishart, Projection, Scatter
from conjmc.models.estimators.full.sampler import DrawBatch, FullPosterior, intercepts
from conjmc.numerics.arrays import Array

_POOLED_TABLES, _ERROR_DRAWS = 200, 200
# Full-rank slopes on many targets keep fewer draws than the rest.
_SLOPE_NUMBERS, _LEAST_SLOPES = 600_000, 20
_LEAST_SIGNAL = 0.1  # of the noise: an axis that is lost in it can turn only so far


@dataclass(frozen=True)
class Components:
    """What a fit found. With no `y`, it has no `slopes` and no canonical `correlations`."""

    columns: FactorDraws
    predictive: Gaussian
    slopes: Slopes | None = None
    correlations: Array | None = None


@dataclass(frozen=True)
class PrincipalAxes:
    """Principal `weights`, and the correlation of each score with the component behind it."""

    weights: Array
    reliability: Array

    @classmethod
    def of(
        cls, axes: Array, variances: Array, flat: float, taken: Array, count: int
    ) -> "PrincipalAxes":
        """Decompose a covariance that is `flat` off its `axes`, less the scores on `taken`."""
        root = np.diag(np.sqrt(variances))
        scores = np.linalg.qr(root @ axes.T @ taken).Q
        turn, deviations, _ = np.linalg.svd(root - root @ scores @ scores.T)
        count = min(count, len(variances) - taken.shape[1])
        left = len(axes) - taken.shape[1] - count
        rest = np.sum(deviations[count:] ** 2) + flat * (len(axes) - len(variances))
        shares = rest / max(left, 1) / deviations[:count] ** 2
        return cls(axes @ turn[:, :count], np.sqrt(np.clip(1 - shares, 0, 1)))


def summarise(
    posterior: FullPosterior,
    batches: Iterable[DrawBatch],
    structure: Structure,
    rng: np.random.Generator,
) -> Components:
    """Return the components, with the columns standardised."""
    width, n_targets = posterior.rows.width, posterior.completions.shape[2] - posterior.rows.width
    n_canonical = min(structure.n_shared, width, n_targets)
    axes = _principal_axes(posterior, structure, n_canonical)
    draws: dict[str, list[Array]] = {}
    pool = _RunningMeans()
    for batch in batches:
        pool.add(batch)
        drawn = _of_batch(posterior, batch, structure, n_canonical, axes, pool, rng)
        for name, values in drawn.items():
            draws.setdefault(name, []).append(values)
    found = {name: np.concatenate(parts) for name, parts in draws.items()}
    columns = FactorDraws(found["loadings"], found["offset"], np.sqrt(found["noise"]))
    if not n_targets:
        return Components(columns, pool.predictive(posterior, None))
    right = found["right"] if posterior.rank else np.eye(n_targets)
    slopes = Slopes(found["left"], right, found["level"], found["residual"], np.zeros(width))
    predictive = pool.predictive(posterior, slopes)
    most = max(_SLOPE_NUMBERS // slopes.left[0].size, _LEAST_SLOPES)
    return Components(columns, predictive, slopes.thinned(most), found["correlations"])


def with_free_axes(columns: FactorDraws, unit: Array) -> Array:
    """Return draws of one view's loadings that include the error of their principal axes.

    To first order, an axis that follows each draw multiplies the error on a fixed one by
    ``variance / (variance - noise)``. The mean stays as it is.
    """
    loadings = columns.loadings / unit[:, None]
    mean, noise = loadings.mean(axis=0), np.mean((columns.noise_sd / unit) ** 2, axis=0).sum()
    noise /= columns.informative().sum()
    gain = noise * np.linalg.inv(mean.T @ mean + _LEAST_SIGNAL * noise * np.eye(mean.shape[1]))
    return np.asarray((loadings + (loadings - mean) @ gain) * unit[:, None])


def _principal_axes(
    posterior: FullPosterior, structure: Structure, n_canonical: int
) -> list[PrincipalAxes]:
    """Return each view's principal axes, from the mean scatter and the most probable ridge."""
    rows, prior, ridge = posterior.rows, posterior.prior, posterior.ridge
    x, labelled = rows.scatters(posterior.completions)
    x, taken = pooled_scatter([x], x.count), [np.empty((rows.width, 0))]
    if ridge:
        slopes, whitener = (x[0] for x in ridge.whitened_fit(labelled))
        turn = np.linalg.svd(np.sqrt(labelled.values[0, :, None]) * slopes)[2][:n_canonical].T
        taken = [labelled.axes[0] @ slopes @ turn, whitener @ turn]
    count = structure.n_shared + structure.n_private[0] - n_canonical
    axes = [PrincipalAxes.of(x.axes[0], prior.scale + x.values[0], prior.scale, taken[0], count)]
    if ridge:
        total = labelled.rest[0] + labelled.cross[0].T @ labelled.cross[0] + ridge.prior_matrix
        variances, vectors = np.linalg.eigh(total)
        variances = np.maximum(variances, 1e-16 * variances[-1])
        axes.append(PrincipalAxes.of(vectors, variances, 0, taken[1], structure.n_private[1]))
    return axes


def _of_batch(
    posterior: FullPosterior,
    batch: DrawBatch,
    structure: Structure,
    n_canonical: int,
    axes: Sequence[PrincipalAxes],
    pool: "_RunningMeans",
    rng: np.random.Generator,
) -> dict[str, Array]:
    x, drawn, count, width = batch.x, batch.regression, batch.count, batch.x.width
    principal = np.tile(axes[0].weights, (count, 1, 1))
    weights = principal if drawn is None else np.dstack([drawn.left, principal])
    projection = Projection.drawn(x, posterior.prior, weights, rng)
    signal, others = np.split(projection.coordinates, [weights.shape[2] - principal.shape[2]], 2)
    offset = drawn_means(x, posterior.prior, count, rng)
    loadings = np.zeros((count, posterior.completions.shape[2], structure.n_total))
    variance = np.sum(projection.loadings**2, axis=2) + projection.rest
    found, variates, correlations = {}, others[..., :0], np.empty((count, 0))

    if drawn is not None:
        factor = np.linalg.cholesky(drawn.right @ drawn.pull)
        variates, odds, turn = np.linalg.svd(signal @ factor, full_matrices=False)
        variates = variates[..., :n_canonical]
        odds, turn = odds[:, :n_canonical], turn[:, :n_canonical]
        correlations = odds / np.sqrt(1 + odds**2)
        noise_root, level = drawn.noise_root(), intercepts(batch, rng)
        root = np.dstack([drawn.right.mT @ signal.mT, noise_root])
        canonical = drawn.pull @ np.linalg.solve(factor.mT, turn.mT)
        in_view = loadings_on(
            root, root.mT @ canonical, root.mT @ axes[1].weights, correlations, axes[1]
        )
        private = structure.private(1).start + np.arange(in_view.shape[2] - n_canonical)
        loadings[:, width:, np.r_[:n_canonical, private]] = in_view
        offset = np.hstack([offset, level + (offset[:, None] @ drawn.left @ drawn.right)[:, 0]])
        variance = np.hstack([variance, np.sum(root**2, axis=2)])
        pool.add_noise(noise_root)
        found = {
            "left": drawn.left,
            "level": level,
            "residual": np.sum(noise_root**2, axis=2),
            "correlations": correlations,
        } | ({"right": drawn.right} if posterior.rank else {})
    in_view = loadings_on(projection.loadings, variates, others, correlations, axes[0])
    loadings[:, :width, : in_view.shape[2]] = in_view
    noise = np.maximum(variance - np.sum(loadings**2, axis=2), 1e-15 * variance)
    return found | {"loadings": loadings, "offset": offset, "noise": noise}


def loadings_on(
    root: Array, canonical: Array, others: Array, correlations: Array, axes: PrincipalAxes
) -> Array:
    """Return the loadings of ``root @ e`` on scores with these coordinates in white noise `e`."""
    scores, triangle = np.linalg.qr(np.dstack([canonical, others]))
    reliability = np.hstack([np.sqrt(correlations), np.tile(axes.reliability, (len(root), 1))])
    signs = np.sign(np.diagonal(triangle, axis1=1, axis2=2))
    return np.asarray(root @ scores * (signs * reliability)[:, None])


def pooled_scatter(scatters: Sequence[Scatter], count: int) -> Scatter:
    """The mean of some tables' scatter of `x`, as one table."""
    width = scatters[0].width
    if len(scatters) == len(scatters[0].values) == 1:
        return scatters[0]
    means = np.concatenate([x.mean[:, :width] for x in scatters])
    roots = [(np.sqrt(x.values)[..., None] * x.axes.mT).reshape(-1, width) for x in scatters]
    root = np.concatenate([*roots, np.sqrt(count) * (means - means.mean(axis=0))])
    root = np.linalg.qr(root / np.sqrt(len(means)), mode="r")
    return Scatter.of(count, means.mean(axis=0)[None], root[None], width)


def predictive_of(x: Scatter, prior: InverseWishart) -> Gaussian:
    """Return the distribution that has the mean and covariance of a new row of one table."""
    dof, variances = prior.dof + x.dof, 1 + x.values[0] / prior.scale
    unit = np.sqrt(prior.scale / (dof - 2) * (1 + 1 / x.count))
    return Gaussian(x.mean[0, : x.width], np.full(x.width, unit), x.axes[0], variances, dof)


def drawn_means(x: Scatter, prior: InverseWishart, count: int, rng: np.random.Generator) -> Array:
    """Draw the mean of `x`, as (draw, column)."""
    noise = rng.standard_normal((count, x.width, 1))
    noise /= np.sqrt(x.count * rng.chisquare(prior.dof + x.dof, (count, 1, 1)))
    return np.asarray(x.mean[:, : x.width] + prior.power(x, noise, 0.5)[..., 0])


class _RunningMeans:
    """Posterior means, taken where they have the least Monte Carlo error."""

    def __init__(self) -> None:
        self._tables: list[Scatter] = []
        self._count = 0
        self._slopes: Array | float = 0.0
        self._intercept: Array | float = 0.0
        self._noise: Array | float = 0.0

    def add(self, batch: DrawBatch) -> None:
        is_new = not (self._tables and self._tables[-1] is batch.x)
        if is_new and sum(len(x.values) for x in self._tables) < _POOLED_TABLES:
            self._tables.append(batch.x)
        self._count += batch.count
        if (drawn := batch.regression) is not None:
            self._slopes += np.tensordot(drawn.expected, drawn.right, ([0, 2], [0, 1]))
            x_mean, y_mean = np.hsplit(batch.labelled.mean, [batch.x.width])
            fitted = (x_mean[:, None] @ drawn.expected @ drawn.right)[:, 0]
            self._intercept += np.sum(y_mean - fitted, axis=0)

    def add_noise(self, roots: Array) -> None:
        self._noise += np.tensordot(roots, roots, ([0, 2], [0, 2]))

    def predictive(self, posterior: FullPosterior, draws: Slopes | None) -> Gaussian:
        """Return the distribution that has the mean and covariance of a new row."""
        x, prior = pooled_scatter(self._tables, self._tables[0].count), posterior.prior
        of_x = predictive_of(x, prior)
        if draws is None:
            return of_x

        mean, unit, variances, dof = of_x.mean, of_x.unit[0], of_x.variances, of_x.dof
        slopes = np.asarray(self._slopes / self._count)
        level = self._intercept / self._count + mean @ slopes
        slope_error, draws = 0.0, draws.thinned(_ERROR_DRAWS)
        for drawn, intercept in zip(draws.product().mT, draws.level, strict=True):
            errors = prior.power(x, drawn - slopes, 0.5)[0] * unit / np.sqrt(prior.scale)
            errors = np.vstack([errors, intercept + mean @ drawn - level])
            slope_error += errors.T @ errors / len(draws.level)
        noise = self._noise / self._count + slope_error
        y_unit = np.sqrt(np.diag(noise))
        along = np.diag(np.sqrt(variances))
        root = scipy.linalg.block_diag(along, np.linalg.cholesky(noise) / y_unit[:, None])
        root[len(along) :, : len(along)] = (unit * along @ x.axes[0].T @ slopes / y_unit).T
        basis = scipy.linalg.block_diag(x.axes[0], np.eye(len(level)))
        return Gaussian.of_root(
            np.append(mean, level), np.append(of_x.unit, y_unit), basis, root, dof
        )
