"""How each likelihood's rows become statistics, and statistics a few pseudo-observations.

Those are ordinary variables of the graph, so every route reads them as it does data.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.tensor.random import basic

from conjmc.families.likelihoods import LIKELIHOODS, Role
from conjmc.forms.base import Unsupported
from conjmc.graph.model import Variable
from conjmc.graph.ops.counted import CountedMvNormalRV, CountedNormalRV
from conjmc.graph.rows.features import FeatureReader
from conjmc.graph.rows.terms import Feature, scalar_weight
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array, Shape
from conjmc.updating.statistics import KeyedStats

type Evaluate = Callable[[Sequence[Symbol]], list[Array]]
type Empty = Callable[[Shape], Array]  # as `np.empty`, but it may reuse its arrays
type Reduced = tuple[KeyedStats, Array]  # rows, and each one's term that depends on no variable
type Recode = Callable[[Feature, Feature, Array], Array]  # the first one's codes as the second's

_LEAST_DECAY = 1e-150  # a Poisson count needs some exposure, and this much changes nothing
_NO_CODE = pt.constant(0, dtype="int64")


@dataclass(frozen=True)
class PseudoData:
    """Pseudo-observations: `value` under `node` has the statistics' logp, plus `constant`."""

    node: Node
    value: Array
    constant: float


class Reducer(ABC):
    """Summarises one likelihood. `outputs` are the expressions whose values `reduce` takes."""

    outputs: list[Symbol]

    @abstractmethod
    def reduce(self, y: Array, values: Sequence[Array], batch: Shape, empty: Empty) -> Reduced:
        """A row of statistics for each observation."""

    @abstractmethod
    def pseudo_data(self, stats: KeyedStats) -> PseudoData: ...

    @abstractmethod
    def renumbered(self, stats: KeyedStats, old: Self, recode: Recode, core: Array) -> KeyedStats:
        """Recode statistics of `old`, which has fewer labels. `core` has a vector's places."""


def choose(variable: Variable, read: FeatureReader, evaluate: Evaluate) -> Reducer | None:
    """None if the rows have no statistics of fixed size. `evaluate` runs on some rows."""
    try:
        if variable.parents and variable.kind in ("Normal", "LogNormal", "MvNormal"):
            return _Gaussian(variable, read, evaluate)
        if variable.parents and variable.kind in LIKELIHOODS:
            return _ROLES[LIKELIHOODS[variable.kind].role](variable, read, evaluate)
    except (Unsupported, RecursionError):
        pass
    return None


