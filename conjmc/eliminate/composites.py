"""Absorbs a composite distribution, such as a random walk, one piece at a time."""

from collections.abc import Iterable, Mapping

import numpy as np

from conjmc import limits
from conjmc.eliminate import gaussian_terms, inputs, messages
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.eliminate.slots import Slots
from conjmc.eliminate.unknowns import Unknowns
from conjmc.errors import Kind, Refused, quoted
from conjmc.families.likelihoods import LIKELIHOODS
from conjmc.families.support import check_support
from conjmc.forms.base import Form, Opaque
from conjmc.graph.density.variable import Density
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.rules import FormReader
from conjmc.numerics.arrays import Array


def require_few_given(variable: Variable, remainder: Mapping[str, Array]) -> None:
    """`remainder` holds one value of each variable that stays."""
    given = variable.parents & remainder.keys()
    if (size := sum(remainder[name].size for name in given)) > limits.MAX_COMPOSITE_UNKNOWNS:
        raise Refused(
            [variable.name],
            f"`{variable.name}` ({variable.label}) depends on {size} unknowns in {quoted(given)}, "
            f"and the limit for integrating it out is {limits.MAX_COMPOSITE_UNKNOWNS}",
            kind=Kind.TOO_EXPENSIVE,
        )


def absorb(
    graph: ModelGraph,
    pieces: Iterable[Variable],
    read: FormReader,
    slots: Slots,
    unknowns: Unknowns,
) -> None:
    for piece in pieces:
        factor, [value] = ParsedVariable.of(graph, piece, read), read([piece.value])
        inputs.check_parameters(factor)
        fixed, whole = not isinstance(value, Form), f"`{piece.name}` ({piece.label})"
        if isinstance(value, Opaque):
            how = f"through {value.through}" if value.through else "with no conjugate prior"
            raise Refused(value.names, f"{whole} depends on {quoted(value.names)} {how}")
        if fixed:
            value = np.asarray(value)
            check_support(piece.kind, value, factor.constants)
        if not piece.parents:
            slots.add_constant(Density(piece, graph).total(value, graph.evaluator())[0])
        elif piece.kind in ("Normal", "MvNormal"):
            gaussian_terms.absorb(factor, read.resolve(value, True), slots, unknowns)
        elif fixed and piece.kind in LIKELIHOODS:
            messages.absorb(factor, LIKELIHOODS[piece.kind], value, slots)
        else:
            raise Refused(
                piece.parents,
                f"{whole} depends on {quoted(piece.parents)} through a "
                f"{piece.kind or 'distribution'} that has no conjugate prior",
            )
