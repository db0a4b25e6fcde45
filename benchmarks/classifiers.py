"""`PLSDA` with its default settings, beside logistic regression tuned for log loss.

The tables of the design are those that scikit-learn ships with a class, and four from R that add
many columns and rare classes. Those set aside were named before any was fitted.
"""

from collections.abc import Callable, Iterator
from statistics import geometric_mean
from time import process_time

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.cross_decomposition import PLSRegression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.defaults import Fits, described, half, quietly
from benchmarks.measure import Result, target
from benchmarks.tables import Table, Views, from_r, from_scikit_learn
from conjmc import models

FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)
ALPHAS = np.logspace(3, -3, 13)


def coded(package: str, item: str, label: str, drop: str = "") -> Callable[[], Views]:
    def read() -> Views:
        x, y = from_r(package, item, label, drop)()
        return x, pd.DataFrame(pd.factorize(y[label], sort=True)[0])

    return read


TABLES = [
    Table("iris", "long", False, from_scikit_learn(datasets.load_iris)),
    Table("wine", "long", False, from_scikit_learn(datasets.load_wine)),
    Table("tumours", "long", False, from_scikit_learn(datasets.load_breast_cancer)),
    Table("digits", "long", False, from_scikit_learn(datasets.load_digits)),
    Table("Alzheimer's", "wide", False, coded("modeldata", "ad_data", "Class")),
    Table("speech", "wide", False, coded("modeldata", "pd_speech", "class")),
    Table("tissues", "wide", False, coded("dslabs", "tissue_gene_expression", "y")),
    Table("glass", "rare classes", False, coded("MASS", "fgl", "type")),
    Table("cells", "long", True, coded("modeldata", "cells", "class", "case")),
    Table("scat", "gaps", True, coded("modeldata", "scat", "Species")),
    Table("penguins", "gaps", True, coded("modeldata", "penguins", "species")),
    Table("Pima", "gaps", True, coded("MASS", "Pima.tr2", "type")),
    Table("biopsy", "gaps", True, coded("MASS", "biopsy", "class", "ID")),
    Table("olive oils", "long", True, coded("dslabs", "olive", "area", "region")),
    Table("athletes", "rare classes", True, coded("DAAG", "ais", "sport")),
    Table("orange juice", "collinear", True, coded("ISLR", "OJ", "Purchase")),
]


def tuned(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The held-out probabilities of a ridge penalty chosen by inner folds. Gaps get the mean."""
    search = LogisticRegressionCV(alphas=ALPHAS, scoring="neg_log_loss", max_iter=500)
    peer = make_pipeline(SimpleImputer(), StandardScaler(), search)
    with quietly():
        return cross_val_predict(peer, x, y, cv=FOLDS, method="predict_proba")


def prediction(tables: list[Table], fits: Fits) -> Iterator[Result]:
    found: dict[bool, list[tuple[float, float]]] = {}
    for table in tables:
        x, y = table.arrays()
        theirs = tuned(x, y := y[:, 0].astype(int))
        ours = np.empty(theirs.shape)
        with quietly():  # a class may have fewer rows than there are folds
            folds = list(FOLDS.split(x, y))
        for train, test in folds:
            ours[test] = fits(models.PLSDA, x[train], y[train]).predict_proba(x[test])
        accuracy, peer_accuracy = (np.mean(p.argmax(axis=1) == y) for p in (ours, theirs))
        loss, peer_loss = (log_loss(y, p) for p in (ours, theirs))
        gain, ratio = accuracy - peer_accuracy, loss / peer_loss
        found.setdefault(table.set_aside, []).append((gain, ratio))
        yield Result(
            f"Accuracy and log loss, {described(table, x, f', {y.max() + 1} classes')}",
            f"{accuracy:.3f}, {loss:.3f}",
            f"logistic regression {peer_accuracy:.3f}, {peer_loss:.3f}",
            f"{gain:+.3f}, {ratio:.2f}x",
            target("above -0.02, within 1.05x", gain >= -0.02 and ratio <= 1.05),
        )
    for aside, pairs in found.items():
        gains, ratios = np.transpose(pairs)
        comparison = f"{gains.mean():+.3f}, {geometric_mean(ratios):.2f}x"
        yield Result(f"The mean of {half(len(pairs), aside)}", "", "", comparison, "")


def separation() -> Result:
    x, y = coded("modeldata", "ad_data", "Class")()
    ours, theirs = (
        cross_val_score(make_pipeline(scores, LogisticRegression()), x, y[0], cv=FOLDS).mean()
        for scores in (models.PLSDA(2, random_state=0), PLSScores(2))
    )
    return Result(
        "Accuracy from two scores, Alzheimer's",
        f"{ours:.3f}",
        f"`PLSRegression` {theirs:.3f}",
        f"{ours - theirs:+.3f}",
        target("above -0.02", ours - theirs >= -0.02),
    )


class PLSScores(PLSRegression):
    """In a pipeline, `PLSRegression` would pass on the scores of `y` too."""

    def fit_transform(self, X: pd.DataFrame, y: pd.Series) -> np.ndarray:
        return self.fit(X, y).transform(X)


def cost() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    for n_rows, width, n_classes in [(60, 2000, 3), (20_000, 30, 2), (20_000, 30, 5)]:
        scores = rng.normal(size=(n_rows, 6))
        x = rng.normal(scores @ rng.normal(size=(6, width)))
        y = rng.gumbel(2 * scores[:, :n_classes]).argmax(axis=1)
        start = process_time()
        models.PLSDA(random_state=0).fit(x, y)
        case = f"`PLSDA.fit`, {n_rows:,} x {width:,}, {n_classes} classes"
        yield Result(case, f"{process_time() - start:.1f} s of processor time", "", "", "")


def run(repeats: int) -> Iterator[Result]:
    """Nothing is repeated."""
    fits = Fits()
    yield from prediction(TABLES, fits)
    yield Result("All those fits", f"{fits.warned} of {fits.count} warn", "", "", "")
    yield separation()
    yield from cost()
