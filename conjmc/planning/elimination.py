"""Integrates a chosen set of variables out of a model."""

import contextlib
import math
from collections.abc import Iterator, Set

import numpy as np

from conjmc.arrays import Array, Shape
from conjmc.errors import Refusal, Refused, quoted
from conjmc.families.base import Family
from conjmc.families.likelihoods import GAUSSIAN_LIKELIHOODS, LIKELIHOODS
from conjmc.families.priors import GAUSSIAN_PRIORS, IMPROPER_PRIORS, PRIORS
from conjmc.forms.algebra import shape_of
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.graph.density import Density
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.rules import FormReader
from conjmc.planning import inputs, messages
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.factor import Factor
from conjmc.planning.slots import Slots
from conjmc.planning.unknowns import Unknowns


class Elimination:
    """One pass over the model, parents first.

    It goes on past a refusal, so that every reason is known and all bad input is found.
    `refusals` is keyed by the variable whose density was refused.
    """

    def __init__(self, graph: ModelGraph, integrated: Set[str]) -> None:
        self._graph, self._integrated = graph, integrated
        self._slots, self._unknowns = Slots(), Unknowns(graph.variables)
        self._read = FormReader(graph.data, graph.observations, lambda: self._slots.generic_points)
        self._priors: dict[str, Family] = {}
        self._forms: dict[str, Form] = {}
        self.refusals: dict[str, Refusal] = {}
        for variable in graph.variables.values():
            try:
                with naming(variable):
                    self._visit(variable)
            except Refused as refused:
                self.refusals[variable.name] = refused.refusal

    def finish(self) -> ClosedForm:
        """Eliminate the Gaussian groups, then the families that their messages complete."""
        slots = self._slots
        groups = self._unknowns.eliminate(slots)
        log_evidence, families = slots.constant, {}
        for name, prior in self._priors.items():
            families[name] = posterior = prior.update(slots.message(name))
            if not posterior.is_proper():
                raise ValueError(f"the posterior of `{name}` is improper: there is too little data")
            change = posterior.log_normalizer()
            if self._graph.variables[name].kind not in IMPROPER_PRIORS:
                change = change - prior.log_normalizer()
            log_evidence += float(change.sum())
        return ClosedForm(families, groups, self._forms, slots, log_evidence)

    def _visit(self, variable: Variable) -> None:
        if not variable.observed:
            self._read.define(variable.symbol, Opaque(frozenset([variable.name])))
        factor = Factor.of(self._graph, variable, self._read)
        inputs.check_parameters(factor)
        if variable.observed:
            self._observe(factor)
        else:
            self._declare(factor)

    def _declare(self, factor: Factor) -> None:
        variable, name, shape = factor.variable, factor.variable.name, self._shape(factor)
        self._read.define(variable.symbol, Opaque(frozenset([name]), None, shape))
        if name not in self._integrated:
            return
        if variable.obstacle:
            raise _obstructed(variable)
        if variable.kind in GAUSSIAN_PRIORS and shape is not None:
            zero_sum_axes = variable.support_ndim if variable.kind == "ZeroSumNormal" else 0
            form = self._define(variable, self._unknowns.declare(name, shape, zero_sum_axes))
            if variable.kind != "Flat":
                self._add_gaussian(factor, form)
            return
        prior = None
        if variable.kind in PRIORS or variable.kind in GAUSSIAN_PRIORS:
            factor.require_constant()
        if variable.kind in PRIORS and shape is not None:
            prior = PRIORS[variable.kind].build(shape, **factor.constants)
        if prior is None or shape is None:
            raise Refused([name], f"The {variable.label} prior of `{name}` is not a conjugate one")
        if variable.kind not in IMPROPER_PRIORS and not (
            prior.is_proper() and np.isfinite(prior.log_normalizer()).all()
        ):
            raise ValueError(f"invalid parameters: it needs {prior.requirement}")
        self._priors[name] = prior
        self._define(variable, self._slots.declare(name, prior, shape))

    def _define(self, variable: Variable, form: Form) -> Form:
        self._forms[variable.name] = form
        self._read.define(variable.symbol, form)
        return form

    def _shape(self, factor: Factor) -> Shape | None:
        variable, parameters = factor.variable, factor.parameters
        if variable.size is None:
            static = variable.symbol.type.shape
            return None if None in static else tuple(static)
        [size] = self._read([variable.size])
        if isinstance(size, Form):
            return None
        try:
            batch = factor.batch_shape() if size is None else tuple(map(int, size))
            if variable.node and np.broadcast_shapes(batch, factor.batch_shape()) != batch:
                raise ValueError(f"its parameters do not fit its shape {batch}")
            if variable.kind == "ZeroSumNormal":
                return batch + tuple(map(int, parameters["support_shape"].ravel()))
            last = shape_of(list(parameters.values())[-1]) if variable.support_ndim else ()
            return batch + last[len(last) - variable.support_ndim :]
        except Unsupported:
            return None if size is None or variable.support_ndim else tuple(map(int, size))

    def _observe(self, factor: Factor) -> None:
        variable, kind = factor.variable, factor.variable.kind or ""
        if variable.obstacle:
            raise _obstructed(variable)
        y = self._graph.observed_value(variable)
        partial = variable.value is not self._graph.observations[variable.symbol]
        inputs.check_data(factor, y, partial)
        if y.size == 0 and not partial:
            return
        if not partial:
            self._check_size(factor, y)
        if not variable.parents:
            self._slots.add_constant(self._fixed_log_density(variable, y))
        elif kind in GAUSSIAN_LIKELIHOODS and (kind == "MvNormal" or not partial):
            self._add_gaussian(factor, self._read([variable.value])[0] if partial else y)
        elif kind in LIKELIHOODS and not partial:
            messages.absorb(factor, LIKELIHOODS[kind], y, self._slots)
        else:
            what = "rows with missing cells" if partial else "a likelihood with no conjugate prior"
            raise Refused(
                variable.parents,
                f"`{variable.name}` ({variable.label}) depends on {quoted(variable.parents)} "
                f"and has {what}",
                f"For a closed form, give `{variable.name}` a conjugate likelihood.",
            )
        if not self._slots.is_finite():
            raise ValueError("its data is impossible under the model, or overflows")

    def _check_size(self, factor: Factor, y: Array) -> None:
        """PyMC repeats the data to fill a declared shape, which no one means."""
        declared = self._shape(factor) if factor.variable.distribution else None
        if declared is not None and math.prod(np.broadcast_shapes(declared, y.shape)) != y.size:
            name = factor.variable.name
            raise Refused(
                factor.variable.parents,
                f"`{name}` has the shape {declared}, which repeats its data of shape {y.shape}",
                f"For a closed form, give `{name}` and its parameters the shape of its data.",
            )

    def _add_gaussian(self, factor: Factor, value: Form | Array) -> None:
        names, rows = messages.absorb_gaussian(factor, value, self._slots)
        if rows is not None:
            self._unknowns.add(names, rows)

    def _fixed_log_density(self, variable: Variable, y: Array) -> float:
        density = Density(variable, self._graph)
        values = self._graph.evaluator()(density.inputs)
        return float(sum(terms.sum() for terms in density.log_terms(y, values)))


def _obstructed(variable: Variable) -> Refused:
    names = variable.parents if variable.observed else [variable.name]
    return Refused(
        names, f"`{variable.name}` {variable.obstacle}", "For a closed form, remove that."
    )


@contextlib.contextmanager
def naming(variable: Variable) -> Iterator[None]:
    """Name the variable in errors, and refuse what cannot be computed without compiling."""
    try:
        yield
    except NotImplementedError as error:
        names = variable.parents | {variable.name}
        raise Refused(names, f"`{variable.name}` cannot be read: {error}") from error
    except (ValueError, IndexError, AssertionError) as error:
        raise ValueError(f"`{variable.name}` ({variable.label}): {error}") from error
