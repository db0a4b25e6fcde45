"""By how much one arm exceeds another, in each segment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy

from conjmc import limits
from conjmc.families.base import Frozen
from conjmc.mcmc import memory
from conjmc.numerics.arrays import Array, spans
from conjmc.results.decisions import infinite_moments, scalar_integrals
from conjmc.results.decisions.elements import Elements
from conjmc.results.decisions.huge_draws import OVERFLOW
from conjmc.results.decisions.infinite_moments import LARGEST_SHARE, mean_of
from conjmc.results.decisions.scalar_integrals import Cdf, first_is_larger, quantiles
from conjmc.results.intervals import interval_ends


@dataclass(frozen=True)
class _Uplift:
    """An uplift's summary. Arrays end in an axis of segments; `interval` starts with its ends."""

    mean: Array
    sd: Array
    interval: Array
    probability: Array
    how: dict[str, Any]


def uplift(
    elements: Elements, pair: tuple[Any, Any], relative: bool, ci_prob: float | None
) -> pd.Series | pd.DataFrame:
    name, ends = elements.name, interval_ends(ci_prob)
    arms = np.array([elements.layout.arm(label) for label in pair])
    if arms[0] == arms[1]:
        raise ValueError(f"`of` and `over` are the same element of `{name}`, {pair[0]!r}")
    with np.errstate(all="ignore"):
        elements.layout.check_positions(arms, elements.sources)
        found = _uplift(elements, arms, relative, np.array(list(ends.values())))
        has_data = elements.has_data()[:, arms].T
    columns = {"mean": found.mean, "sd": found.sd, **dict(zip(ends, found.interval, strict=True))}
    columns["probability_positive"] = found.probability
    marks = {"of_has_data": has_data[0], "over_has_data": has_data[1]}
    if (segments := elements.layout.segments) is not None:
        table = pd.DataFrame(columns | marks, segments)
        table.attrs.update(found.how)
        return table
    # Booleans among the figures would make the Series one of objects.
    of, over = (
        f"{name}[{label}]" + ("" if seen.item() else " (no data)")
        for label, seen in zip(pair, has_data, strict=True)
    )
    title = f"{of} / {over} - 1" if relative else f"{of} - {over}"
    series = pd.Series({key: x.item() for key, x in columns.items()}, name=title)
    series.attrs.update(found.how | {key: x.item() for key, x in marks.items()})
    return series


def _uplift(elements: Elements, arms: Array, relative: bool, levels: Array) -> _Uplift:
    if not relative and (difference := elements.difference(arms)) is not None:
        return _exact(difference, levels)
    if (a := elements.dirichlet) is not None:
        if relative:
            return _of_independent(scipy.stats.gamma(a[:, arms], scale=1), relative, levels)
        return _of_shares(a[:, arms], np.delete(a, arms, axis=1).sum(1), levels)
    pair = elements.independent(arms)
    if pair is None or (relative and pair.dist.name not in (*_RECIPROCALS, "norm", "t")):
        return _uplift_from_draws(elements, arms, relative, levels)
    return _of_independent(pair, relative, levels)


def _exact(frozen: Frozen, levels: Array) -> _Uplift:
    interval = frozen.ppf(levels[:, None])
    return _Uplift(mean_of(frozen), frozen.std(), interval, frozen.sf(0), {"method": "exact"})


_RECIPROCALS: dict[str, Callable[..., Frozen]] = {
    "beta": lambda a, b: scipy.stats.betaprime(b, a, loc=1),
    "gamma": lambda a, scale: scipy.stats.invgamma(a, scale=1 / scale),
    "invgamma": lambda a, scale: scipy.stats.gamma(a, scale=1 / scale),
}


def _of_independent(pair: Frozen, relative: bool, levels: Array) -> _Uplift:
    means, variances = mean_of(pair).T, pair.var().T
    cdf = scalar_integrals.contrast_cdf(pair, relative)
    low, middle, high = (np.nan_to_num(pair.ppf(level)).T for level in (0.25, 0.5, 0.75))
    scale = np.max(high - low, axis=0)
    if relative and pair.dist.name not in _RECIPROCALS:  # the baseline has density at 0
        start = _start(middle[0] / middle[1], scale / (abs(middle[1]) + high[1] - low[1]))
        interval, undefined = quantiles(cdf, levels, *start) - 1, np.full(len(scale), np.nan)
        positive = 1 - cdf(np.ones(len(scale)), np.arange(len(scale)))
        return _Uplift(undefined, undefined, interval, positive, {"method": "integration"})
    if relative:
        reciprocal = _RECIPROCALS[pair.dist.name](*pair.args, **pair.kwds)
        factor, variance = reciprocal.mean()[:, 1], reciprocal.var()[:, 1]
        mean = means[0] * factor - 1
        sd = np.sqrt(variances[0] * (variance + factor**2) + variance * means[0] ** 2)
        start = _start(np.log(middle[0] / middle[1]), np.max(np.log(high / low), axis=0))
        interval = np.expm1(quantiles(_in_logs(cdf), levels, *start))
    else:
        mean, sd = means[0] - means[1], np.sqrt(variances.sum(0))
        interval = quantiles(cdf, levels, *_start(middle[0] - middle[1], scale))
    return _Uplift(mean, sd, interval, first_is_larger(pair), {"method": "integration"})


