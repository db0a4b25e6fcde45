"""What will become of a model once its observed variables have rows.

With none, it is its prior, which nearly always has a closed form. That says nothing of the first
batch, so the model is also planned on a few made-up rows.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point

from conjmc.eliminate.causes import having
from conjmc.errors import FAILURES, Refused, quoted
from conjmc.graph.density.logp import runnable
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.hurdles import is_hurdle
from conjmc.plan import Plan, Planner
from conjmc.updating.template import Observed, Template, with_observed
from conjmc.updating.updatable import UpdatableModel

_UNREADABLE = (NotImplementedError, TypeError, Refused, *FAILURES)

_log = logging.getLogger("conjmc")


@dataclass(frozen=True)
class Outlook:
    """What a model will do with the data that it still lacks.

    `waiting` names that data, and `obstacles` say why `update` will refuse it. `route` is the one
    that the model takes with it, or empty if that is not known.
    """

    waiting: str
    route: str
    obstacles: Sequence[str]

    def __str__(self) -> str:
        if self.obstacles:
            return " ".join([f"{self.waiting}, and `update` will refuse them.", *self.obstacles])
        then = f" With them, the model takes the {self.route} route." if self.route else ""
        return f"{self.waiting}.{then}"


def look_ahead(graph: ModelGraph, read: Callable[[], UpdatableModel]) -> Outlook | None:
    """None if every observed variable has its data. Only otherwise is `read` called."""
    lacking = {v.name: what for v in graph.observed if (what := _lacking(graph, v))}
    if not lacking:
        return None
    what = "rows" if "rows" in lacking.values() else "rows above 0"
    waiting = f"{having(lacking.keys())} no {what} yet"
    try:
        updatable = read()
    except _UNREADABLE as error:
        return Outlook(waiting, "", [str(error)])
    # The others are halves of variables with gaps.
    templates = [x.template for name, x in updatable.summarisers.items() if name in lacking]
    if obstacles := [text for template in templates for text in _refusals(updatable, template)]:
        return Outlook(waiting, "", obstacles)
    if not templates or (plan := _plan_with_rows(graph, templates)) is None:
        return Outlook(waiting, "", [])
    if not plan.needs_sampler:
        return Outlook(waiting, plan.route, [])
    sampled = {variable.name for variable in plan.graph.free} & set[str]().union(
        *(part.names - part.integrated for part in plan.parts if part.is_sampler)
    )
    need = (
        f"With them, the model needs a sampler for {quoted(sampled)}: call `conjmc.sample` on a "
        "model that holds all the rows."
    )
    return Outlook(waiting, "", [need, *map(str, plan.causes)])


def warn_of_obstacles(graph: ModelGraph, read: Callable[[], UpdatableModel]) -> None:
    """Log it if the model waits for rows that `update` will refuse."""
    if (outlook := look_ahead(graph, read)) and outlook.obstacles:
        _log.warning("%s", outlook)


def _lacking(graph: ModelGraph, variable: Variable) -> str:
    if not graph.has_data(variable):
        return "rows"
    is_half = is_hurdle(variable) and not graph.observed_value(variable).any()
    return "rows above 0" if is_half else ""


def _refusals(updatable: UpdatableModel, template: Template) -> Iterator[str]:
    """Why no batch of this variable can be taken, whatever it holds."""
    try:
        updatable.check_separable(template.name)
    except ValueError as error:
        yield str(error)
    if not all(source.keys for source in template.inputs):
        yield f"A plain array varies with the rows of `{template.name}`. Wrap it in `pm.Data`."


def _plan_with_rows(graph: ModelGraph, templates: Sequence[Template]) -> Plan | None:
    """None if no rows that are valid could be made up."""
    names = {template.name for template in templates}
    others: list[Observed] = [(v, {}) for v in graph.observed if v.name not in names]
    for made_up in (_probe, _typical):
        with contextlib.suppress(*_UNREADABLE), np.errstate(all="ignore"):
            return Planner(with_observed(graph, [*others, *map(made_up, templates)])).draft
    return None


def _probe(template: Template) -> Observed:
    return template.observing(template.probe, template.name)


def _typical(template: Template) -> Observed:
    """With observations that the likelihood itself suggests, as the probe's may not suit it."""
    variable, data = _probe(template)
    if is_hurdle(variable):  # it takes any values that are not negative
        return variable, data
    graph = with_observed(template.graph, [(variable, data)])
    terms, aliases = runnable(graph, [support_point(variable.distributed)])
    [y] = evaluator(graph.known(template.point), {**graph.observations, **aliases})(terms)
    y = np.broadcast_to(y, graph.observed_value(variable).shape).astype(variable.symbol.dtype)
    return dataclasses.replace(variable, value=pt.constant(y)), data
