"""What the chain driver needs of a Markov kernel. As in BlackJAX, `State` is apart from `Info`."""

import dataclasses
import operator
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

    A field that is an array, or a dict of them, has a first axis of chains. Any other field is
    tuning, which the chains share.
    """

    def map(self, function: Callable[..., Array], *others: Self) -> Self:
        """Apply `function` to each array, and to its counterparts in `others`."""
        state = dict(vars(self))
        for name, value in state.items():
            values = [value, *(getattr(other, name) for other in others)]
            if isinstance(value, np.ndarray):
                state[name] = function(*values)
            elif isinstance(value, dict):
                state[name] = {key: function(*(x[key] for x in values)) for key in value}
        return dataclasses.replace(self, **state)

    def take(self, chains: Array | slice) -> Self:
        return self.map(operator.itemgetter(chains))

    def joined(self, others: Sequence[Self]) -> Self:
        """These chains and then the others, all with this tuning."""
        return self.map(lambda *arrays: np.concatenate(arrays), *others)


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
