"""What every conjugate family provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Self

import numpy as np

from conjmc.numerics.arrays import Array, broadcast

type Frozen = Any  # a frozen SciPy distribution, or something used like one

TINY = np.finfo(float).tiny


class Accepts(IntEnum):
    """The likelihood terms that a variable x can absorb."""

    NOTHING = 0
    PROBABILITY = 1  # log x and log(1 - x)
    SIMPLEX = 2  # log x
    RATE = 3  # log x and x
    SCALE = 4  # log x and 1 / x
    MATRIX = 5  # log det x and x


@dataclass(frozen=True)
class Message:
    """The log likelihood `log * log(u) + log_complement * log(1 - u) - decay * u`, elementwise.

    u is the variable, or its reciprocal for an inverse Gamma. For a matrix, the first entry of
    `log` multiplies the log determinant.
    """

    log: Array
    log_complement: Array
    decay: Array


class Family(ABC):
    """Independent distributions of one family, with the shape of a variable."""

    requirement: ClassVar[str] = "parameters that are positive and finite"

    def repeated(self, count: int) -> Self:
        """The same distributions `count` times, along a new first axis."""
        arrays = {k: np.asarray(x) for k, x in vars(self).items() if not isinstance(x, bool)}
        return type(self)(
            **vars(self) | {k: broadcast(x, (count, *x.shape)) for k, x in arrays.items()}
        )

    @abstractmethod
    def update(self, message: Message) -> Self: ...

    @abstractmethod
    def proper(self) -> Array:
        """Which of the distributions have a finite integral."""

    @abstractmethod
    def log_normalizer(self) -> Array:
        """The log of the kernel's integral."""

    @abstractmethod
    def log_kernel(self, x: Array) -> Array: ...

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Array: ...

    @abstractmethod
    def tempered(self) -> Self:
        """A neighbour whose draws stay clear of the edge of the support."""

    @abstractmethod
    def marginals(self) -> Frozen: ...

    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """The family's name and hyperparameters, as PyMC spells them."""
