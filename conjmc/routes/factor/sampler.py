"""Runs the chains of a factor model: the search for their starts, the warm-up and the draws."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from conjmc import limits
from conjmc.errors import Kind, Refused
from conjmc.mcmc.convergence import autocorrelation_time
from conjmc.mcmc.driver import MIN_TUNE, Chains
from conjmc.mcmc.progress import progress
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end
from conjmc.mcmc.trials import SWEEPS, search
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.factor.kernels.expansion import alike_sets
from conjmc.routes.factor.kernels.sweep import FactorState, FactorSweep
from conjmc.routes.factor.monitor import Monitor
from conjmc.routes.factor.orientation import random_rotations
from conjmc.routes.factor.read.component import FactorComponent
from conjmc.routes.factor.search import FactorExplorer

_MIN_MONITORED, _PROFILES = 10, 20  # sweeps of the warm-up, and those in which all columns are
_MEASURED_TIMES = 30  # the length of a run that measures an autocorrelation time
_THINNED_DRAWS = 500  # for which a sweep's thinning is enough
_THREAD_WORK = 1_000_000  # above it each chain gets a thread; below, they share each NumPy call

# The scores of recorded states, whose loadings have been turned by these rotations.
type ScoreSource = Callable[[Mapping[str, Array], Array, np.random.Generator], Array]


class FactorSampler[State: FactorState](ABC):
    """What the samplers for normal and for mixed data have in common."""

    has_scores: bool  # whether a state has those of the model's own rows
    part: FactorComponent
    sweep: FactorSweep[State]

    @abstractmethod
    def check(self) -> None:
        """Hold the sweep to PyMC's log density."""

    @abstractmethod
    def _starts(
        self, request: Request, rng: np.random.Generator, given: Mapping[str, Array]
    ) -> State:
        """Some random starts for one chain, and one more from any values that are `given`."""

    @abstractmethod
    def _finish_warm_up(self, chains: Chains[State], time: float, tune: int, draws: int) -> None:
        """Choose the thinning and the branches, given the autocorrelation time in `tune` sweeps."""

    def _score_source(self, request: Request, rng: np.random.Generator) -> ScoreSource:
        """The chain's own scores, unless it lacks them."""
        latent = self.part.model.latent
        return lambda states, rotations, _: states["scores"] @ rotations[:, :latent, :latent]

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        part, sweep, tune, monitor = self.part, self.sweep, request.tune, Monitor(self.part)
        [score_rng], with_scores = rng.spawn(1), not request.needed.isdisjoint(part.score_names)
        source = self._score_source(request, score_rng) if with_scores else None
        # The search counts as the beginning of the warm-up.
        early, late = max(tune // 2 - 2 * SWEEPS, 0), max(tune - tune // 2, _MIN_MONITORED)
        with (
            self._unless_singular(),
            progress("Warming up", early + late, request.shown) as advance,
        ):
            draw_starts = functools.partial(self._starts, request, rng)
            starts = search(
                FactorExplorer(part, sweep, draw_starts, request.starts, rng), request.chains
            )
            groups = starts if sweep.work > _THREAD_WORK else [starts[0].joined(starts[1:])]
            steps = min(limits.CHUNK_FACTOR_WORK // sweep.work, limits.CHUNK_SWEEPS)
            # With its own generator, the chain is the same whether or not scores are drawn.
            chains = Chains(sweep, groups, rng.spawn(1)[0], steps, advance)
            self._retune(chains, 1)
            chains.warm_up(early)
            time, measured_in = self._measured_time(chains, monitor, late, request)
            if time < np.inf:
                self._finish_warm_up(chains, time, measured_in, request.draws)
        chunks = self._chunks(chains, monitor, source, request, rng)
        return Stream(chunks, lambda series: (series, monitor.quantities(request.names)), tune)

    def _retune(self, chains: Chains[State], time: float) -> None:
        chains.thin = self.sweep.thin(time)
        chains.groups = [self.sweep.retuned(state, chains.thin) for state in chains.groups]

    def _measured_time(
        self, chains: Chains[State], monitor: Monitor, sweeps: int, request: Request
    ) -> tuple[float, int]:
        """Warm up for these `sweeps` or more. Returns the autocorrelation time and the warm-up's
        length. The time is infinite if the chains are in different modes, which no thinning mends.
        """
        time, tune = autocorrelation_time(self._monitored(chains, monitor, sweeps)), request.tune
        # A long time is only bounded by a short run. Measuring it costs little beside the draws.
        longer = min(round(_MEASURED_TIMES * time), request.draws)
        if tune < MIN_TUNE or longer <= 2 * sweeps:
            return time, tune
        self._retune(chains, 1)
        time = autocorrelation_time(self._monitored(chains, monitor, longer))
        self._retune(chains, 1)
        return time if time <= longer / 2 else np.inf, tune + longer

    def _monitored(self, chains: Chains[State], monitor: Monitor, sweeps: int) -> Array:
        """Warm up, and return the series. What the chains differ in is monitored from then on."""
        series, spaced, stride, done = [], [], max(sweeps // _PROFILES, 1), 0
        for chunk in chains.chunks(sweeps, _parameters, tune=True):
            series.append(monitor.series(**chunk.draws))
            spaced.append(chunk[-done % stride :: stride].map(np.copy))
            done += chunk.length
        monitor.add_disputed(**Chunk.joined(spaced, axis=1).draws)
        return np.moveaxis(np.concatenate(series, axis=1), -1, 0)

    def _chunks(
        self,
        chains: Chains[State],
        monitor: Monitor,
        source: ScoreSource | None,
        request: Request,
        rng: np.random.Generator,
    ) -> Iterator[Chunk]:
        part, model = self.part, self.part.model
        if source and self.has_scores:
            chunks = chains.chunks(request.draws, _with_scores, request.step)
        else:
            chunks = chains.chunks(request.draws, _parameters)
        # The posterior is the same in every orientation that the priors cannot tell apart.
        sets = [members for block in model.blocks for members in alike_sets(model, block)]
        with self._unless_singular():
            for whole in chunks:
                if not np.isfinite(whole.draws["loadings"]).all():
                    raise np.linalg.LinAlgError
                for chunk in (whole[span] for span in spans(whole.length, request.step)):
                    series = monitor.series(chunk.draws["loadings"], chunk.draws["tau"])
                    states = {name: end_to_end(x) for name, x in chunk.draws.items()}
                    rotations = random_rotations(sets, model.free.shape[1], len(states["tau"]), rng)
                    states["loadings"] = states["loadings"] @ rotations
                    scores = source(states, rotations, rng) if source else None
                    drawn = part.variables(states["loadings"], states["tau"], scores, rng)
                    stats = {"sweeps": np.full(series.shape[:2], chains.thin), **chunk.stats}
                    yield Chunk(by_chain(drawn, request.chains), stats, series)

    def _overridden(
        self, given: Mapping[str, Array], loadings: Array, tau: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """A start with the user's values in place of its own."""
        values = self.part.variables(loadings[None], tau[None], None, rng)
        [loadings], [tau] = self.part.arrays(values | {name: x[None] for name, x in given.items()})
        return loadings, tau

    @contextlib.contextmanager
    def _unless_singular(self) -> Iterator[None]:
        names = [variable.name for variable in self.part.graph.free]
        try:
            yield
        except np.linalg.LinAlgError:
            reason = "The factor model fits its data with next to no noise, and is singular"
            raise Refused(names, reason, kind=Kind.NUMERICAL) from None
        except OverflowError as error:
            reason = f"The sampler for factor models cannot hold {error}"
            raise Refused(names, reason, kind=Kind.NUMERICAL) from None


def expensive_demand(draws: int) -> float:
    """The share of the autocorrelation time that expensive sweeps are thinned for.

    The more draws there are, the more alike they may be.
    """
    return min(_THINNED_DRAWS / draws, 1)


def _parameters(state: FactorState) -> dict[str, Array]:
    return {"loadings": state.loadings, "tau": state.tau}


def _with_scores(state: FactorState) -> dict[str, Array]:
    return _parameters(state) | {"scores": state.scores}
