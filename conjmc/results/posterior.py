"""The posterior in closed form."""

import functools
import html
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import get_random_generator

from conjmc.arrays import Array
from conjmc.errors import NotConjugateError, Refused, quoted
from conjmc.families.base import Frozen
from conjmc.families.priors import IMPROPER_PRIORS
from conjmc.planning.plan import Plan
from conjmc.results import display, marginals, new_data, predictive, summary
from conjmc.results.tree import Labels, check_request, draw_tree


class Posterior:
    """A model's posterior, free of Monte Carlo error. Get one from `conjmc.posterior`.

    It is immutable: a later `pm.set_data` does not reach it.
    """

    def __init__(self, plan: Plan, labels: Labels) -> None:
        assert plan.closed_form is not None
        self._plan, self._closed_form, self._labels = plan, plan.closed_form, labels

    def __getitem__(self, name: str) -> Frozen:
        """A free variable's elementwise marginals, as a frozen SciPy distribution of its shape."""
        variable = self._plan.graph.variables.get(name)
        if variable is None or variable.observed:
            free = quoted(variable.name for variable in self._plan.graph.free)
            raise KeyError(f"`{name}` is not a free variable; those are {free}")
        return marginals.of_variable(self._plan, variable)

    @property
    def parameters(self) -> dict[str, dict[str, Any]]:
        """Each block's `family` and hyperparameters, in PyMC's names.

        Jointly Gaussian variables are one block, named for all of them, and are ravelled end to
        end. Where a block has `given`, its precision is `tau` times that variable's.
        """
        return display.parameters(self._plan.graph, self._closed_form)

    @property
    def log_evidence(self) -> float:
        """log p(data), with every constant."""
        free = self._plan.graph.free
        if improper := [v.name for v in free if v.node and v.kind in IMPROPER_PRIORS]:
            raise ValueError(f"there is no evidence: the prior of {quoted(improper)} is improper")
        return self._closed_form.log_evidence

    @property
    def error(self) -> float:
        """The error in `log_evidence` from numerical integration."""
        return 0.0

    def mean(self) -> xr.Dataset:
        """The means of the free variables, except predictions that have no closed form."""
        return self._moment("mean")

    def std(self) -> xr.Dataset:
        """The standard deviations of the variables that `mean` has."""
        return self._moment("std")

    def summary(self, ci_prob: float | None = None, *, random_seed: Any = 0) -> pd.DataFrame:
        """Mean, sd and an equal-tailed interval for each element, Deterministics included.

        `ci_prob` defaults to ArviZ's. The `source` column marks the rows that had to come from
        draws, which `random_seed` seeds.
        """
        rng = get_random_generator(random_seed)
        return summary.summarize(self._plan, self._labels, self._marginals, ci_prob, rng)

    def predictive(self, name: str, data: Mapping[str, Any] | None = None) -> Frozen:
        """The distribution of a new observation of `name`, pointwise.

        It has one element for each set of parameters: a scalar if the observations are
        identically distributed. `data` gives new values for `pm.Data` inputs.
        """
        graph = self._plan.graph
        parts = predictive.parts_of(graph, name)
        if data:
            graph = new_data.applied(self._plan, self._labels, parts, data)
        return predictive.of_variable(graph, self._closed_form, name)

    def sample(self, draws: int = 1000, *, chains: int = 4, random_seed: Any = None) -> xr.DataTree:
        """Independent joint draws, laid out as by `pm.sample`."""
        names = check_request(self._plan, draws, chains, None)
        rng = get_random_generator(random_seed)
        try:
            return draw_tree(self._plan, self._labels, names, draws, chains, rng)
        except Refused as refused:
            raise NotConjugateError(str(refused)) from None

    @functools.cached_property
    def _marginals(self) -> dict[str, Frozen]:
        found = {}
        for variable in self._plan.graph.free:
            try:
                found[variable.name] = marginals.of_variable(self._plan, variable)
            except NotConjugateError:
                continue
        return found

    def _moment(self, method: str) -> xr.Dataset:
        values: dict[str, Array] = {
            name: np.asarray(getattr(marginal, method)())
            for name, marginal in self._marginals.items()
        }
        return self._labels.dataset(values).drop_attrs()

    def __repr__(self) -> str:
        lines = (f"  {name} ~ {text}" for name, text in display.describe(self.parameters).items())
        return "\n".join([f"Posterior, {self._plan.route} route", *lines])

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{html.escape(name)}</th>"
            f"<td style='text-align: left'>{html.escape(text)}</td></tr>"
            for name, text in display.describe(self.parameters).items()
        )
        return f"<p>Posterior, <b>{self._plan.route}</b> route</p><table>{rows}</table>"
