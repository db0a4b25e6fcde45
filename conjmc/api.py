"""The functions that users call."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from conjmc.errors import NotConjugateError, Refused
from conjmc.graph.reading import read_model
from conjmc.planning.plan import make_plan
from conjmc.results.explanation import SUMMARIES, Explanation, explain_solution
from conjmc.results.posterior import Posterior
from conjmc.results.tree import Labels, check_request, to_tree
from conjmc.solvers.fallback import sample_with_pymc
from conjmc.solvers.options import needing_pymc
from conjmc.solvers.run import run
from conjmc.solvers.solution import ROUTES, Solution, solve, solve_without_sampling
from conjmc.updating import storage
from conjmc.updating.intake import Intake

_log = logging.getLogger("conjmc")


def sample(
    draws: int = 1000,
    *,
    model: Any = None,
    chains: int | None = 4,
    random_seed: Any = None,
    progressbar: Any = True,
    var_names: Sequence[str] | None = None,
    route: str | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from a model's posterior: solve its conjugate structure, and sample only the rest.

    Parameters
    ----------
    draws, chains, random_seed, progressbar, var_names
        As in `pm.sample`.
    model
        By default, the model on the context stack. It is not changed.
    route
        Demand this route.
    **kwargs
        Any other keyword of `pm.sample`. Sampler settings are used if it runs. `step`,
        `trace`, `callback`, `return_inferencedata=False` and `discard_tuned_samples=False` select
        the `mcmc` route.

    Returns
    -------
    DataTree
        As from `pm.sample`. `posterior.attrs["conjmc_route"]` names the route taken.

    Raises
    ------
    NotConjugateError
        If `route` cannot be had.
    ValueError
        For impossible data, invalid hyperparameters or an improper posterior.
    """
    model, chains = pm.modelcontext(model), 4 if chains is None else chains
    if route is not None and route not in ROUTES:
        raise ValueError(f"`route` must be one of {', '.join(ROUTES)}, not {route!r}")
    options = needing_pymc(kwargs)
    plan = make_plan(read_model(model))
    if not plan.graph.free:
        raise ValueError("the model has no free variables to sample")
    shared = {"draws": draws, "chains": chains, "progressbar": progressbar}

    if route == "mcmc" or options:
        reason = f"Only pm.sample can honour `{options[0]}`." if options else "It was asked for."
    else:
        solution = solve(plan, route)
        reason = " ".join(map(str, [*solution.handovers, *plan.refusals[:1]]))
        if route not in (None, solution.route):
            reason = f"The model takes the {solution.route} route. {reason}"
        elif solution.route != "mcmc":
            names = check_request(plan.graph, draws, chains, var_names)
            try:
                return _sample(solution, model, names, random_seed, shared | kwargs)
            except Refused as refused:
                reason = str(refused)
    if route not in (None, "mcmc"):
        raise NotConjugateError(f"the {route} route cannot be had. {reason}")
    _report("mcmc", reason, kwargs)
    shared |= {"random_seed": random_seed, "var_names": var_names}
    result: xr.DataTree = sample_with_pymc(model=model, **shared, **kwargs)
    return result


def explain(model: Any = None) -> Explanation:
    """Say what `sample` would do with each variable, and why, without sampling."""
    return explain_solution(solve(make_plan(read_model(pm.modelcontext(model)))))


def posterior(model: Any = None) -> Posterior:
    """The posterior, in closed form or by quadrature.

    Raises
    ------
    NotConjugateError
        If the model needs a sampler; the message says why.
    """
    model = pm.modelcontext(model)
    solution = solve_without_sampling(read_model(model, copy_constants=True))
    return Posterior(solution, Labels.of(model))


def load(path: str | os.PathLike[str], model: Any = None) -> Posterior:
    """The posterior that `Posterior.save` wrote.

    The model supplies the structure only: its own data is not absorbed.

    Raises
    ------
    ValueError
        If the file is damaged, foreign or newer, or the model's structure or prior differs.
    """
    path, model = os.fspath(path), pm.modelcontext(model)
    labels = Labels.of(model)
    intake = Intake(read_model(model, copy_constants=True), labels.coords, labels.dims)
    return Posterior(storage.load(path, intake), labels)


def log_evidence(model: Any = None) -> float:
    """log p(data), with every constant.

    Raises
    ------
    ValueError
        If a prior is improper or unnormalised, or the model needs a sampler (`NotConjugateError`).
    """
    return posterior(model).log_evidence


def _sample(
    solution: Solution, model: Any, names: list[str], random_seed: Any, options: dict[str, Any]
) -> xr.DataTree:
    rng = get_random_generator(random_seed)
    drawn = run(solution, options["draws"], options["chains"], rng, model, options, names)
    layout = options.get("idata_kwargs") or {}
    labels = Labels.of(model, layout.get("coords"), layout.get("dims"))
    tree = to_tree(solution.graph, labels, names, drawn)
    summary = f"{SUMMARIES[solution.route].capitalize()}."
    _report(solution.route, " ".join([summary, *map(str, solution.handovers)]), options)
    if wanted := layout.get("log_likelihood"):
        observed = None if wanted is True else wanted
        pm.compute_log_likelihood(tree, var_names=observed, model=model, progressbar=False)
    return tree


def _report(route: str, reason: str, options: dict[str, Any]) -> None:
    if not options.get("quiet"):
        _log.info("conjmc route: %s. %s", route, reason)
