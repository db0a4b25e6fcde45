"""What `sample`, `explain` and `Posterior` give, and how it fits PyMC and ArviZ."""

import logging

import arviz as az
import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc import api, plan
from conjmc.errors import Kind, Refused
from conjmc.routes.pymc.part import PyMCPart
from tests import route_models
from tests.oracles import assert_mean, flat_draws

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
matplotlib.use("agg")

X = np.random.default_rng(0).normal(size=(8, 2))
Y = X @ [1.0, -2.0] + np.linspace(-1, 1, 8)


def regression():
    with pm.Model(coords={"feature": ["age", "dose"], "row": range(8)}) as model:
        x = pm.Data("x", X, dims=("row", "feature"))
        tau = pm.Gamma("tau", 3, 2)
        w = pm.Normal("w", tau=tau / 4, dims="feature")
        mean = pm.Deterministic("mean", x @ w, dims="row")
        pm.Deterministic("fixed", pt.constant([1, 2]))
        pm.Normal("y", mean, tau=tau, observed=pm.Data("y_data", Y, dims="row"), dims="row")
    return model


def logistic():
    with pm.Model() as model:
        bent = pt.tanh(np.tile(X, 22) @ pm.Normal("w", shape=44))
        pm.Bernoulli("y", logit_p=bent, observed=Y > 0)
    return model


def test_layout_is_that_of_pm_sample():
    with regression():
        pm.Poisson("k", pm.Gamma("rate", 2, 1, shape=2), observed=np.array([[1, np.nan], [2, 3]]))
        ours = conjmc.sample(20, chains=2, random_seed=0)
        theirs = pm.sample(
            20, tune=20, chains=2, cores=1, progressbar=False, compute_convergence_checks=False
        )
    assert set(ours.children) == set(theirs.children)
    xr.testing.assert_equal(ours["observed_data"].dataset, theirs["observed_data"].dataset)
    xr.testing.assert_equal(ours["constant_data"].dataset, theirs["constant_data"].dataset)
    ours, theirs = (xr.zeros_like(tree["posterior"].to_dataset()) for tree in (ours, theirs))
    xr.testing.assert_equal(ours, theirs)
    assert dict(ours.dtypes) == dict(theirs.dtypes)


def test_results_work_with_pymc_and_arviz(tmp_path):
    with regression():
        tree = conjmc.sample(200, random_seed=0)
        pm.sample_posterior_predictive(tree, extend_inferencedata=True, progressbar=False)
        pm.compute_log_likelihood(tree, progressbar=False)
    draws = tree["posterior"]
    expected = stats.norm.logpdf(Y, draws["w"].values @ X.T, draws["tau"].values[..., None] ** -0.5)
    assert_allclose(tree["log_likelihood"]["y"], expected)
    assert_allclose(draws["mean"], draws["w"].values @ X.T)
    assert "w[dose]" in az.summary(tree, var_names=["w"]).index
    for plot in (az.plot_dist, az.plot_trace, az.plot_forest):
        plot(tree, var_names=["w", "tau"])
    az.plot_ppc_dist(tree)
    tree.to_netcdf(tmp_path / "draws.nc")
    assert az.from_netcdf(tmp_path / "draws.nc")["posterior"].attrs["conjmc_route"] == "exact"


def test_nothing_is_compiled(monkeypatch):
    model = regression()
    with model:
        pm.Deterministic("inverse", pt.linalg.solve(pt.diag(pt.exp(model["w"])), np.ones(2)))
        pm.Weibull("next", 2, model["tau"])
    monkeypatch.setattr(pytensor.compile.maker.FunctionMaker, "create", None)
    monkeypatch.setattr(pytensor.graph.op.Op, "make_thunk", None)
    draws = conjmc.sample(model=model, route="exact")["posterior"]
    assert_allclose(draws["inverse"], np.exp(-draws["w"].values))


