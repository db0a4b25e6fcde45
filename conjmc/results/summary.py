"""The table of means, standard deviations and intervals."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import scipy

from conjmc.errors import without_fallback
from conjmc.families.base import Frozen
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array
from conjmc.results.decisions import infinite_moments
from conjmc.results.decisions.element_sources import Dependence
from conjmc.results.distributions import Distributions
from conjmc.results.intervals import interval_ends
from conjmc.results.tree import Labels, element_labels, name_list, stored_names, user_draws
from conjmc.run import run

_DRAWS, _FEWEST_DRAWS, _DRAWN_ELEMENTS = 4000, 400, 30_000_000
# If one of so few draws has this share of the sum of squares, quadrature's tails are followed too.
_SUSPECT_SHARE = 0.1


def selected(graph: ModelGraph, var_names: str | Iterable[str] | None) -> list[str]:
    """The names in the order given or, if any is marked as `"~name"`, all but those."""
    available = stored_names(graph)
    if var_names is None:
        return available
    wanted = name_list(var_names)
    plain = [name if name in available else name.removeprefix("~") for name in wanted]
    known = stored_names(graph, plain)
    if excluded := {name for name, given in zip(plain, wanted, strict=True) if name != given}:
        return [name for name in available if name not in excluded]
    return sorted(known, key=wanted.index)


def summarize(
    distributions: Distributions,
    labels: Labels,
    names: Sequence[str],
    marginals: Mapping[str, Frozen],
    ci_prob: float | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    plan, ends = distributions.plan, interval_ends(ci_prob)
    levels = list(ends.values())
    others = [name for name in names if name not in marginals]
    draws = {}
    if others:
        size = sum(plan.sizes.of[name] for name in others) // 8
        count = int(np.clip(_DRAWN_ELEMENTS // max(size, 1), _FEWEST_DRAWS, _DRAWS))
        with without_fallback():
            draws = user_draws(plan.graph, run(plan, others, count, 1, rng))

    dependence = functools.cache(lambda: Dependence(plan.split, plan.any_point))
    index, sources, rows = [], [], [np.empty((0, 4))]
    for name in names:
        if name in marginals:
            marginal = marginals[name]
            columns = [marginal.mean(), marginal.std(), *map(marginal.ppf, levels)]
        else:
            values = draws.pop(name)[0].astype(float, copy=False)
            with np.errstate(all="ignore"):  # infinite moments are results here
                moments = _moments(distributions, dependence, name, values)
                columns = [*moments, *_quantiles(values, levels)]
        rows.append(np.stack([np.ravel(column) for column in columns], axis=1))
        array = labels.dataset({name: np.asarray(columns[0])})[name]
        index += element_labels(name, (array[dim].values for dim in array.dims))
        sources += ["exact" if name in marginals else "draws"] * array.size
    return pd.DataFrame(np.concatenate(rows), index, ["mean", "sd", *ends]).assign(source=sources)


def _quantiles(values: Array, levels: Sequence[float]) -> Array:
    """Nothing lies between a draw that overflowed and its neighbour."""
    found = np.quantile(values, levels, axis=0)
    if np.isnan(found).any():
        nearest = np.quantile(values, levels, axis=0, method="inverted_cdf")
        return np.where(np.isnan(found), nearest, found)
    return np.asarray(found)


def _moments(
    distributions: Distributions, dependence: Callable[[], Dependence], name: str, values: Array
) -> tuple[Array, Array]:
    """The mean and sd of the draws, or for a Deterministic, what its tails make of them."""
    mean, sd, size = values.mean(0), values.std(0, ddof=1), values[0].size
    heavy = infinite_moments.overflowed(values, axis=0)
    if size and (symbol := distributions.plan.graph.deterministics.get(name)) is not None:
        every = scipy.sparse.eye_array(size, format="csr")
        sources = dependence().sources([(symbol, every)])
        largest = np.maximum(values.max(0) - mean, mean - values.min(0))
        suspect = largest**2 > _SUSPECT_SHARE * len(values) * sd**2
        for remainder in (False, True)[: 1 + int(suspect.any())]:
            for x in infinite_moments.along_tails(distributions, name, sources, remainder, size):
                infinite = infinite_moments.infinite_by_tails(x, abs(x[1:]))
                heavy |= infinite & (suspect | (not remainder))
    return infinite_moments.with_infinite(mean, sd, heavy)
