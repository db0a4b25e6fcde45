"""Choices that several kinds of model share: layouts, spellings, priors and near misses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.random_models import expressions as ex
from tests.random_models import supports


@dataclass(frozen=True)
class Layout:
    """`spread` takes a variable of `shape` to one that broadcasts against `data`."""

    shape: tuple
    data: tuple
    spread: Callable

    def by_row(self, column):
        return column[:, None] if len(self.data) > 1 else column


def layout(d, rows, scalar=False):
    groups = int(d.rng.integers(1, 5))

    def index(count):
        return d.column(d.rng.integers(d.pick(0, 0, -count) * (not d.streams), count, rows))

    def either(x):
        return ex.where(d.column(d.rng.random(rows) < 0.5), x[0], x[1])

    if scalar or d.chance(0.3):
        return Layout((), (rows,), lambda x: x)
    return d.choose(
        indexed=lambda: Layout((groups,), (rows,), lambda x: x[index(groups)]),
        columns=lambda: Layout((groups,), (rows, groups), lambda x: x),
        reversed=lambda: Layout((groups,), (rows, groups), lambda x: x[::-1]),
        sliced=lambda: Layout((3,), (rows, 2), lambda x: x[d.pick(np.s_[1:], np.s_[::2])]),
        table=lambda: Layout((2, 2), (rows,), lambda x: x[index(2), index(2)]),
        table_rows=lambda: Layout((3, 2), (rows, 2), lambda x: x[index(3)]),
        transposed=lambda: Layout((2, 3), (rows, 2), lambda x: x.T[index(3)]),
        ravelled=lambda: Layout((2, 2), (rows,), lambda x: x.reshape((4,))[index(4)]),
        switched=lambda: Layout((2,), (rows,), either),
    )


def power(d, x, exponent, factor):
    """`factor * x**exponent`, as different people write it."""
    options = [
        lambda: factor * x**exponent,
        lambda: factor / x**-exponent,
        lambda: ex.exp(ex.log(factor) + exponent * ex.log(x)),
        lambda: (x * ex.lift(factor) ** (1 / exponent)) ** exponent,
    ]
    usual = {
        1: [lambda: x * factor, lambda: factor / ex.reciprocal(x), lambda: ex.absolute(x) * factor],
        -1: [lambda: factor / x, lambda: ex.reciprocal(x / factor)],
        2: [lambda: factor * ex.square(x), lambda: factor * x * x],
        0.5: [lambda: factor * ex.sqrt(x), lambda: factor * x / ex.sqrt(x)],
        -0.5: [lambda: factor / ex.sqrt(x), lambda: factor * ex.sqrt(1 / x)],
    }
    return d.maybe_named(d.pick(*options, *usual.get(exponent, []) * 2)())


def spread(d, x, exponent, factor):
    """The keyword for a Normal whose sd is `factor * x**exponent`."""
    if d.chance(0.5):
        return {"sigma": power(d, x, exponent, factor)}
    return {"tau": power(d, x, -2 * exponent, ex.lift(factor) ** -2.0)}


def gamma_like(d, size, shape=(), least=0.5):
    """A variable of about `size`, and the sign of the power of it that has a Gamma prior."""
    alpha = least + d.magnitude(-1, d.pick(1, 1, 4), d.pick(None, shape or None))
    kind = d.pick("rate", "rate", "moments", "inverse", "inverse", "other")
    if kind == "inverse":
        x = d.variable("InverseGamma", shape, alpha=alpha + 3, beta=d.constant((alpha + 2) * size))
    elif kind == "moments":
        x = d.variable("Gamma", shape, mu=size, sigma=size / np.sqrt(alpha))
    elif kind == "rate" or least > 1:
        x = d.variable("Gamma", shape, alpha=d.constant(alpha), beta=alpha / size)
    elif d.chance(0.3):
        return d.variable("ChiSquared", shape, nu=2 * alpha) * (size / 2 / alpha), 1
    else:
        x = d.variable("Exponential", shape, **d.pick({"lam": 1 / size}, {"scale": size}))
    d.maybe_surprise(lambda value: value * d.magnitude(-1.5, 1.5))
    return x, -1 if kind == "inverse" else 1


def positive(d, size, shape=(), heavy=False):
    """A variable of about `size` whose prior is not conjugate as a standard deviation."""
    tails = {"half_cauchy": lambda: d.variable("HalfCauchy", shape, beta=size)} if heavy else {}
    return d.choose(
        half_normal=lambda: d.variable("HalfNormal", shape, sigma=d.constant(size)),
        log_normal=lambda: d.variable("LogNormal", shape, mu=np.log(size), sigma=0.6),
        exponential=lambda: d.variable("Exponential", shape, lam=1 / size),
        uniform=lambda: d.variable("Uniform", shape, lower=d.pick(0, size / 5), upper=3 * size),
        weibull=lambda: d.variable("Weibull", shape, alpha=1.7, beta=size),
        truncated=lambda: d.variable("TruncatedNormal", shape, mu=size, sigma=size, lower=size / 9),
        log_scale=lambda: ex.exp(d.variable("Normal", shape, mu=np.log(size), sigma=0.7)),
        **tails,
    )


def restricted(d, family, lower, upper, **parameters):
    """A scalar whose transform cuts its support."""
    d.tags.append("interval_transform")
    options = {"default_transform": pm.distributions.transforms.Interval(lower, upper)}
    x = d.variable(
        family, support=supports.between((), lower, upper), options=options, **parameters
    )
    d.free[-1].value = d.free[-1].second_start = d.rng.uniform(lower, upper, (1, 1))
    d.has_evidence = False
    return x


def nearly(d, x):
    """Almost the positive expression `x`: a change that ends its conjugacy, at times only just."""
    size = float(np.median(d.at_truth(x)))
    return d.choose(
        clip=lambda: ex.clip(x, size * d.pick(0.01, 0.7), size * d.pick(1.3, 100)),
        floor=lambda: ex.maximum(x, size * d.pick(0.01, 0.8)),
        offset=lambda: x + size * d.magnitude(-9, 0),
        wrong_power=lambda: size * (x / size) ** d.pick(1.001, 0.5, 2.0, 1 + 1e-7),
        saturating=lambda: size * ex.log1p(x / size),
    )


def times(d, design, coefficients):
    return d.choose(
        matmul=lambda: ex.matmul(design, coefficients),
        dot=lambda: ex.matmul(design, coefficients, pm.math.dot),
        summed=lambda: (design * coefficients).sum(1),
        einsum=lambda: ex.matmul(design, coefficients, lambda a, b: pt.einsum("ij,j->i", a, b)),
        from_left=lambda: ex.matmul(design, coefficients, lambda a, b: b @ a.T),
    )


def covariance(d, sizes):
    root = d.rng.standard_normal((len(sizes), len(sizes) + 2))
    return root @ root.T / (len(sizes) + 2) * np.outer(sizes, sizes)


def inverse(matrix):
    sizes = np.outer(*[np.diag(matrix) ** -0.5] * 2)
    own = np.linalg.inv(matrix * sizes) * sizes
    return (own + own.T) / 2


def matrix_spread(d, matrix, x=None, exponent=0.0):
    """The keyword for an MvNormal whose covariance is `matrix * x**(2 * exponent)`."""
    key, own, times_exponent = d.pick(
        ("cov", matrix, 2), ("tau", inverse(matrix), -2), ("chol", np.linalg.cholesky(matrix), 1)
    )
    own = d.constant(own)
    return {key: own if x is None else power(d, x, times_exponent * exponent, 1.0) * own}
