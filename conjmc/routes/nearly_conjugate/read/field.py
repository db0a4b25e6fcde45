"""One pass over a model, which writes its density as terms in the unknowns of its field."""

import dataclasses
import math
from collections.abc import Mapping, Sequence, Set

import numpy as np

from conjmc.eliminate import causes, inputs
from conjmc.eliminate.conjugate import Conjugate
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.errors import Kind, Refused
from conjmc.forms.affine import Affine
from conjmc.forms.algebra import Value
from conjmc.forms.base import Unsupported
from conjmc.forms.expression import Expression, call, sigmoid
from conjmc.forms.nonlinear import Nonlinear, formula_of
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.nonlinear import NonlinearReader
from conjmc.graph.read.ordinal import plain_probits
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.nearly_conjugate.read import roles
from conjmc.routes.nearly_conjugate.read.likelihoods import log_density
from conjmc.routes.nearly_conjugate.read.sites import Sites

type Transform = str | tuple[float, float] | None  # its name, or the ends of an interval


class Field(Elimination):
    """The variables in `field` get unknowns. The rest is as for a remainder of the others.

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

    def __init__(self, graph: ModelGraph, field: Set[str], reference: Mapping[str, Array]) -> None:
        self.sites, self.ordered = Sites(), list[str]()
        self.unconstrained, self.transforms = dict[str, Affine](), dict[str, Transform]()
        aliases = {**graph.observations, **plain_probits(graph)}
        super().__init__(dataclasses.replace(graph, observations=aliases), field, reference)
        self.columns = self._slots.columns
        if self.refusals:
            raise Refused.of(next(iter(self.refusals.values())))
        for name, parts in self._unknowns.islands.items():
            reason = f"The map of `{name}` (ICAR) has {parts:,} unconnected parts, so its posterior"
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
            transform: Transform = roles.transform_of(variable)
            if roles.is_interval(variable):
                lower, upper = self._parameters([*variable.parameters.values()])
                transform = lower.item(), upper.item()
            self.transforms[name] = transform
            value, log_jacobian = constrained(formula_of(form), transform)
            self._define(variable, Nonlinear(value, shape) if transform else form)
            if isinstance(transform, tuple):
                self.sites.add(log_jacobian - np.log(transform[1] - transform[0]), shape)
            else:
                self._add(variable, self._forms[name], shape, log_jacobian)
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
            self._add(variable, y, y.shape)

    def _add(self, variable: Variable, value: Value, shape: Shape, more: Value = 0.0) -> None:
        try:
            self.sites.add(log_density(self._parameters, variable.node, value) + more, shape)
        except Unsupported as error:
            names, target = variable.parents or {variable.name}, f"`{variable.name}`"
            reason = f"{causes.reaching(names)} {target} ({variable.label}) through {error}"
            raise Refused(names, reason) from None

    def _parameters(self, symbols: Sequence[Symbol]) -> list[Value]:
        values = map(self._read.resolve, self._read(symbols))
        return [x if hasattr(x, "names") else np.asarray(x) for x in values]


def constrained(free: Expression, transform: Transform) -> tuple[Expression, Expression]:
    """A variable's value, and the log Jacobian, from its unconstrained coordinate."""
    if isinstance(transform, tuple) or transform == "logodds":
        lower, upper = transform if isinstance(transform, tuple) else (0.0, 1.0)
        share = sigmoid(free) * (upper - lower)
        return share + lower, call("log", share * sigmoid(-free))
    return (call("exp", free), free) if transform else (free, free * 0.0)