def test_the_fallback_is_pm_sample(caplog):
    options = {"draws": 50, "tune": 50, "chains": 2, "random_seed": 1, "progressbar": False}
    with logistic(), caplog.at_level(logging.INFO, "conjmc"):
        ours, theirs = conjmc.sample(**options), pm.sample(**options)
    assert ours["posterior"].attrs["conjmc_route"] == "mcmc"
    xr.testing.assert_equal(ours["posterior"].dataset, theirs["posterior"].dataset)
    [line] = [record.message for record in caplog.records if record.name == "conjmc"]
    assert "mcmc" in line
    assert "logistic link" in line


def test_a_regression_on_many_rows_is_sampled_but_still_has_a_posterior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("a") + pm.Normal("b") * x, observed=rng.logistic(x) > 0)
        tree, post = conjmc.sample(random_seed=0, **route_models.QUIET), conjmc.posterior()
        assert tree["posterior"].attrs["conjmc_route"] == conjmc.explain().route
        assert (conjmc.explain().route, post.route) == ("nearly_conjugate", "quadrature")
        demanded = conjmc.sample(5, route="quadrature")
    assert demanded["posterior"].attrs["conjmc_route"] == "quadrature"
    for name in "ab":
        assert_mean(flat_draws(tree, name), post[name].mean())


def test_keywords():
    with regression() as model:
        tree = conjmc.sample(
            5, tune=9, cores=1, target_accept=0.9, nuts_sampler="pymc", var_names=["mean"]
        )
        assert list(tree["posterior"].data_vars) == ["mean"]
        assert "log_likelihood" in conjmc.sample(5, idata_kwargs={"log_likelihood": True})
        stepped = conjmc.sample(5, tune=5, chains=1, step=pm.Metropolis(), progressbar=False)
        assert stepped["posterior"].attrs["conjmc_route"] == "mcmc"
    with pytest.raises(TypeError, match="randomseed"):
        conjmc.sample(model=model, randomseed=1)
    for options in ({"route": "fast"}, {"var_names": ["v"]}, {"draws": 0}, {"chains": 1.5}):
        with pytest.raises(ValueError, match=next(iter(options))):
            conjmc.sample(model=model, **options)
    with pytest.raises(conjmc.NotConjugateError, match="callback"):
        conjmc.sample(model=model, route="exact", callback=print)


@pytest.mark.parametrize("rate", [0, -1, 90, np.nan, "high", [0.9]], ids=str)
def test_an_invalid_target_accept_is_an_error(rate):
    for options in ({"target_accept": rate}, {"nuts": {"target_accept": rate}}):
        with pytest.raises(ValueError, match="`target_accept` must be"):
            conjmc.sample(model=regression(), **options)


def test_target_accept_has_two_spellings():
    options = {"model": route_models.categorical(), "tune": 20, "random_seed": 1, "chains": 1}
    default, plain, nested = (
        conjmc.sample(2, **options, **route_models.QUIET, **x)["sample_stats"]["step_size"].mean()
        for x in ({}, {"target_accept": 0.99}, {"nuts": {"target_accept": 0.99}})
    )
    assert nested == plain < default


def test_what_is_left_to_pymc_may_have_no_unknowns():
    options = {"draws": 5, "random_seed": 1, **route_models.QUIET}
    with route_models.collapsed():
        alone = conjmc.sample(**options)
        pm.Normal("constant", observed=[0.1, 0.2], total_size=100)
        beside = conjmc.sample(**options)
    for group in ("posterior", "sample_stats"):
        assert beside[group].equals(alone[group])


def test_a_demanded_route_says_why_it_declined(monkeypatch):
    class Near(PyMCPart):
        route = "near"

        @classmethod
        def match(cls, component):
            raise Refused([], "It has 2 bounds, and the limit is 1", kind=Kind.UNSUPPORTED)

    known = [Near, *plan.routes()]
    for module in (api, plan):
        monkeypatch.setattr(module, "routes", lambda: known)
    with pytest.raises(conjmc.NotConjugateError, match=r"quadrature route\. It has 2 bounds"):
        conjmc.sample(model=route_models.quadrature(), route="near")


