"""Draws the scores of normal data afresh, for a chain that has only those of compressed rows."""

import math
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from conjmc import limits
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.model import FactorModel


class ScoreDraws:
    """For a run of `count` draws in all.

    The noise is most of the work, and needs no state of the chain. So another thread begins on it
    at once, on a core that the sweeps leave idle.
    """

    def __init__(
        self, model: FactorModel, given: Conditionals, count: int, rng: np.random.Generator
    ) -> None:
        self._given, self._shape = given, (len(model.table.pattern), model.latent)
        size = math.prod(self._shape) + model.free.size + len(model.table.sizes) * model.latent**2
        self._step = min(max(limits.CHUNK_MATRIX // size, 1), count)
        block, pool = (self._step, *self._shape), ThreadPoolExecutor(1)
        ahead = min(-(-count // self._step), 2 * limits.CHUNK_DRAW_BYTES // (8 * math.prod(block)))
        self._noise = deque(pool.submit(rng.standard_normal, block) for _ in range(ahead))
        pool.shutdown(wait=False)

    def __call__(self, states: Mapping[str, Array], _: Array, rng: np.random.Generator) -> Array:
        loadings, tau = states["loadings"], states["tau"]
        scores, chunks = np.empty((len(tau), *self._shape)), list(spans(len(tau), self._step))
        ready = [self._noise.popleft() if self._noise else None for _ in chunks]

        def fill(task: tuple[slice, Future[Array] | None, np.random.Generator]) -> None:
            span, future, rng = task
            out = scores[span]
            noise = future.result()[: len(out)] if future else rng.standard_normal(out.shape)
            self._given.scores(loadings[span], tau[span], noise, out)

        in_chunks(fill, list(zip(chunks, ready, rng.spawn(len(chunks)), strict=True)))
        return scores
