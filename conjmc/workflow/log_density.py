"""Each variable's log density at each draw, and the draws on the unconstrained scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pymc.distributions.distribution import PartialObservedRV
from pymc.stats import log_density
from pytensor.graph.traversal import ancestors

from conjmc.errors import Refused, quoted
from conjmc.graph.density.logp import own_logp
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.pymc_model import model_in_context, read_model
from conjmc.numerics.arrays import Array
from conjmc.results.tree import Labels, library_attrs
from conjmc.routes.pymc.handover import stands_for
from conjmc.workflow.evaluation import over_draws, refusing, unsupported
from conjmc.workflow.trace import Trace, evaluate_in_model, hand_over, require_defaults

SAMPLE_DIMS = ("chain", "draw")


@stands_for(log_density.compute_log_likelihood)
def compute_log_likelihood(idata: xr.DataTree, **kwargs: Any) -> Any:
    """`pm.compute_log_likelihood`, with its keywords and its result, and nothing compiled.

    It adds the group `log_likelihood`, which `az.loo` reads. What conjmc cannot compute goes to
    PyMC, as does a call with `backend` or `compile_kwargs`.

    Examples
    --------
    >>> import conjmc, pymc as pm
    >>> with pm.Model():
    ...     y = pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[3, 1, 4])
    ...     idata = compute_log_likelihood(conjmc.sample(quiet=True))
    >>> idata["log_likelihood"]["y"].shape
    (4, 1000, 3)
    """
    return _compute("log_likelihood", idata, kwargs)


@stands_for(log_density.compute_log_prior)
def compute_log_prior(idata: xr.DataTree, **kwargs: Any) -> Any:
    """`pm.stats.compute_log_prior`, in the same way. It adds `log_prior`, for `az.psense`."""
    return _compute("log_prior", idata, kwargs)


def _compute(group: str, idata: xr.DataTree, options: Mapping[str, Any]) -> Any:
    rest = {key: x for key, x in options.items() if key != "progressbar"}
    model = model_in_context(rest.pop("model", None))
    extend = rest.pop("extend_inferencedata", True)
    names, dims = rest.pop("var_names", None), rest.pop("sample_dims", SAMPLE_DIMS)
    try:
        require_defaults(rest)
        dataset = _log_densities(model, idata, group == "log_prior", names, dims)
    except Refused as refused:
        return hand_over(f"compute_{group}", refused, idata, **options)
    if not extend:
        return dataset
    idata[group] = dataset
    return idata


def _log_densities(
    model: Any, idata: xr.DataTree, is_prior: bool, names: Any, sample_dims: Sequence[str]
) -> xr.Dataset:
    from arviz_base import dict_to_dataset  # slow to import

    with refusing():
        graph, stored = read_model(model), Trace(idata["posterior"], sample_dims)
        available = [rv.name for rv in (model.free_RVs if is_prior else model.observed_RVs)]
        names = available if names is None else list(names)
        if not names or not set(names) <= set(available):
            raise unsupported("`var_names` are not among the model's")
        terms, aliases = {}, dict(graph.observations)
        for variable in (graph.variables[name] for name in names):
            # `graph` has these in another layout than PyMC's.
            is_split = isinstance(variable.symbol.owner.op, PartialObservedRV)
            is_turned = variable.support_ndim and variable.axes != tuple(sorted(variable.axes))
            if is_split or is_turned or variable.name in graph.carried.names:
                raise unsupported(f"conjmc has the density of `{variable.name}` in another form")
            term, needed = own_logp(graph, variable)
            is_cellwise = term.ndim == len(variable.axes)
            terms[variable.name] = term.transpose(variable.axes) if is_cellwise else term
            aliases |= needed
        given = {v.symbol: v.from_user_axes(stored.values_of(model[v.name])) for v in graph.free}
    # `az.loo` reads one observation at a time.
    values = over_draws(terms, given, stored.count, None, aliases, by_element=True)
    # PyMC rewrites whole graphs, so may find a density where this one underflows.
    if infinite := [name for name, x in values.items() if not _is_finite(x)]:
        raise unsupported(f"the log density of {quoted(infinite)} is not finite in some draws")
    labels = Labels.of(model, stored.coords)
    dataset: xr.Dataset = dict_to_dataset(
        stored.unstacked(values),
        attrs=library_attrs(),
        coords=labels.coords,
        dims=labels.dims,
        sample_dims=list(sample_dims),
        skip_event_dims=True,
    )
    return dataset


def _is_finite(values: Array) -> bool:
    """The sum needs no long temporary, which is slow to touch, but it may overflow."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(values.sum()) or np.isfinite(values).all())


class Additions:
    """What `idata_kwargs` asks `sample` to compute from the draws."""

    def __init__(self, graph: ModelGraph, idata_kwargs: Mapping[str, Any]) -> None:
        self._graph, self._transformed = graph, bool(idata_kwargs.get("include_transformed"))
        self.groups: dict[str, list[str]] = {}
        for group, variables in {"log_likelihood": graph.observed, "log_prior": graph.free}.items():
            if not (wanted := idata_kwargs.get(group)):
                continue
            available = [variable.name for variable in variables]
            names = available if wanted is True else [wanted] if isinstance(wanted, str) else wanted
            if unknown := set(names).difference(available):
                lacks = "has no prior for" if group == "log_prior" else "does not observe"
                raise ValueError(f"`{group}` names {quoted(unknown)}, which the model {lacks}")
            self.groups[group] = list(names)

    def check_stored(self, names: Sequence[str]) -> None:
        if self.groups and (absent := {v.name for v in self._graph.free}.difference(names)):
            group = next(iter(self.groups))
            raise ValueError(f"`{group}` needs {quoted(absent)}, which `var_names` leaves out")

    def sizes(self, of_free: Mapping[str, int]) -> dict[str, int]:
        """The bytes a draw of each thing that is added, given those of the free variables."""
        sizes = {f"log prior of {x}": of_free[x] for x in self.groups.get("log_prior", ())}
        for variable in (self._graph.variables[x] for x in self.groups.get("log_likelihood", ())):
            shape = self._graph.observed_value(variable).shape
            sizes[variable.name] = 8 * math.prod(shape[: len(shape) - variable.support_ndim])
        return sizes

    def add_log_densities(self, tree: xr.DataTree, model: Any) -> None:
        for group, names in self.groups.items():
            if names:
                _compute(group, tree, {"model": model, "var_names": names, "progressbar": False})

    def add_transformed(self, tree: xr.DataTree, model: Any, labels: Labels) -> None:
        """PyMC's own samplers put these in `posterior`, and nutpie in a group of their own."""
        if not self._transformed:
            return
        stored = Trace(tree["posterior"], SAMPLE_DIMS)
        given = {rv: stored.values_of(rv) for rv in model.free_RVs if rv.name in stored.dataset}
        data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        outputs, absent = {}, set(model.free_RVs) - given.keys()
        with refusing():
            for rv in given:
                transform = model.rvs_to_transforms[rv]
                value = transform.forward(rv, *rv.owner.inputs) if transform else rv
                if absent.isdisjoint(ancestors([value], model.basic_RVs)):
                    outputs[model.rvs_to_values[rv].name] = value
        values = evaluate_in_model(outputs, given, stored.count, None, data)
        dataset = labels.dataset(stored.unstacked(values), SAMPLE_DIMS)
        tree["posterior"] = stored.dataset.assign(dataset.data_vars)
        tree["unconstrained_posterior"] = dataset