class _Gaussian(Reducer):
    """Keys are the codes of the noise and of the mean's terms. Roots are weights, then targets."""

    def __init__(self, variable: Variable, read: FeatureReader, evaluate: Evaluate) -> None:
        mu, noise = variable.parameters.values()
        self._core, self._logged = variable.support_ndim, variable.kind == "LogNormal"
        self._noise, terms = read.product(noise, 2 * self._core), read.terms(mu, self._core)
        self._terms = [term for term in terms if term.feature]
        offsets = (t.weight.sum(0) if t.summed else t.weight for t in terms if not t.feature)
        pairs = [x for term in self._terms for x in (scalar_weight(term, self._core), term.code)]
        self.outputs = [
            sum(offsets, pt.constant(0.0)),
            scalar_weight(self._noise, 2 * self._core),
            _NO_CODE if self._noise.code is None else self._noise.code,
            *pairs,
        ]
        self._ndim = ndim = mu.ndim + 1
        lengths = [len(x) if np.ndim(x) == ndim else 1 for x in evaluate(pairs)]
        self._widths = list(map(max, lengths[::2], lengths[1::2]))

    def reduce(self, y: Array, values: Sequence[Array], batch: Shape, empty: Empty) -> Reduced:
        offset, factor, code, *pairs = values
        core, count = self._core, math.prod(batch)
        depth = y.shape[-1] if core else 1
        y = np.log(y) if self._logged else y
        roots, keys, start = empty((sum(self._widths) + depth, count)), [], 0
        for width, weight, codes in zip(self._widths, pairs[::2], pairs[1::2], strict=True):
            roots[start : start + width] = self._by_term(weight, batch)
            keys.append((width, self._by_term(codes, batch)))
            start += width
        target = np.broadcast_to(y - offset, batch + y.shape[y.ndim - core :])
        roots[start:] = target.reshape(count, depth).T
        scale = _flat(factor, batch, 2 * core) ** (0.5 if core else 1)
        if scale.size > 1 or scale[0] != 1:
            roots /= scale
        constant = -depth * (np.log(scale) + np.log(2 * np.pi) / 2)
        if self._logged:
            constant = constant - _flat(y, batch)
        keys.insert(0, (1, _flat(code, batch, 2 * core)[None]))
        return KeyedStats(_keys(keys, count), np.broadcast_to(1.0, (count, 1)), roots.T), constant

    def pseudo_data(self, stats: KeyedStats) -> PseudoData:
        core, start, parts = self._core, 0, []
        for term, width in zip(self._terms, self._widths, strict=True):
            assert term.feature is not None
            codes = _unrepeated(stats.keys[:, 1 + start : 1 + start + width])
            weights = stats.roots[:, start : start + width].reshape(-1, width, *[1] * core)
            parts.append((pt.constant(weights) * term.feature.at(codes)).sum(1))
            start += width
        target = stats.roots[:, start:] if core else stats.roots[:, start]
        mu = sum(parts, pt.constant(np.zeros((1, *target.shape[1:]))))
        feature = self._noise.feature
        noise = feature.at(_unrepeated(stats.keys[:, 0])) if feature else np.ones(1)
        counts = stats.sums[:, 0]
        node = _node((CountedMvNormalRV if core else CountedNormalRV)(), mu, noise, counts)
        depth = stats.roots.shape[1] - start
        return PseudoData(node, target, -counts.sum() * depth * np.log(2 * np.pi) / 2)

    def renumbered(self, stats: KeyedStats, old: Self, recode: Recode, core: Array) -> KeyedStats:
        keys, roots, start = [], [], 0
        noises = old._noise.feature, self._noise.feature
        codes = stats.keys[:, :1]
        keys.append(recode(noises[0], noises[1], codes) if noises[0] and noises[1] else codes)
        for before, after, width, wider in zip(
            old._terms, self._terms, old._widths, self._widths, strict=True
        ):
            assert before.feature is not None
            assert after.feature is not None
            codes = stats.keys[:, 1 + start : 1 + start + width]
            spare = (0, 0), (0, wider - width)  # a sum over the labels gains terms of no weight
            keys.append(np.pad(recode(before.feature, after.feature, codes), spare))
            roots.append(np.pad(stats.roots[:, start : start + width], spare))
            start += width
        roots.append(stats.roots[:, start:][:, np.argsort(core)])
        return dataclasses.replace(stats, keys=np.hstack(keys), roots=np.hstack(roots))

    def _by_term(self, values: Array, batch: Shape) -> Array:
        """(terms or 1, cells or 1)."""
        if values.ndim < self._ndim:
            return _flat(values, batch, self._core)[None]
        values = values[..., 0] if self._core else values
        if values.size != len(values):
            padded = np.expand_dims(values, tuple(range(1, len(batch) + 2 - values.ndim)))
            values = np.broadcast_to(padded, (len(values), *batch))
        return values.reshape(len(values), -1)


class _Conjugate(Reducer):
    """A likelihood of the registry, whose other parameters are data."""

    def __init__(self, variable: Variable, read: FeatureReader, evaluate: Evaluate) -> None:
        self._likelihood = likelihood = LIKELIHOODS[variable.kind or ""]
        others = dict(variable.parameters)
        parameter = others.pop(likelihood.parameter)
        if not all(map(read.is_data, others.values())):
            raise Unsupported
        self._names, self._core = list(others), int(likelihood.role is Role.SIMPLEX)
        reading = read.product if likelihood.role is Role.POSITIVE else read.element
        term = reading(parameter, self._core)
        if term.feature is None:
            raise Unsupported
        self._feature = term.feature
        self._depth = np.shape(evaluate([parameter])[0])[-1] if self._core else 1
        self.outputs = [scalar_weight(term, 0), term.code, *others.values()]

    def renumbered(self, stats: KeyedStats, old: Self, recode: Recode, core: Array) -> KeyedStats:
        keys = np.array(stats.keys)
        keys[:, 0] = recode(old._feature, self._feature, keys[:, 0])
        if self._core:
            keys[:, 1] = core[keys[:, 1]]
        return dataclasses.replace(stats, keys=keys)

    def _others(self, values: Sequence[Array]) -> dict[str, Array]:
        pairs = zip(self._names, values[2:], strict=True)
        return {name: np.asarray(x, dtype=float) for name, x in pairs}


