"""Moves that change scores and loadings together and leave their product as it is.

Given the scores the loadings are tightly held, and the reverse, so plain Gibbs crawls along these
directions. Each move draws from the priors along an orbit of a group, under its Haar measure
(Liu and Sabatti, Biometrika 87, 2000). They update `design` and `loadings` in place.
"""

import itertools

import numpy as np

from conjmc.arrays import Array
from conjmc.factors.model import FactorModel

_NEWTON_STEPS = 5


class Expansion:
    def __init__(self, model: FactorModel, rows: float) -> None:
        """`rows` is how many rows of scores the design stands for."""
        self._model, latent = model, model.latent
        # Score k can take on a multiple of score j if loading j can make up for it.
        allowed = np.array([np.all(model.free[model.used[:, k]], axis=0) for k in range(latent)])
        allowed[np.arange(latent), np.arange(latent)] = False
        self._shears = [
            (k, row * 1.0, np.outer(row, row)) for k, row in enumerate(allowed) if row.any()
        ]
        self._surplus = (rows - model.free[:, :latent].sum(0)) / 2
        self._identity = np.eye(model.free.shape[1])
        self._unlike = [block for block in model.blocks if len(alike_sets(model, block)) > 1]

    def __call__(self, design: Array, loadings: Array, u: Array, rng: np.random.Generator) -> None:
        model = self._model
        score_prior, loading_prior = model.score_prior.at(u), model.loading_prior.at(u)
        self._shear(design, loadings, score_prior, loading_prior, rng)
        self._scale(design, loadings, score_prior, loading_prior, rng)
        if self._unlike:
            self._turn(design, loadings, score_prior, loading_prior, rng)

    def _shear(
        self,
        design: Array,
        loadings: Array,
        score_prior: Array,
        loading_prior: Array,
        rng: np.random.Generator,
    ) -> None:
        """Add to one score multiples of the others, which are jointly normal. It also shifts."""
        noise = rng.standard_normal((len(self._shears), *loadings.shape[::2]))
        gram = design.mT @ design
        for (k, allowed, coupled), white in zip(self._shears, noise, strict=True):
            own, tau = loadings[:, :, k], score_prior[:, k, None]
            diagonal = np.vecmat(own * own, loading_prior) * allowed + (1 - allowed)
            precision = gram * (tau[..., None] * coupled) + diagonal[..., None] * self._identity
            pull = (
                np.vecmat(own, loading_prior * (loadings - self._model.centre)) - tau * gram[:, k]
            )
            pull = (pull + np.matvec(np.linalg.cholesky(precision), white)) * allowed
            amounts = np.linalg.solve(precision, pull[..., None])
            design[:, :, k] += (design @ amounts)[..., 0]
            loadings -= own[..., None] * amounts.mT
            gram[:, k] = gram[:, :, k] = np.vecmat(design[:, :, k], design)

    def _scale(
        self,
        design: Array,
        loadings: Array,
        score_prior: Array,
        loading_prior: Array,
        rng: np.random.Generator,
    ) -> None:
        """Multiply a score by exp(t / 2).

        t has the log density `c t - a exp(t) - b exp(-t) + d exp(-t / 2)`; prior means give d.
        """
        latent, c = self._model.latent, self._surplus
        scores, own = design[..., :latent], loadings[..., :latent]
        a = score_prior * np.einsum("cnk,cnk->ck", scores, scores) / 2
        b = np.einsum("cdk,cdk->ck", own * own, loading_prior[..., :latent]) / 2
        bend = np.sqrt(c * c + 4 * a * b)
        mode = np.log(np.where(c > 0, (c + bend) / (2 * a), 2 * b / (bend - c)))
        d = np.einsum("cdk,cdk->ck", own, (loading_prior * self._model.centre)[..., :latent])
        for _ in range(_NEWTON_STEPS if d.any() else 0):
            up, down, pull = a * np.exp(mode), b * np.exp(-mode), d * np.exp(-mode / 2)
            bend = np.maximum(up + down - pull / 4, (up + down) / 4)
            mode += np.clip((c - up + down - pull / 2) / bend, -1, 1)
        # An independent proposal: the Laplace approximation, with the tails of a t.
        spread, jump = bend**-0.5, rng.standard_t(8, a.shape)
        t = mode + spread * jump
        gain = c * t - a * np.expm1(t) - b * np.expm1(-t) + d * np.expm1(-t / 2)
        gain += 4.5 * np.log((8 + jump**2) / (8 + (mode / spread) ** 2))
        accepted = (gain > -rng.standard_exponential(a.shape)) & ~self._model.pinned.any(0)
        factor = np.exp(np.where(accepted, t, 0) / 2)[:, None]
        scores *= factor
        own /= factor

    def _turn(
        self,
        design: Array,
        loadings: Array,
        score_prior: Array,
        loading_prior: Array,
        rng: np.random.Generator,
    ) -> None:
        """Rotate random pairs of components whose priors differ. Twice the angle is von Mises."""
        pairs = [
            pair
            for block in self._unlike
            for pair in itertools.batched(rng.permutation(block), 2)
            if len(pair) == 2
        ]
        first, second = np.array(pairs).T
        pull = np.zeros((len(design), len(first)), dtype=complex)
        planes = []
        for values, prior in ((design, score_prior[:, None]), (loadings, loading_prior)):
            planes.append(values[..., first] + 1j * values[..., second])
            pull += np.sum((prior[..., second] - prior[..., first]) * planes[-1] ** 2, axis=1) / 4
        turn = np.exp(0.5j * rng.vonmises(-np.angle(pull), np.abs(pull)))[:, None]
        for values, plane in zip((design, loadings), planes, strict=True):
            values[..., first], values[..., second] = (plane * turn).real, (plane * turn).imag


def alike_sets(model: FactorModel, block: Array) -> list[Array]:
    """The components of a block, in sets that have the same priors."""
    scores, loadings = model.score_prior, model.loading_prior
    traits = np.vstack(
        [
            scores.factor[block],
            scores.index[block],
            loadings.factor[:, block],
            loadings.index[:, block],
        ]
    )
    _, kind = np.unique(traits, axis=1, return_inverse=True)
    return [block[kind == index] for index in range(kind.max() + 1)]


def random_rotations(sets: list[Array], size: int, count: int, rng: np.random.Generator) -> Array:
    """Matrices (count, size, size), each uniformly orthogonal within each set of components."""
    rotations = np.tile(np.eye(size), (count, 1, 1))
    for own in sets:
        basis, triangle = np.linalg.qr(rng.standard_normal((count, len(own), len(own))))
        rotations[:, own[:, None], own] = (
            basis * np.sign(np.diagonal(triangle, axis1=1, axis2=2))[:, None]
        )
    return rotations
