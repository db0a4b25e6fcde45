"""By how much one element of a vector exceeds another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy

from conjmc.arrays import Array
from conjmc.families.base import Frozen
from conjmc.results.decisions import independent
from conjmc.results.decisions.elements import Elements
from conjmc.results.decisions.independent import mean_of
from conjmc.results.decisions.sampled import LARGEST_SHARE, standard_error
from conjmc.results.distributions import Distributions
from conjmc.results.summary import probability
from conjmc.results.tree import Labels
from conjmc.solvers.solution import Solution


@dataclass(frozen=True)
class _Uplift:
    mean: float
    sd: float
    quantile: Callable[[float], float]
    probability: float
    how: dict[str, Any]


def uplift(
    solution: Solution,
    distributions: Distributions,
    labels: Labels,
    name: str,
    pair: tuple[Any, Any],
    dim: str | None,
    relative: bool,
    ci_prob: float | None,
) -> pd.Series:
    ci_prob = probability(ci_prob)
    elements = Elements(solution, distributions, labels, name)
    places = np.array([elements.place(label) for label in pair])
    if places[0] == places[1]:
        raise ValueError(f"`of` and `over` are the same element of `{name}`, {pair[0]!r}")
    interval = f"eti{100 * ci_prob:g}"
    with np.errstate(all="ignore"):
        found = _uplift(elements, places, relative)
        row = {
            "mean": found.mean,
            "sd": found.sd,
            f"{interval}_lb": found.quantile((1 - ci_prob) / 2),
            f"{interval}_ub": found.quantile((1 + ci_prob) / 2),
            "probability_positive": found.probability,
        }
    of, over = (f"{name}[{label}]" for label in pair)
    title = f"{of} / {over} - 1" if relative else f"{of} - {over}"
    series = pd.Series({key: float(x) for key, x in row.items()}, name=title)
    series.attrs.update(found.how)
    return series


def _uplift(elements: Elements, places: Array, relative: bool) -> _Uplift:
    if not relative and (difference := elements.difference(places)) is not None:
        return _exact(difference)
    if (a := elements.dirichlet) is not None:
        if relative:
            return _of_independent(scipy.stats.gamma(a[places], scale=1), relative)
        return _of_shares(a[places], np.delete(a, places).sum())
    pair = elements.independent(places)
    if pair is None or (relative and pair.dist.name not in (*_RECIPROCALS, "norm", "t")):
        return _uplift_from_draws(elements, places, relative)
    return _of_independent(pair, relative)


def _exact(frozen: Frozen) -> _Uplift:
    how = {"method": "exact"}
    return _Uplift(float(mean_of(frozen)), frozen.std(), frozen.ppf, frozen.sf(0), how)


_RECIPROCALS: dict[str, Callable[..., Frozen]] = {
    "beta": lambda a, b: scipy.stats.betaprime(b, a, loc=1),
    "gamma": lambda a, scale: scipy.stats.invgamma(a, scale=1 / scale),
    "invgamma": lambda a, scale: scipy.stats.gamma(a, scale=1 / scale),
}


def _of_independent(pair: Frozen, relative: bool) -> _Uplift:
    means, variances = mean_of(pair), pair.var()
    cdf, how = independent.contrast_cdf(pair, relative), {"method": "integration"}
    low, middle, high = np.nan_to_num(pair.ppf([[0.25], [0.5], [0.75]]))
    if not relative:
        start = _start(middle[0] - middle[1], np.max(high - low))
        return _Uplift(
            means[0] - means[1],
            np.sqrt(variances.sum()),
            lambda level: independent.quantile(cdf, level, *start),
            independent.first_is_larger(pair),
            how,
        )
    if pair.dist.name not in _RECIPROCALS:  # the baseline has density at 0
        start = _start(
            middle[0] / middle[1], np.max(high - low) / (abs(middle[1]) + high[1] - low[1])
        )
        return _Uplift(
            np.nan,
            np.nan,
            lambda level: independent.quantile(cdf, level, *start) - 1,
            1 - cdf(1),
            how,
        )
    reciprocal = _RECIPROCALS[pair.dist.name](*pair.args, **pair.kwds)
    mean, variance = reciprocal.mean()[1], reciprocal.var()[1]
    start = _start(np.log(middle[0] / middle[1]), np.max(np.log(high / low)))
    return _Uplift(
        means[0] * mean - 1,
        np.sqrt(variances[0] * (variance + mean**2) + variance * means[0] ** 2),
        lambda level: np.expm1(independent.quantile(_in_logs(cdf), level, *start)),
        independent.first_is_larger(pair),
        how,
    )


def _in_logs(cdf: Callable[[float], float]) -> Callable[[float], float]:
    return lambda log: cdf(math.exp(np.clip(log, -230, 230)))


def _start(guess: float, spread: float) -> tuple[float, float]:
    """Where the search for a quantile begins. Vague distributions have no useful quartiles."""
    return (guess, spread) if abs(guess) < 1e30 and 1e-30 < spread < 1e30 else (0.0, 1.0)


def _of_shares(a: Array, rest: float) -> _Uplift:
    if not rest:
        return _exact(scipy.stats.beta(*a, loc=-1, scale=2))
    total, cdf = a.sum() + rest, independent.dirichlet_difference_cdf(a, rest)
    mean = (a[0] - a[1]) / total
    sd = math.sqrt((4 * a.prod() + a.sum() * rest) / (total + 1)) / total
    return _Uplift(
        mean,
        sd,
        lambda level: independent.quantile(cdf, level, mean, sd),
        scipy.stats.beta(*a).sf(0.5),
        {"method": "integration"},
    )


def _uplift_from_draws(elements: Elements, places: Array, relative: bool) -> _Uplift:
    of, over = np.concatenate([values[:, places] for values in elements.draws()]).T
    values = np.where(of == over, 0, of / over - 1 if relative else of - over)
    spread = np.abs(values - np.median(values))
    has_mean, has_sd = (np.max(spread**k) <= LARGEST_SHARE * np.sum(spread**k) for k in (1, 2))
    mean, sd = values.mean() if has_mean else np.nan, values.std(ddof=1) if has_sd else np.nan
    if relative and np.ptp(over) > 0 and (elements.is_normal or over.min() <= 0 <= over.max()):
        mean = sd = np.nan
    elif not relative and (marginals := elements.marginals(places)) is not None:
        if np.isfinite(means := marginals.mean()).all():
            mean = means[0] - means[1]
        if np.isfinite(marginals.var()).all():
            sd = values.std(ddof=1)
    probability, count = float(np.mean(values > 0)), len(values)
    how = {
        "method": "draws",
        "draws": count,
        "probability_error": standard_error(probability, count),
    }
    return _Uplift(
        mean, sd, lambda level: np.quantile(values, level, method="inverted_cdf"), probability, how
    )
