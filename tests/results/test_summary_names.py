"""`Posterior.summary(var_names=...)`, against ArviZ's choice of rows."""

import arviz as az
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import conjmc


@pytest.fixture(scope="module")
def post():
    with pm.Model(coords={"arm": ["a", "b"]}):
        pm.Deterministic("odds", (p := pm.Beta("p", 3, 9, dims="arm")) / (1 - p))
        pm.Normal("mu", 5)
        return conjmc.posterior()


@pytest.mark.parametrize(
    "names",
    ["mu", ["odds", "p"], ("mu", "p"), "~p", ["~p", "~mu"], ["mu", "~p"], ["mu", "mu"]],
)
def test_the_rows_of_arviz(post, names):
    table = post.summary(var_names=names)
    listed = names if isinstance(names, str) else list(names)
    expected = az.summary(post.sample(random_seed=0), listed, kind="stats", round_to="none")
    assert sorted(table.index) == sorted(expected.index)
    if "~" not in "".join(names):
        assert list(table.index) == list(expected.index)
    assert_allclose(table["mean"], expected["mean"][table.index], atol=0.08)


@pytest.mark.parametrize("names", ["m", ["mu", "m"], "~m", ["m", "~p"]])
def test_a_mistyped_name_is_refused(post, names):
    with pytest.raises(ValueError, match=r"`var_names` has `m`.*`mu`"):
        post.summary(var_names=names)


def test_leaving_out_everything(post):
    assert post.summary(var_names=["~p", "~mu", "~odds"]).empty


def test_a_deterministic_that_fails_in_a_tail_is_named():
    with pm.Model():
        x = pm.Normal("x", 5.5)  # above 8 in 0.6% of draws
        pm.Deterministic("price", pm.math.constant([1.0] * 8)[pm.math.floor(x).astype(int)])
        post = conjmc.posterior()
    with pytest.raises(conjmc.NotConjugateError, match="`price` cannot be computed"):
        post.summary()
    assert post.summary(var_names="x")["mean"].item() == 5.5
