"""Estimators that an earlier conjmc pickled still open, and give the outputs stored beside them.

Each has 100 draws, so a mean over them has a standard error of a tenth of their deviation.
"""

import gzip
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from conjmc import models
from tests.versions import needs_pandas_3

pytestmark = needs_pandas_3

FILES = Path(__file__).parents[2] / "files" / "estimators"
OUTPUTS = dict(np.load(FILES / "outputs.npz"))
NAMES = ["PPCA", "SupervisedPCA", "PLS", "CCA", "CategoricalPCA"]


def earlier(name):
    with gzip.open(FILES / f"{name}.pickle.gz") as file:
        return pickle.load(file)


@pytest.mark.parametrize("name", NAMES)
def test_an_earlier_pickle_gives_what_it_gave(name):
    fit = earlier(name)
    stored = {k.partition(".")[2]: v for k, v in OUTPUTS.items() if k.startswith(f"{name}.")}
    rows = stored["X"]
    assert type(fit) is getattr(models, name)
    assert_allclose(fit.components_, stored["components"], atol=1e-12)
    assert_allclose(fit.score_samples(rows), stored["score_samples"], atol=0.4)
    for method in {"transform", "impute", "predict"} & stored.keys():
        (mean, std), (was, std_was) = getattr(fit, method)(rows, return_std=True), stored[method]
        assert np.all(np.abs(mean - was) <= 0.3 * std_was), method
        assert_allclose(std, std_was, rtol=0.2, err_msg=method)
    if name == "CategoricalPCA":
        assert_allclose(fit.predict_proba(rows), stored["predict_proba"], atol=0.1)
    else:
        assert_allclose(fit.interval("components_"), stored["interval"], atol=1e-12)
    assert "Fitted to" in fit._repr_mimebundle_()["text/plain"]

    again = pickle.loads(pickle.dumps(fit))
    assert_allclose(again.transform(rows), fit.transform(rows))


def test_an_earlier_marginal_model_opens():
    fit = earlier("PPCA")  # fitted to Dask data, so its model has the marginal form, on pseudo-rows
    assert "z" not in fit.model_.named_vars
    assert_allclose(fit.model_["x_data"].get_value().mean(axis=0), fit._stacking.mean)


def test_joblib_opens_an_earlier_pickle():
    assert isinstance(joblib.load(FILES / "PLS.pickle.gz"), models.PLS)


def test_an_earlier_pickle_needs_no_import_first():
    code = "import gzip, pickle, sys; pickle.load(gzip.open(sys.argv[1])).transform([[0] * 4])"
    subprocess.run([sys.executable, "-c", code, FILES / "CategoricalPCA.pickle.gz"], check=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_pickle_names_the_public_class(name):
    stored = pickle.dumps(clone(earlier(name)), protocol=2)
    assert stored.startswith(f"\x80\x02cconjmc.models\n{name}\n".encode("latin-1"))
