"""The posterior, in closed form or by quadrature."""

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
from conjmc.families.fixed import reshaped
from conjmc.families.priors import IMPROPER_PRIORS
from conjmc.results import display, new_data, summary
from conjmc.results.distributions import Distributions
from conjmc.results.tree import Labels, check_request, to_tree
from conjmc.solvers.run import run
from conjmc.solvers.solution import Solution


class Posterior:
    """A model's posterior, free of Monte Carlo error. Get one from `conjmc.posterior`.

    It is immutable: a later `pm.set_data` does not reach it.
    """

    def __init__(self, solution: Solution, labels: Labels) -> None:
        self._solution, self._graph, self._labels = solution, solution.graph, labels
        self._distributions = Distributions(solution)

    def __getitem__(self, name: str) -> Frozen:
        """A free variable's elementwise marginals, as a frozen SciPy distribution of its shape."""
        variable = self._graph.variables.get(name)
        if variable is None or variable.observed:
            free = quoted(variable.name for variable in self._graph.free)
            raise KeyError(f"`{name}` is not a free variable; those are {free}")
        return self._distributions.marginal(variable)

    @property
    def parameters(self) -> dict[str, dict[str, Any]]:
        """Each block's `family` and hyperparameters, in PyMC's names.

        Jointly Gaussian variables are one block, named for all of them, and are ravelled end to
        end. Where a block has `given`, its precision is `tau` times that variable's. A block that
        is conjugate only given quadrature's variables has just its `family` and `given`.
        """
        return display.parameters(self._solution)

    @property
    def log_evidence(self) -> float:
        """log p(data), with every constant."""
        free = self._graph.free
        if improper := [v.name for v in free if v.node and v.kind in IMPROPER_PRIORS]:
            raise ValueError(f"there is no evidence: the prior of {quoted(improper)} is improper")
        if altered := [*self._graph.potentials, *(v.name for v in free if v.transform)]:
            raise ValueError(
                f"there is no evidence: {quoted(altered)} leaves the prior unnormalised"
            )
        integrals = sum(quadrature.log_evidence for quadrature in self._solution.quadratures)
        return float(self._solution.plan.closed_form.log_evidence + integrals)

    @property
    def error(self) -> float:
        """Quadrature's estimate of its error in `log_evidence`; 0 on the exact route."""
        return float(sum(quadrature.error for quadrature in self._solution.quadratures))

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
        return summary.summarize(self._solution, self._labels, self._marginals, ci_prob, rng)

    def predictive(self, name: str, data: Mapping[str, Any] | None = None) -> Frozen:
        """The distribution of a new observation of `name`, pointwise.

        It has one element for each set of parameters: a scalar if the observations are
        identically distributed. `data` gives new values for `pm.Data` inputs.
        """
        variable = self._graph.whole(name)
        inputs = new_data.checked(self._solution, self._labels, variable, data) if data else {}
        frozen, shape = self._distributions.predictive(variable, inputs)
        if variable.support_ndim or len(shape) != len(variable.axes) or len(shape) < 2:
            return frozen
        return reshaped(frozen, lambda x: x.transpose(variable.axes), shape)

    def sample(self, draws: int = 1000, *, chains: int = 4, random_seed: Any = None) -> xr.DataTree:
        """Independent joint draws, laid out as by `pm.sample`."""
        names = check_request(self._graph, draws, chains, None)
        rng = get_random_generator(random_seed)
        try:
            return to_tree(
                self._graph, self._labels, names, run(self._solution, draws, chains, rng)
            )
        except Refused as refused:
            raise NotConjugateError(str(refused)) from None

    @functools.cached_property
    def _marginals(self) -> dict[str, Frozen]:
        found = {}
        for variable in self._graph.free:
            try:
                found[variable.name] = self._distributions.marginal(variable)
            except NotConjugateError:
                continue
        return found

    def _moment(self, method: str) -> xr.Dataset:
        values: dict[str, Array] = {
            name: np.asarray(getattr(marginal, method)())
            for name, marginal in self._marginals.items()
        }
        dataset = self._labels.dataset(values)
        dataset.attrs.clear()
        return dataset

    def __repr__(self) -> str:
        lines = (f"  {name} ~ {text}" for name, text in display.describe(self.parameters).items())
        return "\n".join([f"Posterior, {self._solution.route} route", *lines])

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{html.escape(name)}</th>"
            f"<td style='text-align: left'>{html.escape(text)}</td></tr>"
            for name, text in display.describe(self.parameters).items()
        )
        return f"<p>Posterior, <b>{self._solution.route}</b> route</p><table>{rows}</table>"
