"""Updates of single precisions with the scores or the loadings integrated out.

Where the data says little of the normal terms that a precision governs, they and it are strongly
dependent, and Gibbs is slow: so with a needless component's scale, or a column's noise near zero.
Each move draws the precision from its marginal, and then shifts and stretches those terms so that
they keep their place in their conditional. A term's *leverage* is its share of the precision that
it has in the posterior; it is near 1 where the data says little.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.conditionals import Conditionals, Moments, ScoreTerms, products
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.overrelaxation import OVERRELAXATION
from conjmc.routes.factor.kernels.precisions import PrecisionPrior
from conjmc.routes.factor.kernels.sparse import SparseTable
from conjmc.routes.factor.kernels.table import Table

_NODES, _REACH = 12, 4.0  # of the grid, and its half width in standard errors
_WEAK_SCALE, _WEAK_NOISE = 0.3, 0.5  # the leverages above which a move pays
_WEAK_SPARSE_SCALE = 0.7  # there a move costs as much as the rest of a sweep
_MAX_STEPS, _MAX_PANELS = 6, 8  # in a sweep


def draw_ratio(
    leverage: Array,
    rest: Array,
    squares: Array,
    counts: Array,
    log_prior: Callable[[Array], Array],
    rng: np.random.Generator,
) -> Array:
    """Draw the ratio of a new variance to the present one, for some independent variances.

    Along the last axis are sets of `counts` terms with the same `leverage`, which is 1 - `rest`.
    `squares` sums the squares of their posterior means, in units of the present variance.
    `log_prior` is the density of the log ratio, which it is given with a first axis of nodes.

    This is a Gibbs step among the nodes of a grid through the present value. The window that
    they fill comes from the marginal likelihood alone, and so is the same from each of them.
    """
    estimate = np.zeros(leverage.shape[:-1])
    for _ in range(2):  # Fisher scoring
        weights = (leverage + rest * estimate[..., None]) ** -2
        information = np.vecdot(weights, counts * rest**2)
        error = np.vecdot(weights, counts * rest * leverage) / information
        estimate = np.maximum(np.vecdot(weights, squares) / information - error, 0)
    # The grid is even in the standard deviation near zero, and in its log far from it.
    total = estimate + error
    reach = np.exp(_REACH * np.sqrt(2 / information) / total)
    low, high = np.arccosh(np.sqrt(np.maximum(total / error * np.stack([1 / reach, reach]), 1)))
    spacing = (high - low) / _NODES
    phase, now = np.modf((np.arcsinh(error**-0.5) - low) / spacing)
    steps = np.arange(_NODES).reshape(-1, *[1] * now.ndim)
    nodes = low + spacing * (steps + phase)
    ratios = error * np.sinh(nodes) ** 2

    variance = leverage + rest * ratios[..., None]
    twice = np.vecdot(np.log(variance), counts) + (1 - ratios) * np.vecdot(1 / variance, squares)
    logp = np.fmax(log_prior(np.log(ratios)) - twice / 2 - np.log(np.tanh(nodes)), -np.inf)
    mass = np.exp(logp - logp.max(0))
    mass /= mass.sum(0)
    # Overrelaxed by way of the present node's quantile.
    quantile = np.sum(mass * np.clip(now - steps + rng.random(now.shape), 0, 1), axis=0)
    normal = rng.normal(
        -OVERRELAXATION * scipy.special.ndtri(quantile), (1 - OVERRELAXATION**2) ** 0.5
    )
    chosen = np.sum(mass.cumsum(0)[:-1] < scipy.special.ndtr(normal), axis=0)
    ratio, share = (np.take_along_axis(x, chosen[None], 0)[0] for x in (ratios, mass))
    return np.where((phase > 0) & (now < _NODES) & (share > 0), ratio, 1)


@dataclass(frozen=True)
class _Term:
    """The prior of one `component`'s scores, or the noise of one `column`.

    Its variance is inverse to the `unknowns`. If they are those of the component's loadings, a
    larger variance of the scores stands for larger loadings, and `is_moved` to them in the end.
    """

    unknowns: Array
    component: int | None = None
    column: int | None = None
    is_moved: bool = False


@dataclass(frozen=True)
class _Panel:
    """The loadings of some `columns` on some `components`, each with one of the `unknowns`."""

    columns: Array
    components: Array
    unknowns: Array


@dataclass(frozen=True)
class Weak:
    """The `unknowns` that get these moves, and what they govern."""

    unknowns: frozenset[int] = frozenset()
    terms: Sequence[_Term] = ()
    panels: Sequence[_Panel] = ()


class Collapse:
    """The collapsed moves, on the model's `table` or on a compressed one."""

    def __init__(self, model: FactorModel, table: Table, prior: PrecisionPrior) -> None:
        self._model, self._table, self._prior = model, table, prior

    def weak(
        self, known: Weak, given: Conditionals, scores: Array, loadings: Array, tau: Array
    ) -> Weak:
        """Those `known`, and the precisions whose terms have a high leverage in any chain."""
        model, prior, sizes = self._model, self._prior, self._model.table.sizes
        latent, index, counts = model.latent, model.loading_prior.index, self._table.counts
        uses = np.concatenate(
            [model.noise.index, model.score_prior.index, *map(np.unique, index.T)]
        )
        is_sole = np.bincount(uses, minlength=model.unknowns) == 1
        is_sole[0] = is_sole[prior.coupled] = False
        found = set(known.unknowns)
        weak_scale = _WEAK_SPARSE_SCALE if isinstance(self._table, SparseTable) else _WEAK_SCALE
        terms, moments = given.score_terms(loadings, tau), given.moments(given.with_fixed(scores))

        def pays(unknowns: Array, leverage: Array, least: float) -> bool:
            if not is_sole[unknowns].all():
                return False
            if leverage.max() > least:
                found.update(unknowns.tolist())
            return found.issuperset(unknowns.tolist())

        covariance = np.linalg.inv(terms.whole)
        of_scores = terms.prior * np.einsum("p,cpkk->ck", sizes / sizes.sum(), covariance)
        chosen, done = list[_Term](), set[int]()
        for k in range(latent):
            scales = np.unique(index[model.free[:, k], k])
            if pays(unknowns := model.score_prior.index[[k]], of_scores[:, k], weak_scale):
                chosen.append(_Term(unknowns, component=k))
            # The longer side is the one to integrate out.
            elif (
                model.scalable[k]
                and sizes.sum() > model.free[:, k].sum()
                and pays(scales, of_scores[:, k], weak_scale)
            ):
                chosen.append(_Term(scales, component=k, is_moved=True))
                done.update(scales.tolist() if len(scales) == 1 else ())

        noise_tau = model.noise.at(tau)
        fitted = given.fitted_variances(loadings, covariance)
        of_noise = noise_tau * fitted / np.maximum(sizes @ counts, 1)
        for column in np.flatnonzero(
            is_sole[model.noise.index] & ((counts > 1).sum(0) == 0)
        ).tolist():
            if pays(unknowns := model.noise.index[[column]], of_noise[:, column], _WEAK_NOISE):
                chosen.append(_Term(unknowns, column=column))

        precision = model.loading_prior.at(tau)
        data = noise_tau[..., None] * np.einsum("cgkk->cgk", moments.grams)[:, moments.which]
        panels = dict[tuple[int, ...], list[int]]()
        for k in range(index.shape[1]):
            scales = np.unique(index[:, k])
            for unknown in scales[is_sole[scales]] if len(scales) <= _MAX_PANELS else ():
                if not model.free[:, k].any():  # a shared coefficient
                    break
                columns = np.flatnonzero(index[:, k] == unknown)
                leverage = np.mean(1 / (1 + data[:, columns, k] / precision[:, columns, k]), axis=1)
                # A few loadings leave their scale wide open, and it may come near zero later.
                least = weak_scale if len(columns) > 4 else 0
                if unknown not in done and pays(unknown[None], leverage, least):
                    panels.setdefault(tuple(columns.tolist()), []).append(k)
        found_panels = []
        for where, ks in panels.items():
            scales = index[where[0], ks]
            found_panels.append(_Panel(np.array(where), np.array(ks), scales))
        return Weak(frozenset(found), chosen, found_panels)

    def without_scores(
        self,
        weak: Weak,
        given: ScoreTerms,
        point: tuple[Array, Array, Array],
        rng: np.random.Generator,
    ) -> None:
        """Update a `point` of scores, loadings and precisions in place, one term after another.

        A term is the square of `directions @ score - targets`, in the rows where it is `seen`.
        """
        (scores, loadings, tau), table, latent = point, self._table, self._model.latent
        terms = [weak.terms[i] for i in rng.permutation(len(weak.terms))[:_MAX_STEPS]]
        directions = np.zeros((len(tau), len(terms), latent))
        targets = np.zeros((len(tau), len(terms), len(table.pattern)))
        seen, noise_tau = np.ones((len(terms), len(table.sizes))), self._model.noise.at(tau)
        for i, term in enumerate(terms):
            if (d := term.column) is None:
                directions[:, i, term.component] = np.sqrt(given.prior[:, term.component])
            else:
                root, (values, seen[i]) = np.sqrt(noise_tau[:, d, None]), table.column(d)
                directions[:, i] = root * loadings[:, d, :latent]
                known = loadings[:, d, latent:] @ table.fixed.T
                targets[:, i] = root * (values - known)
        # The scores' covariances (chains, patterns, terms, K) with each term, and its mean misses.
        links = np.linalg.solve(given.whole, directions.mT[:, None]).mT
        is_complete, sizes = len(table.sizes) == 1, self._model.table.sizes
        rows = slice(None) if is_complete else table.pattern
        if is_complete:
            misses = links[:, 0] @ given.shift.mT - targets
        else:
            misses = np.matvec(links[:, rows], given.shift).mT - targets

        moved = np.ones((len(tau), 1, latent))
        for i, term in enumerate(terms):
            link = links[:, :, i] * seen[i, :, None]
            shared = link @ directions.mT
            leverage = np.where(seen[i] > 0, np.minimum(shared[..., i], 1), 1)
            miss, rest = misses[:, i] * seen[i, rows], 1 - leverage
            logs, prior = np.log(tau[:, term.unknowns]), self._prior.only(term.unknowns, tau)
            ratio = draw_ratio(
                leverage,
                rest,
                table.by_pattern(miss**2),
                sizes * seen[i],
                lambda x, logs=logs, prior=prior: prior.log_prior(logs - x[..., None]).sum(-1),  # type: ignore[misc]
                rng,
            )[:, None]
            tau[:, term.unknowns] /= ratio
            if term.is_moved:
                moved[..., term.component] = np.sqrt(ratio)

            # Given the term, the scores have the same conditional as before.
            variance = leverage + rest * ratio
            gain, stretch = (1 - ratio) / variance, np.sqrt(ratio / variance)
            deviation = np.matvec(scores, directions[:, i]) - targets[:, i] - miss
            change = gain[:, rows] * (miss + deviation / (1 + stretch[:, rows]))
            scores -= change[..., None] * link[:, rows]
            shared *= gain[..., None]
            misses -= shared[:, rows].mT * miss[:, None]
            links -= shared[..., None] * link[:, :, None]
        scores /= moved
        loadings[..., :latent] *= moved

    def without_loadings(
        self, panel: _Panel, moments: Moments, loadings: Array, tau: Array, rng: np.random.Generator
    ) -> None:
        """Update a panel's loadings and precisions in place.

        Made-up rows that complete the scores to orthogonal ones leave every loading independent
        (Ghosh and Clyde, JASA 106, 2011), so all the scales can be drawn at once.
        """
        model, columns, components = self._model, panel.columns, panel.components
        cells, noise_tau = np.ix_(columns, components), model.noise.at(tau)[:, columns, None]
        patterns, which = np.unique(moments.which[columns], return_inverse=True)
        grams = moments.grams[:, patterns][:, :, components]
        gradient = moments.cross[:, *cells] - products(grams, which, loadings[:, columns])
        grams = grams[..., components]
        lengths = np.sqrt(np.einsum("cgkk->cgk", grams)) + 1e-100
        # Diagonal dominance makes what is added a covariance.
        diagonal = lengths * (np.matvec(np.abs(grams), 1 / lengths) + 1e-3 * lengths)
        root = np.linalg.cholesky(diagonal[..., None] * np.eye(len(components)) - grams)
        noise = products(root, which, rng.standard_normal(gradient.shape)) * np.sqrt(noise_tau)
        data, centred = noise_tau * diagonal[:, which], loadings[:, *cells] - model.centre[cells]
        prior = model.loading_prior.factor[cells] * tau[:, None, panel.unknowns]
        mean = (noise_tau * gradient + data * centred + noise) / (prior + data)
        leverage, rest = prior / (prior + data), data / (prior + data)
        logs = np.log(tau[:, panel.unknowns])
        ratio = draw_ratio(
            leverage.mT.copy(),
            rest.mT.copy(),
            (prior * mean**2).mT.copy(),
            np.ones(len(columns)),
            lambda x: self._prior.only(panel.unknowns, tau).log_prior(logs - x),
            rng,
        )
        tau[:, panel.unknowns] /= ratio
        share = ratio[:, None] / (leverage + rest * ratio[:, None])
        loadings[:, *cells] = model.centre[cells] + share * mean + np.sqrt(share) * (centred - mean)
