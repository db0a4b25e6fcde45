"""Runs the chains of any kernel: warm-up, thinning, branches, threads and chunks.

A route's `stream` comes to this, where `finish` turns recorded states into the model's variables
and the quantities to monitor::

    chains = Chains(kernel, [start], rng)
    chains.warm_up(request.tune)
    chunks = chains.chunks(request.draws, record, request.step)
    return Stream(map(finish, chunks), review, request.tune)
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from conjmc.mcmc.kernels.base import ChainState, Kernel, Record, scan
from conjmc.mcmc.stream import Chunk, lengths
from conjmc.numerics.arrays import Array
from conjmc.numerics.parallel import in_chunks

MIN_TUNE = 200  # a shorter warm-up cannot measure an autocorrelation time
_MAX_BRANCHES = 16
_BRANCH_LENGTH, _BRANCH_GAP = 20, 2  # in autocorrelation times


class Chains[State: ChainState]:
    """A sampler's chains, as they advance.

    Parameters
    ----------
    groups
        The starts. A group's chains share each NumPy call, and each group gets a thread.
    chunk_steps
        About how many steps of each chain are taken in one go, and so may be lost to Ctrl-C.
    progress
        It is told of the draws of the warm-up, as they are made.
    thin
        The steps for each draw.
    branches
        How many consecutive states of the groups make up one chain, as after `branch`.
    """

    def __init__(
        self,
        kernel: Kernel[State],
        groups: Sequence[State],
        rng: np.random.Generator,
        chunk_steps: int = 250,
        progress: Callable[[int], None] = lambda _: None,
        thin: int = 1,
        branches: int = 1,
    ) -> None:
        self.kernel, self.groups, self.thin = kernel, list(groups), thin
        self._rngs = rng.spawn(len(groups)) if len(groups) > 1 else [rng]
        self._chunk_steps, self._progress = chunk_steps, progress
        self._branches, self._min_length = branches, 1 if branches == 1 else 2 * _BRANCH_LENGTH

    def advance(self, steps: int, tune: bool = False) -> None:
        """Take some steps in one go, and keep nothing."""
        if steps:
            self._scan(1, steps, lambda _: {}, tune)

    def warm_up(self, draws: int, record: Record[State] = lambda _: {}) -> list[Chunk]:
        return list(self.chunks(draws, record, tune=True))

    def chunks(
        self, draws: int, record: Record[State], max_draws: int = sys.maxsize, tune: bool = False
    ) -> Iterator[Chunk]:
        """Yield the next `draws` of each chain, at most `max_draws` at a time."""
        step = self._branches * max(self._chunk_steps // self.thin, self._min_length)
        for length in lengths(draws, min(step, max_draws)):
            yield self._run(length, record, tune)
            if tune:
                self._progress(length)

    def branch(self, draws: int, tune: int, time: float, max_branches: int) -> None:
        """Continue each chain along several branches, whose draws are put end to end.

        A step of a small model is mostly overhead, and costs little more for 32 states than for 4.
        `time` is the autocorrelation time in steps, from a warm-up of `tune` steps.
        """
        # The estimate of the time holds only if the warm-up was many times as long.
        if tune < max(16 * time, MIN_TUNE):
            return
        time = max(time / self.thin, 1)
        count = min(_MAX_BRANCHES, max_branches, int(draws / (_BRANCH_LENGTH * time)))
        if count > 1:
            self.groups = [state.repeated(count) for state in self.groups]
            gap = math.ceil(_BRANCH_GAP * time)  # for the branches to part ways
            self.advance(gap * self.thin)
            self._branches, self._min_length = count, gap * _BRANCH_LENGTH // _BRANCH_GAP

    def branch_numbers(self, draws: int) -> Array:
        """The branch of each of a chain's draws in a chunk. The last branches may be cut short."""
        return np.arange(draws) // math.ceil(draws / self._branches)

    def halve(self) -> None:
        """Give each half of a lone group a thread, for steps that mostly release the lock."""
        [group], [rng] = self.groups, self._rngs
        count = len(next(x for x in vars(group).values() if isinstance(x, np.ndarray)))
        self.groups = [group.take(x) for x in (slice(count // 2), slice(count // 2, None))]
        self._rngs = rng.spawn(2)

    def _run(self, draws: int, record: Record[State], tune: bool) -> Chunk:
        count, length = self._branches, math.ceil(draws / self._branches)
        chunk = Chunk.joined(self._scan(length, self.thin, record, tune), axis=0)
        return chunk.map(lambda x: x.reshape(len(x) // count, count * length, *x.shape[2:]))[:draws]

    def _scan(self, draws: int, thin: int, record: Record[State], tune: bool) -> list[Chunk]:
        steps = functools.partial(scan, self.kernel.tuning_step) if tune else self.kernel.scan

        def run(index: int) -> Chunk:
            with np.errstate(all="ignore"):  # a proposal that overflows is rejected
                state, chunk = steps(self.groups[index], self._rngs[index], draws, thin, record)
            self.groups[index] = state
            return chunk

        return in_chunks(run, range(len(self.groups))) if len(self.groups) > 1 else [run(0)]
