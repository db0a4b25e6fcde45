"""Compares models of the same data by their evidence."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import scipy

from conjmc.api import log_evidence
from conjmc.graph.read.pymc_model import read_model
from conjmc.results.observations import Observations


def compare(models: Mapping[Any, Any]) -> pd.DataFrame:
    """Rank models of the same observed values by their evidence, without sampling.

    Parameters
    ----------
    models
        PyMC models by name, each on the `exact` or `quadrature` route. Their observed variables
        may have other names, and may divide the values up differently.

    Returns
    -------
    DataFrame
        Indexed by name, best first, with `log_evidence`, `log_bayes_factor` against the best, and
        `probability` under equal prior odds.

    Raises
    ------
    ValueError
        If the observed values differ, one model gives them a probability and another a density,
        or a model has no evidence (`NotConjugateError` if it needs a sampler).
    """
    if not isinstance(models, Mapping):
        raise TypeError(f"`models` must be a dict of models by name, not a {type(models).__name__}")
    if not models:
        raise ValueError("`models` is empty")
    evidences, observed = [], dict[Hashable, Observations]()
    for name, model in models.items():
        if not isinstance(model, pm.model.core.BaseModel):
            raise TypeError(f"`{name}` must be a PyMC model, not a {type(model).__name__}")
        try:
            evidences.append(log_evidence(model))
        except ValueError as error:
            raise type(error)(f"model `{name}`: {error}") from error
        observed[name] = Observations.of(read_model(model))
    for first, second in itertools.combinations(observed, 2):
        if difference := observed[first].difference(observed[second]):
            raise ValueError(
                f"the evidence of `{first}` and `{second}` cannot be compared, as their observed "
                f"values differ: {difference}"
            )
    table = {
        "log_evidence": evidences,
        "log_bayes_factor": np.subtract(evidences, max(evidences)),
        "probability": scipy.special.softmax(evidences),
    }
    index = pd.Index(list(models), tupleize_cols=False)
    return pd.DataFrame(table, index).sort_values("log_evidence", ascending=False, kind="stable")
