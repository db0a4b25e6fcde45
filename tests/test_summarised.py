"""Sampling a factor model whose rows stand for more."""

import numpy as np
import pytest

import conjmc
from conjmc import models
from conjmc.summarised import sample_summarised

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 1)) * [1, 2, -1, 1] + 0.5 * RNG.normal(size=(20, 4))


def summarised(model, name):
    return sample_summarised(model, 400, [name], np.random.default_rng(1), 500, 2, None)


def test_it_gives_the_posterior_of_the_rows_repeated():
    priors = {"mu0": 0, "scale": 2, "relevance": False}
    found = summarised(models.ppca(X, 1, **priors), "sigma")
    repeated = models.ppca(np.tile(X, (20, 1)), 1, **priors)
    expected = conjmc.sample(500, model=repeated, var_names=["sigma"], random_seed=2, quiet=True)
    ours, theirs = (tree["posterior"]["sigma"].values for tree in (found, expected))
    assert ours.mean() == pytest.approx(theirs.mean(), abs=0.3 * theirs.std())
    assert ours.std() == pytest.approx(theirs.std(), rel=0.2)
    assert "observed_data" not in found


def test_it_refuses_other_models():
    with pytest.raises(conjmc.NotConjugateError):
        summarised(models.beta_bernoulli([0, 1]), "p")
    with pytest.raises(ValueError, match="complete"):
        summarised(models.ppca(np.where(X > 2, np.nan, X), 1), "sigma")
    with pytest.raises(conjmc.NotConjugateError, match="Gaussian"):
        summarised(models.categorical_pca(X > 0, 1), "mu")
