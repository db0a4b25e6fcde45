"""Weights that are broken off a stick in turn, each a Beta share of what is left."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from conjmc.families.base import TINY, Message
from conjmc.families.beta import Beta
from conjmc.families.dirichlet import Dirichlet
from conjmc.numerics.arrays import Array, Shape


class GibbsFamily(Protocol):
    """What a Gibbs sweep needs of a family."""

    def update(self, message: Message) -> Self: ...

    def log_normalizer(self) -> Array: ...

    def log_kernel(self, x: Array) -> Array: ...

    def draw(self, rng: np.random.Generator, count: int) -> Array: ...


@dataclass(frozen=True)
class StickBreaking:
    """The generalised Dirichlet distribution, with one of the `shares` for all but the last."""

    shares: Beta

    @classmethod
    def of(cls, alpha: Array, shape: Shape) -> "StickBreaking":
        beta = np.broadcast_to(np.expand_dims(alpha, -1), (*shape[:-1], shape[-1] - 1))
        return cls(Beta(np.ones(beta.shape), beta))

    def update(self, message: Message) -> "StickBreaking":
        counts = message.log
        return StickBreaking(
            self.shares.update(Message(counts[..., :-1], _tails(counts)[..., 1:], counts))
        )

    def log_normalizer(self) -> Array:
        return np.asarray(self.shares.log_normalizer().sum(-1))

    def log_kernel(self, x: Array) -> Array:
        left = np.log(_tails(x))
        taken, kept = np.log(x[..., :-1]) - left[..., :-1], np.diff(left)
        terms = (self.shares.alpha - 1) * taken + (self.shares.beta - 1) * kept - left[..., :-1]
        return np.asarray(terms.sum(-1))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        # A share and its complement are drawn as a pair, so that a tiny one keeps its digits.
        pairs = Dirichlet(np.stack([self.shares.alpha, self.shares.beta], -1)).draw(rng, count)
        ones = np.ones((*pairs.shape[:-2], 1))
        left = np.concatenate([ones, pairs[..., 1].cumprod(-1)], -1)
        return np.asarray(np.maximum(left * np.concatenate([pairs[..., 0], ones], -1), TINY))


def _tails(values: Array) -> Array:
    return values[..., ::-1].cumsum(-1)[..., ::-1]
