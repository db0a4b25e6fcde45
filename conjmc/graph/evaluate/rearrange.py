"""Ops that only move, repeat or drop elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.xtensor.basic import Rename, TensorFromXTensor, XTensorFromTensor

from conjmc.graph.evaluate.interpreter import core_op, perform
from conjmc.graph.walk import Node
from conjmc.numerics.arrays import Array, Shape, flat_indices

IDENTITIES = (
    ViewOp,
    DeepCopyOp,
    SpecifyAssumptions,
    Rename,
    TensorFromXTensor,
    XTensorFromTensor,
    basic.ScalarFromTensor,
    basic.TensorFromScalar,
)
# These take their elements from the first input; the others say where the elements go.
SELECTIONS = (
    DimShuffle,
    CheckAndRaise,
    basic.Alloc,
    basic.ExtractDiag,
    basic.Split,
    extra_ops.Repeat,
    JoinDims,
    SplitDims,
    Reshape,
    SpecifyShape,
    subtensor.AdvancedSubtensor,
    subtensor.Subtensor,
)
UPDATES = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)


def moved_inputs(node: Node) -> range:
    """Which inputs supply the output's elements; none, if the op computes anything."""
    op = node.op
    if isinstance(op, SELECTIONS):
        return range(1)
    if isinstance(op, basic.Join | basic.MakeVector):
        return range(len(node.inputs))
    if isinstance(op, UPDATES) and op.set_instead_of_inc and not truncates(node):
        return range(2)
    return range(1, 3) if isinstance(core_op(op), ps.Switch) else range(0)


def truncates(node: Node) -> bool:
    """Whether a sum or an update loses something to its dtype, as reals put among integers do."""
    result = np.dtype(node.outputs[0].dtype)
    terms = node.inputs[1 if isinstance(node.op, UPDATES) else 0]
    return not np.can_cast(terms.dtype, result, "same_kind" if result.kind == "f" else "safe")


def adds_at(node: Node) -> bool:
    """Whether it adds its second input to some elements of its first, once for each mention."""
    op = node.op
    return isinstance(op, UPDATES) and not (
        op.set_instead_of_inc or getattr(op, "ignore_duplicates", False) or truncates(node)
    )


def origins(node: Node, inputs: Sequence[Any], shapes: Sequence[Shape]) -> list[Array]:
    """For each output element, its place among the moved inputs, ravelled end to end."""
    inputs, start = list(inputs), 0
    for position, input_shape in zip(moved_inputs(node), shapes, strict=True):
        size = math.prod(input_shape)
        inputs[position] = np.arange(start, start + size).reshape(input_shape)
        start += size
    # These three would cast the places to the node's own dtype.
    if isinstance(node.op, basic.Join):
        return [np.concatenate(inputs, axis=node.op.axis)]
    if isinstance(node.op, basic.MakeVector):
        return [np.stack(inputs)]
    if isinstance(core_op(node.op), ps.Switch):
        return [np.where(*inputs)]
    return [np.asarray(places) for places in perform(node, inputs)]


def update_targets(node: Node, target_shape: Shape, indices: Sequence[Any]) -> Array:
    """The flat places that an `inc_subtensor` adds to."""
    index = subtensor.unflatten_index_variables(indices, node.op.idx_list)
    return np.asarray(flat_indices(target_shape)[tuple(index)])
