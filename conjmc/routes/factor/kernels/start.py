"""Random starting points for a factor model."""

import numpy as np

from conjmc.numerics import dense
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.grouping import grouped
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import (
    PrecisionPrior,
    likeliest_precisions,
    suggested_logs,
)
from conjmc.routes.factor.kernels.sparse import SparseTable, sketch
from conjmc.routes.factor.kernels.table import Table

_REWEIGHTINGS, _POWER_STEPS, _SPARE_VECTORS = 3, 2, 8
_MAX_PIVOTS = 256
_PLAUSIBLE = 4  # prior standard deviations
_DIAGONAL_TERMS = 20  # that a first guess of a positive loading counts as


class Starts:
    """Loadings (D, K + F) and precisions tau for normal data. `table` may be compressed.

    Offsets and covariates are fitted first, `within_prior` if so asked, and the components start
    from what those leave.
    """

    def __init__(
        self, model: FactorModel, table: Table, prior: PrecisionPrior, within_prior: bool = False
    ) -> None:
        self._model, self._prior, latent = model, prior, model.latent
        seen = np.ones((1, 1)) if table.weights is None else table.weights > 0
        self._cells = cells = np.maximum(model.table.sizes @ (model.table.counts > 0), 1)
        known = _least_squares(model, table, seen)
        known = np.where(model.varying[:, latent:], known, model.centre[:, latent:])
        self._n_terms = model.n_terms.copy()
        self._n_terms[prior.held] += _DIAGONAL_TERMS
        with np.errstate(divide="ignore"):
            reach = _PLAUSIBLE / np.sqrt(model.loading_prior.factor[:, latent:])
        reach[(~model.free | (model.loading_prior.index > 0))[:, latent:]] = np.inf
        plausible = known.clip(model.centre[:, latent:] - reach, model.centre[:, latent:] + reach)
        self._known = plausible if within_prior else known
        # Where a prior is at odds with an offset, a component may take the offset's place.
        is_odd = np.any(plausible != self._known)
        self._other = Starts(model, table, prior, within_prior=True) if is_odd else None

        if isinstance(table, SparseTable):
            residual = table.without(self._known)
        else:
            residual = (table.values - table.fixed @ self._known.T) * seen
        variance = (residual**2).sum(0) / cells
        self._variance = np.where(variance > 0, variance, variance.max() or 1)
        if isinstance(table, SparseTable):
            # A column with few cells says little of its loadings, which therefore start small.
            weights = np.sqrt(table.rows) / np.maximum(cells, cells.mean())
            self._root = sketch((residual * weights).tocsr(), latent)
            return
        residual *= np.sqrt(model.table.rows) / cells
        is_tall = len(residual) > residual.shape[1]
        self._root = np.linalg.qr(residual, mode="r") if is_tall else residual

    def spectral(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """From the leading singular vectors, which mostly lie next to the largest mode."""
        model, sd = self._model, np.sqrt(self._variance)[:, None]
        slopes = _components(model, self._root, self._variance, rng)
        slopes = sd * _fit_zeros(slopes / sd, model.used[:, : model.latent])
        loadings, squares = self._completed(slopes, rng)
        tau = likeliest_precisions(self._prior, self._n_terms, squares)
        return self._in_step(loadings, tau), tau

    def pivoted(
        self, count: int, valid: Array, rng: np.random.Generator
    ) -> tuple[list[Array], list[Array]]:
        """Each component begins as a noisy copy of a random column, less the earlier components.

        Any group of columns that could hold a factor thus gets its turn, and so does a column that
        could take one for itself. The precisions `valid` replace any that the prior rules out.
        """
        sources = [self._other if self._other and index % 2 else self for index in range(count)]
        loadings, squares = zip(*(x._completed(x._pivots(rng), rng) for x in sources), strict=True)
        logs = np.where(
            self._n_terms[1:] > 0,
            suggested_logs(self._n_terms, np.vstack(squares)),
            np.log(valid[1:]),
        )
        with np.errstate(all="ignore"):
            is_valid = np.isfinite(self._prior.log_prior(logs))
            guesses = np.where(is_valid, np.exp(logs), valid[1:])
            # Where priors depend on each other, a mix of valid precisions need not be valid.
            guesses[~np.isfinite(self._prior.log_prior(np.log(guesses))).all(1)] = valid[1:]
        tau = [np.append(1, x) for x in guesses]
        return list(map(self._in_step, loadings, tau)), tau

    def _in_step(self, loadings: Array, tau: Array) -> Array:
        """With the diagonal that these precisions give."""
        if diagonal := self._model.diagonal:
            loadings[diagonal.columns, diagonal.components] = diagonal.at(tau)
        return loadings

    def _pivots(self, rng: np.random.Generator) -> Array:
        """A partial Cholesky factor, with noise on the pivots.

        Each is the likeliest of a few columns or of many, as a narrow mode may hang on one pair.
        """
        model, root, factor = self._model, self._root, self._model.noise.factor
        slopes, total = np.zeros((root.shape[1], model.latent)), np.einsum("nd,nd->d", root, root)
        left = total.copy()
        for k in rng.permutation(model.latent):
            used = model.used[:, k]
            pivots = rng.permutation(np.flatnonzero(used & (left > 1e-9 * total)))
            if not len(pivots):
                continue
            pivots = pivots[: int(min(2 * len(pivots), _MAX_PIVOTS) ** rng.random())]
            shared = (root[:, pivots].T @ root - slopes[pivots] @ slopes.T) * used
            shared *= np.sqrt((1 - 10 ** rng.uniform(-3, -0.5)) / left[pivots])[:, None]
            # With zeros among the loadings, what is left need not be a covariance.
            most = 0.9995 * np.sqrt(left)
            shared = shared.clip(-most, most)
            kept = _pooled(model, factor * (left - shared**2))
            slopes[:, k] = shared[np.log(np.maximum(kept, 1e-300)).sum(1).argmin()]
            left -= slopes[:, k] ** 2
        return slopes

    def _completed(self, slopes: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """All the loadings, from those on scores of variance 1; and their sums of squares."""
        model, variance, rows = self._model, self._variance, self._model.table.rows
        # Filling gaps inflates a column's variance, and its loadings with it. Taken at face value
        # they could leave it no noise, where a chain would stay.
        explained = np.sum(slopes**2, axis=1) * (self._cells / rows)
        left = np.maximum(variance - explained, 1e-6 * variance)
        slopes = slopes + 1e-3 * np.sqrt(variance)[:, None] * rng.standard_normal(slopes.shape)
        slopes, lengths = _face_centres(model, slopes * np.sqrt(model.score_prior.factor))
        loadings = np.where(model.varying, np.hstack([slopes, self._known]), model.centre)
        squares = model.by_unknown(
            (left * (model.table.sizes @ model.table.counts))[None],
            rows * lengths**2 / model.score_prior.factor[None],
            (loadings - model.centre)[None] ** 2,
        )
        if diagonal := model.diagonal:
            sizes = np.abs(slopes[diagonal.columns, diagonal.components] / diagonal.factor)
            squares[0, diagonal.unknowns] += _DIAGONAL_TERMS * sizes ** (-1 / diagonal.power)
        return loadings, squares


def _least_squares(model: FactorModel, table: Table, seen: Array) -> Array:
    """Each column's coefficients (D, F) on the known scores, after those that columns share."""
    width, known = table.values.shape[1], table.fixed.shape[1]
    if not known:
        return np.zeros((width, 0))
    products = (table.fixed[:, :, None] * table.fixed[:, None, :]).reshape(len(table.fixed), -1)
    seen = np.broadcast_to(seen, table.values.shape) if table.weights is None else seen
    grams = (seen.T @ products).reshape(width, known, known)
    cross = table.values.T @ table.fixed
    if not model.shared.any():
        return np.asarray(np.matvec(np.linalg.pinv(grams), cross))
    weights, free = model.shared[:, -known:], model.free[:, -known:]
    pooled = np.einsum("df,dfg,dg->fg", weights, grams, weights)
    shared = weights * (np.linalg.pinv(pooled) @ np.sum(weights * cross, axis=0))
    inverses = np.linalg.pinv(grams * free[:, None] * free[..., None])
    return np.asarray(shared + free * np.matvec(inverses, cross - np.matvec(grams, shared)))


def _pooled(model: FactorModel, values: Array) -> Array:
    """Averaged over the columns that share a noise."""
    _, group, sizes = np.unique(model.noise.index, return_inverse=True, return_counts=True)
    ordered = values[..., np.argsort(group, kind="stable")]
    means = np.add.reduceat(ordered, sizes.cumsum() - sizes, axis=-1) / sizes
    return np.asarray(means[..., group])


def _components(
    model: FactorModel, table: Array, variance: Array, rng: np.random.Generator
) -> Array:
    """Loadings from the principal components of the columns, each weighted by its precision.

    A column with a noise of its own could take a whole component and seem to have no noise, where
    a chain would stay. So its noise is judged by how well the other columns predict it. The first
    weights are random, and so is the subspace that the components are found from.
    """
    group, factor, latent = model.noise.index, model.noise.factor, model.latent
    largest = _pooled(model, variance * factor)
    noise = largest * rng.lognormal(0, 0.5, group.max() + 1)[group]
    directions = rng.standard_normal((latent + _SPARE_VECTORS, table.shape[1]))
    for _ in range(_REWEIGHTINGS if np.ptp(group) else 1):
        weights = factor / np.maximum(noise, 1e-300)
        weighted = table * np.sqrt(weights)
        for _ in range(_POWER_STEPS):
            basis = np.linalg.qr(weighted @ directions.T).Q
            _, sizes, directions = np.linalg.svd(basis.T @ weighted, full_matrices=False)
        leading = directions[:latent]
        weighted -= weighted @ leading.T @ leading
        unexplained = _pooled(model, noise * np.einsum("nd,nd->d", weighted, weighted))
        freedom = _pooled(model, (1 - np.sum(leading**2, axis=0)) ** 2)
        noise = np.clip(
            (unexplained + 1e-24 * largest) / (freedom + 1e-24), 1e-8 * largest, largest
        )
    loadings = np.zeros((table.shape[1], latent))
    loadings[:, : len(sizes)] = leading.T * sizes[:latent]
    return np.asarray(loadings / np.sqrt(weights)[:, None])


def _fit_zeros(loadings: Array, used: Array) -> Array:
    """Rotate so that each component is smallest where it must be zero, narrowest first."""
    spare, rotation = np.eye(loadings.shape[1]), np.empty((loadings.shape[1],) * 2)
    for component in np.argsort(used.sum(0), kind="stable"):
        outside, everywhere = loadings[~used[:, component]] @ spare, loadings @ spare
        axes = np.linalg.eigh(outside.T @ outside - 1e-6 * everywhere.T @ everywhere)[1]
        rotation[:, component], spare = spare @ axes[:, 0], spare @ axes[:, 1:]
    return np.asarray(loadings @ rotation * used)


def _face_centres(model: FactorModel, loadings: Array) -> tuple[Array, Array]:
    """Turn the components towards their fixed loadings and prior means, away from lesser modes.

    Fixed loadings also set the length of scores whose scale is unknown; those come back too.
    """
    turned, lengths = loadings.copy(), np.ones(model.latent)
    if model.scalable.all():
        return turned, lengths
    centre, prior = model.centre[:, : model.latent], model.loading_prior.factor[:, : model.latent]
    pull = centre * np.where(model.pinned, 1e3 * (prior.max() or 1), prior)
    for block in grouped(np.arange(model.latent), model.used):
        if not model.scalable[block].all():
            turn = dense.nearest_rotation(loadings[:, block].T @ pull[:, block])
            turned[:, block] = loadings[:, block] @ turn
    for k in np.flatnonzero(model.pinned.any(0) & (model.score_prior.index > 0)):
        found, fixed = (np.linalg.norm(x[model.pinned[:, k], k]) for x in (turned, centre))
        lengths[k] = found / fixed
    return turned / lengths, lengths
