"""The posterior, in closed form or by quadrature."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.data.alignment import SeenLabels
from conjmc.data.codes import Reading
from conjmc.errors import ImproperError, NotConjugateError, quoted, without_fallback
from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.graph.density.normalised import why_unnormalised
from conjmc.graph.read.pymc_model import model_in_context
from conjmc.graph.rows.inputs import is_given_by_label
from conjmc.options import check_counts, generator
from conjmc.plan import Plan, Planner, plan_without_sampling
from conjmc.results import display, hyperparameters, new_data, summary
from conjmc.results.as_prior.variables import write_prior
from conjmc.results.decisions.difference import uplift
from conjmc.results.decisions.elements import Elements
from conjmc.results.decisions.ranking import best
from conjmc.results.distributions import Distributions
from conjmc.results.evidence import no_evidence
from conjmc.results.labelled import LabelledVectors, over_labels
from conjmc.results.observations import Observations
from conjmc.results.prior_support import why_prior_is_cut_off
from conjmc.results.shared_model import SharedModel
from conjmc.results.tree import stored_names, to_tree
from conjmc.run import run
from conjmc.updating import extension, storage
from conjmc.updating.absorbed import AbsorbedData, merged, new_origin


class Posterior:
    """A model's posterior, free of Monte Carlo error. Get one from `conjmc.posterior`.

    It is immutable: a later `pm.set_data` does not reach it. It pickles, for joblib and
    multiprocessing; to keep one, use `save`.

    Examples
    --------
    >>> with pm.Model(coords={"arm": ["a", "b"]}):
    ...     p = pm.Beta("p", 1, 1, dims="arm")
    ...     y = pm.Binomial("y", pm.Data("n", [8, 8]), p, observed=[2, 5], dims="arm")
    ...     post = conjmc.posterior()
    >>> post["p"].mean()
    array([0.3, 0.6])
    >>> post.update({"n": [10, 10], "y": [1, 9]})["p"].mean()
    array([0.2 , 0.75])
    >>> post.best("p")["probability_best"].idxmax()
    'b'
    >>> post.uplift("p", of="b", over="a")["mean"].round(2).item()
    0.3
    """

    def __init__(self, model: SharedModel, statistics: AbsorbedData | None = None) -> None:
        """Given `statistics`, or else the model's own rows. It is solved when first read."""
        self._model, self._statistics = model, statistics
        self._graph, self._labels = model.graph, model.labels
        self._origin = "" if statistics else new_origin()

    @property
    def route(self) -> str:
        """`exact` or `quadrature`."""
        return self._plan.route

    def __getitem__(self, name: str) -> Frozen:
        """A free variable's elementwise marginals, as a frozen SciPy distribution of its shape."""
        variable = self._graph.variables.get(_as_name(name))
        if variable is None or variable.observed:
            free = quoted(variable.name for variable in self._graph.free)
            raise KeyError(f"`{name}` is not a free variable; those are {free}")
        return self._distributions.marginal(variable)

    def __contains__(self, name: object) -> bool:
        return any(variable.name == name for variable in self._graph.free)

    @property
    def parameters(self) -> dict[str, dict[str, Any]]:
        """Each block's `family` and hyperparameters, in PyMC's names.

        Jointly Gaussian variables are one block, named for all of them, and are ravelled end to
        end. Where a block has `given`, its precision is `tau` times that variable's. A block that
        is conjugate only given quadrature's variables has just its `family` and `given`.
        """
        return hyperparameters.parameters(self._plan)

    @property
    def log_evidence(self) -> float:
        """log p(data) of all the data absorbed so far, with every constant.

        Raises
        ------
        ValueError
            Unless every prior and likelihood is known to be normalised, and no prior reaches
            values that are invalid for a child.
        """
        if self._statistics and self._statistics.discounted:
            raise no_evidence("`discount` has forgotten part of the data")
        if reason := why_unnormalised(self._graph) or self._why_cut_off:
            raise no_evidence(reason)
        integrals = sum(quadrature.log_evidence for quadrature in self._plan.quadratures)
        constant = self._solved[1] - self._graph.carried.log_normalizer
        return float(self._plan.closed_form.log_evidence + integrals + constant)

    @property
    def error(self) -> float:
        """Quadrature's estimate of its error in `log_evidence`; 0 on the exact route."""
        return float(sum(quadrature.error for quadrature in self._plan.quadratures))

    def mean(self) -> xr.Dataset:
        """The means of the free variables, except predictions that have no closed form."""
        return self._moment("mean")

    def std(self) -> xr.Dataset:
        """The standard deviations of the variables that `mean` has."""
        return self._moment("std")

    def summary(
        self,
        ci_prob: float | None = None,
        *,
        var_names: str | Iterable[str] | None = None,
        random_seed: Any = 0,
    ) -> pd.DataFrame:
        """Mean, sd and an equal-tailed interval for each element, Deterministics included.

        As in ArviZ, `var_names` picks variables, or leaves out those marked as `"~name"`, and
        `ci_prob` defaults to its setting. The `source` column marks the rows that had to come
        from draws, which `random_seed` seeds.
        """
        names, rng = summary.selected(self._graph, var_names), generator(random_seed)
        marginals = self._marginals_of(names)
        return summary.summarize(self._distributions, self._labels, names, marginals, ci_prob, rng)

    def predictive(self, name: str, data: Any = None, *, numbers: Reading | None = None) -> Frozen:
        """The distribution of a new observation of `name`, pointwise.

        It has one element for each set of parameters: a scalar if the observations are
        identically distributed. `data` gives new values for `pm.Data` inputs, as a dict or a
        table. It is read as a batch of `update` is, and `numbers` means the same.
        """
        variable = self._graph.whole(_as_name(name))
        context = self._plan, self._labels, self._columns, variable
        inputs = {} if data is None else new_data.checked(*context, data, numbers)
        frozen, shape = self._distributions.predictive(variable, inputs)
        if is_given_by_label(self._graph, variable) and numbers != "positions":
            return over_labels(frozen, self._labels, *variable.parents)
        if variable.support_ndim == 1:
            coord = new_data.vector_coord(*context, shape[-1])
            return LabelledVectors(frozen, name, shape[-1], coord)
        if variable.support_ndim or len(shape) != len(variable.axes) or len(shape) < 2:
            return frozen
        return reshaped(frozen, variable.to_user_axes, shape)

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 4,
        random_seed: Any = None,
        var_names: Iterable[str] | None = None,
    ) -> xr.DataTree:
        """Independent joint draws, laid out as by `pm.sample`.

        Raises
        ------
        ValueError
            If the draws of `var_names`, by default of everything, cannot fit in memory.
        """
        check_counts(1, draws=draws, chains=chains)
        names, rng = stored_names(self._graph, var_names), generator(random_seed)
        with without_fallback():
            tree = to_tree(self._graph, self._labels, run(self._plan, names, draws, chains, rng))
        return tree.drop_nodes("observed_data") if self._statistics else tree

    def update(
        self, batch: Any, *, discount: float = 1.0, numbers: Reading | None = None
    ) -> "Posterior":
        """The posterior that has also absorbed `batch`. This one stays as it is.

        Parameters
        ----------
        batch
            New observations, and each `pm.Data` that varies with their rows, by name: a dict of
            arrays, or a table, which may have spare columns. A missing observation is skipped.
        discount
            The likelihood of all earlier data is first raised to this power, so that a batch of
            `k` updates ago counts `discount**k` times. The prior is never forgotten.
        numbers : {"labels", "positions"}, optional
            What a plain number means along a dim that is labelled with numbers. It is needed only
            where both readings fit.

        Raises
        ------
        ValueError
            If the batch is invalid, or the model's meaning would change from batch to batch.
        """
        absorbed, possible = self._absorbed.updated(batch, discount, numbers)
        return Posterior(self._model, absorbed)._checked(possible)

    def extend(self, model: Any = None) -> "Posterior":
        """The posterior of the same data under a model that has more labels, as for a new arm.

        Parameters
        ----------
        model
            It differs only in having more labels along some dims, in any order. A dim with no
            labels may grow at its end. As in `conjmc.load`, its own rows are not absorbed.
            By default, the model on the context stack.

        Raises
        ------
        ValueError
            If a label is lost, a prior or a likelihood is another for the old elements, or the old
            rows lack something that the model needs, such as a new covariate.

        Warns
        -----
        UserWarning
            If the model's own rows are neither the old model's nor those absorbed so far.
        """
        shared = SharedModel.of(model_in_context(model))
        absorbed, left_out = extension.extended(self._absorbed, shared.updatable)
        post = Posterior(shared, absorbed)._checked(possible=True)
        if left_out:
            warnings.warn(
                f"the new model's own rows of {quoted(left_out)} are not absorbed. Pass those that "
                "are new to `update`.",
                stacklevel=2,
            )
        return post

    def prior(self) -> "Posterior":
        """The same model with no data, from which to update shards for `conjmc.merge`."""
        # It keeps the labels seen so far, so that its shards agree on them.
        absorbed = AbsorbedData(self._model.updatable, columns=self._columns)
        return Posterior(self._model, absorbed)._checked(possible=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file for `conjmc.load`. If that fails, a file at `path` stays whole."""
        storage.save(self._absorbed, path)

    def best(self, name: str, minimize: bool = False, *, dim: str | None = None) -> pd.DataFrame:
        """Each element's `probability_best`, `expected_loss`, and whether it `has_data` of its own.

        The loss is how far the element falls short of the best one, in the variable's units.
        If an element's upper tail has no mean, all the losses beside it are `inf`. For a matrix
        such as arm by segment, the choice is along `dim`, for each label of the other dims.
        """
        if not isinstance(minimize, bool | int | np.bool_):
            raise TypeError(f"`minimize` is True or False, not {minimize!r}; a dim goes in `dim=`")
        return best(Elements(self._distributions, self._labels, name, dim), minimize)

    def uplift(
        self,
        name: str,
        of: Any,
        over: Any,
        *,
        dim: str | None = None,
        relative: bool = False,
        ci_prob: float | None = None,
    ) -> pd.Series | pd.DataFrame:
        """The difference between two elements of a vector, which are given by their labels.

        If `relative`, it is `of / over - 1`. `ci_prob` defaults to ArviZ's. For a matrix, the two
        lie along `dim`, and the result has a row for each label of the other dims. `of_has_data`
        and `over_has_data` are columns of that table, and `attrs` of a Series.
        """
        elements = Elements(self._distributions, self._labels, name, dim)
        return uplift(elements, (of, over), relative, ci_prob)

    def as_prior(self) -> dict[str, Any]:
        """Add the free variables to the model in context, with this posterior as their prior.

        Returns them by name.
        """
        return write_prior(self._plan, self._labels, lambda: self._absorbed)

    @functools.cached_property
    def _absorbed(self) -> AbsorbedData:
        if self._statistics:
            return self._statistics
        updatable = self._model.updatable
        absorbed = AbsorbedData.of_own_data(updatable, self._origin)
        updatable.solvable.add(frozenset(absorbed.statistics))
        return absorbed

    @functools.cached_property
    def _solved(self) -> tuple[Plan, float]:
        """With the part of the log evidence that its graph lacks."""
        graph, constant = self._statistics.graph() if self._statistics else (self._graph, 0.0)
        return plan_without_sampling(graph), constant

    @functools.cached_property
    def _why_cut_off(self) -> str:
        return why_prior_is_cut_off(self._plan)

    @property
    def _columns(self) -> SeenLabels:
        return self._statistics.columns if self._statistics else {}

    @property
    def _plan(self) -> Plan:
        return self._solved[0]

    @functools.cached_property
    def _distributions(self) -> Distributions:
        return Distributions(self._plan)

    def _checked(self, possible: bool) -> "Posterior":
        """Raise now what more data cannot mend. A few rows may leave it improper, or stiff."""
        absorbed = self._absorbed
        if frozenset(absorbed.statistics) not in absorbed.updatable.solvable:
            with contextlib.suppress(ImproperError):
                if Planner(absorbed.graph()[0]).draft.needs_sampler:
                    _ = self._solved
                absorbed.updatable.solvable.add(frozenset(absorbed.statistics))
        if not possible:
            with contextlib.suppress(ImproperError, NotConjugateError):
                _ = self._solved
        return self

    @functools.cached_property
    def _marginals(self) -> dict[str, Frozen]:
        return self._marginals_of(self._graph.variables)

    def _marginals_of(self, names: Iterable[str]) -> dict[str, Frozen]:
        """Those of the named free variables that have a closed form."""
        found = {}
        for name in filter(self.__contains__, names):
            with contextlib.suppress(NotConjugateError):
                found[name] = self[name]
        return found

    def _moment(self, method: str) -> xr.Dataset:
        values = {name: np.asarray(getattr(x, method)()) for name, x in self._marginals.items()}
        dataset = self._labels.dataset(values)
        dataset.attrs.clear()
        return dataset

    def __deepcopy__(self, memo: dict[int, Any]) -> "Posterior":
        return self  # it is immutable, and its graph's symbols must stay the ones they are

    def __reduce__(self) -> tuple[Any, ...]:
        """The model and the statistics. The plan is larger, and a worker seldom reads it."""
        fields = None
        if self._statistics:
            fields = {k: x for k, x in vars(self._statistics).items() if k != "updatable"}
        return _unpickled, (self._model, fields, self._origin)

    def __repr__(self) -> str:
        return display.as_text(self._plan)

    def _repr_html_(self) -> str:
        return display.as_html(self._plan)


def solve(model: SharedModel) -> Posterior:
    """The posterior given the model's own rows. Raises now if it needs a sampler."""
    post = Posterior(model)
    _ = post._solved
    return post


def observations_of(post: Posterior) -> Observations | None:
    """None if it holds statistics of its data in place of the values."""
    return None if post._statistics else Observations.of(post._graph)


def _unpickled(model: SharedModel, fields: dict[str, Any] | None, origin: str) -> Posterior:
    post = Posterior(model, None if fields is None else AbsorbedData(model.updatable, **fields))
    post._origin = origin
    return post


def _as_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"give a variable's name as a string, not a {type(name).__name__}")
    return name


def merge(posteriors: Iterable[Posterior]) -> Posterior:
    """The posterior given all the shards' data, with the prior counted once.

    Raises
    ------
    ValueError
        If their priors, structure or coords differ, or two hold the same data by descent.
    """
    shards = list(posteriors)
    if others := [type(x).__name__ for x in shards if not isinstance(x, Posterior)]:
        raise TypeError(f"`merge` takes a list of Posteriors, not of {others[0]}")
    if not shards:
        raise ValueError("`merge` needs at least one Posterior")
    absorbed = merged([shard._absorbed for shard in shards])
    possible = not any(stats.kept for stats in absorbed.statistics.values())
    return Posterior(shards[0]._model, absorbed)._checked(possible)
