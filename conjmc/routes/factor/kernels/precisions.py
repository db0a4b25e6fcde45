"""The update of the unknown precisions, which sees the data only through sums of squares."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy

from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.overrelaxation import OVERRELAXATION

_MIN_SHAPE = 5  # of a Gamma that is overrelaxed
_STEP = 1e-4
_STEPS = np.array([-_STEP, 0, _STEP])[:, None, None]
_FEW_GAMMAS = 3  # with more, inverting their distribution functions takes much of a sweep


@dataclass(frozen=True)
class PlainPriors:
    """The log density of log precisions under the usual priors, for which PyMC's general form
    would take much of a sweep.

    The variable `tau ** powers` has a Gamma's terms, of `shape` and `rate`, and those of a
    truncated normal, which is on its log if it `is_logged`.
    """

    powers: Array
    mean: Array
    sd: Array
    lower: Array
    upper: Array
    is_logged: Array
    shape: Array
    rate: Array

    def __call__(self, logs: Array) -> Array:
        logs = logs * self.powers
        scales = np.exp(np.minimum(logs, 700))
        values = np.where(self.is_logged, logs, scales)
        logp = self.shape * logs - self.rate * scales - ((values - self.mean) / self.sd) ** 2 / 2
        return np.where((values >= self.lower) & (values <= self.upper), logp, -np.inf)


@dataclass(frozen=True)
class PrecisionPrior:
    """Independent priors on tau[1:]: Gamma(`shape`, `rate`), or else `log_density`, of log tau.

    `log_density` maps (..., unknowns - 1) to the same shape, and is None if all are Gammas.
    The places in tau that are `held` also have a part in the fit, and `update` leaves them alone.
    """

    shape: Array
    rate: Array
    log_density: Callable[[Array], Array] | None
    held: Array = field(default_factory=lambda: np.empty(0, dtype=int))

    @property
    def coupled(self) -> Array:
        """The places in tau that more depends on than their own prior and their normal terms."""
        return self.held

    def log_prior(self, logs: Array) -> Array:
        if self.log_density is None:
            return np.asarray(self.shape * logs - self.rate * np.exp(logs))
        return self.log_density(logs)

    def expanded(self, logs: Array) -> tuple[Array, Array, Array]:
        """`log_prior` of (chains, unknowns - 1), and its slope and curvature, by differences.

        Those are 0 on and past a bound, where infinite ones would hold a chain or fling it.
        """
        below, at, above = self.log_prior(logs + _STEPS)
        with np.errstate(invalid="ignore"):
            found = (above - below) / (2 * _STEP), (2 * at - above - below) / _STEP**2
        slope, curvature = np.where(np.isfinite(below + above), found, 0)
        return at, slope, curvature

    def only(self, unknowns: Array, tau: Array) -> "PrecisionPrior":
        """The prior of these places in tau, none of them `coupled`, given the others."""
        kept, whole = unknowns - 1, self.log_density
        log_density: Callable[[Array], Array] | None = None
        if isinstance(whole, PlainPriors):
            log_density = PlainPriors(*(x[kept] for x in vars(whole).values()))
        elif whole is not None:

            def log_density(logs: Array) -> Array:
                padded = np.empty((*logs.shape[:-1], len(self.shape)))
                padded[...] = np.log(tau[:, 1:])
                padded[..., kept] = logs
                return whole(padded)[..., kept]

        return PrecisionPrior(self.shape[kept], self.rate[kept], log_density)

    def log_conditional(self, logs: Array, n_terms: Array, squares: Array) -> Array:
        return np.asarray(
            self.log_prior(logs) + (n_terms[1:] * logs - squares[:, 1:] * np.exp(logs)) / 2
        )

    def likeliest(self, guess: Array, n_terms: Array, squares: Array) -> Array:
        """The best of a range of logs about a `guess`, since a prior may rule that out."""
        about, anywhere = np.linspace(-20, 20, 81)[:, None], np.linspace(-40, 40, 161)[:, None]
        logs = np.concatenate([guess + about, anywhere + 0 * guess])
        logps = np.nan_to_num(self.log_conditional(logs, n_terms, squares), nan=-np.inf)
        return np.asarray(logs[logps.argmax(0), np.arange(len(guess))])

    def update(self, tau: Array, n_terms: Array, squares: Array, rng: np.random.Generator) -> Array:
        updated = self._draw(tau, n_terms, squares, rng)
        if len(self.held):
            updated[:, self.held] = tau[:, self.held]
        return updated

    def _draw(self, tau: Array, n_terms: Array, squares: Array, rng: np.random.Generator) -> Array:
        shape, rate = self.shape + n_terms[1:] / 2, self.rate + squares[:, 1:] / 2
        updated = tau.copy()
        if self.log_density is None:
            if len(shape) <= _FEW_GAMMAS and np.all(shape > _MIN_SHAPE):
                drawn = _overrelaxed_gamma(tau[:, 1:] * rate, shape, rng)
            else:
                drawn = rng.standard_gamma(shape, rate.shape)
            updated[:, 1:] = np.maximum(drawn / rate, 1e-300)
            return updated
        # A random-walk step, for where the prior matters, then a proposal from the likelihood
        # alone. That is made from both outcomes, so one call has all the densities.
        now, bent = np.log(tau[:, 1:]), np.maximum(shape, 0.5)
        rate = np.where(rate > 0, rate, 1)
        # Against a bound of the prior, the width is as little as 1 / shape.
        size = 2 / np.sqrt(bent) * np.maximum(np.sqrt(bent), 7) ** -(1.2 * rng.random(now.shape))
        step = now + size * rng.standard_normal(now.shape)
        starts = np.stack([now, step])
        proposals, corrections = _propose(starts, bent, rate, rng)
        tried = np.concatenate([starts, proposals])
        logp = np.fmax(self.log_conditional(tried, n_terms, squares), -np.inf)
        slack = rng.standard_exponential((2, *now.shape))
        ends = np.where(logp[2:] + corrections + slack[1] > logp[:2], proposals, starts)
        updated[:, 1:] = np.exp(np.where(logp[1] + slack[0] > logp[0], ends[1], ends[0]))
        return updated


def _overrelaxed_gamma(last: Array, shape: Array, rng: np.random.Generator) -> Array:
    """A step for standard Gammas, by way of normal scores. One far in a tail is drawn afresh."""
    special = scipy.special
    before, fresh = special.ndtri(special.gammainc(shape, last)), rng.standard_normal(last.shape)
    after = np.sqrt(1 - OVERRELAXATION**2) * fresh - OVERRELAXATION * before
    after = np.where(np.abs(before) < 8, after, fresh).clip(-8, 8)
    return np.asarray(special.gammaincinv(shape, special.ndtr(after)))


def _propose(
    logs: Array, shape: Array, rate: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Proposals for the logs of Gammas, and their log Hastings factors.

    A Gamma's cube root is close to normal (Wilson and Hilferty, PNAS 17, 1931), and is overrelaxed.
    """
    log_mean, middle, sd = np.log(shape / rate), 1 - 1 / (9 * shape), (9 * shape) ** -0.5
    overrelaxation = np.where(shape > _MIN_SHAPE, OVERRELAXATION, 0)
    before = (np.exp((logs - log_mean) / 3) - middle) / sd
    fresh = np.sqrt(1 - overrelaxation**2) * rng.standard_normal(rate.shape)
    after = fresh - overrelaxation * before
    roots = middle + sd * after
    proposals = log_mean + 3 * np.log(np.where(roots > 0, roots, 1))
    corrections = (after**2 - before**2) / 2 + (logs - proposals) / 3
    return proposals, np.where(roots > 0, corrections, -np.inf)


def suggested_logs(n_terms: Array, squares: Array) -> Array:
    """The log precisions that the sums of squares alone suggest."""
    return np.asarray(np.log((n_terms[1:] + 1e-9) / (squares[:, 1:] + 1e-9 * (n_terms[1:] == 0))))


def likeliest_precisions(prior: PrecisionPrior, n_terms: Array, squares: Array) -> Array:
    if len(n_terms) == 1:
        return np.ones(1)
    [guess] = suggested_logs(n_terms, squares)
    return np.append(1.0, np.exp(prior.likeliest(guess, n_terms, squares)))


def prior_precisions(model: FactorModel, prior: PrecisionPrior) -> Array:
    return likeliest_precisions(prior, 0 * model.n_terms, np.zeros((1, model.unknowns)))
