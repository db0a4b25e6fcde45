"""Tunes the moves on many short chains, and finds out early if they will not mix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from conjmc import limits
from conjmc.mcmc.branches import WINDOW, WINDOW_TIMES, autocorrelation_times, largest_time
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.proposal import Blend, Proposal, kish_ess
from conjmc.mcmc.shelves import with_shelves
from conjmc.mcmc.stream import Chunk
from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.bilinear import refitted
from conjmc.routes.nearly_conjugate.far_scales import loose_guide
from conjmc.routes.nearly_conjugate.guide import Guide, PoorGuide
from conjmc.routes.nearly_conjugate.joint import Joint
from conjmc.routes.nearly_conjugate.jumps import Jump
from conjmc.routes.nearly_conjugate.kernel import Correction, State
from conjmc.routes.nearly_conjugate.tails import leaps, long_tailed

POINTS, FIELD, _NOISE = " points", " field", " noise"  # beside the variables' names
_CHEAP_WORK = 12_000  # of a gradient, below which a step is mostly overhead
_MANY, _FEW = 64, 32  # short chains, of a cheap model and of any other
_ACCEPTANCE, _HIGH_ACCEPTANCE = 0.75, 0.9
DIVERGENT_SHARE = 0.03
_KEPT_SHARE = 0.1  # of the proposals stay as they were before a refit
_MONITORED = 8
# With multipliers: a path's first steps, and the work up to which many short chains pay.
_BILINEAR_STEPS, _SMALL_BILINEAR_WORK = 4, 80_000
_SPEED, _MOST_SPREAD, _STEPS_PER_SPEED = 1.2, 4.0, 3.3


@dataclass(frozen=True)
class Tuned:
    """A kernel and states from its target. `slowest` lists (variable, place) of some elements."""

    kernel: Correction
    groups: list[State]
    time: float
    steps: int
    slowest: list[tuple[str, int]]


def is_cheap(joint: Joint) -> bool:
    return bool(joint.work + joint.whitener.work < _CHEAP_WORK)


def record(state: State) -> dict[str, Array]:
    return {POINTS: state.hyper.points.T, FIELD: state.x.T}


def _with_noise(state: State) -> dict[str, Array]:
    return {**record(state), _NOISE: state.u.T}


def variables(joint: Joint, chunk: Chunk) -> dict[str, Array]:
    """The model's variables, from recorded states."""
    x, points = chunk.draws[FIELD], chunk.draws[POINTS]
    count = math.prod(lead := x.shape[:2])
    values = joint.variables(x.reshape(count, -1).T)[0]
    values |= joint.marginal.coordinates.values(points.reshape(count, joint.dimension))
    return {name: x.reshape(*lead, *x.shape[1:]) for name, x in values.items()}


