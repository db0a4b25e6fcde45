"""Multi-start search for a remainder's modes, repeated independently until the searches agree.

Starts come from the prior, then from tempering and line scans, with more effort each round.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import Marginalised
from conjmc.errors import numerical_refusal
from conjmc.graph.read.multimodality import kinked
from conjmc.mcmc.search import kinks, valleys
from conjmc.mcmc.search.conflicts import overruling_starts, without_top_priors
from conjmc.mcmc.search.line_scan import LineScan
from conjmc.mcmc.search.modes import (
    Funnel,
    Mode,
    choose_starts,
    find_modes,
    held_modes,
    largest_first,
    log_mass_of,
)
from conjmc.mcmc.search.tempering import tempered_starts
from conjmc.numerics.arrays import Array

SEARCHES = 4
_INDICES = range(SEARCHES)
_EFFORTS = (1, 3, 9)
_LEAST_MASS, _MOST_MODES = 1e-12, 256
# In array elements, for one search at the least effort.
_SCAN_WORK, _NEWTON_WORK, _TEMPERING_WORK, _LINE_WORK = 5e6, 5e7, 1e8, 5e8
_NEWTON_STEPS, _TEMPERING_STEPS = 15, 80  # typical evaluations: of a difference, of a particle
_MOST_WORK = 1e9  # of tempering and optimising in all, after which the searches get no harder
_PASSES, _MANY_BASINS = 4, 24
# A mode whose logp has a larger rounding error gets a centre, unless it is hopelessly far down.
_MOST_ROUNDING, _HOPELESS, _MOST_CENTRES = 1e-6, 100.0, 6


@dataclass(frozen=True)
class SearchResult:
    """The basins that hold any mass, largest first.

    Attributes
    ----------
    several
        Whether more than one mode was seen, whatever their masses.
    irregular
        Whether the graph, or a disagreement of the searches, called for a hard search.
    dropped
        The share of the mass in modes that were too many to keep.
    doubt
        How far the log of a share may be too low.
    faint
        Modes that no draw would come from, though a far one can sway a moment.
    """

    basins: Sequence[Sequence[Mode]]
    several: bool = False
    irregular: bool = False
    dropped: float = 0.0
    doubt: float = 0.0
    faint: Sequence[Mode] = ()

    @functools.cached_property
    def modes(self) -> list[Mode]:
        """Largest first."""
        return largest_first([mode for basin in self.basins for mode in basin])

    @functools.cached_property
    def shares(self) -> Array:
        """Each basin's share of the mass, by the Laplace approximation."""
        return np.asarray(scipy.special.softmax(list(map(log_mass_of, self.basins))))

    @functools.cached_property
    def reached(self) -> Array:
        """(search, basin): whether the search came near the basin's top."""
        tops = [[mode for mode in basin if _is_high(mode, basin[0])] for basin in self.basins]
        return np.array([[any(i in m.searches for m in x) for x in tops] for i in _INDICES])

    @property
    def missed(self) -> Array:
        """The share of the mass that each search did not find."""
        return np.asarray(~self.reached @ self.shares) if self.basins else np.zeros(SEARCHES)

    @property
    def unseen(self) -> float:
        """The share that no search found, estimated by that which only one did (Good-Turing)."""
        return float(self.shares @ (self.reached.sum(0) < 2) + self.dropped) if self.basins else 0.0

    @property
    def settled(self) -> bool:
        return self.unseen < limits.MAX_MISSED_MASS

    def by_search(self) -> list["SearchResult"]:
        """What each found alone. The best and the worst lead, so that two chains differ too."""
        alone = (
            [kept for basin in self.basins if (kept := [m for m in basin if i in m.searches])]
            for i in np.argsort(self.missed)[[0, -1, *range(1, SEARCHES - 1)]]
        )
        return [dataclasses.replace(self, basins=basins) for basins in alone if basins]


type Screen = Callable[[SearchResult], None]


