"""The table of means, standard deviations and intervals."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from conjmc.families.base import Frozen
from conjmc.graph.model import ModelGraph
from conjmc.results.tree import Labels, name_list, stored_names, user_draws
from conjmc.solvers.run import run
from conjmc.solvers.solution import Solution

_DRAWS, _FEWEST_DRAWS, _DRAWN_ELEMENTS = 4000, 400, 30_000_000


def probability(ci_prob: float | None) -> float:
    """The mass of an interval, which defaults to ArviZ's `stats.ci_prob`."""
    from arviz_base import rcParams

    ci_prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
    if not (isinstance(ci_prob, float | np.floating) and 0 < ci_prob < 1):
        raise ValueError(f"`ci_prob` must be between 0 and 1, not {ci_prob!r}")
    return float(ci_prob)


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
    solution: Solution,
    labels: Labels,
    names: Sequence[str],
    marginals: Mapping[str, Frozen],
    ci_prob: float | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    ci_prob = probability(ci_prob)
    tails = (1 - ci_prob) / 2, (1 + ci_prob) / 2
    others = [name for name in names if name not in marginals]
    draws = {}
    if others:
        size = sum(solution.sizes.of[name] for name in others) // 8
        count = int(np.clip(_DRAWN_ELEMENTS // max(size, 1), _FEWEST_DRAWS, _DRAWS))
        draws = user_draws(solution.graph, run(solution, others, count, 1, rng))

    index, sources, rows = [], [], [np.empty((0, 4))]
    for name in names:
        if name in marginals:
            marginal = marginals[name]
            columns = [marginal.mean(), marginal.std(), *map(marginal.ppf, tails)]
        else:
            values = draws.pop(name)[0].astype(float, copy=False)
            columns = [values.mean(0), values.std(0, ddof=1), *np.quantile(values, tails, axis=0)]
        rows.append(np.stack([np.ravel(column) for column in columns], axis=1))
        array = labels.dataset({name: np.asarray(columns[0])})[name]
        places = itertools.product(*(map(str, array[dim].values) for dim in array.dims))
        index += [f"{name}[{', '.join(place)}]" if place else name for place in places]
        sources += ["exact" if name in marginals else "draws"] * array.size
    interval = f"eti{100 * ci_prob:g}"
    headings = ["mean", "sd", f"{interval}_lb", f"{interval}_ub"]
    return pd.DataFrame(np.concatenate(rows), index, headings).assign(source=sources)