def _in_logs(cdf: Cdf) -> Cdf:
    return lambda logs, segment: cdf(np.exp(np.clip(logs, -230, 230)), segment)


def _start(guess: Array, scale: Array) -> tuple[Array, Array]:
    """Where the search for a quantile begins. Vague distributions have no useful quartiles."""
    useful = (abs(guess) < 1e30) & (scale > 1e-30) & (scale < 1e30)
    return np.where(useful, guess, 0.0), np.where(useful, scale, 1.0)


def _of_shares(a: Array, rest: Array, levels: Array) -> _Uplift:
    if not rest.any():
        return _exact(scipy.stats.beta(*a.T, loc=-1, scale=2), levels)
    total, cdf = a.sum(1) + rest, scalar_integrals.dirichlet_difference_cdf(a, rest)
    mean = (a[:, 0] - a[:, 1]) / total
    sd = np.sqrt((4 * a.prod(1) + a.sum(1) * rest) / (total + 1)) / total
    interval = quantiles(cdf, levels, mean, sd)
    return _Uplift(mean, sd, interval, scipy.stats.beta(*a.T).sf(0.5), {"method": "integration"})


def _uplift_from_draws(elements: Elements, arms: Array, relative: bool, levels: Array) -> _Uplift:
    values, lowest, highest = _drawn(elements, arms, relative)
    chunks = spans(len(values), max(limits.CHUNK_DECISION // elements.draw_count, 1))
    mean, sd, positive, *interval = np.hstack([_described(values[x], levels) for x in chunks])
    heavy = infinite_moments.overflowed(values, axis=1)
    heavy |= _infinite_by_tails(elements, arms, relative, remainder=False)
    if np.any(np.isnan(sd) & ~heavy[2]):
        heavy |= _infinite_by_tails(elements, arms, relative, remainder=True)
    mean, sd = infinite_moments.with_infinite(mean, sd, heavy)
    if relative:
        pole = (lowest < highest) & (elements.is_normal | ((lowest <= 0) & (highest >= 0)))
        mean, sd = np.where(pole, np.nan, [mean, sd])
    elif (marginals := elements.marginals(arms)) is not None:
        means = marginals.mean()
        mean = np.where(np.isfinite(means).all(1), means[:, 0] - means[:, 1], mean)
        for segment in np.flatnonzero(np.isfinite(marginals.var()).all(1) & ~np.isfinite(sd)):
            sd[segment] = values[segment].std(ddof=1)
    return _Uplift(mean, sd, np.array(interval), positive, elements.drawn_attrs(positive))


def _contrast(values: Array, arms: Array, relative: bool) -> Array:
    of, over = values[..., arms[0]], values[..., arms[1]]
    contrast = np.where(of == over, 0, of / over - 1 if relative else of - over)
    # Of such draws only the order is known.
    beyond = (np.maximum(of, over) > OVERFLOW) & (of != over) & (np.minimum(of, over) >= 0)
    return np.where(beyond, np.where(of > over, np.inf, -1 if relative else -np.inf), contrast)


def _drawn(elements: Elements, arms: Array, relative: bool) -> tuple[Array, Array, Array]:
    """The uplift (segments, draws), and the least and greatest draw of each baseline."""
    shape = elements.segment_count, elements.draw_count
    if (needed := 8 * shape[0] * shape[1]) > memory.available():
        raise ValueError(
            f"the uplift of `{elements.name}` in {shape[0]:,} segments needs {needed / 1e9:,.1f} "
            "GB for its draws, which is more than is left. Slice it in a Deterministic."
        )
    values, lowest, highest, start = np.empty(shape), np.array(np.inf), np.array(-np.inf), 0
    for chunk in elements.draws():
        values[:, start : (start := start + len(chunk))] = _contrast(chunk, arms, relative).T
        over = chunk[..., arms[1]]
        lowest, highest = np.minimum(lowest, over.min(0)), np.maximum(highest, over.max(0))
    return values, lowest, highest


def _described(values: Array, levels: Array) -> Array:
    """Mean, sd, share above 0 and quantiles of each row. A moment that one draw sways is NaN."""
    middle, *interval = np.quantile(values, [0.5, *levels], axis=1, method="inverted_cdf")
    distance, moments = abs(values - middle[:, None]), []
    for terms, moment in ((distance, values.mean(1)), (distance**2, values.std(1, ddof=1))):
        moments.append(np.where(terms.max(1) <= LARGEST_SHARE * terms.sum(1), moment, np.nan))
    return np.stack([*moments, np.mean(values > 0, axis=1), *interval])


def _infinite_by_tails(elements: Elements, arms: Array, relative: bool, remainder: bool) -> Array:
    infinite = np.zeros((3, elements.segment_count), dtype=bool)
    for values in elements.along_tails(remainder):
        contrast = _contrast(values, arms, relative)
        sizes = 1 + abs(contrast[1:]) if relative else abs(values[1:, ..., arms]).max(-1)
        infinite |= infinite_moments.infinite_by_tails(contrast, sizes)
    return infinite
