"""A factor model's trial runs, for the search in `mcmc.trials`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from conjmc.mcmc.driver import Chains
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks
from conjmc.routes.factor.kernels.invariants import profiles
from conjmc.routes.factor.kernels.sweep import FactorState, FactorSweep
from conjmc.routes.factor.read.component import FactorComponent

_BATCH_WORK = 2_200_000  # of the runs that share each NumPy call


class FactorExplorer[State: FactorState]:
    """The trial runs. `draw_starts` makes a chain's starts from the values `given` for it."""

    def __init__(
        self,
        part: FactorComponent,
        sweep: FactorSweep[State],
        draw_starts: Callable[[Mapping[str, Array]], State],
        given: Sequence[Mapping[str, Array]],
        rng: np.random.Generator,
    ) -> None:
        self._model, self._sweep, self._draw_starts, self._rng = part.model, sweep, draw_starts, rng
        self._given = [{k: x[k] for k in x.keys() & part.reading.spans.keys()} for x in given]
        self.bias = sweep.bias

    def starts(self, chain: int, first: bool) -> list[State]:
        with np.errstate(all="ignore"):
            return _split(self._draw_starts(self._given[chain] if first else {}))

    def run(self, states: Sequence[State], gaps: Sequence[int]) -> tuple[list[State], Array, Array]:
        size = max(_BATCH_WORK // self._sweep.work, 1)
        groups = [states[x.start].joined(states[x][1:]) for x in spans(len(states), size)]
        chains, records = Chains(self._sweep, groups, self._rng.spawn(1)[0]), []
        for gap in gaps:
            chains.advance(gap, tune=True)
            results = in_chunks(self._measure, chains.groups)
            records.append([np.concatenate(x) for x in zip(*results, strict=True)])
        masses, quantities = (np.stack(x, axis=1) for x in zip(*records, strict=True))
        return [one for state in chains.groups for one in _split(state)], masses, quantities

    def _measure(self, state: State) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            found = profiles(self._model, state.loadings, state.tau, slice(None))
            return self._sweep.log_mass(state), found.reshape(len(found), -1)


def _split[State: FactorState](state: State) -> list[State]:
    return [state.take(span) for span in spans(len(state.tau), 1)]
