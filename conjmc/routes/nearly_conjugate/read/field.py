"""One pass over a model, which writes its density as terms in the unknowns of its field."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from conjmc.eliminate import causes, inputs
from conjmc.eliminate.conjugate import Conjugate
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.errors import Kind, Refused
from conjmc.forms.affine import Affine
from conjmc.forms.algebra import Value
from conjmc.forms.base import Unsupported
from conjmc.forms.expression import Expression, call
from conjmc.forms.nonlinear import Bilinear, Nonlinear, formula_of
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.likelihoods import log_density
from conjmc.graph.read.nonlinear import NonlinearReader
from conjmc.graph.read.ordinal import plain_probits
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.nearly_conjugate.read import roles
from conjmc.routes.nearly_conjugate.read.multipliers import Unit, in_units
from conjmc.routes.nearly_conjugate.read.priors import Transform, constrained, log_prior
from conjmc.routes.nearly_conjugate.read.sites import Sites


class Field(Elimination):
    """The variables of the field get unknowns. The rest is as for a remainder of the others.

    Attributes
    ----------
    sites
        The terms of the log density that involve the field.
    unconstrained, transforms
        Each variable's form before its transform, and that transform.
    ordered
        The variables whose elements increase.
    """

    reader = NonlinearReader

    def __init__(
        self, graph: ModelGraph, parts: roles.Roles, reference: Mapping[str, Array]
    ) -> None:
        self.multipliers, self.scores, self.units = parts.multipliers, parts.scores, list[Unit]()
        self.sites, self.ordered = Sites(self.multipliers), list[str]()
        self.unconstrained, self.transforms = dict[str, Affine](), dict[str, Transform]()
        aliases = {**graph.observations, **plain_probits(graph)}
        super().__init__(dataclasses.replace(graph, observations=aliases), parts.field, reference)
        self.columns = self._slots.columns
        if self.refusals:
            raise Refused.of(next(iter(self.refusals.values())))
        for name, count in self._unknowns.islands.items():
            reason = f"The map of `{name}` (ICAR) has {count:,} unconnected parts, so its posterior"
            raise Refused([name], f"{reason} may be improper", kind=Kind.IMPROPER)
        rows, self.log_jacobian = self._unknowns.white_rows()
        self.sites.add_squares(rows)
        self._slots.add_constant(self.log_jacobian)

    @property
    def has_curve(self) -> bool:
        """Whether hyperparameters give each row a value of its own, as a rate of decay does.

        A square matrix is taken for the factor of a covariance.
        """
        shapes = (self._read([symbol])[0].shape for symbol in self.tape.sources)
        rows = max(
            self._graph.observed_value(v).size for v in self._graph.variables.values() if v.observed
        )
        return any(math.prod(x) >= rows > 1 and x[-1:] != x[-2:-1] for x in shapes)

    def finish(self, sources: Sequence[Array] = ()) -> Conjugate:
        """Nothing is integrated out: this has the Gaussian terms' normalisers alone."""
        return Conjugate({}, [], [], {}, self._slots)

    def _declare(self, parsed: ParsedVariable) -> None:
        variable, name = parsed.variable, parsed.variable.name
        if is_ordered := roles.is_ordered(variable):
            parsed = dataclasses.replace(
                parsed, variable=dataclasses.replace(variable, obstacle="")
            )
        if causes.is_gaussian(variable):
            super()._declare(parsed)
            self.transforms[name] = None
            assert isinstance(form := self._forms[name], Affine)
        else:
            self.shapes[name] = shape = self._shape(parsed) or variable.symbol.type.shape
            form = self._unknowns.declare(name, shape, 0)
            transform = roles.interval_of(self._graph, variable) or roles.transform_of(variable)
            self.transforms[name] = transform
            value, _ = constrained(formula_of(form), transform)
            self._define(variable, Nonlinear(value, shape) if transform else form)
            self._add(
                variable, shape, lambda: log_prior(self._parameters, variable, form, transform)
            )
        self.unconstrained[name] = form
        if is_ordered and form.shape:
            self.ordered.append(name)
            gaps = formula_of(form.rearranged(lambda x: x[..., 1:]))
            gaps -= formula_of(form.rearranged(lambda x: x[..., :-1]))
            shape = (*form.shape[:-1], form.shape[-1] - 1)
            self.sites.add(call("require", call("is_positive", gaps)), shape)

    def _observe(self, parsed: ParsedVariable) -> None:
        variable = parsed.variable
        is_plain = not variable.obstacle and not roles.is_linear_gaussian(variable)
        if not is_plain or variable.parents <= self._remainder.keys():
            super()._observe(parsed)
            return
        y = self._graph.observed_value(variable)
        inputs.check_data(parsed, y, partial=False)
        if y.size:
            self._check_size(parsed, y)
            self._add(variable, y.shape, lambda: log_density(self._parameters, variable.node, y))

    def _add(self, variable: Variable, shape: Shape, density: Callable[[], Expression]) -> None:
        try:
            self.sites.add(density(), shape)
        except Unsupported as error:
            names, target = variable.parents or {variable.name}, f"`{variable.name}`"
            reason = f"{causes.reaching(names)} {target} ({variable.label}) through {error}"
            raise Refused(names, reason) from None

    def _parameters(self, symbols: Sequence[Symbol]) -> list[Value]:
        values = map(self._read.resolve, self._read(symbols))
        return [self._multiplied(x) if hasattr(x, "names") else np.asarray(x) for x in values]

    def _multiplied(self, value: Value) -> Value:
        if isinstance(value, Nonlinear) and value.names & self.multipliers:
            return Bilinear(in_units(value.formula, self._unit), value.shape)
        return value

    def _unit(self, predictor: Affine) -> Unit | None:
        """That of the predictor's largest variable of scores."""
        forms = [self.unconstrained[name] for name in sorted(predictor.names & self.scores)]
        if not (forms and self._remainder):
            return None
        scores, priors = max(forms, key=lambda x: x.size).matrix, self._unknowns.white_rows()[0]
        unit = Unit.of(self._slots.columns, scores.indices, predictor, priors)
        self.units += [unit] if unit else []
        return unit
