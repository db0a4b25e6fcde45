"""The priors of the field's variables that are not Gaussian, on their unconstrained scale."""

import math

import numpy as np

from conjmc.forms.affine import Affine
from conjmc.forms.algebra import Value
from conjmc.forms.expression import Expression, call, sigmoid
from conjmc.forms.monomial import Monomial
from conjmc.forms.nonlinear import Nonlinear, formula_of
from conjmc.forms.scaled import Scaled
from conjmc.graph.model import Variable
from conjmc.graph.read.likelihoods import (
    Read,
    as_normal,
    log_density,
    log_truncated_normal,
)

type Transform = str | tuple[float, float] | None  # its name, or the ends of an interval


def constrained(free: Expression, transform: Transform) -> tuple[Expression, Expression]:
    """A variable's value, and the log Jacobian, from its unconstrained coordinate."""
    if isinstance(transform, tuple) or transform == "logodds":
        lower, upper = transform if isinstance(transform, tuple) else (0.0, 1.0)
        if math.isinf(upper):
            return call("exp", free) + lower, free
        share = sigmoid(free) * (upper - lower)
        return share + lower, call("log", share * sigmoid(-free))
    return (call("exp", free), free) if transform else (free, free * 0.0)


def log_prior(read: Read, variable: Variable, free: Affine, transform: Transform) -> Expression:
    """The density of the unconstrained coordinates `free`."""
    node, (value, log_jacobian) = variable.node, constrained(formula_of(free), transform)
    if variable.kind == "LogNormal":  # which so narrows with an unknown scale as a Normal does
        return log_density(read, as_normal(node), free)
    if transform == "log":
        read = _in_logs(read)
    if not isinstance(transform, tuple):
        return (
            log_density(read, node, Nonlinear(value, free.shape) if transform else free)
            + log_jacobian
        )
    lower, upper = transform
    if variable.kind == "Uniform":
        return log_jacobian - math.log(upper - lower)
    return log_truncated_normal(read, node, Nonlinear(value, free.shape), *transform) + log_jacobian


def _in_logs(read: Read) -> Read:
    """An unknown scale or rate becomes exp(its log), which joins the coordinate's predictor."""

    def converted(value: Value) -> Value:
        if not isinstance(value, Scaled) or value.base.names or not np.all(value.key):
            return value
        if not np.all((factor := value.constant()) > 0):
            return value
        ones, keys = (
            Monomial.constant(np.ones(value.shape)),
            value.columns.tape.apply(np.log, value.key),
        )
        log = formula_of(Scaled(value.names, ones, keys, value.columns))
        return Nonlinear(call("exp", log + np.log(factor)), value.shape)

    return lambda symbols: list(map(converted, read(symbols)))
