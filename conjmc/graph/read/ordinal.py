"""Recognises the probabilities that PyMC builds for `OrderedLogistic` and `OrderedProbit`."""

from dataclasses import dataclass

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, equal_computations
from pytensor.graph.traversal import applys_between
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle

from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.evaluate.rearrange import IDENTITIES, SELECTIONS
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Symbol


@dataclass(frozen=True)
class Ordinal:
    """`p` has the differences of a CDF at `(cutpoints - eta) / sigma`."""

    p: Symbol
    is_probit: bool
    eta: Symbol
    cutpoints: Symbol
    sigma: Symbol


def find_ordinal(graph: ModelGraph, variable: Variable) -> Ordinal | None:
    """If its `p` is exactly what PyMC builds for one, or is taken from the elements of that."""
    if variable.kind not in ("Categorical", "Multinomial"):
        return None
    p = variable.parameters["p"]
    while p.owner and isinstance(core_op(p.owner.op), (ps.Identity, *IDENTITIES, *SELECTIONS)):
        p = p.owner.inputs[0]
    kind = p.owner and type(core_op(p.owner.op))
    if kind is ps.Exp and (found := _of_probit(graph, p)):
        return Ordinal(p, True, *map(pt.as_tensor, found))
    if kind is ps.Sub and (pair := _of_logistic(p)):
        return Ordinal(p, False, *pair, pt.as_tensor(1.0))
    return None


def plain_probits(graph: ModelGraph) -> dict[Symbol, Symbol]:
    """Aliases in terms of the normal CDF. PyMC's branches for each tail defeat every rule."""
    aliases = {}
    for variable in graph.variables.values():
        if (x := find_ordinal(graph, variable)) and x.is_probit:
            below = pm.math.invprobit((x.cutpoints - x.eta[..., None]) / pt.shape_padright(x.sigma))
            zeros = pt.zeros_like(below[..., :1])
            ends = pt.concatenate([zeros, below, zeros + 1], axis=-1)
            aliases[x.p] = ends[..., 1:] - ends[..., :-1]
    return aliases


def _of_logistic(p: Symbol) -> tuple[Symbol, Symbol] | None:
    try:
        below = p.owner.inputs[0].owner.inputs[0].owner.inputs[-2]
        cutpoints, eta = below.owner.inputs[0].owner.inputs
    except (AttributeError, IndexError, ValueError):
        return None
    for a, b, _ in _spellings(eta, cutpoints, pt.tensor(shape=())):
        if b.ndim and equal_computations([p], [pm.OrderedLogistic.compute_p(a, b)]):
            return a, b
    return None


def _of_probit(graph: ModelGraph, p: Symbol) -> tuple[Symbol, Symbol, Symbol] | None:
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