@pytest.mark.parametrize("seed", [3, [1, 2, 3, 4], np.random.default_rng(3)], ids=type)
def test_a_seed_fixes_the_draws(seed):
    with regression() as model:
        pm.Poisson("later", model["tau"])
    first, second, other = (
        conjmc.sample(model=model, random_seed=s)["posterior"] for s in (seed, seed, 4)
    )
    xr.testing.assert_equal(first.dataset, second.dataset)
    assert (first["later"] != other["later"]).any()
    assert (first["w"][0] != first["w"][1]).all()


def test_set_data_reaches_new_calls_only():
    with regression():
        post = conjmc.posterior()
        mean, predicted = post.mean(), post.predictive("y").mean()
        pm.set_data({"x": X[:3], "y_data": Y[:3]}, coords={"row": range(3)})
        fewer = conjmc.posterior()
    assert_allclose(
        fewer["w"].mean(), np.linalg.solve(X[:3].T @ X[:3] + np.eye(2) / 4, X[:3].T @ Y[:3])
    )
    post["w"].mean()[:] = post.parameters["w"]["mu"][:] = 0
    xr.testing.assert_equal(post.mean(), mean)
    assert_allclose(post.predictive("y").mean(), predicted)
    assert post.sample(2)["posterior"]["mean"].shape == (4, 2, 8)


def test_summary_and_parameters():
    post = conjmc.posterior(regression())
    table, sampled = (
        post.summary(),
        az.summary(post.sample(20_000, random_seed=1), kind="stats", round_to="none"),
    )
    assert sorted(table.index) == sorted(sampled.index)
    assert_allclose(table.loc[sampled.index, sampled.columns], sampled.astype(float), atol=0.06)
    assert table["source"][["tau", "w[age]", "mean[0]"]].tolist() == ["exact", "exact", "draws"]
    assert post.parameters["tau"]["alpha"] == 7
    assert_allclose(post.parameters["w"]["tau"], X.T @ X + np.eye(2) / 4)
    assert "tau ~ Gamma(alpha=7," in repr(post)
    assert post.mean()["w"].sel(feature="dose") == post["w"].mean()[1]


def test_missing_moments_are_not_numbers():
    with pm.Model():
        pm.Normal("mu", sigma=pm.InverseGamma("variance", 0.75, 1) ** 0.5)
        post = conjmc.posterior()
    assert np.isinf([post.mean()["variance"], post.std()["mu"]]).all()


def test_names_stay_text_in_html():
    with pm.Model():
        pm.Beta("<script>", 1, 1)
        for shown in (conjmc.explain(), conjmc.posterior()):
            assert "&lt;script&gt;" in shown._repr_html_()
            assert "<script>" not in shown._repr_html_()


def test_a_model_with_no_free_variable_has_an_evidence():
    with pm.Model():
        pm.Binomial("heads", 100, 0.5, observed=80)
        assert_allclose(conjmc.log_evidence(), stats.binom.logpmf(80, 100, 0.5))
        assert conjmc.posterior().predictive("heads").mean() == 50
        with pytest.raises(ValueError, match="no free variables"):
            conjmc.sample()


def test_posterior_says_why_there_is_none():
    with pytest.raises(
        conjmc.NotConjugateError, match=r"`w` reaches `y`.*logistic link.*limit is 40"
    ):
        conjmc.posterior(logistic())


NEW = np.array([[1.0, 2.0], [0.0, -1.0], [3.0, 3.0]])


