"""The values that a discrete variable can take, where they are finitely many."""

import numpy as np
from pymc.distributions import discrete
from pymc.pytensorf import resolve_shapes
from pytensor.tensor.random import basic

from conjmc.graph.model import ModelGraph, Variable


def finite_support(graph: ModelGraph, variable: Variable) -> range | None:
    """A range that holds every element's support, or None if there is none that is fixed."""
    op, evaluate = variable.op, graph.evaluator()
    if type(op) is basic.BernoulliRV:
        return range(2)
    try:
        if type(op) is basic.CategoricalRV:
            [p] = op.dist_params(variable.node)
            return range(p.type.shape[-1] or int(evaluate(resolve_shapes([p.shape[-1]]))[0]))
        if type(op) is discrete.DiscreteUniformRV:
            lower, upper = evaluate(op.dist_params(variable.node))
            return range(int(np.min(lower)), int(np.max(upper)) + 1)
        if type(op) in (basic.BinomialRV, basic.BetaBinomialRV, basic.HyperGeometricRV):
            return range(int(np.max(evaluate(op.dist_params(variable.node)[:1])[0])) + 1)
    except NotImplementedError:  # a bound is itself a free variable
        pass
    return None
