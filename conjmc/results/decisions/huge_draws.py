"""Keeps the order of draws that are beyond the floats, as `exp` makes those of a vague prior."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.elemwise import DimShuffle

from conjmc.graph.density.forward import compute_deterministics
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.evaluate.rearrange import IDENTITIES
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array

OVERFLOW = 1e250  # a draw above this stands for one beyond the floats


def in_order(graph: ModelGraph, name: str, draws: Mapping[str, Array], values: Array) -> Array:
    """A Deterministic's `values`, with those above `OVERFLOW` finite and in their true order."""
    if not (beyond := values > OVERFLOW).any():
        return values
    logged = dataclasses.replace(graph, deterministics={name: _log(graph.deterministics[name])})
    logs = compute_deterministics(logged, [name], draws, len(values))[name]
    logs = np.nan_to_num(np.where(np.isnan(logs), np.log(values), logs))
    return np.where(beyond, OVERFLOW * np.log(logs), values)


def _log(symbol: Symbol) -> Symbol:
    op, inputs = (core_op(symbol.owner.op), symbol.owner.inputs) if symbol.owner else (None, [])
    if isinstance(op, IDENTITIES):
        return _log(inputs[0])
    if isinstance(op, DimShuffle):
        return _log(inputs[0]).dimshuffle(op.new_order)
    if isinstance(op, ps.Exp):
        return inputs[0]
    if isinstance(op, ps.Mul):
        return pt.add(*map(_log, inputs))
    if isinstance(op, ps.TrueDiv):
        return _log(inputs[0]) - _log(inputs[1])
    return pt.log(symbol)
