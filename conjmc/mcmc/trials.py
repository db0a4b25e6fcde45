"""Finds where each Gibbs chain begins, by short trial runs from starts of its own.

A chain only ever goes on from one of its own runs. The other chains decide how long it searches,
and push it towards a mode that they left out; they never hand it theirs. So a mode that holds mass,
once found, shows in R-hat, and so does a mode that only some chains can find.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from conjmc.numerics.arrays import Array

SWEEPS = 30
_RECORDS = 8  # of each trial, from its second half
_NEGLIGIBLE = 5.0  # this much less log mass, beyond the errors
_APART = 5.0  # standard deviations, in some quantity
_ROUNDS, _MAX_ROUNDS = 3, 6
_COMMON = 0.75  # the share of contenders among the runs at which one round will do
_FINALISTS, _FINAL_LENGTHS = 3, (1, 4)


class Explorer[State](Protocol):
    """Makes a model's starts and trial runs.

    `bias` is how wrong a difference of log masses may be, however long the trials.
    """

    bias: float

    def starts(self, chain: int, first: bool) -> Sequence[State]:
        """New random ones for this chain. The `first` include the user's."""

    def run(
        self, states: Sequence[State], gaps: Sequence[int]
    ) -> tuple[Sequence[State], Array, Array]:
        """Sweep on, and make a record after each of the `gaps`.

        Returns the last states; estimates (run, record) of the log mass of each run's mode; and
        quantities (run, record, quantity) that tell modes apart.
        """


@dataclass(frozen=True, eq=False)
class _Trial[State]:
    chain: int
    state: State
    log_mass: float
    error: float
    mean: Array
    variance: Array


@dataclass(frozen=True)
class Found[State]:
    """A state for each chain, and for each a few `rivals` that are far apart and may hold mass.

    `runs` are all the short trials.
    """

    ends: list[State]
    rivals: list[list[State]]
    runs: Sequence[_Trial[State]]

    @property
    def log_mass(self) -> float:
        return _best(self.runs).log_mass

    def distances(self, quantities: Array) -> Array:
        """From the best run, for each row of the first so many quantities."""
        told_by = slice(quantities.shape[1])
        variance = np.median([x.variance[told_by] for x in self.runs], axis=0)
        return _largest_gaps(quantities - _best(self.runs).mean[told_by], variance)

    def next_log_mass(self, told_by: slice) -> float:
        """That of the best run that was in another mode, as these quantities tell."""
        runs = [replace(x, mean=x.mean[told_by], variance=x.variance[told_by]) for x in self.runs]
        elsewhere = itertools.compress(runs, _apart(_best(runs), runs))
        return max((x.log_mass for x in elsewhere), default=-np.inf)


def search[State](explorer: Explorer[State], chains: int) -> list[State]:
    """A state for each chain."""
    return explore(explorer, chains).ends


def explore[State](explorer: Explorer[State], chains: int) -> Found[State]:
    """The search is longer the more its runs disagree."""
    trials = list[_Trial[State]]()
    for done in range(1, _MAX_ROUNDS + 1):
        starts = [(c, x) for c in range(chains) for x in explorer.starts(c, done == 1)]
        fresh = _try(explorer, starts, 1)
        # A run that is elsewhere may only be slow, and may yet end up higher.
        elsewhere = np.all([_apart(x, fresh) for x in (_best(trials + fresh), *trials)], axis=0)
        trials += _go_on(explorer, fresh, elsewhere)
        contenders = _contenders(trials, explorer.bias)
        is_common = len(contenders) >= _COMMON * len(trials)
        if len({x.chain for x in contenders}) == chains and (is_common or done >= _ROUNDS):
            break
    runs = trials
    # Longer runs tell a rival from a run that was slow, or that only seemed one within the errors.
    for length in _FINAL_LENGTHS:
        if _apart(_best(contenders), contenders).any():
            by_chain = _chain_contenders(trials, chains, explorer.bias)
            finalists = [(x.chain, x.state) for rivals in by_chain for x in _finalists(rivals)]
            trials = _try(explorer, finalists, length)
            contenders = _contenders(trials, explorer.bias)
    # Were each chain to take its best, all would agree on the larger of two rival modes.
    # The first chain chooses again once it has others to differ from.
    taken, by_chain = dict[int, _Trial[State]](), _chain_contenders(trials, chains, explorer.bias)
    for chain in (*range(chains), 0):
        others = [x for x in taken.values() if x.chain != chain]
        taken[chain] = _farthest(by_chain[chain], others)
    rivals = [[x.state for x in _finalists(own)] for own in by_chain]
    return Found([x.state for x in taken.values()], rivals, runs)


