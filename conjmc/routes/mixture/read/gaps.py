"""Reads an MvNormal whose rows have gaps, written as `switch(both_seen, cov, diagonal)`."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pytensor.tensor.elemwise import Elemwise

from conjmc import limits
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.families.base import Accepts
from conjmc.forms.affine import take_rows
from conjmc.forms.base import Unsupported
from conjmc.forms.monomial import Entry, Monomial
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable, with_parameters
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, flatten
from conjmc.routes.mixture.read.features import Recorder


@dataclass(frozen=True)
class Masked:
    """`whole` has the covariance of complete rows. A gap is on its own, with a known variance."""

    whole: Variable
    seen: Array
    variances: Array


@dataclass(frozen=True)
class Margins:
    """Precisions of the `seen` cells of the Wishart matrices that start at the slots `parents`.

    Each has a whole matrix of slots from one of the `starts`. No term reads those of its gaps.
    """

    starts: Array
    parents: Array
    seen: Array


def read_mask(graph: ModelGraph, variable: Variable) -> Masked | None:
    if variable.kind != "MvNormal" or not _is(cov := variable.parameters["cov"], ps.Switch):
        return None
    mask, whole, fill = cov.owner.inputs
    if free_ancestors(graph, [mask, fill]):
        return None
    mask, fill, y = graph.evaluator()([mask, fill, variable.value])
    if mask.shape != (*y.shape, y.shape[-1]) or fill.shape[-2:] != mask.shape[-2:]:
        return None
    seen, variances = np.diagonal(mask, 0, -2, -1) != 0, np.diagonal(fill, 0, -2, -1)
    is_diagonal = np.all(fill == variances[..., None] * np.eye(y.shape[-1]))
    if not is_diagonal or np.any((mask != 0) != seen[..., None] & seen[..., None, :]):
        return None
    mean = variable.parameters["mu"]
    while _is(mean, ps.Second):  # PyMC broadcasts it against the covariance
        mean = mean.owner.inputs[1]
    assert variable.node is not None
    node = with_parameters(variable.node, [mean, whole])
    complete = dataclasses.replace(variable, node=node, symbol=node.default_output())
    return Masked(complete, seen, variances)


def absorb(masked: Masked, parsed: ParsedVariable, y: Array, recorder: Recorder) -> Margins | None:
    """Record the density of the seen cells, if `parsed` has a plain Wishart precision."""
    cov, width = parsed.parameters["cov"], y.shape[-1]
    if not (isinstance(cov, Monomial) and cov.part is Entry.INVERSE):
        return None
    mean, noise = parsed.mean(), parsed.noise(y.shape, recorder)
    seen, target = masked.seen.reshape(-1, width), (y - mean.offset).reshape(-1, width)
    in_gaps = take_rows(mean.matrix, flatten(mean.pick, y.shape)[~seen.ravel()])
    if in_gaps.count_nonzero() or noise.key.any() or np.any(noise.weight != 1):
        return None
    variances = flatten(masked.variances, y.shape).reshape(-1, width)
    apart = np.where(seen, 0, target**2 / variances + np.log(variances)).sum(1)
    recorder.add_constant(-(apart + width * np.log(2 * np.pi)) / 2, apart.shape)

    first, is_partial = noise.slot[:, 0].copy(), ~seen.all(1)
    kinds, which = np.unique(
        np.column_stack([first, seen])[is_partial], axis=0, return_inverse=True
    )
    start = len(recorder.accepts)
    if start + len(kinds) * width**2 > limits.MAX_MIXTURE_MARGINS:
        raise Unsupported(
            f"{len(kinds):,} patterns of gaps, and their precisions in all the components may have "
            f"{limits.MAX_MIXTURE_MARGINS:,} entries"
        )
    recorder.declare(f"margins from {start}", Accepts.MATRIX, (len(kinds), width, width))
    starts = start + width**2 * np.arange(len(kinds))
    first[is_partial] = starts[which]
    recorder.add(first, first.shape, log=0.5)
    noise = dataclasses.replace(noise, slot=np.broadcast_to(first[:, None], seen.shape))
    recorder.add_squares(mean, target * seen, noise, y.shape)
    return Margins(starts, kinds[:, 0], kinds[:, 1:].astype(bool))


def _is(symbol: Symbol, kind: type) -> bool:
    op = symbol.owner and symbol.owner.op
    return type(op) is Elemwise and type(op.scalar_op) is kind
