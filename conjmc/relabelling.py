"""`relabel`: a mixture's draws in one common labelling."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from conjmc.errors import NotConjugateError, Refused, quoted
from conjmc.graph.density.forward import compute_deterministics, draw_forward
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.pymc_model import model_in_context, read_model
from conjmc.numerics.arrays import Array
from conjmc.numerics.parallel import one_blas_thread
from conjmc.plan import Plan, Planner
from conjmc.results.tree import Labels, posterior_group
from conjmc.routes.mixture.identified import Identified
from conjmc.routes.mixture.labelled import LabelledPart
from conjmc.routes.mixture.matching import Matched, match
from conjmc.routes.mixture.summed import SummedPart
from conjmc.workflow.log_density import Additions, compute_log_prior


@one_blas_thread()
def relabel(idata: xr.DataTree, model: Any = None) -> xr.DataTree:
    """Give all the draws of a mixture one labelling, so that each component can be summarised.

    Only components that the prior treats alike are moved, and the largest comes first. Draws are
    matched by the rows that each component claims.

    Parameters
    ----------
    idata
        From ``conjmc.sample`` or ``pm.sample``, with all of the mixture's parameters. It is not
        changed.
    model
        By default, the model on the context stack.

    Returns
    -------
    DataTree
        Parameters and labels are reordered. Deterministics, transformed values and ``log_prior``
        are computed anew, and variables that no data depends on are drawn anew if their parents
        moved. A new group, ``membership``, has each row's probability of each component, under the
        name of its label or its ``Mixture``.

    Raises
    ------
    NotConjugateError
        If the model has no mixture that conjmc can read.
    ValueError
        If `idata` lacks a variable that is needed, or is of another model.

    Examples
    --------
    >>> model = conjmc.models.gaussian_mixture([0.9, 1.0, 1.1, 1.2, 8.9, 9.0, 9.1], 2, scale=50)
    >>> idata = relabel(conjmc.sample(model=model, random_seed=1, progressbar=False), model)
    >>> idata["membership"]["y"].argmax("component").values
    array([0, 0, 0, 0, 1, 1, 1])
    """
    model = model_in_context(model)
    plan, labels, posterior = mixture_plan(model), Labels.of(model), posterior_group(idata)
    graph, found = plan.graph, matched(plan, labels, posterior)
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    draws = {
        v.name: _draws(graph, labels, posterior, v.name) for v in graph.free if v.name in posterior
    }
    moved: dict[str, Array] = {}
    for each in (x for x in found if x.mixture.symmetries):
        moved |= each.mixture.layout.split(each.values)
        for name in each.mixture.labels.explicit.keys() & draws.keys():
            flat = draws[name].reshape(count, -1).astype(int, copy=False)
            moved[name] = np.take_along_axis(each.renamed, flat, 1).reshape(draws[name].shape)
    changed = set[str]().union(*(x.mixture.changed(graph) for x in found))
    children = [v for v in plan.forward if v.name in changed and v.name in draws]
    _require(set[str]().union(*(v.parents for v in children)), draws)
    given = {k: x for k, x in (draws | moved).items() if k not in {v.name for v in children}}
    moved |= draw_forward(graph, children, given, count, np.random.default_rng(0))
    computed = []
    for name in (name for name in graph.deterministics if name in posterior):
        parents = free_ancestors(graph, [graph.deterministics[name]])
        _require(parents if name in changed else set(), draws)
        computed += [name] if parents & moved.keys() and parents <= draws.keys() else []
    moved |= compute_deterministics(graph, computed, draws | moved, count)

    result = idata.copy()
    for name, x in moved.items():
        old = posterior[name]
        x = graph.variables[name].to_user_axes(x) if name in draws else x
        result["posterior"][name] = old.copy(
            data=x.reshape(old.shape).astype(old.dtype, copy=False)
        )
    if moved:
        _renew_additions(result, graph, model, labels)
    result["membership"] = xr.DataTree(_membership(graph, labels, found))
    return result


def mixture_plan(model: Any) -> Plan:
    # Quadrature would take a small mixture first, and knows nothing of relabelling.
    return Planner(read_model(model), "mixture").draft


def matched(plan: Plan, labels: Labels, posterior: xr.Dataset) -> list[Matched]:
    """Each of the model's mixtures, with its draws in one labelling."""
    found = []
    for mixture in _mixtures(plan):
        _require(set(mixture.layout.shapes), posterior)
        draws = {
            name: _draws(plan.graph, labels, posterior, name) for name in mixture.layout.shapes
        }
        shapes = mixture.layout.shapes | {k: x.shape for k, x in mixture.labels.explicit.items()}
        for name in (name for name in shapes if name in posterior):
            if (shape := _draws(plan.graph, labels, posterior, name).shape[1:]) != shapes[name]:
                raise ValueError(
                    f"`{name}` has shape {shape} in `idata`, but {shapes[name]} in the model."
                )
        found.append(match(mixture, mixture.layout.joined(draws)))
    return found


