"""The plan in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from conjmc.errors import Refusal, quoted
from conjmc.graph.model import Variable
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.plan import Plan

_SUMMARIES = {
    "exact": "the posterior has a closed form, and the draws are independent",
    "mcmc": "the model goes to pm.sample",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `conjmc.sample` would do with a model.

    Attributes
    ----------
    route
        The route's name.
    treatments
        What happens to each free variable, and why.
    refusals
        Everything that stands between the model and a closed form.
    """

    route: str
    treatments: Mapping[str, str]
    refusals: Sequence[Refusal]

    def _lines(self) -> list[tuple[str, str]]:
        others = [
            ("(model)", str(r)) for r in self.refusals if r.variables.isdisjoint(self.treatments)
        ]
        return [*self.treatments.items(), *others]

    def __repr__(self) -> str:
        lines = [f"  {name}: {text}" for name, text in self._lines()]
        return "\n".join([f"Route {self.route}: {_SUMMARIES[self.route]}.", *lines])

    def _repr_html_(self) -> str:
        table = pd.DataFrame(self._lines(), columns=["variable", "treatment"])
        with pd.option_context("display.max_colwidth", None):
            rows = table.to_html(index=False, justify="left")
        return f"<p>Route <b>{self.route}</b>: {_SUMMARIES[self.route]}.</p>{rows}"


def explain_plan(plan: Plan) -> Explanation:
    treatments = {variable.name: _treatment(plan, variable) for variable in plan.graph.free}
    return Explanation(plan.route, treatments, plan.refusals)


def _treatment(plan: Plan, variable: Variable) -> str:
    if plan.closed_form is not None:
        return _exact_treatment(plan.closed_form, variable)
    for refusal in plan.refusals:
        if variable.name in refusal.variables:
            return f"MCMC. {refusal}"
    blocked = frozenset[str]().union(*(refusal.variables for refusal in plan.refusals))
    return f"MCMC, along with {quoted(blocked) or 'the rest of the model'}."


def _exact_treatment(closed_form: ClosedForm, variable: Variable) -> str:
    name = variable.name
    if name in closed_form.families:
        return f"{closed_form.families[name].parameters()['family']} posterior, in closed form."
    for group in closed_form.groups:
        if name in group.forms:
            others, given = set(group.forms) - {name}, closed_form.slots.owners(group.block.slot)
            jointly = f", jointly with {quoted(others)}" if others else ""
            condition = f" given {quoted(given)}" if given else ""
            return f"Normal posterior{condition}{jointly}, in closed form."
    given_parents = f" given {quoted(variable.parents)}" if variable.parents else ""
    return f"drawn from its {variable.label} distribution{given_parents}: no data depends on it."
