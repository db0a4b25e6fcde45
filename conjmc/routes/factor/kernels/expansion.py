"""Moves that change scores and loadings together and leave their product as it is.

Given the scores the loadings can barely move, and the reverse, so plain Gibbs is slow along these
directions. Each move draws from the priors along an orbit of a group, under its Haar measure
(Liu and Sabatti, Biometrika 87, 2000). The priors see only Gram matrices, so the moves work on
those, and the scores and loadings are multiplied once, at the end.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.mcmc.kernels.slice import slice_step
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array
from conjmc.numerics.linking import connected
from conjmc.routes.factor.kernels.grouping import grouped
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior

_NEWTON_STEPS = 5
_MAX_ROUNDS = 12  # of rotations, in a sweep
_RIDGE_WIDTH = 12.0  # of a slice, in log precisions that only their own priors hold


@dataclass
class _Orbit:
    """A point on the orbit, for each chain: the design times `forward`, the loadings times
    `backward`.

    `gram` (chains, M, M) is the design's. For each kind of column, `squares` (chains, kinds, M, M)
    is the loadings' weighted Gram matrix, and `pulls` their product with any prior means.
    """

    forward: Array
    backward: Array
    gram: Array
    squares: Array
    pulls: Array | None

    def move(self, forward: Array, backward: Array) -> None:
        self.forward, self.gram = self.forward @ forward, forward.mT @ self.gram @ forward
        self.move_loadings(backward)

    def move_loadings(self, backward: Array) -> None:
        self.backward, backward = self.backward @ backward, backward[:, None]
        self.squares = backward.mT @ self.squares @ backward
        if self.pulls is not None:
            self.pulls = backward.mT @ self.pulls


class Expansion:
    def __init__(
        self, model: FactorModel, rows: float, prior: PrecisionPrior | None = None
    ) -> None:
        """`rows` is how many rows of scores the design stands for.

        Given their `prior`, the unknown scales of scores and loadings move along with them.
        """
        self._model, self._rows, latent = model, rows, model.latent
        # Score k can take on a multiple of score j if loading j can make up for it.
        allowed = np.array([np.all(model.free[model.used[:, k]], axis=0) for k in range(latent)])
        allowed[np.arange(latent), np.arange(latent)] = False
        self._identity = np.eye(model.free.shape[1])
        self._shears = [
            (k, row * 1.0, np.outer(row, row), np.diag(1.0 - row))
            for k, row in enumerate(allowed)
            if row.any()
        ]
        self._unlike = [block for block in model.blocks if len(alike_sets(model, block)) > 1]
        # A round is expensive if it must turn a matrix for each column.
        self._rounds = _round_robin(self._unlike)[: _MAX_ROUNDS if model.kinds.members else 1]
        self._known_centre = model.centre * (np.arange(len(self._identity)) >= latent)
        kinds = model.kinds
        self._counts = kinds.free[:, :latent] * np.bincount(kinds.which)[:, None]
        self._movable = ~model.pinned.any(0)
        self._ties = _Ties.of(model, prior) if prior else None
        # Then one call all but forgets where on the orbit a state was.
        self.is_thorough = not (self._unlike or self._ties) and bool(model.scalable.all())

    def __call__(
        self, design: Array, loadings: Array, tau: Array, rng: np.random.Generator
    ) -> Array:
        """Updates `design` and `loadings` in place, and returns the precisions."""
        model, orbit = self._model, self._orbit(design, loadings)
        priors = model.score_prior.at(tau), model.kinds.prior.at(tau)
        self._shear(orbit, *priors, rng)
        if self._unlike:
            self._rotate(orbit, *priors, rng)
        logs, tau = self._scale(orbit, priors, tau, rng)
        factors = np.ones((len(tau), 1, len(self._identity)))
        factors[:, 0, : model.latent] = np.exp(logs / 2)
        design[...] = design @ (orbit.forward * factors)
        loadings[...] = loadings @ (orbit.backward / factors)
        return tau

    def _orbit(self, design: Array, loadings: Array) -> _Orbit:
        model, identity = self._model, np.tile(self._identity, (len(design), 1, 1))
        centred, pulls = loadings - self._known_centre, None
        if not model.scalable.all():
            pulls = model.kinds.products(centred, (model.centre - self._known_centre)[None])
        squares = model.kinds.products(centred, centred)
        return _Orbit(identity, identity.copy(), design.mT @ design, squares, pulls)

    def _shear(
        self, orbit: _Orbit, score_prior: Array, loading_prior: Array, rng: np.random.Generator
    ) -> None:
        """Add to one score multiples of the others, which are jointly normal. It also shifts."""
        noise = rng.standard_normal((len(self._shears), *orbit.gram.shape[:2]))
        gram, backward = orbit.gram, orbit.backward.copy()
        for (k, allowed, coupled, padding), white in zip(self._shears, noise, strict=True):
            column, score_tau = backward[:, None, :, k], score_prior[:, k, None]
            products = (column[:, None] @ orbit.squares)[:, :, 0] @ backward
            diagonal = (products[:, None, :, k] @ loading_prior)[:, 0]
            if orbit.pulls is not None:
                products -= np.vecmat(column, orbit.pulls)
            pull = (products * loading_prior).sum(1) - score_tau * gram[:, k]
            precision = gram * score_tau[..., None]
            precision.reshape(len(gram), -1)[:, :: len(allowed) + 1] += diagonal
            precision = precision * coupled + padding
            amounts = (dense.normal_draws(precision, pull, white) * allowed)[..., None]
            backward -= column.mT * amounts.mT
            orbit.forward[..., k] += (orbit.forward @ amounts)[..., 0]
            gram[..., k] += (gram @ amounts)[..., 0]
            gram[:, k] += (amounts.mT @ gram)[:, 0]
        orbit.move_loadings(backward)

    def _rotate(
        self, orbit: _Orbit, score_prior: Array, loading_prior: Array, rng: np.random.Generator
    ) -> None:
        """Rotate pairs of components whose priors differ. Twice the angle is von Mises.

        The longer side of the table resists most, so the rotation is in units that leave its prior
        nearly as it is. Each round rotates other pairs, and no component twice.
        """
        latent, order = self._model.latent, np.arange(len(self._identity))
        for block in self._unlike:
            order[block] = rng.permutation(block)
        logs = np.log(np.where(self._counts > 0, loading_prior[..., :latent], 1))
        logs = np.sum(self._counts * logs, axis=1) - self._rows * np.log(score_prior)
        units = np.ones((len(logs), 1, len(order)))
        units[:, 0, :latent] = np.exp(logs / (self._counts.sum(0) + self._rows) / 2)
        both = (units.mT * units)[:, None]
        forms = np.concatenate([orbit.gram[:, None] / both, orbit.squares * both], axis=1)
        of_scores = score_prior[:, None] * units[..., :latent] ** 2
        priors = np.concatenate([of_scores, (loading_prior / units**2)[..., :latent]], axis=1)
        total = identity = np.tile(self._identity, (len(logs), 1, 1))
        for pairs in self._rounds:
            i, j = order[pairs]
            plane = forms[..., i, i] - forms[..., j, j] + 2j * forms[..., i, j]
            pull = np.vecdot((priors[..., j] - priors[..., i]).mT, plane.mT) / 4
            angle = rng.vonmises(-np.angle(pull), np.abs(pull)) / 2
            turn, sine = identity.copy(), np.sin(angle)
            turn[:, i, i] = turn[:, j, j] = np.cos(angle)
            turn[:, i, j], turn[:, j, i] = sine, -sine
            forms, total = turn.mT[:, None] @ forms @ turn[:, None], total @ turn
        orbit.move(total * units / units.mT, total * units.mT / units)

    def _scale(
        self, orbit: _Orbit, priors: tuple[Array, Array], tau: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """For each score, a t by which to multiply it by exp(t / 2); and the precisions then."""
        latent, ties = self._model.latent, self._ties
        score_prior, loading_prior = priors[0], priors[1][..., :latent]
        a = score_prior * np.einsum("ckk->ck", orbit.gram)[:, :latent] / 2
        b = loading_prior * np.einsum("cgkk->cgk", orbit.squares)[..., :latent] / 2
        d = None
        if orbit.pulls is not None:
            d = np.einsum("cgkk,cgk->ck", orbit.pulls[..., :latent, :latent], loading_prior)
        t, gain = _propose_scale(a, b.sum(1), (self._rows - self._counts.sum(0)) / 2, d, rng)
        t = np.where(accepts(gain, rng) & self._movable, t, 0)
        if ties is None:
            return t, tau

        # A precision that follows its scores or loadings takes their terms out of the density.
        a = (a * np.exp(t) * ties.loose_scores) @ ties.components
        b = (np.sum(b * ties.loose_loadings, axis=1) * np.exp(-t)) @ ties.components
        c = self._rows * ties.loose_scores - np.sum(self._counts * ties.loose_loadings, axis=0)
        step, gain = _propose_scale(
            a + ties.ridges, b, c @ ties.components / 2 + ties.ridges, None, rng
        )
        logs, prior = np.log(tau[:, ties.unknowns]), ties.prior.only(ties.unknowns, tau)

        def log_prior(steps: Array) -> Array:
            # Clipped, since one infinity would spoil every sum.
            terms = np.fmax(prior.log_prior(logs + steps @ ties.signs), -1e300)
            return np.asarray(terms @ np.abs(ties.signs).T)

        before, after = log_prior(np.stack([0 * step, step]))
        step = np.where(accepts(gain + after - before, rng), step, 0)
        if ties.ridges.any():
            along, _ = slice_step(log_prior, _RIDGE_WIDTH, step.shape, rng)
            step = np.where(ties.ridges, along, step)
        tau = tau.copy()
        tau[:, ties.unknowns] *= np.exp(step @ ties.signs)
        return t + step @ ties.components.T, tau


def _round_robin(blocks: list[Array]) -> list[Array]:
    """Rounds of disjoint pairs (2, pairs), in which the members of each block meet once."""
    rounds = defaultdict[int, list[tuple[int, int]]](list)
    for block in blocks:
        odd = len(block) - 1 | 1
        for i, j in itertools.combinations(range(len(block)), 2):
            rounds[(2 * i if j == odd else i + j) % odd].append((block[i], block[j]))
    return [np.array(pairs).T for pairs in rounds.values()]


def _propose_scale(
    a: Array, b: Array, c: Array, d: Array | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """A t for the log density `c t - a exp(t) - b exp(-t) + d exp(-t / 2)`, and its log
    Metropolis ratio against 0. It is from the Laplace approximation, with the tails of a t."""
    bend = np.sqrt(c * c + 4 * a * b)
    mode = np.log(np.where(c > 0, c + bend, 2 * b) / np.where(c > 0, 2 * a, bend - c))
    if d is not None:
        for _ in range(_NEWTON_STEPS):
            up, down, pull = a * np.exp(mode), b * np.exp(-mode), d * np.exp(-mode / 2)
            bend = np.maximum(up + down - pull / 4, (up + down) / 4)
            mode += np.clip((c - up + down - pull / 2) / bend, -1, 1)
    sd, jump = bend**-0.5, rng.standard_t(8, a.shape)
    t = mode + sd * jump
    gain = c * t - a * np.expm1(t) - b * np.expm1(-t) + (0 if d is None else d * np.expm1(-t / 2))
    return t, gain + 4.5 * np.log((8 + jump**2) / (8 + (mode / sd) ** 2))


@dataclass(frozen=True)
class _Ties:
    """Sets of components that are rescaled as one, with the precisions that only they have.

    `components` (K, sets) has 1 for each member. When a set's scores grow, each of the `unknowns`
    rises or falls by its `signs` (sets, unknowns). Scores (K,) and kinds of loadings (kinds, K)
    are loose if no precision follows them, and a set with none of those is one of the `ridges`.
    """

    components: Array
    unknowns: Array
    signs: Array
    prior: PrecisionPrior
    loose_scores: Array
    loose_loadings: Array
    ridges: Array

    @classmethod
    def of(cls, model: FactorModel, prior: PrecisionPrior) -> "_Ties | None":
        latent, kinds = model.latent, model.kinds
        of_scores, of_loadings = model.score_prior.index, kinds.prior.index[:, :latent]
        elsewhere = [
            np.zeros(1, dtype=int),
            prior.coupled,
            model.noise.index,
            kinds.prior.index[:, latent:].ravel(),
            np.intersect1d(of_scores, of_loadings),
            of_scores[~model.scalable],
            of_loadings[:, ~model.scalable].ravel(),
        ]
        unknowns = np.setdiff1d(np.append(of_scores, of_loadings), np.concatenate(elsewhere))
        if not len(unknowns):
            return None
        has = np.array([np.isin(unknowns, x) for x in np.vstack([of_scores, of_loadings]).T])
        links = [set[int](np.flatnonzero(row).tolist()) for row in has if row.any()]
        numbers = np.arange(len(unknowns))
        sets = np.array([np.isin(numbers, list(x)) for x in connected(links)])
        components = (has @ sets.T) * 1.0
        loose = ~np.isin(of_scores, unknowns), ~np.isin(of_loadings, unknowns)
        is_held = loose[0] | np.any(loose[1] & kinds.free[:, :latent], axis=0)
        signs = sets * np.where(np.isin(unknowns, of_scores), -1.0, 1.0)
        ridges = is_held @ components == 0
        return cls(components, unknowns, signs, prior, *loose, ridges)


def alike_sets(model: FactorModel, block: Array) -> list[Array]:
    """The components of a block, in sets that have the same priors."""
    scores, loadings = model.score_prior, model.loading_prior
    of_loadings = np.vstack([loadings.factor, loadings.index])[:, : model.latent]
    return grouped(block, np.vstack([scores.factor, scores.index, of_loadings]))
