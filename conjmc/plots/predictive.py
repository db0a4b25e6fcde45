"""Predictive bands for curves and regressions."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from arviz_base import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conjmc.arrays import Array
from conjmc.data.labels import is_positional
from conjmc.errors import quoted
from conjmc.families.base import Frozen
from conjmc.plots.figure import ink, new_figure, percent, probability
from conjmc.plots.rows import Covariate, Rows, covariates, new_inputs
from conjmc.plots.text import date_ticks, legend, name_ticks, plain
from conjmc.results.posterior import Posterior

_GRID = 150
_FEWEST_IN_A_CURVE = 10
_INNER = 0.5
_ORDERED = "fiuM"  # the kinds of numbers and dates


@dataclass(frozen=True)
class _Axis:
    """Where the predictions lie, and where the model's own rows do, if that is known."""

    label: str
    predicted: Any
    observed: Any


def plot_predictive(
    posterior: Posterior,
    name: str,
    data: Mapping[str, Any] | None = None,
    *,
    x: Any = None,
    observed: bool | tuple[Any, Any] = True,
    ci_prob: float | None = None,
) -> Figure:
    """Draw the distribution of a new observation of `name`, with the observed points.

    Predictions that follow a curve along the axis are bands, and any others are bars.

    Parameters
    ----------
    posterior : Posterior
    name : str
        A variable with one number a row.
    data : mapping, optional
        New `pm.Data` inputs, as in `Posterior.predictive`. Without it, a model with one real input
        is drawn on a grid across that input's range, and any other at its own rows.
    x : str or array_like, optional
        The horizontal axis: the name of a `pm.Data` vector or of a column of a `pm.Data` table,
        or a position for each predicted row. By default the only input, else the rows' coords,
        else the prediction itself.
    observed : bool or pair of array_like
        Whether to draw the model's data; or the `(x, y)` of other points. Where `data` holds
        inputs constant, only the rows with those values are drawn. A posterior that was updated,
        merged or loaded holds no rows.
    ci_prob : float, optional
        The mass of the outer interval; by default ArviZ's `stats.ci_prob`. The inner has 50%.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"expected `conjmc.posterior(model)`, not {type(posterior).__name__}")
    ci_prob, rows = probability(ci_prob), Rows.of(posterior, name)
    held = None if rows.outcomes is None else len(rows.outcomes)
    new = new_inputs(posterior, name, data) if data else {}
    choices = covariates(posterior, rows.inputs, held)
    label = _choose(x, choices, new, rows)

    frozen = None
    if not new and label is not None and len(choices) == 1:
        frozen, new = _on_a_grid(posterior, name, choices[label], rows)
    frozen = frozen or posterior.predictive(name, new)
    word, centre = _centre(frozen)
    if centre.ndim > 1:
        raise ValueError(f"`{name}` must have one number a row for its predictions to be drawn")

    if label is not None:
        covariate = choices[label]
        axis = _Axis(
            str(label), covariate.read({**rows.inputs, **new}), covariate.read(rows.inputs)
        )
    elif x is not None:
        positions = _positions(x, None if new else rows.index)
        axis = _Axis(str(getattr(x, "name", None) or "x"), positions, None if new else positions)
    else:
        axis = _default_axis(name, rows, centre, word, bool(new))
    count = len(axis.predicted)
    if not count:
        raise ValueError(f"the model has no rows of `{name}`: pass the inputs to draw as `data`")
    if centre.size not in (1, count):
        raise ValueError(
            f"`{name}` has {centre.size} predictions, but the axis `{axis.label}` has {count} "
            "positions. Pass `data`, or an `x` with one position for each."
        )
    others = [covariate for key, covariate in choices.items() if key != label]
    points = _points(observed, axis, rows, rows.outcomes is None or _alike(others, new, rows))

    figure = new_figure(7.5, 4.5)
    panel = figure.add_subplot()
    masses = [ci_prob, _INNER] if ci_prob > _INNER else [ci_prob]
    bounds = {mass: np.broadcast_to(_interval(frozen, mass), (2, count)) for mass in masses}
    places, points = _on_axis(panel, axis.predicted, points)
    ordered = axis.predicted.dtype.kind in _ORDERED
    entries = _draw(panel, places, np.broadcast_to(centre, count), word, bounds, ordered)
    if points is not None and len(points[0]):
        crowd = np.sqrt(len(points[0]))
        style = {"s": np.clip(150 / crowd, 3, 18), "alpha": np.clip(12 / crowd, 0.15, 0.85)}
        entries.append((panel.scatter(*points, color=ink(), lw=0, zorder=3, **style), "observed"))
    panel.set(xlabel=plain(axis.label), ylabel=plain(name))
    legend(figure, entries)
    return figure


def _choose(
    x: Any, choices: Mapping[Hashable, Covariate], new: Mapping[str, Array], rows: Rows
) -> Hashable | None:
    """The covariate that lies along the axis, if one does."""
    if isinstance(x, str):
        if x not in choices:
            known = quoted(map(str, choices), 20) or "none"
            raise ValueError(f"`x` is {x!r}, but the inputs that vary by row are: {known}")
        return x
    inputs = {**rows.inputs, **new}
    varying = [label for label, own in choices.items() if len(np.unique(own.read(inputs))) > 1]
    candidates = varying or list(choices)
    return candidates[0] if x is None and len(candidates) == 1 else None


def _on_a_grid(
    posterior: Posterior, name: str, covariate: Covariate, rows: Rows
) -> tuple[Frozen | None, dict[str, Array]]:
    """The predictive across the range of the only input, if it is a function of that alone."""
    values = rows.inputs[covariate.source]
    if values.dtype.kind != "f" or len(np.unique(values)) < 2:
        return None, {}
    # With another length than the data's, a plain array that varies by row cannot slip through.
    grid = np.linspace(values.min(), values.max(), _GRID + (len(values) == _GRID))
    new = {covariate.source: grid.reshape(-1, *values.shape[1:])}
    try:
        frozen = posterior.predictive(name, new)
    except (ValueError, IndexError):
        return None, {}
    return (frozen, new) if np.shape(frozen.mean()) == grid.shape else (None, {})


def _centre(frozen: Frozen) -> tuple[str, Array]:
    mean = np.asarray(frozen.mean(), dtype=float)
    if rcParams["stats.point_estimate"] == "mean" and np.isfinite(mean).all():
        return "mean", mean
    return "median", np.asarray(frozen.ppf(0.5), dtype=float)


def _interval(frozen: Frozen, mass: float) -> Array:
    return np.array([frozen.ppf((1 - mass) / 2), frozen.ppf((1 + mass) / 2)]).reshape(2, -1)


def _positions(x: Any, index: Any) -> Any:
    if np.ndim(x) != 1:
        raise ValueError(f"`x` must be a name or a vector, but has shape {np.shape(x)}")
    labelled = isinstance(x, pd.Series) and index is not None and not is_positional(index)
    if labelled and x.index.is_unique and set(x.index) == set(index):
        x = x.loc[index]
    if pd.isna(np.asarray(x)).any():
        raise ValueError("`x` has missing values")
    return np.asarray(x)


def _default_axis(name: str, rows: Rows, centre: Array, word: str, is_new: bool) -> _Axis:
    if not is_new and rows.index is not None and not is_positional(rows.index):
        return _Axis(str(rows.index.name), np.asarray(rows.index), np.asarray(rows.index))
    if len(np.unique(centre)) > 1:
        return _Axis(f"predicted {word} of {name}", centre, None if is_new else centre)
    places = np.arange(centre.size if is_new or rows.outcomes is None else len(rows.outcomes))
    return _Axis("row", places, None if is_new else places)


def _alike(others: Iterable[Covariate], new: Mapping[str, Array], rows: Rows) -> Any:
    """Which of the model's rows have the values at which `new` holds these covariates."""
    alike: Any = True
    for covariate in others:
        if covariate.source in new and len(held := np.unique(covariate.read(new))) == 1:
            own = covariate.read(rows.inputs)
            # A decimal may have been rounded on its way into the model's data.
            slack = 4 * np.finfo(own.dtype).eps * abs(held[0]) if own.dtype.kind == "f" else 0
            alike = alike & np.isclose(own, held[0], rtol=0, atol=slack)
    return alike


