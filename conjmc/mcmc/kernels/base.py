"""What the chain driver needs of a Markov kernel. As in BlackJAX, `State` is apart from `Info`."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from conjmc.mcmc.stream import Chunk
from conjmc.numerics.arrays import Array

type Info = Mapping[str, Array]  # a step's sampler statistics, each with a value for each chain
type Record[State] = Callable[[State], Mapping[str, Array]]  # what is kept of a state


@dataclass(frozen=True)
class ChainState:
    """The state of some chains that advance in the same NumPy calls.

    A field that is an array has an axis of chains, and so have those in a dict or in an inner
    state. Any other field is tuning, which the chains share.
    """

    def chain_axis(self, field: str) -> int:
        """The first, or else -1."""
        return 0

    def take(self, chains: Array | slice) -> Self:
        """By their positions, by a mask, or as views by a slice."""
        if isinstance(chains, slice):
            return self._map(lambda axis, x: x[..., chains] if axis else x[chains])
        places = np.flatnonzero(chains) if chains.dtype == bool else chains
        return self._map(lambda axis, x: x.take(places, axis))

    def repeated(self, count: int) -> Self:
        """With so many copies of each chain, side by side."""
        return self._map(lambda axis, x: x.repeat(count, axis))

    def joined(self, others: Sequence[Self]) -> Self:
        """These chains and then the others, all with this tuning."""
        return self._map(lambda axis, *arrays: np.concatenate(arrays, axis), *others)

    def where(self, mask: Array, other: Self) -> Self:
        """These chains where the mask holds, and the other's elsewhere."""

        def chosen(axis: int, x: Array, y: Array) -> Array:
            return np.where(mask if axis else mask.reshape(-1, *[1] * (x.ndim - 1)), x, y)

        return self._map(chosen, other)

    def _map(self, function: Callable[..., Array], *others: Self) -> Self:
        """`function` gets each array's axis of chains, the array, and those of the `others`."""
        state = dict(vars(self))
        for name, value in state.items():
            axis, rest = self.chain_axis(name), [getattr(other, name) for other in others]
            if isinstance(value, np.ndarray):
                state[name] = function(axis, value, *rest)
            elif isinstance(value, dict):
                state[name] = {
                    k: function(axis, x, *(y[k] for y in rest)) for k, x in value.items()
                }
            elif isinstance(value, ChainState):
                state[name] = value._map(function, *rest)
        return type(self)(**state)


@dataclass(frozen=True)
class ChainsLast(ChainState):
    """A state whose arrays have the chains on their last axis, as sparse products want them."""

    def chain_axis(self, field: str) -> int:
        return -1


class Kernel[State](Protocol):
    """A Markov transition that leaves its target invariant. A subclass need only have `step`."""

    @abstractmethod
    def step(self, state: State, rng: np.random.Generator) -> tuple[State, Info]:
        """One transition of every chain, with the tuning held fixed."""

    def tuning_step(self, state: State, rng: np.random.Generator) -> tuple[State, Info]:
        """A step of the warm-up, which may adapt the state's tuning."""
        return self.step(state, rng)

    def scan(
        self, state: State, rng: np.random.Generator, draws: int, thin: int, record: Record[State]
    ) -> tuple[State, Chunk]:
        """Many steps. A kernel that can batch their work overrides this."""
        return scan(self.step, state, rng, draws, thin, record)


def scan[State](
    step: Callable[[State, np.random.Generator], tuple[State, Info]],
    state: State,
    rng: np.random.Generator,
    draws: int,
    thin: int,
    record: Record[State],
) -> tuple[State, Chunk]:
    """Record every `thin`th state. A draw has its steps' mean statistics, and any flag."""
    kept, stats = dict[str, Array](), dict[str, list[Array]]()
    for draw in range(draws):
        for _ in range(thin):
            state, info = step(state, rng)
            for name, values in info.items():
                stats.setdefault(name, []).append(values)
        for name, values in record(state).items():
            if not draw:
                kept[name] = np.empty((len(values), draws, *values.shape[1:]), values.dtype)
            kept[name][:, draw] = values
    by_draw = {name: np.stack(x, axis=1).reshape(-1, draws, thin) for name, x in stats.items()}
    pooled = {k: np.asarray(x.any(2) if x.dtype == bool else x.mean(2)) for k, x in by_draw.items()}
    return state, Chunk(kept, pooled)
