"""How samplers return their draws: a few at a time, so that none has to hold them all."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conjmc.mcmc.convergence import Quantity
from conjmc.mcmc.naming import Names
from conjmc.numerics.arrays import Array, spans

type Review = Callable[[Array], tuple[Array, Sequence[Quantity]]]


@dataclass(frozen=True)
class Request:
    """What `sample` asks of each part.

    Attributes
    ----------
    step
        The most draws of each chain that a chunk may have.
    shown
        Whether to show progress.
    starts
        The user's start values for each chain, of any or none of the variables.
    needed, sizes
        The variables that the result needs, and the bytes of one draw of each variable.
    options
        The keywords for `pm.sample`.
    """

    draws: int
    chains: int
    tune: int
    step: int
    shown: bool
    starts: Sequence[Mapping[str, Array]]
    names: Names
    needed: Set[str]
    sizes: Mapping[str, int]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Chunk:
    """The next draws of every chain. Each array is (chains, draws, ...).

    `monitored` has the quantities that tell of convergence on its last axis.
    """

    draws: Mapping[str, Array]
    stats: Mapping[str, Array] = field(default_factory=dict)
    monitored: Array | None = None

    @property
    def length(self) -> int:
        return int(next(iter({**self.draws, **self.stats}.values())).shape[1])

    def __getitem__(self, span: slice) -> "Chunk":
        return self.map(lambda x: x[:, span])

    def map(self, function: Callable[..., Array], *others: "Chunk") -> "Chunk":
        """Apply `function` to each draw and statistic, and to its counterparts in `others`."""
        draws = {k: function(x, *(y.draws[k] for y in others)) for k, x in self.draws.items()}
        stats = {k: function(x, *(y.stats[k] for y in others)) for k, x in self.stats.items()}
        return Chunk(draws, stats)

    @staticmethod
    def joined(chunks: Sequence["Chunk"], axis: int) -> "Chunk":
        first, *others = chunks
        return first.map(lambda *x: np.concatenate(x, axis), *others) if others else first


class Stream:
    """One sampler's chunks, cut to the lengths that they are asked for in.

    In the end `review` gets the monitored series (quantity, chain, draw). It raises `Refused` if
    the draws are not to be used, or returns the series to check for convergence, and what each is.
    """

    def __init__(
        self, chunks: Iterator[Chunk], review: Review | None = None, tuning_steps: int = 0
    ) -> None:
        self._chunks, self._review, self.tuning_steps = chunks, review, tuning_steps
        self._waiting: Chunk | None = None
        self._monitored: list[Array] = []
        self.divergences = 0

    def map(self, function: Callable[[Chunk], Chunk]) -> "Stream":
        """The same, with a function applied to each chunk. None may have been taken."""
        return Stream(map(function, self._chunks), self._review, self.tuning_steps)

    def peek(self) -> Chunk:
        """The draws that can be taken. The sampler runs on if there are none."""
        if self._waiting is None:
            self._waiting = next(self._chunks)
            if self._waiting.monitored is not None:
                self._monitored.append(self._waiting.monitored)
        return self._waiting

    def take(self, length: int) -> Chunk:
        chunk = self.peek()
        self._waiting = chunk[length:] if length < chunk.length else None
        if self._review and "diverging" in chunk.stats:  # PyMC reviews its own draws
            self.divergences += int(chunk.stats["diverging"][:, :length].sum())
        return chunk[:length]

    def reviewed(self, draws: int) -> tuple[Array, Sequence[Quantity]] | None:
        if self._review is None:
            return None
        return self._review(np.moveaxis(np.concatenate(self._monitored, axis=1)[:, :draws], -1, 0))


def lengths(total: int, step: int) -> Iterator[int]:
    return (span.stop - span.start for span in spans(total, step))


def by_chain(draws: Mapping[str, Array], chains: int) -> dict[str, Array]:
    """From draws that hold chain after chain."""
    return {k: x.reshape(chains, len(x) // chains, *x.shape[1:]) for k, x in draws.items()}


def end_to_end(values: Array) -> Array:
    """Chain after chain."""
    return values.reshape(len(values) * values.shape[1], *values.shape[2:])