def _points(observed: Any, axis: _Axis, rows: Rows, alike: Any) -> tuple[Any, Any] | None:
    if not isinstance(observed, bool | np.bool_):
        if len(observed) != 2 or np.shape(observed[0]) != np.shape(observed[1]):
            raise ValueError("`observed` must be True, False, or an `x` and a `y` of one length")
        x, y = observed
        if isinstance(x, pd.Series) and isinstance(y, pd.Series):
            x, y = x.align(y, join="inner")
        return np.asarray(x), pd.Series(y).to_numpy(float, na_value=np.nan)
    if not (observed and rows.complete) or rows.outcomes is None or axis.observed is None:
        return None
    if len(axis.observed) != len(rows.outcomes):
        raise ValueError(f"`x` has {len(axis.observed)} positions, for {len(rows.outcomes)} rows")
    shown = np.broadcast_to(alike, len(rows.outcomes))
    return axis.observed[shown], rows.outcomes[shown]


def _on_axis(panel: Axes, x: Any, points: tuple[Any, Any] | None) -> tuple[Any, Any]:
    """Numbers and dates stand for themselves, and any other label gets a tick."""
    if x.dtype.kind == "M":
        date_ticks(panel.xaxis)
    if x.dtype.kind in _ORDERED:
        return x, points
    labels = pd.Index(pd.unique(np.concatenate([x, x if points is None else points[0]])))
    name_ticks(panel.xaxis, list(map(plain, labels)), 50)
    places = labels.get_indexer(x)
    return places, None if points is None else (labels.get_indexer(points[0]), points[1])


