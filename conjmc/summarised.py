"""Samples a Gaussian factor model whose few rows summarise many."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from conjmc.errors import NotConjugateError, Refused
from conjmc.graph.read.pymc_model import read_model
from conjmc.plan import Planner
from conjmc.results.tree import Labels, to_tree
from conjmc.routes.factor.part import FactorPart
from conjmc.run import run


def sample_summarised(
    model: Any,
    total_size: int,
    var_names: Sequence[str],
    rng: np.random.Generator,
    draws: int,
    chains: int,
    tune: int | None,
) -> xr.DataTree:
    """Draw from the posterior given `total_size` rows with the mean and covariance of the model's.

    The model is planned and guarded as it stands. `var_names` must leave out the scores. The
    result is that of `conjmc.sample`, without the groups of data.

    Raises
    ------
    NotConjugateError
        If it is not a Gaussian factor model.
    ValueError
        If its rows have gaps, or are too few to be compressed.
    """
    graph = read_model(model)
    plan = Planner(graph, "gibbs").checked()
    if not isinstance(part := plan.parts[0], FactorPart) or part.factors.items is not None:
        reason = plan.refusals[0] if plan.refusals else "It is not a Gaussian factor model."
        raise NotConjugateError(f"the gibbs route cannot be had. {reason}")
    try:
        plan = replace(plan, parts=[part.as_if(total_size), *plan.parts[1:]])
        drawn = run(plan, var_names, draws, chains, rng, model, {"tune": tune})
    except Refused as refused:
        raise NotConjugateError(f"the gibbs route cannot be had. {refused}") from None
    return to_tree(graph, Labels.of(model), drawn).drop_nodes(["observed_data", "constant_data"])
