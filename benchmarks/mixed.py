"""`MixedPCA` with its defaults: imputation of real tables, and the cost of a long one."""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer

from benchmarks.categorical import first_tables, logged_warnings
from benchmarks.measure import Result, median_seconds, peak_bytes, target
from conjmc import models

N_TABLES, HIDDEN = 5, 0.15
LONG_ROWS, LONG_RANK = 10_000, 3


def mixed_columns(table: pd.DataFrame) -> pd.DataFrame | None:
    """The numbers of over 10 values, but for identifiers, and the labels of 2 to 10; 3 of each."""
    table, counts = table.loc[:, table.notna().mean() > 0.5], table.nunique()
    labels = [x for x in table.select_dtypes(exclude="number") if 2 <= counts[x] <= 10]
    numbers = [
        name
        for name, cells in table.select_dtypes("number").items()
        if counts[name] > 10 and not (cells.dtype.kind == "i" and cells.is_unique)
    ]
    return table[numbers + labels] if min(len(numbers), len(labels)) >= 3 else None


def rating_columns(table: pd.DataFrame) -> pd.DataFrame | None:
    """The columns of 4 to 7 consecutive whole numbers, if there are 5."""
    numbers = table.select_dtypes("number")
    counts, whole = numbers.nunique(), (numbers.fillna(0) % 1 == 0).all()
    kept = whole & counts.between(4, 7) & (numbers.max() - numbers.min() + 1 == counts)
    kept &= numbers.notna().mean() > 0.5
    return numbers.loc[:, kept] if kept.sum() >= 5 else None


