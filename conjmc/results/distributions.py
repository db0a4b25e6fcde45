"""Marginal and predictive distributions, from whichever part of a plan holds the variables."""

import math
from collections.abc import Mapping, Set

import numpy as np

from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.marginal import Evaluation
from conjmc.eliminate.remainder import Case
from conjmc.errors import NotConjugateError, quoted
from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.forms.affine import Affine
from conjmc.graph.model import Variable
from conjmc.graph.read import hurdles
from conjmc.numerics.arrays import Array, Shape
from conjmc.plan import Plan
from conjmc.results import gaussian, grid_marginals, predictive
from conjmc.results.grid_mixtures import QuadratureRule, deep_rule, mix


class Distributions:
    """The distributions of a solved `plan`. Each is worked out once."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._rules = plan, dict[int, QuadratureRule]()
        self._marginals: dict[str, Frozen] = {}

    def marginal(self, variable: Variable) -> Frozen:
        """Elementwise, with the variable's shape and the user's order of axes."""
        if variable.name not in self._marginals:
            self._marginals[variable.name] = self._marginal(variable)
        shape = self.plan.any_point[variable.name].shape
        return reshaped(self._marginals[variable.name], variable.to_user_axes, shape)

    def predictive(self, variable: Variable, data: Mapping[str, Array]) -> tuple[Frozen, Shape]:
        """In the order of axes of the variable's symbol."""
        if predictive.is_split(variable):
            halves = hurdles.halves(self.plan.graph, variable)
            first, second = (self._rule(half.parents, variable.name) for half in halves)
            if first is not second:  # no remainder links them
                gate, positive = (self.predictive(half, data) for half in halves)
                return predictive.hurdle(gate, positive)
        rule = self._rule(variable.parents, variable.name)
        if rule is None:
            graph = self.plan.graph.with_data(data)
            frozen, shape, _ = predictive.given(graph, variable, self.plan.closed_form, {})
            return frozen, shape

        def component(case: Case, state: Evaluation) -> tuple[Frozen, Shape, bool]:
            graph = self.plan.graph.observing(case.values).with_data(data)
            return predictive.given(graph, variable, state.closed_form, state.values)

        fitted = rule.quadrature.marginalised.graph
        mixture = mix(rule, max(map(np.size, data.values()), default=fitted.input_size), component)
        return mixture, mixture.shape

    def _marginal(self, variable: Variable) -> Frozen:
        name, closed_form = variable.name, self.plan.closed_form
        if name in closed_form.forms:
            return _integrated(closed_form, name)
        if not any(name in q.marginalised.graph.variables for q in self.plan.quadratures):
            frozen, _ = self.predictive(self.plan.graph.whole(name), {})
            try:
                return frozen.marginals() if variable.support_ndim else frozen
            except AttributeError:
                raise NotConjugateError(f"`{name}` has no marginals in closed form") from None
        rule = self._rule({name}, name)
        assert rule is not None
        if name in rule.quadrature.marginalised.remainder:
            return grid_marginals.of_variable(rule, name)
        shape = self.plan.any_point[name].shape

        def component(_: Case, state: Evaluation) -> tuple[Frozen, Shape, bool]:
            return _integrated(state.closed_form, name), shape, False

        return mix(rule, math.prod(shape), component)

    def _rule(self, names: Set[str], wanted: str) -> QuadratureRule | None:
        """The nodes of the part that holds `names`; None if no quadrature does."""
        for index, quadrature in enumerate(self.plan.quadratures):
            held = quadrature.marginalised.graph.variables.keys()
            if held.isdisjoint(names):
                continue
            if not held >= names:
                raise NotConjugateError(
                    f"`{wanted}` has no closed form: it joins "
                    f"{quoted(names - held)} to {quoted(names & held)}"
                )
            if index not in self._rules:
                self._rules[index] = deep_rule(quadrature)
            return self._rules[index]
        return None


def _integrated(closed_form: ClosedForm, name: str) -> Frozen:
    if name in closed_form.families:
        return closed_form.families[name].marginals()
    form = closed_form.forms[name]
    assert isinstance(form, Affine)
    return gaussian.joint(closed_form, form).elementwise()
