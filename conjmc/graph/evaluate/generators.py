"""The distributions whose draws are known to follow their density, and how each is drawn.

PyMC writes a generator and a density apart, and they can differ: its CAR draws have the square of
the density's covariance. `tests/graph/test_generators.py` holds every entry here to PyMC's logp.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from pymc.distributions import censored, continuous, discrete, mixture, multivariate, timeseries
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.traversal import applys_between
from pytensor.scalar import Sigmoid
from pytensor.tensor.random import basic
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp

from conjmc.graph import compat
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.ops.hurdle import HurdleRV, is_truncated_at_one
from conjmc.graph.walk import Node
from conjmc.numerics.arrays import Array, Shape

type Generator = Callable[..., Array]  # of the random state, the parameters and the size

# PyMC's own generators of these run in NumPy.
IN_NUMPY = {
    basic.BernoulliRV,
    basic.BetaBinomialRV,
    basic.BetaRV,
    basic.BinomialRV,
    basic.CategoricalRV,
    basic.CauchyRV,
    basic.DirichletRV,
    basic.ExponentialRV,
    basic.GammaRV,
    basic.GeometricRV,
    basic.GumbelRV,
    basic.HalfNormalRV,
    basic.HyperGeometricRV,
    basic.InvGammaRV,
    basic.LaplaceRV,
    basic.LogisticRV,
    basic.LogNormalRV,
    basic.MultinomialRV,
    basic.MvNormalRV,
    basic.NegBinomialRV,
    basic.NormalRV,
    basic.ParetoRV,
    basic.PoissonRV,
    basic.StudentTRV,
    basic.TriangularRV,
    basic.UniformRV,
    basic.VonMisesRV,
    censored.CensoredRV,
    continuous.AsymmetricLaplaceRV,
    continuous.BetaClippedRV,
    continuous.ExGaussianRV,
    continuous.HalfCauchyRV,
    continuous.HalfStudentTRV,
    continuous.InterpolatedRV,
    continuous.KumaraswamyRV,
    continuous.MoyalRV,
    continuous.PolyaGammaRV,
    continuous.RiceRV,
    continuous.SkewNormalRV,
    continuous.SkewStudentTRV,
    continuous.TruncatedNormalRV,
    continuous.WaldRV,
    continuous.WeibullBetaRV,
    DiracDeltaRV,
    discrete.DiscreteUniformRV,
    discrete.DiscreteWeibullRV,
    compat.HurdleMixtureRV,
    mixture.MixtureRV,
    multivariate.DirichletMultinomialRV,
    multivariate.KroneckerNormalRV,
    multivariate.MatrixNormalRV,
    multivariate.MvStudentTRV,
    multivariate.StickBreakingWeightsRV,
    multivariate.WishartRV,
    multivariate.ZeroSumNormalRV,
    timeseries.RandomWalkRV,
}
# The generators of these have loops, so only PyMC runs them.
COMPILED = {
    compat.LKJCholeskyCovRV,
    multivariate.LKJCorrRV,
    timeseries.AutoRegressiveRV,
    timeseries.EulerMaruyamaRV,
    timeseries.GARCH11RV,
    TruncatedRV,
}


def _car(
    rng: np.random.Generator, mu: Array, w: Array, alpha: Array, tau: Array, ok: Array, size: Shape
) -> Array:
    """CAR draws, of precision tau (D - alpha W). One eigendecomposition serves them all."""
    if not (np.all(ok) and np.all(np.abs(alpha) < 1)):
        raise ValueError("W is not an adjacency matrix, or |alpha| >= 1")
    if w.size != w.shape[-1] ** 2:
        raise NotImplementedError("its adjacency matrix varies")
    w = w.reshape(w.shape[-2:])
    scale = w.sum(0) ** -0.5
    values, vectors = np.linalg.eigh(scale[:, None] * w * scale)
    precision = tau[..., None] * (1 - alpha[..., None] * values)
    noise = rng.standard_normal((*size, len(w))) / np.sqrt(precision)
    return np.asarray(mu + noise @ vectors.T * scale)


def _bernoulli(rng: np.random.Generator, p: Array, size: Shape) -> Array:
    """PyMC's goes through SciPy's binomial, which takes five times as long."""
    if not np.all((p >= 0) & (p <= 1)):
        raise ValueError("p < 0, p > 1 or p is NaN")
    return np.asarray(rng.random(size) < np.broadcast_to(p, size))


def _categorical(rng: np.random.Generator, p: Array, size: Shape) -> Array:
    """PyMC accepts shares that sum to nearly 1, and would draw what is left as a further class."""
    *edges, total = np.moveaxis(np.cumsum(p, -1, dtype=float), -1, 0)
    points = rng.random(size) * np.broadcast_to(total, size)
    if p.size == p.shape[-1]:
        return np.asarray(np.searchsorted(np.ravel(edges), points, side="right"))
    classes = np.zeros(size, np.int64)
    for edge in edges:  # PyTensor would loop over the draws instead
        classes += points >= edge
    return classes


def _multinomial(rng: np.random.Generator, n: Array, p: Array, size: Shape) -> Array:
    return np.asarray(basic.multinomial.rng_fn(rng, n, p / p.sum(-1, keepdims=True), size))


def _located(standard: Array, loc: Array, scale: Array) -> Array:
    """For the same draws as PyMC's, without the second that it takes to import `scipy.stats`."""
    if np.any(~(scale >= 0)):
        raise ValueError("scale < 0")
    return np.asarray(loc + scale * standard)