def _renew_additions(tree: Any, graph: ModelGraph, model: Any, labels: Labels) -> None:
    """Compute again what `idata_kwargs` added, where it has an element for each component."""
    if "log_prior" in tree:
        options = {"model": model, "var_names": list(tree["log_prior"]), "progressbar": False}
        tree["log_prior"] = compute_log_prior(tree, extend_inferencedata=False, **options)
    names = {value.name for value in model.value_vars} - graph.variables.keys()
    stale = [("posterior", name) for name in names if name in tree["posterior"]]
    if (group := "unconstrained_posterior") in tree:
        stale += [(group, name) for name in tree[group]]
    if stale:
        fresh: Any = xr.DataTree.from_dict({"posterior": tree["posterior"].to_dataset()})
        Additions(graph, {"include_transformed": True}).add_transformed(fresh, model, labels)
        _require({name for _, name in stale}, fresh[group])
        for where, name in stale:
            tree[where][name] = tree[where][name].copy(data=fresh[group][name].values)


def _mixtures(plan: Plan) -> list[Identified]:
    found, denial = [], plan.denial
    for part in (x for x in plan.parts if isinstance(x, LabelledPart)):
        try:
            found.append(part.labellings)
        except Refused as refused:
            denial = refused.refusal
            with contextlib.suppress(Refused):
                found += [x.labellings] if (x := SummedPart.of(part.component)) else []
    if not found:
        raise NotConjugateError(
            f"The model has no mixture that conjmc can read. {denial or ''}".strip()
        )
    return found


def _require(names: set[str], available: Mapping[Any, Any]) -> None:
    if absent := {name for name in names if name not in available}:
        raise ValueError(f"Relabelling needs {quoted(absent)}, which `idata` lacks.")


def _draws(graph: ModelGraph, labels: Labels, posterior: xr.Dataset, name: str) -> Array:
    """With the chains end to end, and the graph's own axes."""
    draws, variable = posterior[name], graph.variables[name]
    named = zip(labels.dims.get(name, ()), draws.dims[2:], strict=False)
    is_alike = draws.dims[:2] == ("chain", "draw") and draws.ndim == len(variable.axes) + 2
    for dim, given in named:
        is_alike &= dim in (None, given)
        if is_alike and dim in labels.coords and len(labels.coords[dim]) == draws.sizes[given]:
            is_alike &= list(map(str, labels.coords[dim])) == list(map(str, draws[given].values))
    if not is_alike:
        raise ValueError(f"`{name}` must have its dims and their labels as sampling left them.")
    flat = draws.to_numpy().reshape(draws.shape[0] * draws.shape[1], *draws.shape[2:])
    return variable.from_user_axes(flat)


def _membership(graph: ModelGraph, labels: Labels, found: Sequence[Matched]) -> xr.Dataset:
    arrays, dims = {}, {}
    for number, each in enumerate(found):
        read = each.mixture.labels
        named = (x[-1] for name in sorted(read.weights) if (x := labels.dims.get(name)))
        fitting = (x for x in named if len(labels.coords.get(x, ())) == read.components)
        plain = "component" if len(found) == 1 and "component" not in labels.coords else None
        dim = next(fitting, plain or f"component_{number}")
        for case in (x for x in read.cases if x.is_weight and not x.value):
            name, ndim = case.variable.name, case.owners.ndim
            axes = [axis for axis in graph.variables[name].axes if axis < ndim]
            arrays[name] = each.membership[case.owners.transpose(axes)]
            dims[name] = [*[*labels.dims.get(name, ()), *[None] * ndim][:ndim], dim]
    return Labels(labels.coords, dims).dataset(arrays)
