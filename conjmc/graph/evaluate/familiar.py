"""Finds ops that conjmc would take for one it knows, though they may mean something else.

An op of a class of its own needs no check: it has no rule, and is run by its own `perform`.
"""

import functools
from collections.abc import Iterable
from typing import Any

import pytensor.scalar as ps
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.multivariate import CARRV, ICARRV, MatrixNormalRV
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pymc.logprob.utils import CheckParameterValue
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.conditional.op import IfElse
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, linalg, math, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.special import Softmax
from pytensor.xtensor.basic import Rename, TensorFromXTensor, XTensorFromTensor

from conjmc.graph.compat import CAST_PROPS
from conjmc.graph.distributions import distribution_of, is_builtin, is_new
from conjmc.graph.evaluate.interpreter import core_op, op_name
from conjmc.graph.walk import Node

_REDUCTION = "scalar_op axis dtype acc_dtype"
_RANDOM = "name signature dtype inplace"
# The classes whose meaning this package assumes: their `__props__`, and their number of inputs if
# it is fixed. A subclass passes for one if it computes in the same way.
_KNOWN: dict[type, tuple[str, int | None]] = {
    AutoRegressiveRV: ("", 5),
    basic.Alloc: ("", None),
    basic.AllocEmpty: ("dtype", None),
    basic.ExtractDiag: ("offset axis1 axis2 view", 1),
    basic.Join: ("axis", None),
    basic.MakeVector: ("dtype", None),
    basic.ScalarFromTensor: ("", 1),
    basic.Split: ("len_splits axis", 2),
    basic.TensorFromScalar: ("", 1),
    Blockwise: ("core_op signature", None),
    CAReduce: (f"{_REDUCTION} upcast_discrete_output", 1),
    CARRV: (_RANDOM, 7),
    CensoredRV: ("", 3),
    CheckAndRaise: ("msg exc_type", None),
    CheckParameterValue: ("msg exc_type can_be_replaced_by_ninf", None),
    Convolve1d: ("", 3),
    DeepCopyOp: ("", 1),
    DimShuffle: ("input_ndim new_order", 1),
    Elemwise: ("scalar_op inplace_pattern", None),
    extra_ops.CumOp: ("axis mode", 1),
    extra_ops.Repeat: ("axis", 2),
    ICARRV: (_RANDOM, 5),
    IfElse: ("as_view n_outs", None),
    linalg.Cholesky: ("lower overwrite_a", 1),
    linalg.MatrixInverse: ("", 1),
    linalg.Solve: ("assume_a lower b_ndim overwrite_a overwrite_b", 2),
    linalg.SolveTriangular: ("unit_diagonal lower b_ndim overwrite_b", 2),
    math.Dot: ("", 2),
    math.MaxAndMinCAReduce: (f"{_REDUCTION} upcast_discrete_output initial", 1),
    math.Prod: (f"{_REDUCTION} no_zeros_in_input", 1),
    MatrixNormalRV: (_RANDOM, 5),
    MvNormalRV: (f"{_RANDOM} method", 4),
    PartialObservedRV: ("", 2),
    ps.Cast: (CAST_PROPS, 1),
    ps.Clip: ("", 3),
    ps.Identity: ("", 1),
    ps.Log1mexp: ("", 1),
    ps.Second: ("", 2),
    ps.Softplus: ("", 1),
    RandomVariable: (_RANDOM, None),
    RandomWalkRV: ("", 3),
    Rename: ("new_dims", 1),
    JoinDims: ("start_axis n_axes", 1),
    SplitDims: ("axis", 2),
    Reshape: ("ndim", 2),
    Shape: ("", 1),
    Shape_i: ("i", 1),
    SpecifyShape: ("", None),
    Softmax: ("axis", 1),
    SpecifyAssumptions: ("assumptions", 1),
    subtensor.AdvancedIncSubtensor: ("idx_list inplace set_instead_of_inc ignore_duplicates", None),
    subtensor.AdvancedSubtensor: ("idx_list", None),
    subtensor.IncSubtensor: (
        "idx_list inplace set_instead_of_inc destroyhandler_tolerate_aliased",
        None,
    ),
    subtensor.Subtensor: ("idx_list", None),
    TensorFromXTensor: ("", 1),
    ViewOp: ("", 1),
    XTensorFromTensor: ("dims", 1),
}
_METHODS = ("perform", "make_thunk", "impl", "build_inner_graph")


def require_familiar(nodes: Iterable[Node]) -> None:
    """Raise `NotImplementedError` for an op that only looks known, also in an inner graph."""
    for node in nodes:
        op, core = node.op, core_op(node.op)
        if not _is_familiar(op, node) or (core is not op and not _is_familiar(core, node)):
            raise NotImplementedError(f"`{op_name(op)}` is not the op that conjmc knows")
        if _inherits(core, OpFromGraph):
            require_familiar(core.fgraph.apply_nodes)


def _inherits(op: Any, base: type) -> bool:
    """Ops are abstract classes, so `isinstance` would ask each subclass about each new class."""
    return base in type(op).__mro__


def _is_familiar(op: Any, node: Node) -> bool:
    cls: type = type(op)
    known = _known_as(cls)
    if known is None:
        return False
    props, count = known
    if distribution := distribution_of(op):
        count = 2 + len(distribution.parameters)  # after the generator and the size
        if _inherits(op, RandomVariable) and tuple(op.ndims_params) != distribution.core_ndims:
            return False
    elif _inherits(op, RandomVariable) and not is_builtin(op):  # its own code does all the work
        return True
    declared = getattr(op, "__props__", None) or ()
    return count in (None, len(node.inputs)) and props in (None, declared)


@functools.cache
def _known_as(cls: type) -> tuple[tuple[str, ...] | None, int | None] | None:
    """The props and the number of inputs to expect, each None if any will do."""
    if is_new(cls):
        return None
    for base in cls.__mro__:
        # A scalar op that names a NumPy function is run by that function.
        by_numpy = vars(base).get("nfunc_spec") and issubclass(base, ps.ScalarOp)
        if base in _KNOWN or base is OpFromGraph or by_numpy:
            methods = (name for name in _METHODS if hasattr(base, name))
            if any(getattr(cls, name, None) != getattr(base, name) for name in methods):
                return None
            if base is OpFromGraph:  # its graph says all that it does
                return None, None
            props, count = _KNOWN.get(base, ("", None))
            return tuple(props.split()), count
    return None, None
