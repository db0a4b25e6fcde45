"""Tells a default transform from one that may restrict the support, and so the posterior."""

from typing import Any

import numpy as np
from pymc.distributions import transforms
from pymc.distributions.multivariate import WishartRV
from pytensor.graph.basic import Variable as SymbolicVariable
from pytensor.graph.basic import equal_computations
from pytensor.tensor.random.op import RNGConsumerOp

from conjmc.graph.compat import default_transform
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.model import Variable
from conjmc.graph.walk import Symbol, nodes_between

# The transforms of `pymc.dims`: the ordinary one that each stands for, and its settings.
_IN_DIMS = {
    "CircularTransform": ("circular",),
    "IntervalTransform": ("interval", "lower", "upper"),
    "LogOddsTransform": ("logodds",),
    "LogTransform": ("log",),
    "SimplexTransform": ("simplex", "core_dim"),
    "ZeroSumTransform": ("zerosum", "dims"),
}


def keeps_support(transform: Any, symbol: Symbol) -> bool:
    """Whether `transform` is none at all, or the one that PyMC gives the distribution."""
    if transform is None:
        return True
    if type(transform) is transforms.CholeskyCovTransform and type(symbol.owner.op) is WishartRV:
        return True  # without building the default, which is slow
    default = default_transform(symbol.owner.op, symbol)
    if type(transform).__module__ == "pymc.dims.distributions.transforms":
        return _matches_in_dims(transform, default, symbol)
    if type(transform) is not type(default):
        return False
    if transform.name == "interval":
        bounds, defaults = (t.args_fn(*symbol.owner.inputs) for t in (transform, default))
        return all(map(_same, bounds, defaults))
    if transform.name == "cholesky-cov":  # its one setting is the size of the matrix
        return True
    given, usual = vars(transform), vars(default)
    return given.keys() == usual.keys() and all(_same(given[key], usual[key]) for key in given)


def is_bounded(symbol: Symbol) -> bool:
    """Whether a continuous variable may have a bound other than that it is positive."""
    default = default_transform(symbol.owner.op, symbol)
    return default is not None and default.name != "log"


def is_increasing(variable: Variable) -> bool:
    """Whether all that its transform takes from its support is that its elements increase."""
    if variable.transform is None or variable.support_ndim:
        return False
    *before, last = getattr(variable.transform, "transform_list", [variable.transform])
    if type(last) is not transforms.Ordered or not last.ascending:
        return False
    default = default_transform(variable.symbol.owner.op, variable.symbol)
    if last.positive:
        return not before and is_positive(variable.symbol)
    is_default = [type(x) for x in before] == [type(default)] and default.name in ("log", "logodds")
    return not before or is_default


def _same(setting: Any, default: Any) -> bool:
    if isinstance(setting, SymbolicVariable) and isinstance(default, SymbolicVariable):
        return setting is default or bool(equal_computations([setting], [default]))
    return bool(setting == default)


def _matches_in_dims(transform: Any, default: Any, symbol: Symbol) -> bool:
    known = _IN_DIMS.get(type(transform).__name__)
    if default is None or known != (default.name, *sorted(vars(transform))):
        return False
    if transform.name != "interval":
        return True
    defaults = default.args_fn(*symbol.owner.inputs)
    if any(bound is None for bound in defaults):
        return False
    try:
        lower, upper = evaluator({})(defaults)
    except NotImplementedError:
        return False
    return bool(np.all(transform.lower.data <= lower) and np.all(transform.upper.data >= upper))


def is_positive(symbol: Symbol) -> bool:
    """Whether the default transform shows that a variable is above zero, given any parents."""
    default = default_transform(symbol.owner.op, symbol)
    name = getattr(default, "name", None)
    if name != "interval":
        return name in ("log", "logodds")
    lower, _ = default.args_fn(*symbol.owner.inputs)
    if lower is None or any(isinstance(x.op, RNGConsumerOp) for x in nodes_between(set(), [lower])):
        return False
    return bool(np.all(evaluator({})([lower])[0] >= 0))
