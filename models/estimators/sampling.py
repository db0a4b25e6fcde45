"""Draw a latent model's parameters, from its own rows or from stand-ins for more."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from conjmc.api import sample
from conjmc.errors import NotConjugateError, Refused
from conjmc.graph.read.pymc_model import read_model
from conjmc.options import check_counts
from conjmc.plan import Planner
from conjmc.results.tree import Labels, to_tree
from conjmc.routes.factor.part import FactorPart
from conjmc.run import run

_DATA_GROUPS = ("observed_data", "constant_data")


def sample_parameters(model: pm.Model, rng: np.random.Generator, **settings: Any) -> xr.DataTree:
    """Draw everything but the scores, which `transform` gives at a fraction of the memory."""
    settings |= {"route": "gibbs", "progressbar": False, "quiet": True}
    return sample(model=model, var_names=_parameters(model), random_seed=rng, **settings)


def sample_as_if(
    n_rows: int,
    model: pm.Model,
    rng: np.random.Generator,
    draws: int,
    chains: int | None,
    **settings: Any,
) -> xr.DataTree:
    """Draw the parameters given `n_rows` rows that have the mean and covariance of the model's.

    The model is planned and guarded as it stands. The result has no groups of data.
    """
    graph, chains = read_model(model), 4 if chains is None else chains
    check_counts(1, draws=draws, chains=chains)
    check_counts(0, tune=settings.get("tune") or 0)
    plan = Planner(graph, "gibbs").checked()
    try:
        if not isinstance(part := plan.parts[0], FactorPart):
            raise Refused.of(plan.refusals[0])
        plan = replace(plan, parts=[part.as_if(n_rows), *plan.parts[1:]])
        drawn = run(plan, _parameters(model), draws, chains, rng, model, settings)
    except Refused as refused:
        raise NotConjugateError(f"the gibbs route cannot be had. {refused}") from None
    return to_tree(graph, Labels.of(model), drawn).drop_nodes(list(_DATA_GROUPS))


def add_data(idata: xr.DataTree, model: pm.Model) -> None:
    """Give draws from stand-ins the groups of data that `conjmc.sample` gives for `model`."""
    graph, labels = read_model(model), Labels.of(model)
    for group in _DATA_GROUPS:
        idata[group] = xr.DataTree(labels.dataset(getattr(graph, group)()))


def _parameters(model: pm.Model) -> list[str]:
    dims = model.named_vars_to_dims
    return [v.name for v in model.free_RVs if "obs" not in dims.get(v.name, ())]
