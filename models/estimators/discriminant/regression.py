"""The fitted regression of the class on `x`: its PyMC model, and its predictions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import scipy

from conjmc import limits
from conjmc.models.builders.layout import new_model, observe, x_container, y_container
from conjmc.models.estimators.algebra.gaussian import Gaussian
from conjmc.numerics.arrays import Array, evenly_spaced, spans

_LEAST_VARIANCE = 1e-12  # of the first axis's: any less is rounding error
_FILLINGS, _DRAWS_PER_FILLING = 250, 20


@dataclass(frozen=True)
class Axes:
    """Principal scores of variance 1, ``(row - centre) @ weights``, and the axes' `variances`."""

    centre: Array
    weights: Array
    variances: Array

    @classmethod
    def of(cls, table: Array, unit: Array) -> "Axes":
        """Find those of a complete table, with its columns in these units."""
        centre = table[0] + np.mean(table - table[0], axis=0)  # which keeps a constant exact
        scores, lengths, axes = np.linalg.svd((table - centre) / unit, full_matrices=False)
        if not lengths[0]:
            raise ValueError("`X` is the same in all the rows that have a class.")
        kept, sd = lengths**2 > _LEAST_VARIANCE * lengths[0] ** 2, lengths / np.sqrt(len(table))
        # Signs that follow the rows do not depend on the order of the columns.
        signs = np.where(np.linspace(2, 1, len(table)) @ scores[:, kept] < 0, -1, 1)
        weights = axes[kept].T * (signs / sd[kept]) / unit[:, None]
        return cls(centre, weights * np.ptp(table, axis=0).astype(bool)[:, None], sd[kept] ** 2)

    def scores(self, table: Array) -> Array:
        return np.asarray((table - self.centre) @ self.weights)


def pymc_model(
    table: Array, codes: Array, axes: Axes, sd: Array, features: pd.Index, classes: Array
) -> pm.Model:
    """Return the model of the classes' `codes`. The last prior `sd` is the intercept's."""
    coords = {"feature": features, "class": pd.Index(classes, tupleize_cols=False)}
    with new_model(len(table), axis=pd.RangeIndex(len(sd) - 1), **coords) as model:
        x = x_container(table)
        w = pm.ZeroSumNormal("w", sd[:-1, None], dims=("axis", "class"))
        intercept = pm.ZeroSumNormal("intercept", np.asarray(sd[-1]), dims="class")
        logits = intercept + (x - axes.centre) @ axes.weights @ w
        observe(pm.Categorical, y_container(codes * 1.0), logit_p=logits, shape=(x.shape[0],))
    return model


@dataclass(frozen=True)
class Regression:
    """Draws of the `slopes` on the axes, as (draw, class, axis), and then of the intercepts."""

    axes: Axes
    slopes: Array

    def on_columns(self, slopes: Array) -> Array:
        """Return some draws' slopes on the columns, as (..., class, column)."""
        return np.asarray(slopes[..., :-1] @ self.axes.weights.T)

    def directions(self, most: int, n_draws: int) -> Array:
        """Return the weights of the mean logits' principal scores, as (draw, column, score)."""
        mean = self.slopes.mean(axis=0)
        turn = np.linalg.svd(mean[:, :-1], full_matrices=False).U[:, : min(most, len(mean) - 1)]
        draws = self.slopes[evenly_spaced(len(self.slopes), n_draws)]
        draws += mean - draws.mean(axis=0)  # or a few draws would blur the scores
        return self.on_columns((turn * np.where(turn[-1] < 0, -1, 1)).T @ draws).mT

    def probabilities(self, table: Array, given: Gaussian, n_draws: int, power: float) -> Array:
        """Return the mean over the draws, to a `power`; and then over what the gaps may hold.

        The power makes up for caution about the slopes, and must leave doubt about a gap alone.
        """
        draws = self.slopes[evenly_spaced(len(self.slopes), n_draws)]
        count, n_classes, _ = draws.shape
        slopes, intercepts = np.vstack(list(draws[..., :-1])), draws[..., -1:]
        chances, missing = np.empty((len(table), n_classes)), np.isnan(table)
        # Each filling of the gaps has some of the draws. They are the same for every row, so that
        # no prediction depends on the others.
        fillings, each = (count, 1) if power == 1 else (_FILLINGS, _DRAWS_PER_FILLING)
        picks = np.resize(np.random.default_rng(0).permutation(count), (fillings, each))
        strata = scipy.stats.qmc.LatinHypercube(n_classes, rng=0).random(fillings)
        noise, weights = scipy.special.ndtri(strata), self.on_columns(draws.mean(axis=0))
        size = n_classes * max(count, picks.size)
        for rows in spans(len(table), max(limits.CHUNK_DENSE // size, 1)):
            gappy = np.flatnonzero(missing[rows].any(axis=1))
            scores = self.axes.scores(given.filled(table[rows]) if len(gappy) else table[rows])
            logits = (slopes @ scores.T).reshape(count, n_classes, -1) + intercepts
            chances[rows] = _sharpened_mean(logits, power).T
            if len(gappy):
                roots = _gap_roots(given, missing[rows][gappy], weights)
                filled = logits[..., gappy][picks.T] + np.tensordot(noise, roots, (1, 2)).mT
                chances[rows][gappy] = _sharpened_mean(filled, power).mean(axis=0).T
        return chances


def _sharpened_mean(logits: Array, power: float) -> Array:
    """Return probabilities, from logits that are (draw, ..., class, row)."""
    odds = scipy.special.softmax(logits, axis=-2).mean(axis=0) ** power
    return np.asarray(odds / odds.sum(axis=-2, keepdims=True))


def _gap_roots(given: Gaussian, missing: Array, weights: Array) -> Array:
    """Return a root of the covariance that each row's gaps give its logits, which sum to zero."""
    count = len(weights)
    first, second = np.triu_indices(count, 1)
    distances = np.zeros((len(missing), count, count))
    distances[:, first, second] = given.gap_variances(missing, (weights[first] - weights[second]).T)
    # The variances of all differences give the covariance, as in classical scaling.
    centring = np.eye(count) - 1 / count
    values, vectors = np.linalg.eigh(centring @ (distances + distances.mT) @ centring / -2)
    return np.asarray(vectors * np.sqrt(np.maximum(values, 0))[:, None] @ vectors.mT)