def hide(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the table without some of its cells, and which those are."""
    hidden = table.notna() & (np.random.default_rng(0).random(table.shape) < HIDDEN)
    return table.mask(hidden).infer_objects(), hidden


def one_hot_imputation(table: pd.DataFrame) -> pd.DataFrame:
    """scikit-learn's default, on standardised numbers and indicators; the largest is the label."""
    numbers, blocks = table.select_dtypes("number"), {}
    for name, cells in table.items():
        if name in numbers:
            blocks[name] = ((cells - cells.mean()) / cells.std()).to_frame()
        else:
            blocks[name] = pd.get_dummies(cells, dtype=float).mask(cells.isna(), axis=0)
    wide = pd.concat(blocks, axis=1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        wide[:] = IterativeImputer(random_state=0).fit_transform(wide.to_numpy())
    return pd.DataFrame(
        {
            name: wide[name].iloc[:, 0] * cells.std() + cells.mean()
            if name in numbers
            else wide[name].idxmax(axis=1)
            for name, cells in table.items()
        }
    )


def rmse(filled: pd.DataFrame, truth: pd.DataFrame, hidden: pd.DataFrame) -> float:
    """Of the hidden numbers, in their columns' standard deviations."""
    numbers = truth.select_dtypes("number")
    errors = ((filled[numbers.columns].astype(float) - numbers) / numbers.std()).where(hidden)
    return float(np.sqrt(np.nanmean(errors**2)))


def accuracy(filled: pd.DataFrame, truth: pd.DataFrame, hidden: pd.DataFrame) -> float:
    names = truth.select_dtypes(exclude="number").columns
    return float((filled[names] == truth[names]).to_numpy()[hidden[names]].mean())


def run(repeats: int) -> Iterator[Result]:
    # Every other table served to design the priors and the imputation of numbers.
    for name, table in itertools.islice(first_tables(mixed_columns, 300), 1, 2 * N_TABLES, 2):
        yield from against_iterative_imputer(name, table)
    for name, table in itertools.islice(first_tables(rating_columns, 300), N_TABLES):
        yield against_the_mean(name, table)
    yield from long_table(repeats)


def fitted(name: str, table: pd.DataFrame, kinds: str | None = None) -> tuple[str, models.MixedPCA]:
    """Return a description of the fit, and the fit."""
    with logged_warnings() as records:
        fit = models.MixedPCA(kinds=kinds, progressbar=False, random_state=0).fit(table)
    size = f"{len(table):,} x {table.shape[1]}, rank {fit.n_components_}"
    return f"`MixedPCA().impute`, {name}, {size}{', warns' * bool(records)}", fit


def against_iterative_imputer(name: str, table: pd.DataFrame) -> Iterator[Result]:
    gappy, hidden = hide(table)
    case, fit = fitted(name, gappy)
    ours, theirs = fit.impute(gappy), one_hot_imputation(gappy)
    for what, measure, sign in (("RMSE of numbers", rmse, -1), ("accuracy of labels", accuracy, 1)):
        own, peer = measure(ours, table, hidden), measure(theirs, table, hidden)
        yield Result(
            f"{case}, {what}",
            f"{own:.3f}",
            f"`IterativeImputer` {peer:.3f}",
            f"{own - peer:+.3f}",
            target("better", sign * (own - peer) > 0),
        )


def against_the_mean(name: str, table: pd.DataFrame) -> Result:
    gappy, hidden = hide(table)
    case, fit = fitted(name, gappy, "ordinal")
    shares = fit.predict_proba(gappy)
    means = pd.DataFrame({x: shares[x] @ fit.categories_[x].to_numpy() for x in table})
    guesses = fit.impute(gappy), means, gappy.fillna(gappy.mean())
    own, unrounded, peer = (rmse(filled, table, hidden) for filled in guesses)
    return Result(
        f"{case}, RMSE of ratings",
        f"{own:.3f}",
        f"column mean {peer:.3f}",
        f"{own - peer:+.3f}; not rounded to a level {unrounded - peer:+.3f}",
        target("better", own < peer),
    )


def simulate(n_rows: int, rank: int = LONG_RANK) -> tuple[pd.DataFrame, dict[str, str]]:
    """8 numbers, 8 ratings, 8 labels of 2 to 5 levels and 6 counts; and the counts' kinds."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(n_rows, rank))

    def eta(*shape: int) -> np.ndarray:
        return z @ rng.normal(size=(rank, *shape))

    table = {}
    for j in range(8):
        table[f"number{j}"] = 50 + 10 * (eta() + rng.normal(size=n_rows))
        rating = np.digitize(eta() + rng.logistic(size=n_rows), [-2, -0.7, 0.7, 2])
        table[f"rating{j}"] = pd.Categorical(rating, ordered=True)
        logits = eta(2 + j % 4)
        table[f"label{j}"] = pd.Categorical(np.argmax(logits + rng.gumbel(size=logits.shape), 1))
    counts = {
        f"count{j}": rng.negative_binomial(4, 4 / (4 + np.exp(1 + 0.4 * eta()))) for j in range(6)
    }
    return pd.DataFrame(table | counts), dict.fromkeys(counts, "count")


def long_table(repeats: int) -> Iterator[Result]:
    """The fit is long, so it is timed once; `transform` is timed `repeats` times."""
    table, kinds = simulate(LONG_ROWS)
    estimator = models.MixedPCA(kinds=kinds, progressbar=False, random_state=0)
    peak = peak_bytes(partial(estimator.fit, table))  # apart from the timing, which it would slow
    [seconds] = median_seconds(partial(estimator.fit, table), repeats=1)
    sampling, shape = estimator.idata_.posterior.sampling_time, f"{len(table):,} x {table.shape[1]}"
    yield Result(
        f"`MixedPCA().fit`, {shape}, time",
        f"{seconds:.0f} s",
        f"sampling {sampling:.0f} s",
        f"{estimator.n_components_} components of {LONG_RANK}",
        target("under 40 s", seconds < 40),
    )
    yield Result(
        f"`MixedPCA().fit`, {shape}, memory",
        f"{peak / 1e6:,.0f} MB",
        "",
        "",
        target("under 2 GB", peak < 2e9),
    )
    [transform] = median_seconds(partial(estimator.transform, table), repeats=repeats)
    yield Result(
        f"`MixedPCA().transform`, {shape}",
        f"{transform:.1f} s",
        f"`fit` {seconds:.0f} s",
        f"{transform / seconds:.2f}x",
    )
