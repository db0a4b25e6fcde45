"""What the data changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from matplotlib.figure import Figure
from pymc.util import get_random_generator

from conjmc import api
from conjmc.errors import NotConjugateError, quoted
from conjmc.graph.model import ModelGraph
from conjmc.graph.reading import read_model
from conjmc.plots.comparison import Kind, arrange, compare
from conjmc.plots.densities import Series
from conjmc.plots.figure import probability
from conjmc.plots.marginals import Drawn, Marginals
from conjmc.plots.selection import Names, Selection, select
from conjmc.plots.sources import Solved, from_draws, prior_of
from conjmc.results.posterior import Posterior
from conjmc.results.tree import Labels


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

    Returns
    -------
    matplotlib.figure.Figure
    """
    ci_prob, rng = probability(ci_prob), get_random_generator(random_seed)
    choice = var_names, filter_vars, coords, labeller
    given = pm.modelcontext(None) if model_or_posterior is None else model_or_posterior
    if not isinstance(given, Posterior | pm.Model):
        raise TypeError(
            f"expected a PyMC model or a Posterior, not {type(given).__name__}; "
            "draws go in `idata`, beside their model"
        )
    posteriors: list[Marginals]
    if idata is None:
        post = given if isinstance(given, Posterior) else _solve(given)
        graph, labels, solved = post._graph, post._labels, Solved(post, rng)
        selections = select(solved.layout, solved.is_free, *choice)
        posteriors = [solved.marginals(selection) for selection in selections]
    elif isinstance(given, Posterior):
        raise ValueError("`idata` goes with a model; a Posterior needs no draws")
    else:
        graph, labels, draws = read_model(given), Labels.of(given), _draws_of(given, idata)
        selections = select(draws, graph.variables.__contains__, *choice)
        posteriors = [from_draws(draws, selection) for selection in selections]

    # Nothing says whether a Potential is part of the prior or of the likelihood.
    label = "prior, without Potentials" if graph.potentials else "prior"
    final = "posterior" if idata is None else "posterior, from draws"
    layout, stages, notes = arrange(selections, kind), {}, {}
    for selection, after in zip(selections, posteriors, strict=True):
        before = _prior(graph, labels, selection, idata, rng)
        both = {Series(label, "C1", "--"): before, Series(final, "C0"): after}
        stages[selection.name] = [(series, each) for series, each in both.items() if each]
        pairs = ("prior", before), ("posterior", after if idata is None else None)
        drawn = " and ".join(word for word, each in pairs if isinstance(each, Drawn))
        notes[selection.name] = [f"{drawn} from draws"] if drawn else []
        if before is None:
            notes[selection.name].append("prior improper, or cannot be drawn")
    return compare(*layout, stages, notes, ci_prob)


def _solve(model: Any) -> Posterior:
    try:
        return api.posterior(model)
    except NotConjugateError as error:
        raise NotConjugateError(
            f"pass its draws, as `idata=conjmc.sample(model=model)`: {error}"
        ) from None


def _draws_of(model: Any, idata: xr.DataTree) -> xr.Dataset:
    if "posterior" not in getattr(idata, "children", ()):
        raise ValueError("`idata` must be a DataTree with a `posterior` group")
    draws: xr.Dataset = idata["posterior"].dataset
    names = [v.name for v in (*model.free_RVs, *model.deterministics) if v.name in draws]
    if not names:
        raise ValueError(f"`idata` has {quoted(map(str, draws))}, and no variable of this model")
    return draws[names]


def _prior(
    graph: ModelGraph,
    labels: Labels,
    selection: Selection,
    idata: xr.DataTree | None,
    rng: np.random.Generator,
) -> Marginals | None:
    """Variable by variable, so that one improper prior does not hide the others."""
    if prior := prior_of(graph, selection.name, labels):
        return Solved(prior, rng).marginals(selection)
    if idata is not None and selection.name in idata.children.get("prior", ()):
        return from_draws(idata["prior"].dataset, selection)
    return None
