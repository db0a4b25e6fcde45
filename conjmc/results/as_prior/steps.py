"""The step that `pm.sample` takes in a carried category, which PyMC does not know for one.

Its usual Metropolis step would propose values past the last category, and index with them.
"""

from collections.abc import Sequence
from typing import Any

import pymc as pm
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.arraystep import ArrayStep
from pymc.step_methods.compound import Competence
from pymc.util import get_value_vars_from_user_vars

from conjmc.graph.read.carried import CarriedRV
from conjmc.graph.read.supports import finite_support
from conjmc.graph.walk import Symbol


class CarriedCategoricalGibbs(pm.CategoricalGibbsMetropolis):  # type: ignore[misc]
    """PyMC's own step, told the number of categories by the old prior."""

    name = "carried_categorical_gibbs"

    def __init__(
        self,
        vars: Sequence[Symbol],
        *,
        model: Any = None,
        rng: Any = None,
        initial_point: Any = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
    ) -> None:
        model = pm.modelcontext(model)
        values = get_value_vars_from_user_vars(vars, model)
        counts = [count for x in values for count in _categories(model.values_to_rvs[x])]
        self.dimcats, self.shuffle_dims = list(enumerate(counts)), True
        self.astep = self.astep_unif
        logp = model.compile_logp(**(compile_kwargs or {}))
        ArrayStep.__init__(self, values, [logp], blocked=blocked, rng=rng)

    @staticmethod
    def competence(var: Symbol) -> Any:
        can_move = min(_categories(var), default=0) > 1
        return Competence.IDEAL if can_move else Competence.INCOMPATIBLE


def offer_to_pymc() -> None:
    if CarriedCategoricalGibbs not in STEP_METHODS:
        STEP_METHODS.append(CarriedCategoricalGibbs)


def _categories(symbol: Symbol) -> list[int]:
    """How many each element has, if the variable is a carried Bernoulli or Categorical."""
    if not isinstance(op := symbol.owner.op, CarriedRV):
        return []
    graph = op.posterior.graph
    if (variable := graph.variables[op.key]).kind not in ("Bernoulli", "Categorical"):
        return []
    return [len(finite_support(graph, variable) or ())] * op.posterior.point[op.key].size