def warm_up(guide: Guide, jumps: Sequence[Jump], rng: np.random.Generator) -> Tuned:
    """Raises `PoorGuide` if the chains would mix too slowly."""
    joint, cheap = guide.joint, is_cheap(guide.joint)
    is_small = cheap or (joint.is_bilinear and joint.work < _SMALL_BILINEAR_WORK)
    proposal, starts = _starts(guide, _MANY if is_small else _FEW, rng)
    most = _MANY if cheap else _FEW // 2
    tails, steps = (
        tuple(long_tailed(guide, most)),
        _BILINEAR_STEPS if joint.is_bilinear else 2 * cheap,
    )
    kernel = Correction(guide, steps, proposal, tails, [*jumps, *leaps(guide, most, rng)])
    run = _Run(kernel, starts, rng)
    while not run.has_enough_steps(run.advance(1 if joint.work > 100 * _CHEAP_WORK else 2)):
        pass
    if joint.is_bilinear:
        run.refit_guide(run.advance(WINDOW // 4))
    elif joint.dimension:
        run.refit(run.advance(WINDOW // 2), WINDOW // 4)
    window = WINDOW if run.kernel.steps or joint.dimension else WINDOW // 2
    while True:
        chunk = run.advance(window)
        if not run.has_enough_steps(chunk, slack=0.1):
            continue
        times = _times(joint, chunk)
        chains = len(chunk.stats["lp"])
        time = max(max(float(x.mean()), largest_time(x, chains)) for x in times.values())
        if joint.dimension:
            run.refit(chunk)
        if joint.is_bilinear:
            run.set_speeds(chunk.draws[_NOISE].reshape(-1, joint.size).T)
        elif joint.dimension and run.loosens(chunk):
            continue
        if WINDOW_TIMES * time <= window:
            break
        if window >= WINDOW_TIMES * limits.MAX_CORRECTION_TIME:
            raise PoorGuide(
                "The Gaussian model nearest to that of {} is a poor guide: a new draw takes "
                f"{time:.0f} steps or more, and the limit is {limits.MAX_CORRECTION_TIME}"
            )
        if joint.is_bilinear:
            run.refit_guide(chunk)
        window *= 2
    slowest = sorted(
        (-x.max(), name, int(x.argmax())) for name, x in times.items() if name != "lp "
    )
    elements = [(name, place) for _, name, place in slowest[:_MONITORED]]
    return Tuned(run.kernel, run.groups, time, run.steps, elements)


class _Run:
    def __init__(self, kernel: Correction, groups: list[State], rng: np.random.Generator) -> None:
        self.kernel, self.steps, self._rng = kernel, 0, rng
        self.groups, self._first = [kernel.init(state, rng) for state in groups], kernel.proposal

    def advance(self, steps: int) -> Chunk:
        """A long window is recorded at no more points than the first."""
        chains = Chains(self.kernel, self.groups, self._rng, steps, thin=max(steps // WINDOW, 1))
        is_bilinear = self.kernel.guide.joint.is_bilinear
        [chunk] = chains.chunks(steps // chains.thin, _with_noise if is_bilinear else record)
        self.groups, self.steps = chains.groups, self.steps + steps
        return Chunk(chunk.draws, {**chunk.stats, "thin": np.array(chains.thin)})

    def has_enough_steps(self, chunk: Chunk, slack: float = 0) -> bool:
        """If not, the kernel takes more. The error in the energy goes as their inverse square."""
        steps, rate = self.kernel.steps, float(chunk.stats["acceptance_rate"].mean())
        # Few steps reach a tail that the Gaussian lacks only seldom, so there must hardly be one.
        wanted = _ACCEPTANCE if steps > 1 else _HIGH_ACCEPTANCE
        diverges = chunk.stats["divergent_share"].mean() > DIVERGENT_SHARE + slack / 4
        if rate >= wanted - slack * (1 - wanted) * 4 and not diverges:
            return True
        if steps == limits.MAX_CORRECTION_STEPS:
            raise PoorGuide(
                "The Gaussian model nearest to that of {} is a poor guide: "
                f"{limits.MAX_CORRECTION_STEPS} steps along a path are too few"
            )
        ratio = scipy.special.ndtri(max(rate, 1e-3) / 2) / scipy.special.ndtri(0.8 / 2)
        more = round(steps * np.clip(np.sqrt(ratio), 1.4 if diverges else 1, 2))
        more = min(max(more, steps + 1), limits.MAX_CORRECTION_STEPS)
        self.kernel = replace(self.kernel, steps=more)
        return False

    def refit(self, chunk: Chunk, skipped: int = 0) -> None:
        points = chunk.draws[POINTS][:, skipped:].reshape(-1, self.kernel.guide.joint.dimension)
        assert self._first is not None
        fitted = Proposal.fitted(points, np.full(len(points), 1 / len(points)), self._rng, 0.25)
        share = _KEPT_SHARE * min(len(self._first.members), 3)  # any others are on shelves
        self.kernel = replace(self.kernel, proposal=Blend.of(fitted).joined(self._first, share))
        self.groups = [self.kernel.init(state, self._rng) for state in self.groups]

    def loosens(self, chunk: Chunk) -> bool:
        """Whether the kernel takes a loose guide, which it does once at most."""
        if self.kernel.loose:
            return False
        reach = chunk.stats["reach"].ravel()
        loose = loose_guide(self.kernel.guide, chunk.draws[POINTS].reshape(len(reach), -1), reach)
        self.kernel = replace(self.kernel, loose=loose)
        return loose is not None

    def refit_guide(self, chunk: Chunk) -> None:
        """The chains stay where they are, and their noise is found anew."""
        x, points = (np.vstack([*chunk.draws[k][:, [0, -1]]]) for k in (FIELD, POINTS))
        guide = refitted(self.kernel.guide, np.ascontiguousarray(x.T), points)
        self.kernel, groups = replace(self.kernel, guide=guide), []
        for state in self.groups:
            gaussian = guide.given(hyper := guide.joint.hyper(state.hyper.points.T))
            groups.append(State.at(guide, hyper, gaussian.uncolour(state.x) - gaussian.centre))
        self.groups = groups
        if self.kernel.speeds is None:
            self.set_speeds(np.hstack([state.u for state in groups]))
        if guide.joint.dimension:
            self.refit(chunk)

    def set_speeds(self, u: Array) -> None:
        """An item's parameters lie along a bent ridge, which is longer than the Gaussian."""
        joint = self.kernel.guide.joint
        speeds = _SPEED * u.std(1).clip(1, _MOST_SPREAD)
        speeds[joint.whitener.pattern.place[joint.scores]] = 1
        steps = max(self.kernel.steps, round(_STEPS_PER_SPEED * speeds.max()))
        self.kernel = replace(self.kernel, speeds=speeds, steps=steps)


def _starts(guide: Guide, count: int, rng: np.random.Generator) -> tuple[Blend | None, list[State]]:
    """A first proposal, and draws from the Gaussian model, in a group for each thread."""
    joint, proposal, points = guide.joint, None, np.empty((count, 0))
    if joint.dimension:
        wide = Blend.of(Proposal.at_modes([guide.mode])).widened(1.3)
        pool = wide.draw_points(rng, count * (3 + min(joint.dimension, 5)))
        log_weights = np.fmax(guide.log_marginal(pool) - wide.log_density(pool), -np.inf)
        while kish_ess(weights := scipy.special.softmax(log_weights)) < count / 2:
            if np.isfinite(log_weights).sum() < count:
                raise PoorGuide("The Gaussian model nearest to that of {} has no density")
            log_weights *= 0.7
        proposal = Blend.of(Proposal.fitted(pool, weights, rng, 0.25)).widened(1.15)
        proposal = with_shelves(proposal, guide.log_marginal, guide.mode, rng)
        points = rng.choice(pool, count, p=weights)
    groups = []
    for some in np.split(points, 1 if is_cheap(joint) else 2):
        hyper, u = joint.hyper(some), rng.standard_normal((joint.size, len(some)))
        for _ in range(12):
            state = State.at(guide, hyper, u)
            # A start high on an exponential would never leave it.
            excess = np.fmax(state.excess + state.gaussian.log_volume, -np.inf)
            lower, middle = np.sort(excess)[[-len(some) // 2, -len(some) // 4]]
            if (valid := excess > lower - 20 - 8 * (middle - lower)).all():
                break
            u = np.where(valid, u, u / 2)
            hyper = hyper.where(np.isfinite(excess), guide.centre)
        if not np.isfinite(state.logp).all():
            raise PoorGuide("Draws of {} from the nearest Gaussian model have no density")
        groups.append(state)
    return proposal, groups


def _times(joint: Joint, chunk: Chunk) -> dict[str, Array]:
    """Each element's autocorrelation time, in steps."""
    series = {**variables(joint, chunk), "lp ": chunk.stats["lp"]}
    for axis in joint.marginal.coordinates.axes:  # unconstrained, so with no heavy tail
        series[axis.variable.name] = chunk.draws[POINTS][..., axis.span]
    return {
        name: autocorrelation_times(x.reshape(1, *x.shape[:2], -1)) * chunk.stats["thin"]
        for name, x in series.items()
        if x.size
    }
