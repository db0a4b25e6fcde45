"""`plot_prior_posterior`: each variable's prior beside its posterior."""

from collections.abc import Mapping
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from conjmc.plots.comparison import Kind, compare
from conjmc.plots.densities import Series
from conjmc.plots.marginals import Drawn
from conjmc.plots.model_fit import NO_PRIOR, Fit
from conjmc.plots.selection import Names
from conjmc.results.intervals import probability


def plot_prior_posterior(
    model_or_posterior: Any = None,
    *,
    idata: xr.DataTree | None = None,
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Mapping[str, Any] | None = None,
    kind: Kind = "auto",
    ci_prob: float | None = None,
    labeller: Any = None,
    random_seed: Any = 0,
) -> Figure:
    """Draw each variable's prior and posterior: exact where they can be had, else from draws.

    Parameters
    ----------
    model_or_posterior : pymc.Model or Posterior, optional
        By default, the model on the context stack.
    idata : DataTree, optional
        The posterior draws of a model that needs a sampler. Its `prior` group, if it has one,
        serves for the priors that conjmc cannot draw.
    var_names, filter_vars, coords, labeller
        As in ArviZ. The default is the free variables; Deterministics can be named.
    kind : {"auto", "panels", "intervals"}
        A density panel for each element, or one panel of intervals for each vector. "auto" takes
        intervals for over 12 elements, or where the panels would exceed `plot.max_subplots`.
    ci_prob : float, optional
        The mass of the equal-tailed intervals; by default ArviZ's `stats.ci_prob`.
    random_seed
        Seeds the draws of whatever has no exact density.
    """
    ci_prob, fit = probability(ci_prob), Fit(model_or_posterior, idata, random_seed)
    selections = fit.select(var_names, filter_vars, coords, labeller)
    posteriors = [fit.posterior.marginals(selection) for selection in selections]
    final = "posterior" if idata is None else "posterior, from draws"
    stages, notes = {}, {}
    for selection, after in zip(selections, posteriors, strict=True):
        prior = fit.prior([selection.name])
        before = prior.marginals(selection) if prior else None
        both = {Series(fit.prior_label, "C1", "--"): before, Series(final, "C0"): after}
        stages[selection.name] = [(series, each) for series, each in both.items() if each]
        pairs = ("prior", before), ("posterior", after if idata is None else None)
        drawn = " and ".join(word for word, each in pairs if isinstance(each, Drawn))
        notes[selection.name] = [f"{drawn} from draws"] if drawn else []
        if before is None:
            notes[selection.name].append(NO_PRIOR)
    return compare(selections, kind, stages, notes, ci_prob)