def _half_normal(rng: np.random.Generator, loc: Array, sigma: Array, size: Shape) -> Array:
    return _located(np.abs(rng.standard_normal(size)), loc, sigma)


def _cauchy(rng: np.random.Generator, loc: Array, scale: Array, size: Shape) -> Array:
    return _located(np.tan(np.pi * (rng.random(size) - 0.5)), loc, scale)


def _student_t(rng: np.random.Generator, nu: Array, loc: Array, scale: Array, size: Shape) -> Array:
    if np.any(~(nu > 0)):
        raise ValueError("nu <= 0")
    return _located(rng.standard_t(nu, size), loc, scale)


def _time_left(rng: np.random.Generator, rate: Array, size: Shape) -> Array:
    """What is left of a unit of time after a Poisson process's first event, given there is one."""
    return np.asarray(np.maximum(1 + np.log1p(rng.random(size) * np.expm1(-rate)) / rate, 0))


def _positive_poisson(rng: np.random.Generator, mu: Array, size: Shape) -> Array:
    return np.asarray(1 + rng.poisson(mu * _time_left(rng, mu, size)))


def _positive_negative_binomial(rng: np.random.Generator, n: Array, p: Array, size: Shape) -> Array:
    """A negative binomial is a Poisson process of rate -n log p, with logarithmic jumps."""
    rest = rng.gamma(n * _time_left(rng, -n * np.log(p), size), (1 - p) / p)
    return np.asarray(rng.logseries(1 - p, size) + rng.poisson(rest))


def _hurdle(positive: Generator, rng: np.random.Generator, psi: Array, *rest: Any) -> Array:
    """Hurdle draws. `rest` holds the positive part's parameters, and the size."""
    return np.where(rng.random(rest[-1]) < psi, positive(rng, *rest), 0)


# conjmc draws these itself; and those of `POSITIVE` when truncated at 1, as in a hurdle.
OWN: dict[type, Generator] = {
    basic.BernoulliRV: _bernoulli,
    basic.CategoricalRV: _categorical,
    basic.CauchyRV: _cauchy,
    basic.HalfNormalRV: _half_normal,
    basic.MultinomialRV: _multinomial,
    basic.StudentTRV: _student_t,
    multivariate.CARRV: _car,
}
POSITIVE: dict[type, Generator] = {
    basic.NegBinomialRV: _positive_negative_binomial,
    basic.PoissonRV: _positive_poisson,
}


def generator_of(node: Node) -> Generator | None:
    """The function that draws the node, unless a graph does. A truncation's takes no bounds."""
    op = node.op
    if type(op) is TruncatedRV:
        return POSITIVE.get(type(op.base_rv_op)) if is_truncated_at_one(node) else None
    if isinstance(op, HurdleRV):
        return functools.partial(_hurdle, POSITIVE.get(type(op.positive), op.positive.rng_fn))
    return OWN.get(type(op), op.rng_fn) if isinstance(op, RandomVariable) else None


def is_drawn_in_numpy(node: Node) -> bool:
    """Whether conjmc's draws of the node follow its density, given those of its inputs."""
    if type(node.op) is TruncatedRV or isinstance(node.op, HurdleRV):
        return generator_of(node) is not None
    return type(node.op) in IN_NUMPY or type(node.op) in OWN or _is_logit_normal(node.op)


def _is_logit_normal(op: Any) -> bool:
    """Whether it is a LogitNormal, which PyMC writes as a `CustomDist` with a derived density."""
    if not (isinstance(op, CustomSymbolicDistRV) and op.inline_logprob):
        return False
    nodes = applys_between(op.inner_inputs, op.inner_outputs)
    random, last = [x for x in nodes if isinstance(x.op, RNGConsumerOp)], op.inner_outputs[0].owner
    return (
        [type(node.op) for node in random] == [basic.NormalRV]
        and type(core_op(last.op)) is Sigmoid
        and last.inputs[0].owner is random[0]
    )