@pytest.mark.parametrize(
    "new",
    [
        NEW,
        NEW.astype(int).tolist(),
        pd.DataFrame(NEW, columns=["age", "dose"])[["dose", "age"]],
        pd.DataFrame(NEW, [7, 2, 5], ["age", "dose"]).astype("Int64"),
        xr.DataArray(NEW.T[::-1], {"feature": ["dose", "age"]}, ("feature", "case")),
    ],
    ids=["array", "list", "reordered", "nullable", "xarray"],
)
def test_predictive_on_new_rows(new):
    predictive = conjmc.posterior(regression()).predictive("y", {"x": new})

    def marginal(x, y):
        return stats.multivariate_t(shape=2 / 3 * (np.eye(len(x)) + 4 * x @ x.T), df=6).logpdf(y)

    gains = [marginal(np.vstack([X, row]), [*Y, 0.5]) - marginal(X, Y) for row in NEW]
    assert_allclose(predictive.logpdf(0.5), gains)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"z": NEW}, "`z` is not"),
        ({"x": [[1, None]]}, "missing"),
        ({"x": [["a", "b"]]}, "numbers"),
        ({"x": [1.0, 2.0]}, "dimensions"),
        ({"x": np.ones((2, 3))}, "shapes"),
        ({"x": pd.DataFrame(NEW, columns=["age", "height"])}, "height"),
    ],
)
def test_predictive_rejects_bad_rows(data, cause):
    with pytest.raises(ValueError, match=cause):
        conjmc.posterior(regression()).predictive("y", data)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(),
        lambda x: x / x.max(),
        pt.cumsum,
        lambda x: pt.roll(x, 1),
        lambda x: x * pt.arange(x.shape[0]),
    ],
    ids=["centre", "scale", "cumsum", "lag", "trend"],
)
def test_predictive_refuses_to_mix_rows(mix):
    with pm.Model():
        pm.Normal("y", pm.Normal("w") * mix(pm.Data("x", X[:, 0])), observed=Y)
        post = conjmc.posterior()
    assert post.predictive("y").mean().shape == (8,)
    with pytest.raises(ValueError, match="mixes the rows of `x`"):
        post.predictive("y", {"x": [1.0, 5.0]})


def test_missing_observations_have_their_predictive():
    with pm.Model():
        rate = pm.Gamma("rate", 2, 1)
        pm.Poisson("y", rate * [1, 2, 0, 4], observed=np.array([1, np.nan, 0, 3]))
        post = conjmc.posterior()
    assert_allclose(post.predictive("y").mean(), [1, 2, 0, 4])
    assert_allclose(post["y_unobserved"].pmf(3), [stats.nbinom(6, 6 / 8).pmf(3)])
    draws = flat_draws(post.sample(random_seed=0), "y")
    assert (draws[:, [0, 2, 3]] == [1, 0, 3]).all()
    assert_mean(draws[:, 1], 2)


DETERMINISTICS = {
    "reductions": lambda w: pt.stack([w.max(), w.prod(), w.std(), pm.math.logsumexp(w)]),
    "comparison": lambda w: (w[0] > w[1]) & pt.all(w < 9),
    "best": lambda w: w[pt.argmax(w)] + pt.argsort(w),
    "softmax": lambda w: pm.math.softmax(pt.outer(w, pt.arange(3.0)), axis=1).T,
    "switch": lambda w: pt.switch(w > 0, pt.softplus(w), pt.clip(w, -2, 0)),
    "matrices": lambda w: pt.linalg.cholesky(pt.linalg.inv(pt.eye(2) + pt.outer(w, w)))[
        ::-1
    ].cumsum(1),
    "integers": lambda w: pt.round(w * 10).astype("int64") // 3 / 2,
    "scan": lambda w: pytensor.scan(
        lambda x: x / 2, outputs_info=w, n_steps=3, return_updates=False
    ),
}


@pytest.mark.parametrize("name", DETERMINISTICS)
def test_deterministics_match_pytensor(name):
    with regression() as model:
        expression = pm.Deterministic("d", DETERMINISTICS[name](model["w"]))
        tree = conjmc.sample(5, route="exact")
    function = pytensor.function([model["w"]], expression, mode="FAST_COMPILE")
    expected = np.stack([function(w) for w in flat_draws(tree, "w")])
    assert_allclose(flat_draws(tree, "d"), expected, strict=True)