class _Probability(_Conjugate):
    """The key is the probability's code. Sums are successes and failures."""

    def reduce(self, y: Array, values: Sequence[Array], batch: Shape, empty: Empty) -> Reduced:
        term = self._likelihood.term(y, **self._others(values))
        stats = _keyed_sums([values[1]], [term.log, term.log_complement], batch)
        return stats, _flat(term.constant, batch)

    def pseudo_data(self, stats: KeyedStats) -> PseudoData:
        successes, trials = stats.sums[:, 0], stats.sums.sum(1)
        node = _node(basic.binomial, trials, self._feature.at(stats.keys[:, 0]))
        return PseudoData(node, successes, _constant("Binomial", successes, n=trials))


class _Simplex(_Conjugate):
    """Keys are the vector's code and a category, whose count is the sum."""

    def reduce(self, y: Array, values: Sequence[Array], batch: Shape, empty: Empty) -> Reduced:
        term, code = self._likelihood.term(y, **self._others(values)), values[1]
        if self._likelihood.by_category:
            return _keyed_sums([code[..., 0], y], [term.log], batch), _flat(term.constant, batch)
        cells = (*batch, self._depth)
        return _keyed_sums([code, np.arange(self._depth)], [y], cells), _flat(term.constant, cells)

    def pseudo_data(self, stats: KeyedStats) -> PseudoData:
        codes, which = np.unique(stats.keys[:, 0], return_inverse=True)
        counts = np.zeros((len(codes), self._depth))
        counts[which, stats.keys[:, 1]] = stats.sums[:, 0]
        node = _node(basic.multinomial, counts.sum(-1), self._feature.at(codes))
        return PseudoData(node, counts, _constant("Multinomial", counts, n=counts.sum(-1)))


class _Positive(_Conjugate):
    """Keys are the code and the bits of the exponent. Sums are a Gamma's shape and rate."""

    def reduce(self, y: Array, values: Sequence[Array], batch: Shape, empty: Empty) -> Reduced:
        (factor, code), others = values[:2], self._others(values)
        term = self._likelihood.term(y, **others)
        exponent = np.array(self._likelihood.exponent(**others), dtype=float)
        sums = [term.log / exponent, term.decay * factor**exponent]
        constant = term.constant + scipy.special.xlogy(term.log, factor) + 0 * np.sqrt(factor)
        return _keyed_sums([code, exponent.view(np.int64)], sums, batch), _flat(constant, batch)

    def pseudo_data(self, stats: KeyedStats) -> PseudoData:
        shape, decay = stats.sums[:, 0], np.maximum(stats.sums[:, 1], _LEAST_DECAY)
        exponent = _unrepeated(stats.keys[:, 1].copy().view(float))
        node = _node(basic.poisson, decay * self._feature.at(stats.keys[:, 0]) ** exponent)
        return PseudoData(node, shape, _constant("Poisson", shape) + shape @ np.log(decay))


_ROLES: dict[Role, type[_Conjugate]] = {
    Role.PROBABILITY: _Probability,
    Role.SIMPLEX: _Simplex,
    Role.POSITIVE: _Positive,
}


def _node(op: Any, *parameters: Any) -> Node:
    return op.make_node(pt.random.shared_rng(seed=0), None, *parameters)


def _constant(kind: str, y: Array, **others: Array) -> float:
    return float(np.sum(LIKELIHOODS[kind].term(y, **others).constant))


def _unrepeated(values: Array) -> Array:
    return values[:1] if np.all(values == values[:1]) else values


def _flat(values: Array | float, shape: Shape, core: int = 0) -> Array:
    """One value for each cell, or one for all."""
    values = np.asarray(values)
    if values.size > 1:
        values = values.reshape(*values.shape[: values.ndim - core], -1)[..., 0]
        values = values if values.shape == shape else np.broadcast_to(values, shape)
    return values.reshape(-1)


def _keys(blocks: Sequence[tuple[int, Array]], count: int) -> Array:
    """Blocks of columns, each with its width. Keys that all cells share take no memory."""
    keys = np.empty((sum(width for width, _ in blocks), max(x.shape[1] for _, x in blocks)), int)
    start = 0
    for width, codes in blocks:
        keys[start : (start := start + width)] = codes
    return np.broadcast_to(keys.T, (count, len(keys)))


def _keyed_sums(keys: Sequence[Array], sums: Sequence[Array | float], shape: Shape) -> KeyedStats:
    count = math.prod(shape)
    columns = np.empty((len(sums), count))
    for column, values in zip(columns, sums, strict=True):
        column[:] = _flat(values, shape)
    blocks = [(1, _flat(codes, shape)[None]) for codes in keys]
    return KeyedStats(_keys(blocks, count), columns.T, np.empty((count, 0)))
