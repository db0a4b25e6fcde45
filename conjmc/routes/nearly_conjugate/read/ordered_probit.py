"""Writes the probabilities of an `OrderedProbit` as differences of the normal CDF.

PyMC writes them with branches for each tail, which no rule could simplify.
"""

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, equal_computations
from pytensor.graph.traversal import applys_between
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle

from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.evaluate.rearrange import IDENTITIES
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Symbol


def plain_probits(graph: ModelGraph) -> dict[Symbol, Symbol]:
    """Aliases for the `p` of each Categorical that is exactly what PyMC builds for one."""
    aliases = {}
    for variable in graph.variables.values():
        if variable.kind in ("Categorical", "Multinomial"):
            p = _unpadded(variable.parameters["p"])[-1]
            while p.owner and isinstance(core_op(p.owner.op), (ps.Identity, *IDENTITIES)):
                p = p.owner.inputs[0]
            if p.owner and type(core_op(p.owner.op)) is ps.Exp and (found := _parameters(graph, p)):
                eta, cutpoints, sigma = found
                below = pm.math.invprobit((cutpoints - eta[..., None]) / pt.shape_padright(sigma))
                zeros = pt.zeros_like(below[..., :1])
                ends = pt.concatenate([zeros, below, zeros + 1], axis=-1)
                aliases[p] = ends[..., 1:] - ends[..., :-1]
    return aliases


def _parameters(graph: ModelGraph, p: Symbol) -> tuple[Symbol, Symbol, Symbol] | None:
    joined = p.owner.inputs[0].owner
    if joined is None or type(joined.op) is not Join:
        return None
    # The last category's term is a function of (probits[..., -1] - 0) / sigma.
    steps = list(applys_between(graph.symbols, joined.inputs[-1:]))
    for step in (x for x in reversed(steps) if type(core_op(x.op)) is ps.TrueDiv):
        try:
            eta, cutpoints = step.inputs[0].owner.inputs[0].owner.inputs[0].owner.inputs
        except (AttributeError, ValueError):
            continue
        for found in _spellings(eta, cutpoints, step.inputs[1]):
            if found[1].ndim and equal_computations([p], [pm.OrderedProbit.compute_p(*found)]):
                return found
    return None


def _spellings(eta: Symbol, cutpoints: Symbol, sigma: Symbol) -> list[tuple[Symbol, ...]]:
    """The arguments that these may have been, before axes were added to them."""
    etas = [x for x in _unpadded(eta) if x.ndim < eta.ndim]
    sigmas = _unpadded(sigma)[::-1]
    if isinstance(sigmas[0], Constant) and not sigmas[0].ndim:  # a Python number has no dtype
        sigmas = [int(sigmas[0].data), float(sigmas[0].data), *sigmas]
    return [(a, b, c) for a in etas for b in _unpadded(cutpoints) for c in sigmas]


def _unpadded(symbol: Symbol) -> list[Symbol]:
    found = [symbol]
    while (
        found[-1].owner and isinstance(op := found[-1].owner.op, DimShuffle) and op.is_expand_dims
    ):
        found.append(found[-1].owner.inputs[0])
    return found
