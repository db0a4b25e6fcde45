"""Builder calls whose posteriors are in files/format_1, as the first release saved them.

To write the files, run this with that release installed. Each has absorbed one more batch, so
that it differs from what the call alone gives.
"""

import json

import numpy as np
import pandas as pd

import conjmc
from conjmc import models
from tests import FILES

FOLDER = FILES / "format_1"
X = pd.DataFrame({"dose": [1.0, 4, 2, 8, 5, 7], "age": [31.0, 25, 47, 38, 52, 29]})
Y = np.array([2.1, 4.4, 3.9, 9.2, 6.5, 7.3])
GAPS = X.mask(np.eye(6, 2, dtype=bool))
VALUES, ROWS = {"y": Y[:2]}, {"y": X[:2].to_numpy()}
CURVE, TABLE = {"x": [3.0, 6.0], "y": Y[:2]}, {"x": X[:2].to_numpy(), "y": Y[:2]}


def waves(x):
    return np.column_stack([x, np.sin(x)])


# name: (call, batch)
CALLS = {
    "normal_mean": (lambda: models.normal_mean(Y, 2), VALUES),
    "normal_precision": (lambda: models.normal_precision(Y, 5), VALUES),
    "normal_gamma": (lambda: models.normal_gamma(Y), VALUES),
    "normal_gamma_given_mu0": (lambda: models.normal_gamma(Y, mu0=1), VALUES),
    "student_t": (lambda: models.student_t(Y), VALUES),
    "mvnormal_mean": (lambda: models.mvnormal_mean(GAPS, [4, 90]), ROWS),
    "mvnormal_precision": (lambda: models.mvnormal_precision(X, {"age": 40, "dose": 4}), ROWS),
    "normal_wishart": (lambda: models.normal_wishart(X), ROWS),
    "linear_regression": (lambda: models.linear_regression(X, Y), TABLE),
    "linear_regression_wide": (lambda: models.linear_regression(X[:3], Y[:3]), TABLE),
    "linear_regression_origin": (lambda: models.linear_regression(X["dose"], Y, False), CURVE),
    "curve_fit": (lambda: models.curve_fit(X["dose"], Y, 2), CURVE),
    "curve_fit_given_alpha": (lambda: models.curve_fit(X["dose"], Y, 2, alpha=0.1), CURVE),
    "curve_fit_constant_x": (lambda: models.curve_fit(np.full(6, 2.0), Y, 2), CURVE),
    "curve_fit_basis": (lambda: models.curve_fit(X["dose"], Y, basis=waves, beta=4), CURVE),
    "dirichlet_categorical": (lambda: models.dirichlet_categorical([1, 2, 5]), {"y": [5, 2]}),
}


def moments(post):
    """The means and standard deviations of the free variables, end to end."""
    names = sorted(post.mean().data_vars)
    spreads = [post[name].std() for name in names]
    return np.concatenate([np.ravel(x) for x in (*(post[n].mean() for n in names), *spreads)])


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    expected = {}
    for name, (call, batch) in CALLS.items():
        post = conjmc.posterior(call()).update(batch)
        post.save(FOLDER / f"{name}.nc")
        expected[name] = [moments(post).tolist(), moments(post.update(batch)).tolist()]
    (FOLDER / "moments.json").write_text(json.dumps(expected) + "\n")
