"""The moves of triangular loadings with a positive diagonal.

Only the first columns tell such components from their rotations and mirror images, so plain Gibbs
is slow to turn them, and never reflects them. Each move here is a slice step along a group of
transformations (Liu and Sabatti, Biometrika 87, 2000). Where one would take a diagonal loading
through zero, the component is reflected instead, so the two images get their true weights.
"""

import functools
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.kernels.slice import slice_step
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.conditionals import Moments
from conjmc.routes.factor.kernels.hierarchy import HierarchicalPrior
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior

_WIDTH = 3.0  # of a slice, in an angle or in a loading's log
_MAX_TURNS = 10  # in a sweep


@dataclass
class _Point:
    """Each chain's state, with the design as `forward` times the one that came in.

    `gram` is the design's. `cross` (chains, T, M) and `grams` (chains, T, M, M) are the moments of
    the columns whose fit can change, times their noise's precision. `gain` is in log density.
    """

    loadings: Array
    tau: Array
    forward: Array
    gram: Array
    cross: Array
    grams: Array
    gain: Array

    def move(self, forward: Array) -> None:
        self.forward, self.gram = self.forward @ forward, forward.mT @ self.gram @ forward
        self.cross = self.cross @ forward
        self.grams = forward.mT[:, None] @ self.grams @ forward[:, None]


@dataclass(frozen=True)
class _Turn:
    """A rotation of an `entry`'s component, towards a direction among those of the `wider` entries.

    The loadings of the `turned` columns go with the scores, and only the `held` ones fit otherwise.
    The direction is at right angles to the loadings of each wider entry's column but the `loose`
    one. So a column that says little of the orientation is not held back by those that say much.
    """

    entry: int
    turned: Array
    held: Array
    wider: Array
    loose: int


