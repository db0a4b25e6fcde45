"""Integrates a chosen set of variables out of a model."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import ClassVar

import numpy as np

from conjmc import limits
from conjmc.eliminate import causes, gaussian_terms, inputs, messages
from conjmc.eliminate.conjugate import Conjugate, DeclaredPrior
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.eliminate.slots import Slots
from conjmc.eliminate.unknowns import Unknowns
from conjmc.errors import FAILURES, Kind, Refusal, Refused, quoted
from conjmc.families.likelihoods import GAUSSIAN_LIKELIHOODS, LIKELIHOODS, Role
from conjmc.families.priors import GAUSSIAN_PRIORS, IMPROPER_PRIORS, PRIORS
from conjmc.families.support import check_support
from conjmc.forms.algebra import Value
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.forms.tape import Columns
from conjmc.graph.density.coordinates import shape_of_variable
from conjmc.graph.density.variable import Density
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.areal import icar_neighbours
from conjmc.graph.read.composites import densities_of, is_composite, require_affordable
from conjmc.graph.read.givens import Deferred, Givens
from conjmc.graph.read.rules import FormReader
from conjmc.numerics.arrays import Array, Shape


class Elimination:
    """One pass over the model, parents first.

    It goes on past a refusal, so that every reason is known and all bad input is found.
    `remainder` holds one value of each variable that stays, after an axis of length 1.

    Attributes
    ----------
    refusals
        By the variable whose density was refused.
    unabsorbed
        The variables whose density involves the remainder alone, and is left to PyMC's formula.
    shapes
        Of the free variables, where they are known.
    """

    reader: ClassVar[type[FormReader]] = FormReader
    slots: ClassVar[type[Slots]] = Slots

    def __init__(
        self, graph: ModelGraph, integrated: Set[str], remainder: Mapping[str, Array] | None = None
    ) -> None:
        self._graph, self._integrated, self._remainder = graph, integrated, remainder or {}
        self._slots = self.slots(Columns())
        self._unknowns, self.tape = Unknowns(graph.variables, self._slots), self._slots.columns.tape
        leaves = {**graph.data, **Givens(graph, self._remainder, self._slots.columns).leaves}
        self._read = self.reader(leaves, graph.observations, lambda: self._slots.generic_points)
        self._priors: dict[str, DeclaredPrior] = {}
        self._forms: dict[str, Form] = {}
        self.refusals: dict[str, Refusal] = {}
        self.unabsorbed: list[Variable] = []
        self.shapes: dict[str, Shape] = {}
        for variable in graph.variables.values():
            try:
                with naming(variable):
                    self._visit(variable)
            except Refused as refused:
                self.refusals[variable.name] = refused.refusal

    def finish(self, sources: Sequence[Array] = ()) -> Conjugate:
        """`sources` are those of the tape, at one valid value of the remainder."""
        groups, varying = self._unknowns.eliminate(lambda: self.tape.run(sources, 1)[:, 0])
        return Conjugate(self._priors, groups, varying, self._forms, self._slots)

    def _visit(self, variable: Variable) -> None:
        if variable.name in self._remainder:
            self.unabsorbed.append(variable)
            self.shapes[variable.name] = self._remainder[variable.name].shape[1:]
            return
        if not variable.observed:
            self._read.define(variable.symbol, Opaque(frozenset([variable.name])))
        parsed = ParsedVariable.of(self._graph, variable, self._read)
        inputs.check_parameters(parsed)
        if variable.observed:
            self._observe(parsed)
        else:
            self._declare(parsed)

    def _declare(self, parsed: ParsedVariable) -> None:
        variable, name, shape = parsed.variable, parsed.variable.name, self._shape(parsed)
        self._read.define(variable.symbol, Opaque(frozenset([name]), None, shape))
        if shape is not None:
            self.shapes[name] = shape
        if name not in self._integrated:
            return
        if variable.obstacle:
            raise Refused.of(causes.of_obstacle(variable))
        if causes.is_gaussian(variable) and shape is not None:
            self._declare_gaussian(parsed, shape)
            return
        given = {k: x for k, x in parsed.parameters.items() if isinstance(x, Deferred)}
        if variable.kind in PRIORS or variable.kind in GAUSSIAN_PRIORS:
            parsed.require_constant(*given)
        if variable.kind not in PRIORS or shape is None or (given and variable.kind == "Uniform"):
            raise Refused.of(causes.of_prior(variable))
        keyed = {k: x.givens.cut(x) for k, x in given.items()}
        prior = DeclaredPrior(variable.kind, shape, parsed.constants | keyed)
        if not given:
            if (family := prior.at(None)) is None:
                raise Refused.of(causes.of_prior(variable))
            valid = family.proper().all() and np.isfinite(family.log_normalizer()).all()
            if not valid and variable.kind not in IMPROPER_PRIORS:
                raise ValueError(f"invalid parameters: it needs {family.requirement}")
        self._priors[name] = prior
        self._define(variable, self._slots.declare(name, PRIORS[prior.kind].accepts, shape))

    def _declare_gaussian(self, parsed: ParsedVariable, shape: Shape) -> None:
        variable, terms = parsed.variable, densities_of(self._graph, parsed.variable)
        if is_composite(variable) and not terms:
            raise Refused.of(causes.of_prior(variable))
        zero_sum_axes = variable.support_ndim if variable.kind == "ZeroSumNormal" else 0
        neighbours = icar_neighbours(self._graph, variable)
        form = self._unknowns.declare(variable.name, shape, zero_sum_axes, neighbours)
        self._define(variable, form)
        if terms:
            require_affordable(self._graph, variable, shape)
            self._require_few_given(variable)
            self._absorb_composite(terms)
        elif variable.kind != "Flat":
            self._absorb_gaussian(parsed, form)

    def _define(self, variable: Variable, form: Form) -> Form:
        self._forms[variable.name] = form
        self._read.define(variable.symbol, form)
        return form

    def _shape(self, parsed: ParsedVariable) -> Shape | None:
        variable, parameters = parsed.variable, parsed.parameters
        if variable.size is None:
            if is_composite(variable) and variable.parents <= self.shapes.keys():
                return shape_of_variable(self._graph, variable, self.shapes)
            static = variable.symbol.type.shape
            return None if None in static else tuple(static)
        [size] = self._read([variable.size])
        if isinstance(size, Form):
            return None
        try:
            batch = parsed.batch_shape() if size is None else tuple(map(int, size))
            if variable.node and np.broadcast_shapes(batch, parsed.batch_shape()) != batch:
                raise ValueError(f"its parameters do not fit its shape {batch}")
            if variable.kind == "ZeroSumNormal":
                return batch + tuple(map(int, parameters["support_shape"].ravel()))
            return batch + parsed.support_shape()
        except Unsupported:
            return None if size is None or variable.support_ndim else tuple(map(int, size))

    def _observe(self, parsed: ParsedVariable) -> None:
        variable = parsed.variable
        if variable.obstacle:
            raise Refused.of(causes.of_obstacle(variable))
        y = self._graph.observed_value(variable)
        partial = variable.value is not self._graph.observations[variable.symbol]
        inputs.check_data(parsed, y, partial)
        if y.size == 0 and not partial:
            return
        if not partial:
            self._check_size(parsed, y)
        if not variable.parents:
            self._add_fixed(variable, y)
        elif variable.parents <= self._remainder.keys():
            if partial or not variable.distribution or not self._reduce(parsed, y):
                self.unabsorbed.append(variable)
        elif terms := densities_of(self._graph, variable):
            require_affordable(self._graph, variable, y.shape)
            self._absorb_composite(terms)
        else:
            self._absorb(parsed, y, partial)
        if not self._slots.is_finite():
            raise ValueError("its data is impossible under the model, or overflows")

    def _absorb(self, parsed: ParsedVariable, y: Array, partial: bool) -> None:
        variable, kind = parsed.variable, parsed.variable.kind or ""
        if kind in GAUSSIAN_LIKELIHOODS and (kind == "MvNormal" or not partial):
            value = self._read([variable.value])[0] if partial else y
            self._absorb_gaussian(parsed, value)
        elif kind in LIKELIHOODS and not partial:
            messages.absorb(parsed, LIKELIHOODS[kind], y, self._slots)
        elif partial:
            reason = f"`{variable.name}` ({variable.label}) has rows with missing cells"
            raise Refused(variable.parents, reason, kind=Kind.UNSUPPORTED)
        else:
            raise Refused.of(causes.of_likelihood(variable))

    def _absorb_composite(self, terms: Sequence[Variable]) -> None:
        """Absorb a composite distribution, such as a random walk, one term at a time."""
        for term in terms:
            parsed = ParsedVariable.of(self._graph, term, self._read)
            [value] = self._read([term.value])
            inputs.check_parameters(parsed)
            fixed, whole = not isinstance(value, Form), f"`{term.name}` ({term.label})"
            if isinstance(value, Opaque):
                how = f"through {value.through}" if value.through else "with no conjugate prior"
                raise Refused(value.names, f"{whole} depends on {quoted(value.names)} {how}")
            if fixed:
                value = np.asarray(value)
                check_support(term.kind, value, parsed.constants)
            if not term.parents:
                self._add_fixed(term, value)
            elif term.kind in ("Normal", "MvNormal"):
                self._absorb_gaussian(parsed, value)
            elif fixed and term.kind in LIKELIHOODS:
                messages.absorb(parsed, LIKELIHOODS[term.kind], value, self._slots)
            else:
                raise Refused(
                    term.parents,
                    f"{whole} depends on {quoted(term.parents)} through a "
                    f"{term.kind or 'distribution'} that has no conjugate prior",
                )

    def _absorb_gaussian(self, parsed: ParsedVariable, value: Value) -> None:
        gaussian_terms.absorb(parsed, self._read.resolve(value, True), self._slots, self._unknowns)

    def _add_fixed(self, variable: Variable, y: Array) -> None:
        log_density, _ = Density(variable, self._graph).total(y, self._graph.evaluator())
        self._slots.add_constant(log_density)

    def _reduce(self, parsed: ParsedVariable, y: Array) -> bool:
        """Reduce data on the remainder alone to its statistics, if it has any."""
        likelihood = LIKELIHOODS.get(parsed.variable.kind or "")
        if isinstance(parsed.parameters.get("cov"), Deferred):
            return False
        try:
            if likelihood and likelihood.role is Role.PROBABILITY:
                p = parsed.parameters[likelihood.parameter]
                if not isinstance(p, Deferred) or 4 * math.prod(p.shape) > y.size:
                    return False
                messages.absorb_given_probability(parsed, likelihood, y, self._slots)
            elif likelihood and likelihood.role is Role.SIMPLEX:
                return False
            else:
                self._absorb(parsed, y, partial=False)
        except Refused:
            return False
        return True

    def _check_size(self, parsed: ParsedVariable, y: Array) -> None:
        """PyMC repeats the data to fill a declared shape, which no one means."""
        declared = self._shape(parsed) if parsed.variable.distribution else None
        if declared is not None and math.prod(np.broadcast_shapes(declared, y.shape)) != y.size:
            name = parsed.variable.name
            raise Refused(
                parsed.variable.parents,
                f"`{name}` has the shape {declared}, which repeats its data of shape {y.shape}",
                kind=Kind.UNSUPPORTED,
            )

    def _require_few_given(self, variable: Variable) -> None:
        given, most = variable.parents & self._remainder.keys(), limits.MAX_COMPOSITE_UNKNOWNS
        if (size := sum(self._remainder[name].size for name in given)) > most:
            raise Refused(
                [variable.name],
                f"`{variable.name}` ({variable.label}) depends on {size} unknowns in "
                f"{quoted(given)}, and the limit for integrating it out is {most}",
                kind=Kind.TOO_EXPENSIVE,
            )


@contextlib.contextmanager
def naming(variable: Variable) -> Iterator[None]:
    """Name the variable in errors, and refuse what cannot be computed without compiling."""
    try:
        yield
    except NotImplementedError as error:
        names = variable.parents | {variable.name}
        reason = f"`{variable.name}` cannot be read: {error}"
        raise Refused(names, reason, kind=Kind.UNSUPPORTED) from error
    except FAILURES as error:
        raise ValueError(f"`{variable.name}` ({variable.label}): {error}") from error
