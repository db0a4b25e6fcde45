"""Stein's identities, which hold a sampler's draws to the gradient of PyMC's own log density."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from tests.oracles import UNCOMPILED, flat_draws

MAX_ERROR = 6.5  # the largest of 100,000 right ones, with 200 batches, is about 4.7
_BATCH = 4  # successive draws that count as one, for their autocorrelation


def stein_error(model, tree):
    """The largest error of an identity, in Monte Carlo standard errors.

    In unconstrained space E[g] = 0 and E[(x - c) g'] = -I, where g is the gradient of logp. The
    trace over each variable is taken too, which shows a small error that its elements share.
    """
    draws = {}
    for rv in model.free_RVs:
        x = pt.constant(flat_draws(tree, rv.name).astype(rv.dtype))
        transform = model.rvs_to_transforms[rv]
        draws[model.rvs_to_values[rv]] = transform.forward(x, *rv.owner.inputs) if transform else x
    real = model.continuous_value_vars
    with pytensor.config.change_flags(cxx=""):
        gradients = vectorize_graph(pytensor.grad(model.logp(), real), draws)
        pairs = [pt.stack([draws[x], g]) for x, g in zip(real, gradients, strict=True)]
        pairs = pytensor.function([], pairs, mode=UNCOMPILED)()
    x, g = np.concatenate([pair.reshape(*pair.shape[:2], -1) for pair in pairs], axis=-1)
    x, g = (a.reshape(-1, _BATCH, a.shape[-1]) for a in (x - x.mean(0), g))
    products = x.mT @ g / _BATCH + np.eye(x.shape[-1])
    starts = np.cumsum([0] + [pair[0, 0].size for pair in pairs[:-1]])
    traces = np.add.reduceat(np.diagonal(products, axis1=1, axis2=2), starts, axis=1)
    means = np.hstack([g.mean(1), products.reshape(len(x), -1), traces])
    return np.max(np.abs(means.mean(0)) / means.std(0)) * np.sqrt(len(means))