def search(
    marginalised: Marginalised,
    marginal: Marginal,
    regular: bool,
    start_values: Sequence[Mapping[str, Array]],
    rng: np.random.Generator,
    thorough: bool,
    screen: Screen | None = None,
) -> SearchResult:
    """The basins of `marginal`, which is that of one case. Raises `Funnel` if it has no mode.

    `screen` sees the first modes, and may raise before the search gets expensive.
    """
    searches = _Searches(marginalised, marginal, rng)
    try:
        searches.start_from_prior(start_values, regular)
    except Funnel:
        searches.start_beyond_funnel()
    else:
        searches.recentre()
        searches.start_from_data()
    if not thorough and (result := searches.result(not regular)).basins:
        return result
    if screen and (result := searches.result(not regular)).basins:
        screen(result)
    searches.overrule_priors()
    small = marginal.dimension <= limits.MAX_QUADRATURE
    if regular and not small:
        searches.scan_lines(1)
    for effort in (0,) * regular + _EFFORTS:
        if effort:
            searches.temper(effort)
            searches.scan_lines(effort)
        result = searches.result(irregular=effort > 0)
        tolerance = limits.MAX_MISSED_MASS_IN_QUADRATURE if small else limits.MAX_MISSED_MASS
        agreed = result.missed.max() < tolerance
        endless = not small and len(result.basins) > _MANY_BASINS and result.unseen > 0.5
        if agreed or endless or (effort > 1 and result.settled) or searches.work > _MOST_WORK:
            break
    return result


