"""One variable's density, with its parameters read as forms."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from conjmc.eliminate import causes, links
from conjmc.eliminate.links import Link, Unlinked
from conjmc.eliminate.slots import Slots
from conjmc.errors import Refused
from conjmc.families.likelihoods import Likelihood, Role
from conjmc.forms import algebra
from conjmc.forms.affine import Affine
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.gaussian.rows import Noise
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.rules import FormReader
from conjmc.numerics.arrays import Array, Shape


@dataclass(frozen=True)
class ParsedVariable:
    """A variable with its parameters read as forms."""

    graph: ModelGraph
    variable: Variable
    parameters: Mapping[str, Value]
    read: FormReader

    @classmethod
    def of(cls, graph: ModelGraph, variable: Variable, read: FormReader) -> "ParsedVariable":
        values = read(list(variable.parameters.values()))
        return cls(graph, variable, dict(zip(variable.parameters, values, strict=True)), read)

    @property
    def constants(self) -> dict[str, Array]:
        items = self.parameters.items()
        return {name: np.asarray(x, dtype=float) for name, x in items if not isinstance(x, Form)}

    def batch_shape(self) -> Shape:
        """The batch shape that the parameters broadcast to."""
        assert self.variable.distribution is not None
        shapes = map(shape_of, self.parameters.values())
        pairs = zip(shapes, self.variable.distribution.core_ndims, strict=True)
        return np.broadcast_shapes(*(shape[: len(shape) - core] for shape, core in pairs))

    def support_shape(self) -> Shape:
        """The shape of one vector or matrix, which the last parameter with such axes has."""
        if not (ndim := self.variable.support_ndim):
            return ()
        assert self.variable.distribution is not None
        pairs = zip(self.parameters.values(), self.variable.distribution.core_ndims, strict=True)
        return shape_of([value for value, core in pairs if core][-1])[-ndim:]

    def refuse(self, parameter: str, how: str = "") -> Refused:
        """`how` its variables reach the parameter. By default their priors do not suit it."""
        form, variable = self.parameters[parameter], self.variable
        names = form.names if isinstance(form, Form) else frozenset()
        if isinstance(form, Opaque):
            how = f"through {form.through}" if form.through else "but cannot be integrated out"
        elif not how:
            labels = " or ".join(sorted({self.graph.variables[name].label for name in names}))
            how = f"in a form for which the {labels} prior is not conjugate"
        target = f"the `{parameter}` of `{variable.name}` ({variable.label})"
        reason = f"{causes.reaching(names)} {target} {how}"
        return Refused(names or variable.parents or [variable.name], reason)

    def require_constant(self, *except_for: str) -> None:
        for name, value in self.parameters.items():
            if isinstance(value, Form) and name not in except_for:
                raise self.refuse(name, "where no prior is conjugate")

    @contextlib.contextmanager
    def reading(self, parameter: str, linear: bool = False) -> Iterator[Value]:
        """Give failures to link this parameter their context."""
        if isinstance(self.parameters[parameter], Opaque):
            raise self.refuse(parameter)
        try:
            yield self.read.resolve(self.parameters[parameter], linear)
        except Unlinked as error:
            raise self.refuse(parameter, str(error)) from None
        except ValueError as error:
            raise ValueError(f"invalid `{parameter}`: {error}") from error

    def link(self, likelihood: Likelihood, slots: Slots) -> tuple[Link, dict[str, Array]]:
        """The link to the conjugate parameter, and the values of the other parameters."""
        self.require_constant(likelihood.parameter)
        others = {k: x for k, x in self.constants.items() if k != likelihood.parameter}
        with self.reading(likelihood.parameter) as value:
            if likelihood.role is Role.POSITIVE:
                return links.positive_link(value, likelihood.exponent(**others), slots), others
            return links.probability_link(value, slots, likelihood.role is Role.SIMPLEX), others

    def mean(self) -> Affine:
        if "mu" not in self.parameters:
            return Affine.constant(np.zeros(()))
        with self.reading("mu", linear=True) as value:
            try:
                return algebra.as_affine(value)
            except Unsupported:
                raise Unlinked("with a prior that is not Normal") from None

    def noise(self, shape: Shape, slots: Slots) -> Noise:
        if self.variable.kind == "MvNormal":
            with self.reading("cov") as cov:
                return links.vector_noise(cov, shape, slots)
        with self.reading("sigma") as sigma:
            return links.scalar_noise(sigma, shape, slots)
