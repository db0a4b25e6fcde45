"""Runs the chains of a latent Gaussian model."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conjmc import limits
from conjmc.errors import Refused
from conjmc.mcmc.branches import LEAST_TUNE, Branches, autocorrelation_time, slowest_time
from conjmc.mcmc.monitor import progress
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end, lengths
from conjmc.mcmc.trials import SWEEPS, search
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks
from conjmc.routes.factor.guard import check_conditionals, check_density
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.expansion import alike_sets, random_rotations
from conjmc.routes.factor.kernels.hamiltonian import HamiltonianSweep
from conjmc.routes.factor.kernels.start import Starts, prior_precisions, small_start
from conjmc.routes.factor.kernels.sweep import FactorState, Sweep
from conjmc.routes.factor.read.component import FactorComponent
from conjmc.routes.factor.search import FactorExplorer
from conjmc.routes.factor.watch import Watch

_LEAST_WATCHED, _PROFILES = 10, 20  # sweeps of the warm-up, and those in which all columns are
_OWN_THREAD_WORK, _BRANCH_WORK = 1_000_000, 50_000
_CHEAP_DEMAND = 1.5  # how much sooner a small model is thinned, since branches make that cheap
_MEASURED_TIMES = 30  # the length of a run that measures an autocorrelation time
_BATCH_WORK = 4_000_000  # between looks at the keyboard
_PIECE_WORK, _PIECE_SWEEPS = 20_000_000, 250
_PACED_DRAWS = 500  # for which a Hamiltonian sweep's thinning is enough
_PATH_WORK = 20  # a Hamiltonian sweep passes over its table this often


@dataclass(frozen=True)
class Prepared:
    """A sampler whose conditionals have passed the guard. `starts` are for normal data."""

    part: FactorComponent
    sweep: Any  # a Sweep or a HamiltonianSweep
    starts: Starts | None = None


def prepare(part: FactorComponent) -> Prepared:
    rng = np.random.default_rng(0)  # for the guard's point, from which no chain starts
    if part.softmax is not None:
        gliding = HamiltonianSweep(part.model, part.prior, part.softmax)
        u = prior_precisions(part.model, part.prior)
        check_density(part, gliding, small_start(part.model, u, False, rng)[0], u)
        return Prepared(part, gliding)
    prepared = _started(part)
    assert prepared.starts is not None
    with _unless_singular(part):
        check_conditionals(part, *prepared.starts.spectral(rng))
    return prepared


def as_if(rows: int, prepared: Prepared) -> Prepared:
    """The sampler for this many rows with the mean and covariance of a part's own. No scores."""
    part, table = prepared.part, prepared.part.model.table
    if rows == len(table.values):
        return prepared
    if table.weights is not None or np.any(table.fixed != 1) or not len(prepared.sweep.rows.empty):
        raise ValueError("Only a complete table that can be compressed can stand for more rows.")
    table = dataclasses.replace(table, copies=rows / len(table.values))
    return _started(dataclasses.replace(part, model=dataclasses.replace(part.model, table=table)))


def _started(part: FactorComponent) -> Prepared:
    sweep = Sweep(part.model, part.prior)
    with _unless_singular(part):
        return Prepared(part, sweep, Starts(part.model, sweep.rows.table, part.prior))