def scattered(marginal: Marginal, searches: int, count: int, rng: np.random.Generator) -> Array:
    """(searches, count, d): from the prior, and some of all sizes for data that is far from it."""
    diffuse = rng.standard_normal((searches, count // 4, marginal.dimension))
    diffuse *= 10 ** rng.uniform(-0.5, 2, (searches, count // 4, 1))
    rest = count - count // 4
    prior = marginal.coordinates.scatter(rng, searches * rest)
    return np.concatenate([prior.reshape(searches, rest, marginal.dimension), diffuse], axis=1)


class _Searches:
    """The independent searches. They share calls of the density, and paths that meet merge."""

    def __init__(
        self, marginalised: Marginalised, marginal: Marginal, rng: np.random.Generator
    ) -> None:
        self._marginal, self._guess, self._rng = marginal, marginalised.guess, rng
        self._share = 1 / len(marginalised.cases)  # of each budget
        self._dimension, self._modes = marginal.dimension, list[Mode]()
        self.work, self._centres = 0, 1
        self._dropped = -np.inf  # the log mass of modes beyond the most that are kept

    def start_from_prior(self, start_values: Sequence[Mapping[str, Array]], regular: bool) -> None:
        """Optimise from the best scattered point of each neighbourhood, and from the user's."""
        marginal, dimension = self._marginal, self._dimension
        count = self._afford(_SCAN_WORK, 1, 8 * dimension, 256)
        points, rounding = scattered(marginal, SEARCHES, count, self._rng), np.inf
        if self._guess:
            points = np.hstack([points, self._guesses(SEARCHES * count).reshape(points.shape)])
        log_density = functools.partial(marginal.log_density, rough=True)
        most = max(count // (2 * dimension**2), 1 if regular else 2)
        while True:
            logps = log_density(points.reshape(-1, dimension)).reshape(SEARCHES, -1)
            if regular:  # its basins are wide, and the longest paths are from the worst points
                middle = np.sort(np.nan_to_num(logps, nan=-np.inf))[:, logps.shape[1] // 2]
                logps = np.where(logps >= middle[:, None], logps, -np.inf)
            starts = [
                start
                for index in _INDICES
                for start in _tagged(choose_starts(points[index], logps[index], most), index)
            ]
            starts += self._given_starts(start_values)
            # Quadrature can follow a funnel, but independent proposals cannot.
            allow_funnel = dimension <= limits.MAX_QUADRATURE + 1
            self._modes = find_modes(log_density, starts, allow_funnel)
            if not self._modes or not marginal.conjugate.varying:
                return
            best = self._modes[0].centre
            before, [rounding] = rounding, marginal.at(best[None]).rounding
            if not 1e-8 < rounding < before / 10:
                return
            marginal.recentre(best)
            bests = [self._best(index, 1) or self._modes for index in _INDICES]
            points = np.concatenate([points, [[modes[0].centre] for modes in bests]], axis=1)

    def start_from_data(self) -> None:
        """Optimise from the best fit with no kinked priors, whose peaks draw in all other paths."""
        if self._modes and (starts := self._data_starts()):
            self._find_modes(starts)

    def start_beyond_funnel(self) -> None:
        """Raises `Funnel` unless the data has a mode of its own, with a valley before the neck."""
        modes = find_modes(self._log_density, self._data_starts(), allow_funnel=False)
        if not (modes and kinks.overrules(self._marginal, modes[0], self._rng)):
            raise Funnel
        self._modes = modes

    def _data_starts(self) -> list[Mode]:
        marginal = self._marginal
        if not (names := kinked(marginal.graph)):
            return []
        log_density = functools.partial(marginal.without_priors, names)
        [points] = scattered(marginal, 1, 8 * self._dimension, self._rng)
        fits = find_modes(log_density, choose_starts(points, log_density(points), 2))
        if not fits:
            return []
        fit, is_held = fits[0], kinks.coordinates_of(marginal, names)
        # The priors' scales adapt first, or they would pull the fit back to their peaks.
        ends = held_modes(self._log_density, fit.centre, fit.conditional_sds, is_held)
        return [dataclasses.replace(end, searches=frozenset(_INDICES)) for end in ends[:1]]

    def overrule_priors(self) -> None:
        """With one coordinate, no other can take up the data."""
        if self._modes and self._dimension > 1:
            log_likelihood = functools.partial(without_top_priors, self._marginal)
            starts = overruling_starts(self._log_density, log_likelihood, self._modes[0])
            if starts := [dataclasses.replace(x, searches=frozenset(_INDICES)) for x in starts]:
                self._find_modes(starts)

    def recentre(self) -> None:
        """Centre the Gaussian unknowns also at each mode with a large rounding error, and go on.

        Far from a centre, rounding makes false modes, and a barrier behind which true ones may lie.
        """
        marginal = self._marginal
        while marginal.conjugate.varying and self._modes[1:] and self._centres < _MOST_CENTRES:
            least = self._modes[0].logp - _HOPELESS
            modes = [mode for mode in self._modes if mode.logp > least]
            points = np.stack([mode.centre for mode in modes])
            rounding = np.array([marginal.at(point[None]).rounding[0] for point in points])
            # What is left at the first centre is the model's own, and no other centre has less.
            noisy = np.flatnonzero(rounding > max(_MOST_ROUNDING, 100 * rounding.min()))
            if not len(noisy):
                return
            marginal.recentre(points[noisy[0]], keep=True)
            self._centres += 1
            logps = marginal.log_density(points)
            starts = [dataclasses.replace(modes[i], logp=logps[i]) for i in noisy]
            accurate = [mode for mode in self._modes if all(mode is not modes[i] for i in noisy)]
            self._modes = find_modes(self._log_density, starts, known=accurate)

    def temper(self, effort: int) -> None:
        wide = self._guesses(100) if self._guess else self._prior
        lower, centre, upper = np.quantile(wide, [0.16, 0.5, 0.84], axis=0)
        scale = (upper - lower) / 2 + 1e-100
        if self._modes:  # the data may be far from the prior
            scale = np.maximum(scale, np.abs(self._modes[0].centre - centre) / 2)
        least = 24 + 2 * self._dimension
        work = _TEMPERING_WORK / (10 if self._guess else 1)  # guesses find more for less
        particles = effort * self._afford(work, _TEMPERING_STEPS, least, 256)
        most = effort * self._most_starts
        self._find_modes(
            tempered_starts(self._log_density, centre, scale, SEARCHES, particles, most, self._rng)
        )

    def scan_lines(self, effort: int) -> None:
        """Scan through each search's best modes, for as long as those get higher."""
        count = effort * self._afford(_NEWTON_WORK, self._dimension, 16, 128)
        most_points = effort * self._afford(_LINE_WORK, 1, 2000, 100_000)
        most = effort * self._most_starts
        scanned: list[list[Mode]] = [[] for _ in _INDICES]
        for _ in range(_PASSES):
            starts = []
            for index, before in enumerate(scanned):
                level = max((mode.logp for mode in before), default=-np.inf) + 1
                for mode in (x for x in self._best(index, 1 + (effort > 1)) if x.logp > level):
                    peaks = self._lines.starts(mode, before, count, most_points, most)
                    starts += _tagged(peaks, index)
                    before.append(mode)
            if not starts:
                return
            self._find_modes(starts)

    def result(self, irregular: bool) -> SearchResult:
        least = self._modes[0].log_mass + np.log(_LEAST_MASS) if self._modes else 0
        if self._modes and np.isfinite(least) and least == self._modes[0].log_mass > 0:
            names = [axis.variable.name for axis in self._marginal.coordinates.axes]
            raise numerical_refusal(names, "Rounding swamps the density of {} at some values")
        modes, doubt = self._modes, 0.0
        if modes and self._dimension > limits.MAX_QUADRATURE:
            held = kinks.at_priors(self._marginal, modes[0], self._rng)
            modes, doubt = [*modes, *held], kinks.doubt(self._marginal)
        kept = [mode.upright() for mode in modes if mode.log_mass > least - doubt]
        basins = valleys.basins(self._marginal.log_density, kept)
        dropped = np.exp(self._dropped - log_mass_of(kept)) if kept else 0.0
        basins.sort(key=log_mass_of, reverse=True)
        faint = [x for x in modes if modes[0].logp - _HOPELESS < x.logp and x.log_mass <= least]
        return SearchResult(basins, len(modes) > 1, irregular, dropped, doubt, faint)

    @functools.cached_property
    def _prior(self) -> Array:
        count = self._afford(20 * _NEWTON_WORK, self._dimension, 200, 2000)
        return self._marginal.coordinates.scatter(self._rng, count)

    @functools.cached_property
    def _lines(self) -> LineScan:
        return LineScan(self._marginal, self._prior, self._rng)

    @property
    def _most_starts(self) -> int:
        return self._afford(_NEWTON_WORK, _NEWTON_STEPS * (self._dimension + 2) ** 2, 3, 24)

    def _afford(self, work: float, evaluations: int, least: int, most: int) -> int:
        """How many things of so many evaluations each fit in a budget."""
        count = min(work / (evaluations * self._marginal.work + 1), most / self._share**0.5)
        return int(np.clip(self._share * count, least, max(least, most)))

    def _guesses(self, count: int) -> Array:
        assert self._guess is not None
        return self._marginal.coordinates.scatter(self._rng, count, self._guess(self._rng, count))

    def _best(self, search: int, count: int) -> list[Mode]:
        return [mode for mode in self._modes if search in mode.searches][:count]

    def _find_modes(self, starts: list[Mode]) -> None:
        modes = find_modes(self._log_density, starts, known=self._modes)
        if len(modes) > _MOST_MODES:  # a ridge has any number of them, so each basin keeps its top
            basins = sorted(valleys.basins(self._log_density, modes), key=log_mass_of, reverse=True)
            lost = [mode for basin in basins[_MOST_MODES:] for mode in basin]
            self._dropped = max(self._dropped, log_mass_of(lost))
            lesser = largest_first([mode for basin in basins for mode in basin[1:]])
            modes = largest_first([*(basin[0] for basin in basins), *lesser][:_MOST_MODES])
        self._modes = modes
        self.recentre()

    def _log_density(self, points: Array) -> Array:
        self.work += len(points) * self._marginal.work
        return self._marginal.log_density(points, rough=True)

    def _given_starts(self, start_values: Sequence[Mapping[str, Array]]) -> list[Mode]:
        """The user's starts, for all searches. A variable with no value takes its best draw."""
        starts, coordinates = [], self._marginal.coordinates
        for values in {id(values): values for values in start_values}.values():
            if any(axis.variable.name in values for axis in coordinates.axes):
                given = {name: np.broadcast_to(x, (32, *x.shape)) for name, x in values.items()}
                points = coordinates.scatter(self._rng, 32, given)
                for start in choose_starts(points, self._marginal.log_density(points), 1):
                    # Narrow, so that the first step does not leave a narrow peak.
                    root = np.diag(1e-4 * np.diagonal(start.root) + 1e-7 * np.abs(start.centre))
                    root = np.where(root.any(1), root, 1e-7 * np.eye(len(root)))
                    starts.append(Mode(start.centre, root, start.logp, frozenset(_INDICES)))
        return starts


def _tagged(starts: Sequence[Mode], search: int) -> list[Mode]:
    return [dataclasses.replace(start, searches=frozenset([search])) for start in starts]


def _is_high(mode: Mode, top: Mode) -> bool:
    return bool(mode.logp > top.logp - valleys.DEPTH or mode.log_mass > top.log_mass)
