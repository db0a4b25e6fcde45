"""Compares models of the same data by their evidence."""

import itertools
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import scipy

from conjmc.errors import quoted
from conjmc.graph.read.pymc_model import read_model
from conjmc.mcmc.importance import Estimate
from conjmc.options import generator
from conjmc.results.evidence import evidence_of
from conjmc.results.observations import Observations
from conjmc.results.posterior import Posterior, observations_of


def compare(models: Mapping[Any, Any], *, random_seed: Any = 0) -> pd.DataFrame:
    """Rank models of the same observed values by their evidence.

    Parameters
    ----------
    models
        PyMC models or `Posterior`s, by name. Their observed variables may have other names, and
        may divide the values up differently.
    random_seed
        Seeds the estimates for models that conjmc samples.

    Returns
    -------
    DataFrame
        Indexed by name, best first, with `log_evidence`, `log_bayes_factor` against the best,
        `probability` under equal prior odds, and the `error` of `log_evidence`. That is a standard
        error if the model is sampled, and else as `Posterior.error`.

    Raises
    ------
    ValueError
        If the observed values differ, one model gives them a probability and another a density,
        or a model has no evidence (`NotConjugateError` if its route cannot give it).

    Warns
    -----
    UserWarning
        If a `Posterior` was updated, merged or loaded, as it has no values left to check.
    """
    if not isinstance(models, Mapping):
        raise TypeError(f"`models` must be a dict of models by name, not a {type(models).__name__}")
    if not models:
        raise ValueError("`models` is empty")
    estimates, observed, rng = [], dict[Hashable, Observations](), generator(random_seed)
    for name, model in models.items():
        if not isinstance(model, pm.model.core.BaseModel | Posterior):
            kind = type(model).__name__
            raise TypeError(f"`{name}` must be a PyMC model or a Posterior, not a {kind}")
        try:
            estimate, observations = _evidence(model, rng)
        except ValueError as error:
            raise type(error)(f"model `{name}`: {error}") from error
        estimates.append(estimate)
        observed |= {name: observations} if observations else {}
    for first, second in itertools.combinations(observed, 2):
        if difference := observed[first].difference(observed[second]):
            raise ValueError(
                f"the evidence of `{first}` and `{second}` cannot be compared, as their observed "
                f"values differ: {difference}"
            )
    if len(models) > 1 and (unchecked := models.keys() - observed.keys()):
        warnings.warn(
            f"only statistics are kept of the data of {quoted(map(str, unchecked))}, so conjmc "
            "cannot check that all the models have absorbed the same values",
            stacklevel=2,
        )
    evidences, errors = np.transpose(estimates)
    table = {
        "log_evidence": evidences,
        "log_bayes_factor": evidences - evidences.max(),
        "probability": scipy.special.softmax(evidences),
        "error": errors,
    }
    index = pd.Index(list(models), tupleize_cols=False)
    return pd.DataFrame(table, index).sort_values("log_evidence", ascending=False, kind="stable")


def _evidence(model: Any, rng: np.random.Generator) -> tuple[Estimate, Observations | None]:
    if isinstance(model, Posterior):
        return Estimate(model.log_evidence, model.error), observations_of(model)
    graph = read_model(model)
    return evidence_of(graph, rng), Observations.of(graph)