class Triangle:
    def __init__(self, model: FactorModel, prior: PrecisionPrior) -> None:
        assert model.diagonal is not None
        self._model, self._prior, self._diagonal = model, prior, model.diagonal
        columns, components = self._diagonal.columns, self._diagonal.components
        self._identity, entries = np.eye(model.free.shape[1]), np.arange(len(columns))
        # Entries move at once if their priors are independent.
        parents = prior.parents if isinstance(prior, HierarchicalPrior) else np.empty(0)
        self._is_joint = np.isin(prior.held, parents).any()
        self._sets = list(entries[:, None]) if self._is_joint else [entries]
        self._is_movable = np.all(model.varying == model.used, axis=0)
        self._turns, is_centred = (
            list[_Turn](),
            self._is_movable & ~np.any(model.centre * model.free, axis=0),
        )
        for entry in entries[is_centred[components]]:
            turned = model.varying[:, components[entry]]
            wider = entries[(model.free[turned].all(0) & is_centred)[components]]
            held = np.flatnonzero(model.used[:, components[wider]].any(1) & ~turned)
            for i, other in enumerate(wider if len(held) <= 2 * model.latent else ()):
                self._turns.append(_Turn(entry, turned, held, wider[[i]], 0))
                if model.varying[columns[wider], components[other]].sum() > 1:
                    self._turns.append(_Turn(entry, turned, held, wider, i))
        self._columns = functools.reduce(
            np.union1d, (x.held for x in self._turns), np.sort(columns)
        )

    def __call__(
        self, design: Array, loadings: Array, tau: Array, moments: Moments, rng: np.random.Generator
    ) -> Array:
        """Updates the first three in place, for normal data. Returns the gain in log density."""
        noise_tau = self._model.noise.at(tau)[:, self._columns, None]
        cross = moments.cross[:, self._columns] * noise_tau
        grams = moments.grams[:, moments.which[self._columns]] * noise_tau[..., None]
        forward, gain = np.tile(self._identity, (len(tau), 1, 1)), np.zeros(len(tau))
        point = _Point(loadings, tau, forward, design.mT @ design, cross, grams, gain)
        for entries in self._sets:
            self._redraw(point, entries, rng)
            self._rescale(point, entries, rng)
        if self._is_joint:
            self._rescale(point, np.concatenate(self._sets), rng, as_one=True)
        for index in rng.permutation(len(self._turns))[:_MAX_TURNS]:
            self._turn(point, self._turns[index], rng)
        design[...] = design @ point.forward
        return point.gain

    def _redraw(self, point: _Point, entries: Array, rng: np.random.Generator) -> None:
        """Each entry given all else, summed over the two images of the rest of its component."""
        model, diagonal = self._model, self._diagonal
        columns, ks = diagonal.columns[entries], diagonal.components[entries]
        rows, now = self._rows(columns), point.loadings[:, columns, ks]
        grams = point.grams[:, rows, ks]
        bend = grams[:, np.arange(len(ks)), ks]
        pull = point.cross[:, rows, ks] - np.vecdot(grams, point.loadings[:, columns]) + bend * now
        prior, slopes = model.loading_prior.at(point.tau)[..., ks], point.loadings[..., ks]
        # The log odds of the image, from prior means and from loadings that it leaves as they are.
        odds = -2 * np.sum(prior * slopes * model.centre[:, ks], axis=1)
        odds[:, ~self._is_movable[ks]] = -np.inf
        terms = self._own_terms(entries, prior * slopes**2)

        def log_density(steps: Array) -> Array:
            value = now * np.exp(steps)
            fit = np.logaddexp(pull * value, odds - pull * value) - bend * value**2 / 2
            own = terms[0] * steps - terms[1] * np.exp(steps / diagonal.power[entries])
            return np.asarray(fit + own + self._log_prior(point.tau, entries, steps))

        steps, gain = slice_step(log_density, _WIDTH, now.shape, rng)
        after = odds - 2 * pull * now * np.exp(steps)
        flips = after > rng.logistic(size=now.shape)
        gain += np.logaddexp(0, odds - 2 * pull * now) - np.logaddexp(
            0, np.where(flips, -after, after)
        )
        self._stretch(point, entries, steps, np.where(flips, -1.0, 1.0))
        point.gain += gain.sum(1)

    def _rescale(
        self, point: _Point, entries: Array, rng: np.random.Generator, as_one: bool = False
    ) -> None:
        """Larger loadings and smaller scores, which leave the fit as it is."""
        model, ks = self._model, self._diagonal.components[entries]
        prior, slopes = model.loading_prior.at(point.tau)[..., ks], point.loadings[..., ks]
        squares, power = prior * slopes**2, self._diagonal.power[entries]
        counts, own = self._own_terms(entries, squares)
        others, pull = (
            squares.sum(1) / 2 - own,
            np.sum(prior * slopes * model.centre[:, ks], axis=1),
        )
        of_scores = model.score_prior.at(point.tau)[:, ks] * point.gram[:, ks, ks] / 2
        volume = model.free[:, ks].sum(0) - model.table.rows
        is_movable = self._is_movable[ks]

        def log_density(steps: Array) -> Array:
            steps = steps * is_movable
            size = np.exp(steps)
            logp = (volume + counts) * steps - of_scores / size**2 + pull * size
            logp -= (others + own * np.exp(steps / power)) * size**2
            if as_one:
                logp = logp.sum(-1, keepdims=True)
            return np.asarray(logp + self._log_prior(point.tau, entries, steps))

        shape = len(point.tau), 1 if as_one else len(ks)
        steps, gain = slice_step(log_density, _WIDTH, shape, rng)
        steps = steps * is_movable
        self._stretch(point, entries, steps, np.exp(steps))
        point.gain += gain.sum(1) - steps @ volume

    def _turn(self, point: _Point, turn: _Turn, rng: np.random.Generator) -> None:
        """A vector's part in the plane is a complex number, so that a rotation multiplies it."""
        model, diagonal, tau, entry = self._model, self._diagonal, point.tau, np.array([turn.entry])
        k, wider, loadings = (
            diagonal.components[turn.entry],
            diagonal.components[turn.wider],
            point.loadings,
        )
        towards, axis = np.zeros((len(tau), len(self._identity))), self._identity[k]
        corner = loadings[:, diagonal.columns[turn.wider, None], wider]
        towards[:, wider] = np.linalg.inv(corner)[..., turn.loose] if len(wider) > 1 else 1
        towards /= np.sqrt(np.vecdot(towards, towards))[:, None]
        plane = towards + 1j * axis
        outer = plane[..., None] * plane[:, None].conj()
        across = self._identity - outer.real
        numbers, rest = np.matvec(loadings, plane), loadings @ across

        # The log density is Re(once e - twice e²), for e = exp(i angle), and the entry's own terms.
        prior = model.loading_prior.at(tau) * turn.turned[:, None]
        is_own = model.loading_prior.index[:, k] == diagonal.unknowns[turn.entry]
        own, squares = prior[..., k] * is_own, numbers**2 / 4
        once = -np.vecdot(np.matvec(prior * rest, towards), numbers)
        twice = np.vecdot(np.matvec(prior, towards**2) - prior[..., k] + own, squares)
        own_terms = np.vecdot(own, np.abs(squares)), np.vecdot(own, squares)
        score_tau, links = np.zeros(towards.shape), np.matvec(point.gram, plane)
        score_tau[:, : model.latent] = model.score_prior.at(tau)
        once -= np.vecdot(np.matvec(across, score_tau * towards), links)
        twice += np.sum(links * plane, axis=1) * np.vecdot(score_tau, towards**2 - axis) / 4
        rows, held = self._rows(turn.held), numbers[:, turn.held]
        grams = point.grams[:, rows]
        pulls = point.cross[:, rows] - np.matvec(grams, rest[:, turn.held])
        once += np.vecdot(held, np.matvec(pulls, plane))
        twice += np.vecdot(held**2, np.matvec(np.matvec(grams, plane[:, None]), plane)) / 4
        number, power = numbers[:, diagonal.columns[turn.entry]], diagonal.power[turn.entry]

        def log_density(angles: Array) -> Array:
            e = np.exp(1j * angles)
            steps = np.log(np.abs((number * e).imag / number.imag))
            # The prior is of the entry's log, and a rotation keeps the volume of the loadings.
            logp = self._log_prior(tau, entry, steps[..., None])[..., 0] - steps
            logp += is_own.sum() / 2 / power * steps
            logp -= (own_terms[0] - (own_terms[1] * e**2).real) * np.exp(steps / power)
            return np.asarray(logp + (once * e - twice * e**2).real)

        angles, gain = slice_step(log_density, _WIDTH, (len(tau),), rng)
        e = np.exp(1j * angles)
        forward = across + (outer * e[:, None, None]).real
        loadings[:, turn.turned] = loadings[:, turn.turned] @ forward
        point.move(forward)
        ratio = ((number * e).imag / number.imag)[:, None]
        self._stretch(point, entry, steps := np.log(np.abs(ratio)), np.sign(ratio))
        point.gain += gain + steps[:, 0]

    def _rows(self, columns: Array) -> Array:
        return np.searchsorted(self._columns, columns)

    def _own_terms(self, entries: Array, squares: Array) -> tuple[Array, Array]:
        """Of the loadings that have an entry as their scale: the power of the entry in their
        density, and half the sum of their `squares`."""
        diagonal = self._diagonal
        index = self._model.loading_prior.index[:, diagonal.components[entries]]
        is_own = index == diagonal.unknowns[entries]
        return is_own.sum(0) / 2 / diagonal.power[entries], np.sum(squares * is_own, axis=1) / 2

    def _log_prior(self, tau: Array, entries: Array, steps: Array) -> Array:
        """With `steps` added to these entries' logs. It is summed unless they are independent."""
        places = self._diagonal.unknowns[entries] - 1
        logs = np.tile(np.log(tau[:, 1:]), (len(steps), 1, 1))
        logs[..., places] += steps / self._diagonal.power[entries]
        terms = self._prior.log_prior(logs)
        return terms.sum(-1, keepdims=True) if self._is_joint else terms[..., places]

    def _stretch(self, point: _Point, entries: Array, steps: Array, factors: Array) -> None:
        """Add `steps` to these entries' logs, and multiply their components' other loadings."""
        diagonal, scales = self._diagonal, np.ones((len(point.tau), 1, len(self._identity)))
        scales[:, 0, diagonal.components[entries]] = factors
        point.tau[:, diagonal.unknowns[entries]] *= np.exp(steps / diagonal.power[entries])
        point.loadings *= scales
        point.loadings[:, diagonal.columns, diagonal.components] = diagonal.at(point.tau)
        point.move(self._identity / scales)
