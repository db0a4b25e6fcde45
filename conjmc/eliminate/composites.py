"""Absorbs a composite distribution, such as a random walk, one term at a time."""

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
    terms: Iterable[Variable],
    read: FormReader,
    slots: Slots,
    unknowns: Unknowns,
) -> None:
    for term in terms:
        parsed, [value] = ParsedVariable.of(graph, term, read), read([term.value])
        inputs.check_parameters(parsed)
        fixed, whole = not isinstance(value, Form), f"`{term.name}` ({term.label})"
        if isinstance(value, Opaque):
            how = f"through {value.through}" if value.through else "with no conjugate prior"
            raise Refused(value.names, f"{whole} depends on {quoted(value.names)} {how}")
        if fixed:
            value = np.asarray(value)
            check_support(term.kind, value, parsed.constants)
        if not term.parents:
            slots.add_constant(Density(term, graph).total(value, graph.evaluator())[0])
        elif term.kind in ("Normal", "MvNormal"):
            gaussian_terms.absorb(parsed, read.resolve(value, True), slots, unknowns)
        elif fixed and term.kind in LIKELIHOODS:
            messages.absorb(parsed, LIKELIHOODS[term.kind], value, slots)
        else:
            raise Refused(
                term.parents,
                f"{whole} depends on {quoted(term.parents)} through a "
                f"{term.kind or 'distribution'} that has no conjugate prior",
            )
