"""Draws the parameters of a builder's latent model."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from conjmc.api import sample
from conjmc.graph.read.pymc_model import read_model
from conjmc.results.tree import Labels


def parameter_names(model: pm.Model) -> list[str]:
    """Return all but the scores, which `transform` gives at a fraction of the memory."""
    dims = model.named_vars_to_dims
    return [v.name for v in model.free_RVs if "obs" not in dims.get(v.name, ())]


def sample_parameters(
    model: pm.Model, rng: np.random.Generator, progressbar: bool = False, **settings: Any
) -> xr.DataTree:
    settings |= {"route": "gibbs", "progressbar": progressbar, "quiet": not progressbar}
    return sample(model=model, var_names=parameter_names(model), random_seed=rng, **settings)


def add_data(idata: xr.DataTree, model: pm.Model) -> None:
    """Add the groups of data that `conjmc.sample` gives for `model`."""
    graph, labels = read_model(model), Labels.of(model)
    idata["observed_data"] = xr.DataTree(labels.dataset(graph.observed_data()))
    idata["constant_data"] = xr.DataTree(labels.dataset(graph.constant_data()))