def start(prepared: Prepared, request: Request, rng: np.random.Generator) -> Stream:
    """Scores are drawn only if some are needed."""
    part, tune, watch = prepared.part, request.tune, Watch(prepared.part)
    # The search stands in for the beginning of the warm-up.
    settling, watching = (
        max(tune // 2 - 2 * SWEEPS, 0),
        max(tune - tune // 2, _LEAST_WATCHED),
    )
    with (
        _unless_singular(part),
        progress("Warming up", settling + watching, request.shown) as advance,
    ):
        explorer = FactorExplorer(part, prepared.sweep, prepared.starts, request.starts, rng)
        runner = _Runner(prepared, search(explorer, request.chains), rng)
        for length in lengths(settling, runner.step):
            runner.run(length, advance, adapt=True)
        series = _watch_warm_up(runner, watch, watching, advance)
        if part.softmax is None:
            _pace_and_branch(runner, watch, series, request, _BRANCH_WORK // prepared.sweep.work)
        else:  # paths are dear, and the more draws there are, the more alike they may be
            runner.pace(autocorrelation_time(series) / max(request.draws / _PACED_DRAWS, 1))
    with_scores = not request.needed.isdisjoint(part.score_names)
    return Stream(
        _pieces(part, runner, request, with_scores, watch, rng),
        lambda series: (series, watch.quantities(request.names)),
        tune,
    )


def _watch_warm_up(
    runner: "_Runner", watch: Watch, sweeps: int, advance: Callable[[int], None]
) -> Array:
    """The series (quantity, chain, sweep). What the chains dispute is watched from then on."""
    watched, spaced, stride = [], [], max(sweeps // _PROFILES, 1)
    for span in spans(sweeps, runner.step):
        loadings, u, _ = runner.run(span.stop - span.start, advance, adapt=True)
        watched.append(watch.series(loadings, u))
        kept = slice(-span.start % stride, None, stride)
        spaced.append((loadings[:, kept].copy(), u[:, kept].copy()))
    watch.add_disputed(*(np.concatenate(x, axis=1) for x in zip(*spaced, strict=True)))
    return np.moveaxis(np.concatenate(watched, axis=1), -1, 0)


def _pace_and_branch(
    runner: "_Runner", watch: Watch, series: Array, request: Request, room: int
) -> None:
    """Choose the sweeps for each draw of normal data, and the branches."""
    time, warmed = slowest_time(series), request.tune
    # A long time is only bounded by a short run. Measuring it costs little beside the draws.
    longer = min(round(_MEASURED_TIMES * time), request.draws)
    if request.tune >= LEAST_TUNE and longer > 2 * series.shape[-1]:
        runner.pace(1)
        series = _watch_warm_up(runner, watch, longer, lambda _: None)
        time, warmed = slowest_time(series), warmed + longer
        if time > longer / 2:  # the chains are in different modes, which no thinning mends
            runner.pace(1)
            return
    runner.pace(time * (_CHEAP_DEMAND if room > 1 else 1))
    runner.branch(Branches.of(request.draws, warmed, time, room, runner.thin))


def _pieces(
    part: FactorComponent,
    runner: "_Runner",
    request: Request,
    with_scores: bool,
    watch: Watch,
    rng: np.random.Generator,
) -> Iterator[Chunk]:
    """Given normal data, the chain keeps no scores, and they are drawn for each piece."""
    model, chains = part.model, request.chains
    keep_scores = with_scores and part.softmax is not None
    given = Conditionals(model, model.table) if with_scores and not keep_scores else None
    # The posterior is the same in every orientation that the priors cannot tell apart.
    sets = [own for block in model.blocks for own in alike_sets(model, block)]
    step = min(runner.step, request.step) if keep_scores else runner.step
    for length in lengths(request.draws, step):
        with _unless_singular(part):
            states = runner.run(length, lambda _: None, keep_scores=keep_scores)
            if not np.isfinite(states[0]).all():
                raise np.linalg.LinAlgError
        for span in spans(length, request.step):
            watched = watch.series(states[0][:, span], states[1][:, span])
            loadings, u, scores = (end_to_end(x[:, span]) for x in states)
            turns = random_rotations(sets, loadings.shape[-1], len(u), rng)
            loadings = loadings @ turns
            if given is None:
                scores = scores @ turns[:, : model.latent, : model.latent]
            else:
                scores = _scores(part, given, loadings, u, rng)
            drawn = part.variables(loadings, u, scores if with_scores else None, rng)
            stats = {"sweeps": np.full(watched.shape[:2], runner.thin)}
            yield Chunk(by_chain(drawn, chains), stats, watched)


class _Runner:
    """Light chains share each NumPy call; heavy ones each get a thread."""

    def __init__(
        self, prepared: Prepared, starts: Sequence[FactorState], rng: np.random.Generator
    ) -> None:
        self._sweep = sweep = prepared.sweep
        self._work = sweep.work * (1 if prepared.part.softmax is None else _PATH_WORK)
        self.thin, self._branches = 1, Branches()
        if self._work <= _OWN_THREAD_WORK:
            starts = [starts[0].joined(starts[1:])]
        self._states: list[FactorState] = [sweep.paced(state)[0] for state in starts]
        self._rngs = rng.spawn(len(starts))

    @property
    def step(self) -> int:
        """The draws of each chain that are made in one go, and that an interrupt may lose."""
        sweeps = min(_PIECE_WORK // self._work, _PIECE_SWEEPS)
        return self._branches.step(max(sweeps // self.thin, 1))

    def pace(self, time: float) -> None:
        for index, state in enumerate(self._states):
            self._states[index], self.thin = self._sweep.paced(state, time)

    def branch(self, branches: Branches) -> None:
        self._states = [state.map(branches.split) for state in self._states]
        self.run(branches.gap, lambda _: None)
        self._branches = branches

    def run(
        self,
        draws: int,
        advance: Callable[[int], None],
        adapt: bool = False,
        keep_scores: bool = False,
    ) -> list[Array]:
        """Loadings, precisions, and scores (of no rows, unless kept), as (chains, draws, ...)."""

        def kept(state: FactorState) -> list[Array]:
            return [state.loadings, state.u, state.scores[:, : None if keep_scores else 0]]

        size, length = len(self._states[0].u), self._branches.length(draws)
        records = [
            np.empty((size * len(self._states), length, *x.shape[1:]))
            for x in kept(self._states[0])
        ]

        def run_batch(task: tuple[int, range]) -> None:
            index, steps = task
            state = self._states[index]
            with np.errstate(all="ignore"):
                for draw in steps:
                    for _ in range(self.thin):
                        state = self._sweep(state, self._rngs[index], adapt)
                    for record, values in zip(records, kept(state), strict=True):
                        record[size * index : size * (index + 1), draw] = values
            self._states[index] = state

        batch = int(np.clip(_BATCH_WORK // (self._work * self.thin), 1, 25))
        for start in range(0, length, batch):
            steps = range(start, min(start + batch, length))
            in_chunks(run_batch, [(index, steps) for index in range(len(self._states))])
            advance(len(steps) * self._branches.count)
        return [self._branches.join(record, draws) for record in records]


def _scores(
    part: FactorComponent, given: Conditionals, loadings: Array, u: Array, rng: np.random.Generator
) -> Array:
    model = part.model
    scores = np.empty((len(u), len(model.table.values), model.latent))
    step = max(
        limits.CHUNK_MATRIX
        // (scores[0].size + loadings[0].size + len(model.table.counts) * model.latent**2),
        1,
    )
    chunks = list(spans(len(u), step))

    def fill(task: tuple[slice, np.random.Generator]) -> None:
        own = task[0]
        scores[own] = given.scores(
            loadings[own], u[own], task[1].standard_normal(scores[own].shape)
        )

    in_chunks(fill, list(zip(chunks, rng.spawn(len(chunks)), strict=True)))
    return scores


@contextlib.contextmanager
def _unless_singular(part: FactorComponent) -> Iterator[None]:
    try:
        yield
    except np.linalg.LinAlgError:
        raise Refused(
            [variable.name for variable in part.graph.free],
            "The factor model fits its data with next to no noise, and is singular",
        ) from None
