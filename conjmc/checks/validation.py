"""`validate`: run both samplers and compare their draws."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from conjmc.api import sample
from conjmc.checks.alignment import Layout, align, names_to_compare
from conjmc.checks.interruption import ended_by_interrupt
from conjmc.checks.report import ValidationReport, judge, tabulate
from conjmc.checks.two_sample import compare_samples
from conjmc.errors import Refused
from conjmc.graph.read.pymc_model import model_in_context
from conjmc.options import check_counts, generator
from conjmc.plan import Plan
from conjmc.queries import posterior
from conjmc.relabelling import mixture_plan
from conjmc.results.tree import posterior_group
from conjmc.routes.protocol import Part
from conjmc.routes.pymc.fallback import sample_with_pymc

SAMPLE_SIZE = {"draws": 2500, "chains": 4}
# Above PyMC's 0.8, at which even well-behaved skewed posteriors see some divergences.
TARGET_ACCEPT = 0.9
NUTS_SETTINGS = {"step", "nuts", "nuts_sampler_kwargs", "target_accept"}
DISPLAY_SETTINGS = ("progressbar", "quiet")


def validate(
    model: pm.Model | None = None,
    *,
    idata: xr.DataTree | None = None,
    var_names: str | Iterable[str] | None = None,
    random_seed: int | Sequence[int] | np.random.Generator | None = None,
    **kwargs: Any,
) -> ValidationReport:
    """Compare conjmc's draws with PyMC's own MCMC on the untouched model.

    Rank tests compare each element's location, spread and tails, and the dependence between
    elements. Correct draws are said to disagree in at most 1% of runs, whatever the model's size.

    Parameters
    ----------
    model : pymc.Model, optional
        By default, the model on the context stack.
    idata : xarray.DataTree, optional
        Draws to check in place of those of ``conjmc.sample``. They are aligned with the model by
        dim name and by label.
    var_names : str or iterable of str, optional
        The free variables and Deterministics to compare. By default all of them, except
        Deterministics that `idata` lacks. In a factor model, what changes with a rotation of the
        components is left out, and the variances and covariances that they imply are compared.
        A mixture's parameters are sorted over its components.
    random_seed : int, sequence of int or numpy.random.Generator, optional
        Seeds both samplers, with independent streams.
    **kwargs
        Passed to ``pm.sample``, which by default runs 4 chains of 2,500 draws.

    Raises
    ------
    ValueError
        If `var_names` are not the model's, or `idata` lacks a variable or has other shapes or
        labels than the model.

    Examples
    --------
    >>> with pm.Model():
    ...     p = pm.Beta("p", 2, 5)
    ...     y = pm.Binomial("y", 20, p, observed=7)
    ...     report = validate(random_seed=1, progressbar=False)
    >>> report.verdict
    'agrees'
    """
    model = model_in_context(model)
    check_counts(1, draws=(SAMPLE_SIZE | kwargs)["draws"])
    names = names_to_compare(model, var_names, idata)
    conjmc_seed, mcmc_seed = generator(random_seed).integers(2**31, size=2).tolist()
    shared = {"model": model, "var_names": None if var_names is None else names, **SAMPLE_SIZE}

    seconds, exact = None, None
    if idata is None:
        display = {key: kwargs[key] for key in DISPLAY_SETTINGS if key in kwargs}
        idata, seconds = _timed(sample, random_seed=conjmc_seed, **shared, **display)
        if idata["posterior"].attrs["conjmc_route"] in ("exact", "quadrature"):
            exact = posterior(model)  # now, since the model's data may change before it is plotted
    settings = shared | _mcmc_settings(model, kwargs)
    mcmc_idata, mcmc_seconds = _timed(sample_with_pymc, random_seed=mcmc_seed, **settings)

    candidate, reference = posterior_group(idata), posterior_group(mcmc_idata)
    del mcmc_idata["posterior"].attrs["conjmc_route"]  # the reference is PyMC's alone
    if var_names is None:
        plan = mixture_plan(model)
        parts = _symmetric(plan)
        implied = [_invariants(plan, parts, draws, reference) for draws in (candidate, reference)]
        candidate, reference = candidate.assign(implied[0]), reference.assign(implied[1])
        unidentified = set[str]().union(*(part.unidentified() for part in parts))
        names = [*(name for name in names if name not in unidentified), *implied[0]]
    aligned = (align(name, candidate[name], reference[name]) for name in names)
    variables = [variable for variable in aligned if variable.labels]
    if not variables:
        raise ValueError(f"There is nothing to compare: {names} have no elements.")
    comparison = compare_samples([v.candidate for v in variables], [v.reference for v in variables])
    table = tabulate(variables, comparison)
    free = [v for v in variables if model.named_vars.get(v.name) in model.free_RVs]
    verdict, reason = judge(table, mcmc_idata, free)
    return ValidationReport(
        verdict=verdict,
        reason=reason,
        table=table,
        critical_z=comparison.critical_z,
        idata=idata,
        mcmc_idata=mcmc_idata,
        seconds=seconds,
        mcmc_seconds=mcmc_seconds,
        _variables=variables,
        _names=[variable.name for variable in variables for _ in variable.labels],
        _free=[variable.name for variable in free],
        _exact=exact,
    )


def _symmetric(plan: Plan) -> list[Part]:
    """A part that is refused on its numbers tells of no symmetry."""
    parts = []
    for part in plan.parts:
        with contextlib.suppress(Refused):
            parts += [part] if part.unidentified() else []
    return parts


def _invariants(
    plan: Plan, parts: Sequence[Part], draws: xr.Dataset, reference: xr.Dataset
) -> dict[str, xr.DataArray]:
    """The invariants of each part, numbered if several parts have any."""
    arrays = {}
    for variable in (v for v in plan.graph.free if v.name in draws and v.name in reference):
        layout = Layout.of(variable.name, reference[variable.name])
        values = layout.arrange(draws[variable.name])
        values = values.reshape(*layout.shape, values.shape[1] * values.shape[2])
        arrays[variable.name] = variable.from_user_axes(np.moveaxis(values, -1, 0))
    by_part, labelled = [each for part in parts if (each := part.invariants(arrays))], {}
    lead = draws.sizes["chain"], draws.sizes["draw"]
    for number, invariants in enumerate(by_part, 1):
        suffix = f"_{number}" * (len(by_part) > 1)
        for name, x in invariants.items():
            dims = "chain", "draw", f"{name}{suffix}_dim_0"
            labelled[name + suffix] = xr.DataArray(x.reshape(*lead, -1), dims=dims)
    return labelled


def _mcmc_settings(model: pm.Model, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"compute_convergence_checks": False}  # the report has its own
    # pm.sample rejects a NUTS setting when no variable gets NUTS.
    if not model.discrete_value_vars and not NUTS_SETTINGS & kwargs.keys():
        defaults["target_accept"] = TARGET_ACCEPT
    return defaults | kwargs


def _timed(sampler: Callable[..., xr.DataTree], **settings: Any) -> tuple[xr.DataTree, float]:
    start = perf_counter()
    with ended_by_interrupt():
        idata = sampler(**settings)
    return idata, perf_counter() - start
