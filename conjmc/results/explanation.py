"""The plan in words."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from conjmc.errors import Refusal, quoted
from conjmc.graph.model import Variable
from conjmc.plan import Plan
from conjmc.results import markup
from conjmc.results.tree import Labels
from conjmc.updating.outlook import look_ahead
from conjmc.updating.updatable import UpdatableModel

_MOST_UNGROUPED = 12
_MOST_IN_LINE = 6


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
    outlook
        If an observed variable has no rows yet, what will happen once it has. The rest is about
        the model as it stands.
    """

    route: str
    treatments: Mapping[str, str]
    refusals: Sequence[Refusal]
    outlook: str = ""
    _method: str = ""

    @property
    def _summary(self) -> str:
        return f"{' for the data so far' * bool(self.outlook)}: {self._method}."

    def _lines(self) -> list[tuple[list[str], str]]:
        """In a long plan, variables that are treated alike share a line, and obstacles lead."""
        lines = [([name], text) for name, text in self.treatments.items()]
        others = [
            (["(model)"], str(r)) for r in self.refusals if r.variables.isdisjoint(self.treatments)
        ]
        if len(lines) <= _MOST_UNGROUPED:
            return (self._said_once() if self.route == "mcmc" else lines) + others
        alike: dict[str, list[str]] = {}
        for name, text in self.treatments.items():
            alike.setdefault(_unnamed(text), []).append(name)
        blocked = frozenset[str]().union(*(refusal.variables for refusal in self.refusals))
        grouped = [
            (names, text if len(names) > 1 else self.treatments[names[0]])
            for text, names in alike.items()
        ]
        return others + sorted(grouped, key=lambda line: blocked.isdisjoint(line[0]))

    def _said_once(self) -> list[tuple[list[str], str]]:
        """Equal treatments share a line, and a cause that several lines give gets its own."""
        alike: dict[str, list[str]] = {}
        for name, text in self.treatments.items():
            alike.setdefault(text, []).append(name)
        lines, shared = [(names, text) for text, names in alike.items()], []
        for cause in map(str, self.refusals):
            if sum(cause in text for _, text in lines) > 1:
                lines = [(names, text.replace(f" {cause}", "")) for names, text in lines]
                shared.append((["(model)"], cause))
        return lines + shared

    def __repr__(self) -> str:
        lines = [_line_as_text(names, text) for names, text in self._lines()]
        return "\n".join(filter(None, [f"Route {self.route}{self._summary}", self.outlook, *lines]))

    def _repr_html_(self) -> str:
        rows = [[_names_as_html(names), markup.prose(text)] for names, text in self._lines()]
        return markup.block(
            f"<p>Route <b>{self.route}</b>{self._summary}</p>",
            *[f"<p>{markup.prose(self.outlook)}</p>"] * bool(self.outlook),
            markup.table(["variable", "treatment"], rows),
        )


def _unnamed(treatment: str) -> str:
    """Without a variable's partners in its Gaussian block, which differ for each of them."""
    return re.sub(r"jointly with (`[^`]*`(, )?)+( and \d+ more)?", "jointly with others", treatment)


def _line_as_text(names: Sequence[str], treatment: str) -> str:
    if len(names) <= _MOST_IN_LINE:
        return f"  {', '.join(names)}: {treatment}"
    listed = textwrap.wrap(", ".join(names), 90, break_long_words=False, break_on_hyphens=False)
    return "\n      ".join([f"  {len(names)} variables: {treatment}", *listed])


def _names_as_html(names: Sequence[str]) -> str:
    marked = [markup.code(name) for name in names]
    if len(names) <= _MOST_IN_LINE:
        return ", ".join(marked)
    return markup.folded(
        f"{', '.join(marked[:3])} and {len(names) - 3} more", ", ".join(marked[3:])
    )


def explain_plan(plan: Plan, labels: Labels | None = None) -> Explanation:
    graph, names = plan.graph, (labels.coords, labels.dims) if labels else ({}, {})
    outlook = (
        None if plan.needs_sampler else look_ahead(graph, lambda: UpdatableModel(graph, *names))
    )
    treatments = {v.name: _treatment(plan, v) for v in plan.graph.free}
    return Explanation(plan.route, treatments, plan.refusals, str(outlook or ""), plan.summary)


def _treatment(plan: Plan, variable: Variable) -> str:
    name = variable.name
    part = next((part for part in plan.parts if name in part.names), None)
    blocks = [refusal for refusal in plan.refusals if name in refusal.variables]
    handovers = [refusal for refusal in blocks if refusal in plan.handovers]
    planned = [refusal for refusal in blocks if refusal not in handovers]
    if plan.route == "mcmc" or (part and part is plan.fallback):
        # The first reason says why there is no closed form, the last why there is no short cut.
        causes = list(dict.fromkeys(planned[:1] + (handovers or planned[-1:])))
        if plan.route == "mcmc" and _has_blocked_child(plan, name):
            causes = [replace(c, remedy="") if c.variables == {name} else c for c in causes]
        blocked = frozenset[str]().union(*(refusal.variables for refusal in plan.refusals))
        others = quoted(blocked) or "the rest of the model"
        return f"MCMC. {' '.join(map(str, causes))}" if causes else f"MCMC, along with {others}."
    if part:
        causes = [] if name in part.integrated or not part.refusals else planned[:1] + handovers
        return " ".join([part.describe(name), *map(str, causes)])
    given_parents = f" given {quoted(variable.parents)}" if variable.parents else ""
    return f"drawn from its {variable.label} distribution{given_parents}: no data depends on it."


def _has_blocked_child(plan: Plan, name: str) -> bool:
    """Whether a child needs a sampler on its own account, so that no other prior would help."""
    children = {variable.name for variable in plan.graph.free if name in variable.parents}
    return any(name not in r.variables and children & r.variables for r in plan.refusals)