def _draw(
    panel: Axes, x: Any, centre: Array, word: str, bounds: Mapping[float, Array], ordered: bool
) -> list[tuple[Any, str]]:
    order = np.argsort(x, kind="stable")
    x, centre = x[order], centre[order]
    curve = ordered and _is_curve(x, centre)
    thickness = float(np.clip(120 / len(np.unique(x)), 0.7, 4))
    entries: list[tuple[Any, str]] = []
    for depth, (mass, (lower, upper)) in enumerate(bounds.items(), 1):
        ends = x, lower[order], upper[order]
        if curve:
            artist: Any = panel.fill_between(
                *ends, color="C0", linewidth=0, alpha=0.15 + 0.12 * depth
            )
        else:
            artist = panel.vlines(*ends, "C0", linewidth=thickness * depth, alpha=0.3 * depth)
        # The inner interval lies on the outer, and so must its key.
        under = entries[-1][0] if entries else ()
        entries.append(((*under, artist), f"{percent(mass)} predictive"))
    [line] = panel.plot(x, centre, "-" if curve else "_", color="C0", markersize=3 + 3 * thickness)
    return [(line, word), *entries]


def _is_curve(x: Any, y: Array) -> bool:
    """Whether `y` is a function of the sorted `x` that seldom turns."""
    steps, moved = np.diff(y), x[1:] != x[:-1]
    steps[np.abs(steps) <= 1e-9 * np.ptp(y)] = 0
    turns = np.count_nonzero(np.diff(np.sign(steps[steps != 0])))
    return bool(moved.sum() + 1 >= _FEWEST_IN_A_CURVE and 4 * turns < moved.sum()) and not any(
        steps[~moved]
    )
