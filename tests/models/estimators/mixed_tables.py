"""Tables of mixed columns, simulated from the model, and their densities from SciPy."""

import numpy as np
import pandas as pd
from scipy import special, stats

from conjmc.models.estimators.mixed.likelihood import Parameters
from conjmc.models.inputs.columns import Quantity, predictor_runs
from conjmc.models.inputs.levels import Column


def columns_of(labels=(), ratings=(), n_numbers=0, n_counts=0):
    """Columns with these numbers of levels, in the order that the integrals need."""
    kinds = (("categorical", labels), ("ordinal", ratings))
    return [
        *(Column(f"{k}{j}", pd.RangeIndex(n), k) for k, ns in kinds for j, n in enumerate(ns)),
        *(Quantity(f"normal{j}", "normal", 0.0, 1.0) for j in range(n_numbers)),
        *(Quantity(f"count{j}", "count", 1.0, 1.0) for j in range(n_counts)),
    ]


def random_draws(columns, n_components, strength, jitter=0.0, seed=0, n_draws=4):
    rng, runs = np.random.default_rng(seed), predictor_runs(columns)

    def around(centre):
        return centre + jitter * rng.normal(size=(n_draws, *np.shape(centre)))

    weights = around(strength * rng.normal(size=(runs[-1].stop, n_components + 1)))
    for column, run in zip(columns, runs, strict=True):
        if column.kind == "categorical":
            weights[:, run] -= weights[:, run].mean(axis=1, keepdims=True)
        elif column.kind != "ordinal":
            weights[:, run] *= 0.6 / strength / np.sqrt(n_components)
    extras = {
        kind: np.exp(around(np.full(count, np.log(typical))))
        for kind, typical in (("normal", 0.6), ("count", 3))
        if (count := sum(column.kind == kind for column in columns))
    }
    if sizes := [len(column.levels) for column in columns if column.kind == "ordinal"]:
        cutpoints = np.exp(around(np.zeros((len(sizes), max(sizes) - 1)))).cumsum(axis=2) - 2
        extras["ordinal"] = np.where(np.arange(1, max(sizes)) < np.c_[sizes], cutpoints, np.inf)
    return Parameters(weights[..., :-1], weights[..., -1], extras)


def distributions(columns, draw, z):
    """For each column at scores (row, K): its levels' probabilities, or a SciPy distribution."""
    eta, extras = z @ draw.loadings.T + draw.offsets, {k: iter(x) for k, x in draw.extras.items()}
    for column, run in zip(columns, predictor_runs(columns), strict=True):
        if column.kind == "categorical":
            yield special.softmax(eta[:, run], axis=1)
        elif column.kind == "ordinal":
            edges = [-np.inf, *next(extras["ordinal"])[: len(column.levels) - 1], np.inf]
            yield np.diff(stats.logistic(eta[:, run]).cdf(edges))
        elif column.kind == "normal":
            yield stats.norm(eta[:, run.start], next(extras["normal"]))
        else:
            alpha = next(extras["count"])
            yield stats.nbinom(alpha, alpha / (alpha + np.exp(eta[:, run.start])))


def log_likelihood(columns, draw, z, cells):
    """Of every row of cells at every row of scores."""
    total = np.zeros((len(cells), len(z)))
    for values, given in zip(cells.T, distributions(columns, draw, z), strict=True):
        seen = ~np.isnan(values)
        if isinstance(given, np.ndarray):
            total[seen] += np.log(given.T[values[seen].astype(int)] + 1e-300)
        else:
            logp = given.logpdf if given.dist.name == "norm" else given.logpmf
            total[seen] += logp(values[seen, None])
    return total


def simulate_cells(columns, draw, n_rows, gaps=0.0, seed=0):
    """Cells, and their true scores."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n_rows, draw.loadings.shape[1]))
    cells = [
        (x.cumsum(axis=1)[:, :-1] < rng.random((n_rows, 1))).sum(axis=1)
        if isinstance(x, np.ndarray)
        else x.rvs(n_rows, random_state=rng)
        for x in distributions(columns, draw, z)
    ]
    return np.where(rng.random((n_rows, len(columns))) < gaps, np.nan, np.transpose(cells)), z
