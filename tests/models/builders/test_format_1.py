"""Files that hold a builder's earlier default prior open with that prior."""

import json

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose

import conjmc
from conjmc import models
from conjmc.errors import OtherModelError
from tests.format_1_calls import CALLS, FOLDER, X, Y, moments

EXPECTED = json.loads((FOLDER / "moments.json").read_text())


def earlier(path, model):
    with pytest.warns(UserWarning, match="from an earlier conjmc.*build the model on all the data"):
        return conjmc.load(path, model)


@pytest.mark.parametrize("name", CALLS)
def test_it_opens_as_saved_and_again_after_an_update(name, tmp_path):
    call, batch = CALLS[name]
    post = earlier(FOLDER / f"{name}.nc", call())
    assert_allclose(moments(post), EXPECTED[name][0], rtol=1e-4)
    post.update(batch).save(tmp_path / "later.nc")
    later = earlier(tmp_path / "later.nc", cloudpickle.loads(cloudpickle.dumps(call())))
    assert_allclose(moments(later), EXPECTED[name][1], rtol=1e-4)


def test_numbers_keep_the_categories_that_they_were_saved_with():
    post = earlier(FOLDER / "dirichlet_categorical.nc", models.dirichlet_categorical([1, 2, 5]))
    assert_allclose(post.update({"y": [0, 5]}).parameters["p"]["a"], [2, 2, 3, 1, 1, 4])


def test_one_number_opens_as_the_codes_that_the_error_names():
    with pytest.raises(ValueError, match="a vector for the codes"):
        models.dirichlet_categorical([3, 3])
    model = models.dirichlet_categorical([3, 3], alpha=np.ones(4))
    assert_allclose(conjmc.load(FOLDER / "one_code.nc", model).parameters["p"]["a"], [1, 1, 1, 3])


@pytest.mark.parametrize(
    "model",
    [
        lambda: models.normal_gamma(Y + 1),
        lambda: models.normal_gamma(Y, beta=2),
        lambda: models.linear_regression(X, Y),
        lambda: models.dirichlet_categorical(["a", "b"]),
    ],
)
def test_another_call_is_still_another_model(model):
    with pytest.raises(OtherModelError):
        conjmc.load(FOLDER / "normal_gamma.nc", model())


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_same_prior_opens_without_a_warning(tmp_path):
    conjmc.load(FOLDER / "normal_gamma.nc", models.normal_gamma(Y, beta=1, a=0.5))
    conjmc.posterior(models.normal_gamma(Y)).save(tmp_path / "new.nc")
    post = conjmc.load(tmp_path / "new.nc", models.normal_gamma(Y))
    assert_allclose(post["mu"].mean(), Y.mean())


def test_later_changes_to_the_model_carry_over():
    with models.linear_regression(X, Y) as model, pytensor.config.change_flags(mode="FAST_COMPILE"):
        pm.Deterministic("double", 2 * model["w"], dims="feature")
        pm.set_data({"x": np.zeros((2, 2)), "y_data": np.zeros(2)})
    post = earlier(FOLDER / "linear_regression.nc", model)
    assert_allclose(post.predictive("y").mean(), np.full(2, post["intercept"].mean()))
    draws = post.sample(5, random_seed=0).posterior
    assert_allclose(draws["double"], 2 * draws["w"])
