"""`sample`, the function that stands in for `pm.sample`."""

import logging
from collections.abc import Sequence
from typing import Any

import xarray as xr
from pymc.sampling import mcmc

from conjmc.errors import NotConjugateError, Refused
from conjmc.graph.density.sizes import Sizes
from conjmc.graph.read.initvals import starts_by_chain
from conjmc.graph.read.pymc_model import model_in_context, read_model
from conjmc.mcmc.memory import fitted_to_memory
from conjmc.options import check_counts, check_settings, generator, needing_pymc
from conjmc.plan import Plan, Planner, routes
from conjmc.results.tree import Labels, stored_names, to_tree
from conjmc.routes.pymc.fallback import sample_with_pymc, started_apart
from conjmc.routes.pymc.handover import stands_for
from conjmc.run import run
from conjmc.workflow.log_density import Additions

_log = logging.getLogger("conjmc")


@stands_for(mcmc.sample)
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
        Demand this route: `exact`, `quadrature`, `nearly_conjugate`, `mixture`, `collapsed`,
        `gibbs` or `mcmc`.
    **kwargs
        Any other keyword of `pm.sample`. Sampler settings are used if it runs, and `initvals` are
        places to search for modes from. `step`, `trace`, `callback`, `return_inferencedata=False`
        and `discard_tuned_samples=False` select the `mcmc` route.

    Returns
    -------
    DataTree
        As from `pm.sample`. `posterior.attrs["conjmc_route"]` names the route taken.

    Raises
    ------
    NotConjugateError
        If `route` cannot be had.
    ValueError
        For impossible data, invalid hyperparameters or an improper posterior; for a result that
        cannot fit in memory; and, as in PyMC, for an interrupt before a chain's first draws. A
        later interrupt returns the draws so far.
    """
    chains = 4 if chains is None else chains
    check_counts(1, chains=chains)
    check_counts(0, draws=draws, tune=0 if kwargs.get("tune") is None else kwargs["tune"])
    check_settings({"progressbar": progressbar, **kwargs})
    model, rng = model_in_context(model), generator(random_seed)
    if route is not None and route not in (known := sorted({part.route for part in routes()})):
        raise ValueError(f"`route` must be one of {', '.join(known)}, not {route!r}")
    options = needing_pymc(kwargs)
    planner = Planner(read_model(model), route, is_for_draws=True)
    plan, shapes = planner.draft, planner.draft.context.shapes
    if not plan.graph.free:
        raise ValueError("the model has no free variables to sample")
    names = stored_names(plan.graph, var_names)
    additions = Additions(plan.graph, kwargs.get("idata_kwargs") or {})
    additions.check_stored(names)
    shared = {"draws": draws, "chains": chains, "progressbar": progressbar}

    if route == "mcmc" or options:
        reason = f"Only pm.sample can honour `{options[0]}`." if options else "It was asked for."
    else:
        starts = starts_by_chain(model, plan.graph, shapes, kwargs.get("initvals"), chains)
        plan = planner.checked(rng, starts)
        reason = plan.reason
        if route not in (None, plan.route):
            reason = f"The model takes the {plan.route} route. {plan.denial or reason}".strip()
        elif plan.route != "mcmc":
            check_counts(1, draws=draws)
            try:
                return _sample(plan, model, names, rng, shared | kwargs, additions)
            except Refused as refused:
                reason = str(refused)
        kwargs = started_apart(kwargs, plan.context.rivals, chains)
    if route not in (None, "mcmc"):
        raise NotConjugateError(f"the {route} route cannot be had. {reason}")
    sizes = Sizes.inferred(plan.graph, shapes).of
    added = additions.sizes(sizes)
    free = (variable.name for variable in plan.graph.free)
    settings = fitted_to_memory(shared | kwargs, {**sizes, **added}, [*names, *added], free)
    if additions.groups:  # PyMC would compile them, and under nutpie leave out the log prior
        layout = settings["idata_kwargs"].items()
        settings["idata_kwargs"] = {key: x for key, x in layout if key not in additions.groups}
    _report("mcmc", reason, kwargs)
    result: xr.DataTree = sample_with_pymc(
        model=model,
        random_seed=generator(random_seed),
        var_names=None if var_names is None else names,
        **settings,
    )
    if isinstance(result, xr.DataTree):
        additions.add_log_densities(result, model)
    return result


def _sample(
    plan: Plan,
    model: Any,
    names: list[str],
    rng: Any,
    options: dict[str, Any],
    additions: Additions,
) -> xr.DataTree:
    added = additions.sizes(plan.sizes.of)
    drawn = run(plan, names, options["draws"], options["chains"], rng, model, options, added)
    layout = options.get("idata_kwargs") or {}
    labels = Labels.of(model, layout.get("coords"), layout.get("dims"))
    tree = to_tree(plan.graph, labels, drawn)
    additions.add_transformed(tree, model, labels)
    summary = f"{plan.summary[0].upper()}{plan.summary[1:]}."
    _report(plan.route, " ".join([summary, *map(str, plan.causes)]), options)
    additions.add_log_densities(tree, model)
    return tree


def _report(route: str, reason: str, options: dict[str, Any]) -> None:
    if not options.get("quiet"):
        _log.info("conjmc route: %s. %s", route, reason)
