"""Terms that are data times an element of a feature, and their products."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt

from conjmc.forms.base import Unsupported
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, flat_indices

_MOST_TERMS = 5000


@dataclass(frozen=True)
class Feature:
    """`size` scalars, vectors or matrices. `at` writes the expression of those with given codes.

    Only the codes that data names are ever written, so `size` may be huge.

    The codes number the elements of `leaf` but for its `core` last axes; or those of the two
    `parts`, `end_to_end`; or else the combinations of the parts' elements.
    """

    size: int
    at: Callable[[Array], Symbol]
    parts: tuple["Feature", ...] = ()
    end_to_end: bool = False
    leaf: Symbol = None
    core: int = 0

    def __post_init__(self) -> None:
        if self.size >= 2**62:
            raise Unsupported


@dataclass(frozen=True)
class FeatureTerm:
    """`weight * feature[code]`, summed over a first axis if `summed`.

    `weight` and `code` are expressions of the data that broadcast to the parameter's shape.
    A term that is data alone has no feature, and None is a weight of 1.
    """

    weight: Symbol
    feature: Feature | None = None
    code: Symbol = None
    summed: bool = False

    def moved(self, move: Callable[[Symbol], Symbol], summed: bool | None = None) -> "FeatureTerm":
        weight, code = (None if x is None else move(x) for x in (self.weight, self.code))
        return FeatureTerm(weight, self.feature, code, self.summed if summed is None else summed)


def scalar_weight(term: FeatureTerm, core: int) -> Symbol:
    """The weight, which must be the same all through each vector or matrix."""
    weight = pt.constant(1.0, dtype="float64") if term.weight is None else term.weight
    if term.feature is not None and not all(weight.type.broadcastable[::-1][:core]):
        raise Unsupported
    return weight


def leaf(symbol: Symbol, shape: tuple[int, ...], core: int) -> FeatureTerm:
    batch, core_shape = shape[: len(shape) - core], shape[len(shape) - core :]
    size = math.prod(batch)

    def at(codes: Array) -> Symbol:
        if size == 1:
            return pt.reshape(symbol, (1,) * codes.ndim + core_shape)
        index = pt.constant(codes)  # PyTensor would read a plain array in a Python loop
        return pt.reshape(symbol, (size, *core_shape))[index]

    feature = Feature(size, at, leaf=symbol, core=core)
    return FeatureTerm(None, feature, pt.constant(flat_indices(batch + (1,) * core)))


def mapped(function: Callable[..., Symbol], features: Sequence[Feature]) -> Feature:
    """A function of every combination of the features' elements, numbered in C order."""
    sizes = [feature.size for feature in features]

    def at(codes: Array) -> Symbol:
        pairs = zip(features, np.unravel_index(codes, sizes), strict=True)
        return function(*(feature.at(part) for feature, part in pairs))

    return Feature(math.prod(sizes), at, tuple(features))


def joined(features: Sequence[Feature], core: int) -> Feature:
    """The features' elements, end to end."""
    if len(features) == 1:
        return features[0]
    first, rest = features[0], joined(features[1:], core)

    def at(codes: Array) -> Symbol:
        in_first = codes < first.size
        in_each = np.where(in_first, codes, 0), np.where(in_first, 0, codes - first.size)
        choices = first.at(in_each[0]), rest.at(in_each[1])
        return pt.switch(in_first.reshape(in_first.shape + (1,) * core), *choices)

    return Feature(first.size + rest.size, at, (first, rest), end_to_end=True)


def combined(function: Callable[..., Symbol], terms: Sequence[FeatureTerm]) -> FeatureTerm:
    features = [term.feature for term in terms if term.feature is not None]
    feature, code = mapped(function, features), terms[0].code
    for term, part in zip(terms[1:], features[1:], strict=True):
        code = code * np.int64(part.size) + term.code if part.size > 1 else code
    return FeatureTerm(None, feature, code)


def applied(function: Callable[[Symbol], Symbol], term: FeatureTerm) -> FeatureTerm:
    weight = None if term.weight is None else function(term.weight)
    return FeatureTerm(weight, term.feature and mapped(function, [term.feature]), term.code)


def multiplied(left: FeatureTerm, right: FeatureTerm) -> FeatureTerm:
    live = [term for term in (left, right) if term.feature is not None]
    both = combined(operator.mul, live) if len(live) > 1 else (*live, FeatureTerm(None))[0]
    weights = [term.weight for term in (left, right) if term.weight is not None]
    weight = functools.reduce(operator.mul, weights) if weights else None
    return FeatureTerm(weight, both.feature, both.code, left.summed or right.summed)


def expanded(
    left: list[FeatureTerm], right: list[FeatureTerm], along_one_sum: bool = False
) -> list[FeatureTerm]:
    two_sums = any(term.summed for term in left) and any(term.summed for term in right)
    if (two_sums and not along_one_sum) or len(left) * len(right) > _MOST_TERMS:
        raise Unsupported
    return list(itertools.starmap(multiplied, itertools.product(left, right)))
