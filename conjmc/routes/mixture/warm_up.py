"""Warms up a mixture's branches, adds jumps if it has several modes, and measures how it mixes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from conjmc.mcmc import trials
from conjmc.mcmc.branches import WINDOW, WINDOW_TIMES, autocorrelation_times, largest_time
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.kernels.base import Kernel
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.anchors import Anchors
from conjmc.routes.mixture.jumps import Jumps
from conjmc.routes.mixture.model import Mixture
from conjmc.routes.mixture.search import MixtureExplorer
from conjmc.routes.mixture.sweep import MixtureState

SWEEP_OVERHEAD, WARM_UP_WORK = 500_000, 2e9
_THREAD_WORK = 40_000  # of one branch's sweep
_SLOW_WINDOW = 64  # from which jumps are tried in any case
_MONITORED, _MOST_RANKED = 10, 100
_RARE = 0.002  # of the relabellings are accepted, below which they are seldom tried
_SCOUT_WORK, _FEWEST_SCOUTS, _MOST_SCOUTS = 2e6, 7, 42
_JUMP_COST, _FEWEST_JUMPS = 4, 0.003  # in sweeps; and the share accepted that repays it


@dataclass(frozen=True)
class Warm:
    """States in branches, with the slowest quantities' autocorrelation time in steps.

    A step costs so many `sweeps`. The last window had `window` of the `steps`.
    """

    kernel: Kernel[MixtureState]
    groups: list[MixtureState]
    sweeps: int
    time: float
    steps: int
    window: int
    slowest: Array

    @property
    def is_resolved(self) -> bool:
        return WINDOW_TIMES * self.time <= self.window

    @property
    def is_stuck(self) -> bool:
        """Whether the branches of a chain stayed apart to the end."""
        return self.time > self.window / 2


def grouped(state: MixtureState, work: float) -> list[MixtureState]:
    """A group for each thread, if a sweep is long enough to share."""
    pieces = np.array_split(np.arange(state.count), 2 if work > _THREAD_WORK else 1)
    return [state.take(piece) for piece in pieces if len(piece)]


def warm_up(
    mixture: Mixture,
    explorer: MixtureExplorer,
    found: trials.Found[MixtureState],
    branches: int,
    series_of: Callable[[MixtureState], Array],
    rng: np.random.Generator,
) -> Warm:
    """Windows double until the branches of a chain agree, as they do if one spans several times.

    Branches begin in each of their chain's rival modes, so they agree only if they pass between.
    """
    starts = [
        (end, *rivals)[branch % (1 + len(rivals))]
        for end, rivals in zip(found.ends, found.rivals, strict=True)
        for branch in range(branches)
    ]
    state, chains, work = starts[0].joined(starts[1:]), len(found.ends), mixture.work
    sweep = mixture.reaching(state.values)
    runs = Chains(sweep, grouped(state, work), rng)
    cost, window, steps = SWEEP_OVERHEAD + work * len(starts), WINDOW, WINDOW // 2
    if runs.warm_up(steps)[0].stats["relabelled"].mean() < _RARE:
        sweep = replace(sweep, relabelling=0.2)
    has_modes, anchors, may_jump = explorer.has_modes(found), None, True
    while True:
        kernel: Kernel[MixtureState] = sweep
        if may_jump and (has_modes or window >= _SLOW_WINDOW):
            state = runs.groups[0].joined(runs.groups[1:])
            if anchors is None:
                count = int(np.clip(_SCOUT_WORK // (work * chains), _FEWEST_SCOUTS, _MOST_SCOUTS))
                others = [*(x.state for x in found.runs), explorer.scouts(count)]
                candidates = Anchors.near(sweep, state.joined(others), rng)
            else:
                candidates = Anchors.near(sweep, state, rng).joined([anchors])
            kernel = jumps = Jumps(sweep, mixture.alike, candidates.visited(len(starts)), rng)
            runs = Chains(kernel, runs.groups, rng)
            runs.advance(WINDOW // 2 * (anchors is None), tune=True)
            anchors = jumps.anchors
        runs = Chains(kernel, runs.groups, rng, window, thin=window // WINDOW)
        [chunk] = runs.warm_up(WINDOW, lambda x: {"series": series_of(x)})
        series, steps = chunk.draws["series"], steps + window
        sweeps = 1 if kernel is sweep else _JUMP_COST
        may_jump = may_jump and bool(np.mean(chunk.stats.get("jumped", 1)) > _FEWEST_JUMPS)
        times = _times(series, chains, with_ranks=1 + mixture.layout.size if anchors else 0)
        # Twice the true degrees put less down to chance, which errs towards more thinning.
        time = largest_time(times, 2 * max(chains * (branches - 1), 1)) * runs.thin
        disputed = trials.most_disputed(series.reshape(chains, -1, len(times)), _MONITORED // 2)
        slowest = np.unique([0, *np.argsort(-times)[: _MONITORED // 2], *disputed])
        warm = Warm(kernel, runs.groups, sweeps, time, steps, window, slowest)
        if warm.is_resolved or 2 * steps * sweeps * cost > WARM_UP_WORK + 128 * cost:
            return warm
        window *= 2


def _times(series: Array, chains: int, with_ranks: int) -> Array:
    """Autocorrelation times of (branch, draw, quantity), which holds chain after chain.

    Long tails hide how slowly the bulk moves, so the first so many are also timed by their ranks.
    """
    by_chain = series.reshape(chains, -1, *series.shape[1:])
    times = autocorrelation_times(by_chain)
    if count := min(with_ranks, _MOST_RANKED):
        first = by_chain[..., :count]
        ranks = scipy.stats.rankdata(first.reshape(-1, count), axis=0).reshape(first.shape)
        times[:count] = np.fmax(times[:count], autocorrelation_times(ranks))
    return times
