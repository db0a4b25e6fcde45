"""The functions that users call."""

import logging
from collections.abc import Sequence
from typing import Any

import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from conjmc.errors import NotConjugateError, Refused
from conjmc.graph.model import read_model
from conjmc.planning.explanation import Explanation, explain_plan
from conjmc.planning.plan import ROUTES, Plan, make_plan
from conjmc.results.posterior import Posterior
from conjmc.results.tree import Labels, check_request, draw_tree
from conjmc.solvers.fallback import sample_with_pymc
from conjmc.solvers.options import needing_pymc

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
    """Draw from a model's posterior: exactly if it is conjugate, else with `pm.sample`.

    Parameters
    ----------
    draws, chains, random_seed, progressbar, var_names
        As in `pm.sample`.
    model
        By default, the model on the context stack. It is not changed.
    route
        Demand this route.
    **kwargs
        Any other keyword of `pm.sample`. Sampler settings are used if a sampler runs. `step`,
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
    plan = _plan(model)
    if not plan.graph.free:
        raise ValueError("the model has no free variables to sample")

    if route == "mcmc":
        reason = "It was asked for."
    elif options:
        reason = f"Only pm.sample can honour `{options[0]}`."
    elif plan.refusals:
        reason = str(plan.refusals[0])
    elif route not in (None, plan.route):
        reason = f"The model takes the {plan.route} route."
    else:
        try:
            tree = _sample_plan(plan, model, draws, chains, random_seed, var_names, kwargs)
        except Refused as refused:
            reason = str(refused)
        else:
            _report(plan.route, "The draws are independent.", kwargs)
            return tree
    if route not in (None, "mcmc"):
        raise NotConjugateError(f"the {route} route cannot be had. {reason}")
    _report("mcmc", reason, kwargs)
    shared = {"draws": draws, "chains": chains, "random_seed": random_seed, "var_names": var_names}
    result: xr.DataTree = sample_with_pymc(model=model, progressbar=progressbar, **shared, **kwargs)
    return result


def explain(model: Any = None) -> Explanation:
    """Say what `sample` would do with each variable, and why, without sampling."""
    return explain_plan(_plan(pm.modelcontext(model)))


def posterior(model: Any = None) -> Posterior:
    """The posterior in closed form.

    Raises
    ------
    NotConjugateError
        If the model has none; the message says why.
    """
    model = pm.modelcontext(model)
    plan = _plan(model)
    if plan.refusals:
        raise NotConjugateError("\n".join(map(str, plan.refusals)))
    return Posterior(plan, Labels.of(model))


def log_evidence(model: Any = None) -> float:
    """log p(data), with every constant.

    Raises
    ------
    ValueError
        If a prior is improper, or the model has no closed form (`NotConjugateError`).
    """
    return posterior(model).log_evidence


def _plan(model: Any) -> Plan:
    return make_plan(read_model(model))


def _sample_plan(
    plan: Plan,
    model: Any,
    draws: int,
    chains: int,
    random_seed: Any,
    var_names: Sequence[str] | None,
    options: dict[str, Any],
) -> xr.DataTree:
    names = check_request(plan, draws, chains, var_names)
    layout = options.get("idata_kwargs") or {}
    labels = Labels.of(model, layout.get("coords"), layout.get("dims"))
    tree = draw_tree(plan, labels, names, draws, chains, get_random_generator(random_seed))
    if wanted := layout.get("log_likelihood"):
        observed = None if wanted is True else wanted
        pm.compute_log_likelihood(tree, var_names=observed, model=model, progressbar=False)
    return tree


def _report(route: str, reason: str, options: dict[str, Any]) -> None:
    if not options.get("quiet"):
        _log.info("conjmc route: %s. %s", route, reason)