def most_disputed(values: Array, count: int, least: float = -np.inf) -> Array:
    """Which quantities of (chain, draw, quantity) have the largest variance between chains.

    It is measured in variances within them, and must be above `least`.
    """
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(values.mean(1).var(0) / values.var(1).mean(0))
    worst = np.argsort(-ratios)[:count]
    return np.asarray(worst[ratios[worst] > least])


def _try[State](
    explorer: Explorer[State], starts: Sequence[tuple[int, State]], length: int
) -> list[_Trial[State]]:
    chains, states = zip(*starts, strict=True)
    gaps = [2] * (_RECORDS * length - 1)
    with np.errstate(all="ignore"):
        ends, masses, quantities = explorer.run(states, [SWEEPS * length - sum(gaps), *gaps])
        log_mass = masses.mean(1)
        is_lost = ~(np.isfinite(log_mass) & np.isfinite(quantities).all((1, 2)))
        # Successive records are correlated: count one in two.
        error = np.where(is_lost, 0, masses.std(1, ddof=1) / np.sqrt(masses.shape[1] / 2))
        quantities = np.where(is_lost[:, None, None], 0, quantities)
        fields = np.where(is_lost, -np.inf, log_mass), error, quantities.mean(1), quantities.var(1)
    return [_Trial(*values) for values in zip(chains, ends, *fields, strict=True)]


def _go_on[State](
    explorer: Explorer[State], trials: list[_Trial[State]], which: Array
) -> list[_Trial[State]]:
    goes_on = which & [x.log_mass > -np.inf for x in trials]
    chosen = [(x.chain, x.state) for x in itertools.compress(trials, goes_on)]
    rest = list(itertools.compress(trials, ~goes_on))
    return rest + _try(explorer, chosen, 1) if chosen else trials


def _best[State](trials: Sequence[_Trial[State]]) -> _Trial[State]:
    return max(trials, key=lambda x: x.log_mass - 2 * x.error)


def _contenders[State](trials: Sequence[_Trial[State]], bias: float) -> list[_Trial[State]]:
    """Those whose mode may hold a share of the mass that matters."""
    best = _best(trials)
    # A run that is still converging has a large error, which is no reason to keep it.
    most = 2 * np.median([x.error for x in trials])
    floor = best.log_mass - _NEGLIGIBLE - bias
    return [x for x in trials if x.log_mass + 2 * np.hypot(min(x.error, most), best.error) >= floor]


def _distances[State](one: _Trial[State], trials: Sequence[_Trial[State]]) -> Array:
    """In the quantity that differs most, and in typical standard deviations."""
    variance = np.maximum(np.median([x.variance for x in trials], axis=0), one.variance)
    return _largest_gaps(np.array([x.mean for x in trials]) - one.mean, variance)


def _largest_gaps(gaps: Array, variance: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.sqrt(np.max(gaps**2 / variance, axis=1, where=variance > 0, initial=0))


def _apart[State](one: _Trial[State], trials: Sequence[_Trial[State]]) -> Array:
    return _distances(one, trials) > _APART


def _chain_contenders[State](
    trials: Sequence[_Trial[State]], chains: int, bias: float
) -> list[list[_Trial[State]]]:
    return [_contenders([x for x in trials if x.chain == c], bias) for c in range(chains)]


def _farthest[State](
    trials: Sequence[_Trial[State]], taken: Sequence[_Trial[State]]
) -> _Trial[State]:
    """From all that are `taken`; the best if none is."""
    if not taken:
        return _best(trials)
    return trials[int(np.min([_distances(x, trials) for x in taken], axis=0).argmax())]


def _finalists[State](trials: Sequence[_Trial[State]]) -> list[_Trial[State]]:
    taken = list[_Trial[State]]()
    for _ in range(min(_FINALISTS, len(trials))):
        taken.append(_farthest([x for x in trials if x not in taken], taken))
    return taken
