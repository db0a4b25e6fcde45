"""Runs `pm.sample`, on the untouched model or on the parts of it that have no structure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.replace import graph_replace

from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Symbol
from conjmc.mcmc import interrupts
from conjmc.mcmc.stream import Chunk
from conjmc.numerics.arrays import Array
from conjmc.routes.component import Component
from conjmc.routes.pymc.handover import call_pymc


def sample_with_pymc(**options: Any) -> Any:
    result = call_pymc("sample", **options)
    if isinstance(result, xr.DataTree) and "posterior" in result:
        result["posterior"].attrs["conjmc_route"] = "mcmc"
        stats = result.children.get("sample_stats")
        if stats is not None and "diverging" not in stats:  # no variable had NUTS
            shape = tuple(result["posterior"].sizes[dim] for dim in ("chain", "draw"))
            stats["diverging"] = xr.DataArray(np.zeros(shape, bool), dims=("chain", "draw"))
    return result


def started_apart(
    options: Mapping[str, Any], rivals: Sequence[Sequence[Mapping[str, Array]]], chains: int
) -> dict[str, Any]:
    """Start the chains in the rival modes by turns, so that R-hat shows it if they stay there.

    Jitter would throw them out of narrow ones. The user's own choice of a start or a sampler holds.
    """
    # Libraries spell out these defaults, under which the starts apply.
    usual = {"initvals": None, "init": "auto", "nuts_sampler": "pymc"}
    chosen = any(options.get(key) and options[key] != value for key, value in usual.items())
    if chosen or not rivals:
        return dict(options)
    starts = [
        {name: x for modes in rivals for name, x in modes[chain % len(modes)].items()}
        for chain in range(chains)
    ]
    return {**options, "initvals": starts, "init": "adapt_diag"}


def sample_some(
    model: Any, component: Component, kept: Sequence[Variable], options: Mapping[str, Any]
) -> tuple[Chunk, int]:
    """Sample a component alone.

    Returns the draws of those that are `kept`, and the number of tuning steps.
    """
    names = component.names
    options = {key: value for key, value in options.items() if key != "idata_kwargs"}
    if (starts := options.get("initvals")) is not None:
        values = {model.rvs_to_values[rv].name for rv in model.free_RVs if rv.name in names}

        def keep(start: Any) -> dict[Any, Any]:
            return {
                key: x
                for key, x in (start or {}).items()
                if getattr(key, "name", key) in {*names, *values}
            }

        options["initvals"] = (
            keep(starts) if isinstance(starts, Mapping) else list(map(keep, starts))
        )
    var_names = [variable.name for variable in kept]
    tree = sample_with_pymc(model=_submodel(model, component), var_names=var_names, **options)
    draws = {v.name: v.from_user_axes(tree["posterior"][v.name].to_numpy()) for v in kept}
    stats = {str(name): x.to_numpy() for name, x in tree["sample_stats"].data_vars.items()}
    chunk = _without_padding(Chunk(draws, stats))
    if chunk.length < options["draws"]:
        interrupts.accept(chunk.length, options["draws"])
    return chunk, tree["posterior"].attrs["tuning_steps"]


def _without_padding(chunk: Chunk) -> Chunk:
    """nutpie fills interrupted chains up with NaN. As PyMC does, keep the most whole draws."""
    gaps = (np.isnan(x).any(tuple(range(2, x.ndim))) for x in chunk.draws.values())
    counts = np.sum(~np.any(list(gaps), axis=0), axis=1)
    if np.all(counts == chunk.length):
        return chunk
    length = max(counts, key=lambda count: count * np.sum(counts >= count))
    draws, stats = (
        {name: x[counts >= length, :length] for name, x in arrays.items()}
        for arrays in (chunk.draws, chunk.stats)
    )
    return Chunk(draws, stats)


def _submodel(model: Any, component: Component) -> Any:
    """A model that shares these variables with `model`. PyMC's own copy rejects initial values."""
    names, context = component.names, component.context
    part = pm.Model(model=None, check_bounds=model.check_bounds)
    halves = {half.name: half for half in context.halves if half.name in names}
    whole = names - halves.keys()
    for kind in ("free_RVs", "observed_RVs", "potentials"):
        for symbol in (symbol for symbol in getattr(model, kind) if symbol.name in whole):
            getattr(part, kind).append(symbol)
            part.add_named_variable(symbol)
            if kind != "potentials":
                value, transform = model.rvs_to_values[symbol], model.rvs_to_transforms[symbol]
                part.create_value_var(
                    symbol, transform=transform, default_transform=None, value_var=value
                )
            if kind == "free_RVs":
                part.rvs_to_initial_values[symbol] = model.rvs_to_initial_values[symbol]
    for half in halves.values():
        symbol = _in_model(model, context.whole, half)
        part.observed_RVs.append(symbol)
        part.add_named_variable(symbol)
        part.create_value_var(symbol, transform=None, default_transform=None, value_var=half.value)
    return part


def _in_model(model: Any, graph: ModelGraph, half: Variable) -> Symbol:
    """A named copy of half a hurdle, which reads the model's own variables."""
    assert half.node is not None
    rvs = dict(graph.observations)
    for variable in (graph.variables[name] for name in half.parents):
        rv = model[variable.name]
        if rv is not variable.symbol:  # the graph of a model with `pymc.dims` is a copy
            rvs[variable.symbol] = getattr(rv, "values", rv).transpose(*np.argsort(variable.axes))
    inputs = graph_replace(half.node.inputs, rvs, strict=False)
    symbol = half.node.op.make_node(*inputs).default_output()
    symbol.name = half.name
    return symbol
