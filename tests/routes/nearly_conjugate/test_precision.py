"""The nearest Gaussian's precision beside differences of the gradient, and beside NumPy."""

import numpy as np
import pymc as pm
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from conjmc.gaussian.pattern import Pattern
from conjmc.gaussian.whitening import Whitener
from conjmc.routes.nearly_conjugate.dense_gram import DenseGram
from conjmc.routes.nearly_conjugate.guide import averaged, laplace
from conjmc.routes.nearly_conjugate.newton import maximise
from conjmc.routes.nearly_conjugate.tails import long_tailed
from tests.routes.nearly_conjugate.test_reading import joint_of


@pytest.mark.parametrize("dispersed", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_a_latent_gaussian_process(dispersed, shared):
    rng, at = np.random.default_rng(0), np.arange(90) % 30
    y = rng.poisson(rng.gamma(2, 3, 90))
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern32(1, pm.Gamma("length", 3, 1))
        f = pm.gp.Latent(cov_func=kernel).prior("f", np.linspace(0, 9, 30)[:, None])
        mean = pm.math.exp(0.5 + pm.Normal("a") + f[at])
        if dispersed:
            pm.NegativeBinomial("y", mu=mean, alpha=pm.Gamma("alpha", 4, 2), observed=y)
        else:
            pm.Poisson("y", mean, observed=y)
    joint = joint_of(model)
    assert any(isinstance(x, DenseGram) for block in joint.blocks for x in block.grams)
    hyper = joint.hyper(np.array([[0.3]] if shared else [[0.3], [1.0]]))
    x = maximise(joint, np.zeros((joint.size, len(hyper.logp))), hyper).x
    gaussian, step = joint.gaussians(joint.expand(x, hyper))(hyper), rng.normal(size=x.shape)
    before, after = (joint.gradient(x + size * step, hyper) for size in (-1e-4, 1e-4))
    assert_allclose(gaussian.colour(gaussian.whiten(before - after)) / 2e-4, step, atol=1e-3)
    newton = gaussian.colour(gaussian.whiten(joint.gradient(x, hyper)))
    assert_allclose(gaussian.colour(gaussian.centre), x + newton, atol=1e-6)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 130), st.integers(0, 99))
def test_a_dense_precision_beside_one_that_is_not_positive_definite(size, seed):
    root = np.random.default_rng(seed).normal(size=(size, size + 5))
    good = root @ root.T
    bad = good - np.diag(np.arange(size) == seed % size) * 2 * good.max()
    pattern = Pattern(scipy.sparse.csr_array(good))
    values, cells = np.zeros((pattern.stored, 2)), np.triu_indices(size)
    values[pattern.entries(*cells)] = np.c_[good[cells], bad[cells]]
    gaussian = Whitener(pattern).factor(values)
    maps = np.stack([gaussian.colour(np.c_[unit, unit]) for unit in np.eye(size)]).T
    assert_allclose(maps[0] @ maps[0].T @ good, np.eye(size), atol=1e-8)
    assert_allclose(gaussian.log_volume, np.linalg.slogdet(maps * np.sqrt(2 * np.pi))[1])
    assert np.isinf(gaussian.condition).tolist() == [False, True]


def test_a_sparse_precision_whose_levels_are_updated_in_pieces():
    rng = np.random.default_rng(0)
    rows, cells = np.arange(4000), np.r_[rng.integers(300, size=4000), rng.integers(300, 400, 4000)]
    design = scipy.sparse.csr_array((rng.normal(size=8000), (np.tile(rows, 2), cells)))
    matrix = (design.T @ design + scipy.sparse.eye_array(400)).tocoo()
    pattern = Pattern(matrix.tocsr(), is_for_maps=True)
    assert len(pattern.levels[0].updates) > 1
    values = np.zeros((pattern.stored, 1))
    values[pattern.entries(*matrix.coords), 0] = matrix.data
    gaussian, x = Whitener(pattern).factor(values), rng.normal(size=(400, 1))
    assert_allclose(gaussian.colour(gaussian.whiten(matrix @ x)), x, atol=1e-9)


def test_a_coefficient_beside_many_groups_is_not_taken_for_a_long_tail():
    """The Gaussian's centre is then far from the coefficient's peak, given the groups' effects."""
    rng, group = np.random.default_rng(0), np.arange(16_000) // 8
    x = rng.normal(size=len(group))
    y = rng.logistic(2 * x + rng.normal(size=2000)[group]) > 0
    with pm.Model() as model:
        logit = pm.Normal("slope", 0, 5) * x + pm.Normal("effect", shape=2000)[group]
        pm.Bernoulli("y", logit_p=logit, observed=y)
    joint = joint_of(model)
    guide, _ = laplace(joint, joint.start({}), joint.hyper(np.empty((1, 0))))
    assert not len(long_tailed(averaged(guide, rng), 1))
