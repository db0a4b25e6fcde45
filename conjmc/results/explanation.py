"""The plan in words."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
        Everything that stands between the model and a closed form, with what decided the route
        first. Each has `variables`, a `reason`, a `kind` and, rarely, a `remedy`.
    outlook
        If an observed variable has no rows yet, what will happen once it has. The rest is about
        the model as it stands.
    """

    route: str
    treatments: Mapping[str, str]
    refusals: Sequence[Refusal]
    outlook: str = ""
    _method: str = ""
    _causes: Sequence[str] = ()
    _descriptions: Mapping[str, str] = field(default_factory=dict)  # treatments without causes

    @property
    def _summary(self) -> str:
        return f"{' for the data so far' * bool(self.outlook)}: {self._method}."

    @property
    def _remarks(self) -> list[str]:
        return list(filter(None, [*self._causes, self.outlook]))

    def _lines(self) -> list[tuple[list[str], str]]:
        """Variables that are treated alike share a line. In a long plan, the exceptions lead."""
        is_long, alike = len(self._descriptions) > _MOST_UNGROUPED, dict[str, list[str]]()
        for name, text in self._descriptions.items():
            alike.setdefault(_unnamed(text) if is_long else text, []).append(name)
        lines = [(x, text if len(x) > 1 else self._descriptions[x[0]]) for text, x in alike.items()]
        return sorted(lines, key=lambda line: len(line[0])) if is_long else lines

    def __repr__(self) -> str:
        lines = [_line_as_text(names, text) for names, text in self._lines()]
        return "\n".join([f"Route {self.route}{self._summary}", *self._remarks, *lines])

    def _repr_html_(self) -> str:
        rows = [[_names_as_html(names), markup.prose(text)] for names, text in self._lines()]
        return markup.block(
            f"<p>Route <b>{self.route}</b>{self._summary}</p>",
            *(f"<p>{markup.prose(remark)}</p>" for remark in self._remarks),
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


def explain_plan(plan: Plan, labels: Labels) -> Explanation:
    graph, outlook = plan.graph, None
    if not plan.needs_sampler:
        outlook = look_ahead(graph, lambda: UpdatableModel(graph, labels.coords, labels.dims))
    descriptions = {variable.name: _describe(plan, variable) for variable in graph.free}
    treatments = {
        name: " ".join([text, *(str(cause) for cause in plan.causes if name in cause.variables)])
        for name, text in descriptions.items()
    }
    ahead, causes = str(outlook or ""), list(map(str, plan.causes))
    return Explanation(
        plan.route, treatments, plan.refusals, ahead, plan.summary, causes, descriptions
    )


def _describe(plan: Plan, variable: Variable) -> str:
    for part in plan.parts:
        # On the mcmc route PyMC gets the whole model, with what no data depends on.
        if part is plan.fallback if plan.route == "mcmc" else variable.name in part.names:
            return part.describe(variable.name)
    given_parents = f" given {quoted(variable.parents)}" if variable.parents else ""
    return f"drawn from its {variable.label} distribution{given_parents}: no data depends on it."
