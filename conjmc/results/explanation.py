"""The plan in words."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.groups import FixedGroup
from conjmc.errors import Refusal, quoted
from conjmc.graph.model import Variable
from conjmc.results import markup
from conjmc.results.tree import Labels
from conjmc.routes.factor.read.part import LatentPart
from conjmc.solution import Solution
from conjmc.updating.intake import Intake
from conjmc.updating.outlook import look_ahead

SUMMARIES = {
    "exact": "the posterior has a closed form, and the draws are independent",
    "quadrature": "a few variables are integrated numerically, and the draws are independent",
    "collapsed": "a sampler runs on what is not conjugate, and the rest is drawn exactly",
    "gibbs": "blocks of variables are updated in turn, each given the others",
    "mcmc": "the model goes to pm.sample",
}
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

    @property
    def _summary(self) -> str:
        return f"{' for the data so far' * bool(self.outlook)}: {SUMMARIES[self.route]}."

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


def explain_solution(solution: Solution, labels: Labels | None = None) -> Explanation:
    graph, names = solution.graph, (labels.coords, labels.dims) if labels else ({}, {})
    outlook = None if solution.runs_chains else look_ahead(graph, lambda: Intake(graph, *names))
    treatments = {v.name: _treatment(solution, v) for v in solution.graph.free}
    return Explanation(solution.route, treatments, solution.refusals, str(outlook or ""))


def _treatment(solution: Solution, variable: Variable) -> str:
    name, plan = variable.name, solution.plan
    blocks = [refusal for refusal in solution.refusals if name in refusal.variables]
    if solution.route == "mcmc" or name in solution.left:
        # The first reason says why there is no closed form, the last why there is no short cut.
        handovers = [refusal for refusal in blocks if refusal in solution.handovers]
        planned = [refusal for refusal in blocks if refusal not in handovers]
        causes = list(dict.fromkeys(planned[:1] + (handovers or planned[-1:])))
        if solution.route == "mcmc" and _has_blocked_child(solution, name):
            causes = [replace(c, remedy="") if c.variables == {name} else c for c in causes]
        blocked = frozenset[str]().union(*(refusal.variables for refusal in solution.refusals))
        others = quoted(blocked) or "the rest of the model"
        return f"MCMC. {' '.join(map(str, causes))}" if causes else f"MCMC, along with {others}."
    if name in plan.closed_form.forms:
        return f"{_family(plan.closed_form, name)}, in closed form."
    for mixture in plan.mixtures:
        if name in mixture.given.integrated:
            return "Normal, given the scales and a Gamma weight for each Student-t observation."
        if name in mixture.graph.variables:
            return "Metropolis steps, with the coefficients or the Gamma weights integrated out."
    for latent in plan.latent:
        if name in latent.graph.variables:
            return _factor_role(latent, name)
    for part in plan.parts:
        if name in part.integrated:
            marginal = part.cases[0].marginal
            family = _family(marginal.at(marginal.coordinates.any_point).closed_form, name)
            return f"integrated out. {family}, in closed form given {quoted(part.remainder)}."
        if name in part.remainder:
            how = "enumeration" if variable.discrete else "quadrature"
            if any(part is sampled for sampled, _ in solution.sampled):
                how = "MCMC on the remainder"
            handovers = [refusal for refusal in blocks if refusal in solution.handovers]
            causes = [refusal for refusal in blocks if refusal not in handovers][:1]
            return " ".join([f"{how}.", *map(str, causes + handovers)])
    given_parents = f" given {quoted(variable.parents)}" if variable.parents else ""
    return f"drawn from its {variable.label} distribution{given_parents}: no data depends on it."


def _has_blocked_child(solution: Solution, name: str) -> bool:
    """Whether a child needs a sampler on its own account, so that no other prior would help."""
    children = {variable.name for variable in solution.graph.free if name in variable.parents}
    return any(name not in r.variables and children & r.variables for r in solution.refusals)


def _factor_role(part: LatentPart, name: str) -> str:
    how = "Normal given the rest" if part.softmax is None else "Hamiltonian and expansion steps"
    if name in part.score_names:
        count = part.model.latent
        return f"scores of a factor model with {count} component{'s' * (count != 1)}. {how}."
    if name in part.reading.priors:
        return f"loadings or offsets of a factor model. {how}."
    how = "Conjugate" if part.prior.log_density is None else "Metropolis steps"
    return f"a scale of a factor model. {how}, given sums of squares."


def _family(closed_form: ClosedForm, name: str) -> str:
    if name in closed_form.families:
        return f"{closed_form.families[name].parameters()['family']} posterior"
    text = "Normal posterior"
    for group in (*closed_form.groups, *(group for group, _ in closed_form.varying)):
        if name in group.forms:
            if isinstance(group, FixedGroup) and (
                given := closed_form.slots.owners(group.block.slot)
            ):
                text += f" given {quoted(given)}"
            if others := set(group.forms) - {name}:
                text += f", jointly with {quoted(others)}"
    return text
