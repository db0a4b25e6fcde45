"""PyMC's hurdles as plain distributions, with `psi` and then the parameters of the positive part.

PyMC holds a hurdle as a mixture of two other distributions. As one op with parameters it can be
indexed, resized and checked like any other. Its density is still the one that PyMC builds.
"""

import functools
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Constant, equal_computations
from pytensor.graph.traversal import applys_between
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random import basic
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp

from conjmc.graph.compat import HurdleMixtureRV, logprob
from conjmc.graph.walk import Node, Symbol


class HurdleRV(RandomVariable):  # type: ignore[misc]
    """0 with probability 1 - psi, and otherwise `positive`, given that it is not 0."""

    positive: ClassVar[Any]
    mixture: ClassVar[Any]  # makes the same distribution as PyMC writes it, from the parameters


class HurdleLogNormalRV(HurdleRV):
    name, signature, dtype = "hurdle_lognormal", "(),(),()->()", "float64"
    positive = basic.lognormal
    mixture = pm.HurdleLogNormal.dist


class HurdleGammaRV(HurdleRV):
    name, signature, dtype = "hurdle_gamma", "(),(),()->()", "float64"
    positive = basic.GammaRV()

    def mixture(self, psi: Symbol, alpha: Symbol, scale: Symbol, size: Symbol) -> Symbol:
        return pm.HurdleGamma.dist(psi, alpha, pt.reciprocal(scale), size=size)


class HurdlePoissonRV(HurdleRV):
    name, signature, dtype = "hurdle_poisson", "(),()->()", "int64"
    positive = basic.poisson
    mixture = pm.HurdlePoisson.dist


class HurdleNegBinomialRV(HurdleRV):
    name, signature, dtype = "hurdle_negative_binomial", "(),(),()->()", "int64"
    positive = basic.nbinom

    def mixture(self, psi: Symbol, n: Symbol, p: Symbol, size: Symbol) -> Symbol:
        return pm.HurdleNegativeBinomial.dist(psi, n=n, p=p, size=size)


_BY_POSITIVE = {type(cls.positive): cls for cls in HurdleRV.__subclasses__()}


def as_plain(node: Node) -> Node:
    """The node of one of these ops if `node` is PyMC's hurdle, and otherwise `node` itself."""
    if type(node.op) is not HurdleMixtureRV or len(node.inputs) != 4:
        return node
    rng, weights, _, nonzero = node.inputs
    op, inputs = nonzero.owner.op, nonzero.owner.inputs
    counts = is_truncated_at_one(nonzero.owner)
    if counts:
        op, inputs = op.base_rv_op, inputs[:-2]
    cls, psi = _BY_POSITIVE.get(type(op)), _psi(weights)
    if cls is None or psi is None or counts != (cls.dtype == "int64"):
        return node
    _, size, *parameters = inputs
    # A size that was not given is that of the components, which the parameters have too.
    if any(isinstance(step.op, RNGConsumerOp) for step in applys_between([], [size])):
        size = None
    return cls().make_node(rng, size, psi, *parameters)


def is_truncated_at_one(node: Node) -> bool:
    """Whether it is a distribution given that its value is 1 or more."""
    return type(node.op) is TruncatedRV and all(
        isinstance(symbol, Constant) and np.all(symbol.data == bound)
        for symbol, bound in zip(node.inputs[-2:], (1, np.inf), strict=True)
    )


def _weights(psi: Symbol) -> Symbol:
    return pt.stack([1 - psi, psi], axis=-1)


def _psi(weights: Symbol) -> Symbol:
    """None unless the weights are 1 - psi and psi."""
    if weights.owner is None:
        return None
    psi = weights.owner.inputs[-1]
    if weights.ndim > 1 and psi.owner and isinstance(psi.owner.op, DimShuffle):
        psi = psi.owner.inputs[0]
    return psi if equal_computations([weights], [_weights(psi)]) else None


def _log_density(op: HurdleRV, values: tuple[Symbol], *inputs: Symbol, **kwargs: Any) -> Symbol:
    [value], (_, size, psi, *parameters) = values, inputs
    # PyMC fills the mixture's size with the terms, so that must be as large as the value.
    if rv_size_is_none(size):
        size = pt.broadcast_arrays(value, psi, *parameters)[0].shape
    # Its constructor refuses a `psi` that is longer than an axis of 1 in the other parameters.
    node = op.mixture(0.5, *parameters, size=size).owner
    return logprob(node.op, values, node.inputs[0], _weights(psi), *node.inputs[2:])


for _cls in _BY_POSITIVE.values():  # a function for each, as densities are cached by theirs
    logprob.register(_cls, functools.partial(_log_density))
