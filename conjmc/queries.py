"""What users ask of a model besides draws: its plan, its posterior and its evidence."""

import contextlib
import os
import warnings
from typing import Any

from conjmc.errors import OtherModelError
from conjmc.graph.read.pymc_model import model_in_context, read_model
from conjmc.options import generator
from conjmc.plan import Planner
from conjmc.results.evidence import evidence_of
from conjmc.results.explanation import Explanation, explain_plan
from conjmc.results.posterior import Posterior, solve
from conjmc.results.shared_model import SharedModel
from conjmc.results.tree import Labels
from conjmc.updating import outlook, storage


def explain(model: Any = None) -> Explanation:
    """Say what `sample` would do with each variable, and why, without sampling."""
    model = model_in_context(model)
    return explain_plan(Planner(read_model(model), is_for_draws=True).checked(), Labels.of(model))


def posterior(model: Any = None) -> Posterior:
    """The posterior, in closed form or by quadrature.

    Raises
    ------
    NotConjugateError
        If the model needs a sampler; the message says why.
    """
    shared = SharedModel.of(model_in_context(model))
    post = solve(shared)
    outlook.warn_of_obstacles(shared.graph, lambda: shared.updatable)
    return post


def load(path: str | os.PathLike[str], model: Any = None) -> Posterior:
    """The posterior that `Posterior.save` wrote.

    The model supplies the structure only: its own data is not absorbed. A file that has a
    builder's earlier default prior opens with that prior, and a warning.

    Raises
    ------
    ValueError
        If the file is damaged, foreign or newer, or the model's structure or prior differs.
    """
    path, model = os.fspath(path), model_in_context(model)
    try:
        return _load(path, model)
    except OtherModelError:
        # A builder leaves on its model the means to rebuild it as the same call once did.
        rebuild = getattr(model, "conjmc_format_1", None)
        with contextlib.suppress(ValueError):  # the first difference is the one to report
            if rebuild and (earlier := rebuild(model)):
                loaded = _load(path, earlier[0])
                warnings.warn(f"`{path}` is from an earlier conjmc. {earlier[1]}", stacklevel=2)
                return loaded
        raise


def _load(path: str, model: Any) -> Posterior:
    shared = SharedModel.of(model)
    return Posterior(shared, storage.load(path, shared.updatable))


def log_evidence(model: Any = None, *, random_seed: Any = 0) -> float:
    """log p(data), with every constant.

    For a model that conjmc samples, it is a Monte Carlo estimate that holds to 0.05, which
    `random_seed` seeds. `compare` also gives its error.

    Raises
    ------
    ValueError
        If a prior or a likelihood is not known to be normalised.
    NotConjugateError
        If the model's route gives no evidence, or none that holds to 0.05.
    """
    return evidence_of(read_model(model_in_context(model)), generator(random_seed)).value
