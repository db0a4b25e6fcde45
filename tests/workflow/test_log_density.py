"""The log likelihood, the log prior and the other groups that `sample` adds, beside PyMC's."""

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import conjmc
from conjmc import limits
from conjmc.routes.pymc.fallback import started_apart

X = np.linspace(-1, 1, 6)
SHORT = {"tune": 5, "chains": 1, "progressbar": False, "compute_convergence_checks": False}


@pytest.fixture(autouse=True)
def _in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def regression():
    mean = pm.Deterministic("mean", pm.Normal("w", shape=2) @ np.stack([X, X**2]), dims="row")
    pm.Normal("y", mean, pm.HalfNormal("s"), observed=np.sin(9 * X), dims="row")


def chained():
    y = pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=pm.Data("counts", [1, 0, 3]))
    pm.Binomial("z", y + 1, pm.Uniform("p", 0, pm.Beta("most", 2, 2)), observed=[1, 0, 2])


def vectors():
    pm.MvNormal(
        "y",
        pm.ZeroSumNormal("m", dims="pair"),
        np.eye(2),
        observed=np.c_[X, -X],
        dims=("row", "pair"),
    )
    pm.Categorical("z", pm.Dirichlet("p", np.ones(3)), observed=[0, 2])


def composite():
    m = pm.Normal("m", [-1, 1], transform=pm.distributions.transforms.ordered)
    pm.NormalMixture("y", [0.4, 0.6], m, 1, observed=X)
    pm.Censored("z", pm.Normal.dist(m[0]), lower=-1, upper=1, observed=X)
    pm.HurdleGamma("h", pm.Beta("psi", 2, 2), 2, pt.exp(m[1]), observed=[0, 1.5])


def gaps():
    pm.Normal("y", pm.Normal("a"), observed=np.array([1, np.nan, 2]))


def labelled():
    mean = pmd.Normal("a", dims=("pair", "row")) * pmd.HalfNormal("s", dims="row")
    pmd.Normal("y", mean, observed=pmd.as_xtensor(np.stack([X, X]), dims=("pair", "row")))


def turned():
    mean = pmd.Normal(
        "a", pmd.Normal("b", dims=("row", "one", "pair")), dims=("pair", "row", "one")
    )
    seen = pmd.as_xtensor(np.stack([X, -2 * X])[None], dims=("one", "pair", "row"))
    pmd.Normal("y", mean, observed=seen, dims=("one", "pair", "row"))


def gaps_in_vectors():
    pm.MvNormal("y", pm.Normal("a", shape=2), np.eye(2), observed=np.array([[1, np.nan], [0, 2]]))


def model_of(build):
    with pm.Model(coords={"row": list("abcdef"), "pair": [10, 20], "one": [5]}) as model:
        build()
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["compute_log_likelihood", "compute_log_prior"])
@pytest.mark.parametrize(
    "build", [regression, chained, vectors, composite, gaps, labelled, turned, gaps_in_vectors]
)
def test_log_densities_are_pymcs(build, name):
    with model_of(build):
        draws = conjmc.sample_prior_predictive(4, random_seed=0)["prior"].to_dataset()
        tree = xr.DataTree.from_dict({"posterior": draws.assign_coords(draw=[1, 3, 5, 7])})
        ours, theirs = (
            getattr(x, name)(tree, extend_inferencedata=False, progressbar=False)
            for x in (conjmc, pm.stats)
        )
    if build is not gaps_in_vectors:
        theirs = theirs.assign_coords(draw=[1, 3, 5, 7])  # PyMC 6.3 numbers them afresh
    xr.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert ours.attrs["inference_library"] == ("pymc" if build is gaps_in_vectors else "conjmc")


def test_a_single_point_has_no_sample_dims():
    with pm.Model():
        pm.Normal("y", pm.Normal("a"), observed=3.0)
        tree = xr.DataTree.from_dict({"posterior": xr.Dataset({"a": 1.0})})
        conjmc.compute_log_likelihood(tree, sample_dims=[])
    np.testing.assert_allclose(tree["log_likelihood"]["y"], stats.norm.logpdf(2))


def test_many_draws_of_classes(monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_ROWS", 2**13)
    logits, seen = np.random.default_rng(0).normal(size=(2, 1000, 6, 3)), [0, 1, 2, 2, 1, 0]
    with pm.Model():
        pm.Categorical("y", logit_p=pm.Normal("a", shape=(6, 3)), observed=seen)
        tree = conjmc.compute_log_likelihood(az.from_dict({"posterior": {"a": logits}}))
    expected = special.log_softmax(logits, -1)[..., range(6), seen]
    np.testing.assert_allclose(tree["log_likelihood"]["y"], expected)


def test_far_tails_and_impossible_data():
    tree = az.from_dict({"posterior": {"a": np.array([[-50.0, 50.0]])}})
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("a", initval=1), observed=[0, 1])
        found = conjmc.compute_log_likelihood(tree)["log_likelihood"]["y"][0]
    np.testing.assert_allclose(found, special.log_expit([[50, -50], [-50, 50]]))
    with pm.Model():
        pm.Uniform("y", -60, pm.Normal("a"), observed=0.0)
        found = conjmc.compute_log_likelihood(tree, progressbar=False)["log_likelihood"]["y"][0]
        with pytest.raises(ValueError, match="var_names"):
            conjmc.compute_log_likelihood(tree, var_names=["a"])
    np.testing.assert_allclose(found, [-np.inf, -np.log(110)], rtol=1e-6)


@pytest.mark.parametrize("route", ["quadrature", "mcmc"])
def test_sample_adds_them_on_its_route(route):
    wanted = {"log_likelihood": True, "log_prior": ["s"], "include_transformed": True}
    with model_of(regression):
        tree = conjmc.sample(5, route=route, idata_kwargs=wanted, random_seed=0, **SHORT)
        with pytest.raises(ValueError, match="`log_prior` names `y`"):
            conjmc.sample(route=route, idata_kwargs={"log_prior": ["y"]})
    draws = tree["posterior"]
    expected = stats.norm.logpdf(np.sin(9 * X), draws["mean"], draws["s"].to_numpy()[..., None])
    np.testing.assert_allclose(tree["log_likelihood"]["y"], expected, rtol=1e-6)
    assert list(tree["log_prior"]) == ["s"]
    np.testing.assert_allclose(tree["log_prior"]["s"], stats.halfnorm.logpdf(draws["s"]), rtol=1e-6)
    np.testing.assert_allclose(np.exp(draws["s_log__"]), draws["s"])
    assert draws.attrs["conjmc_route"] == route


def test_transformed_values_map_back_to_the_draws():
    with pm.Model():
        most = pm.Gamma("most", 2, 1)
        y = pm.Poisson("y", most, observed=3)
        pm.Uniform("u", 0, most + y)
        pm.Categorical("z", pm.Dirichlet("p", np.ones(3)), observed=[0, 2])
        tree = conjmc.sample(5, route="exact", idata_kwargs={"include_transformed": True})
        fewer = conjmc.sample(5, var_names=["u", "p"], idata_kwargs={"include_transformed": True})
    draws = tree["posterior"]
    np.testing.assert_allclose(
        special.expit(draws["u_interval__"]) * (draws["most"] + 3), draws["u"]
    )
    free = draws["p_simplex__"].to_numpy()
    np.testing.assert_allclose(special.softmax(np.dstack([free, -free.sum(-1)]), -1), draws["p"])
    assert set(tree["unconstrained_posterior"]) == {"most_log__", "u_interval__", "p_simplex__"}
    assert set(fewer["posterior"]) == {"u", "p", "p_simplex__"}


@pytest.mark.parametrize("has_step", [False, True])
def test_divergences_can_be_counted_without_nuts(has_step):
    with model_of(regression):
        tree = conjmc.sample(5, step=pm.Metropolis() if has_step else None, **SHORT)
    diverging = tree["sample_stats"]["diverging"]
    assert (dict(diverging.sizes), diverging.dtype) == ({"chain": 1, "draw": 5}, bool)
    assert not diverging.any()


def test_unnamed_dims_are_pymcs():
    with pm.Model(coords={"pair": [10, 20]}):
        x = pm.Normal("x", shape=(2, 3, 4))
        pm.Deterministic("a", x, dims=("pair", None, None))
        pm.Deterministic("b", x.swapaxes(0, 1), dims=(None, "pair", None))
        ours, theirs = conjmc.sample(2)["posterior"], pm.sample_prior_predictive(2)["prior"]
    assert [ours[name].dims for name in "abx"] == [theirs[name].dims for name in "abx"]


@pytest.mark.parametrize("route", [None, "mcmc"])
@pytest.mark.parametrize(
    "options",
    [
        {"nuts_sampler": "nutpy"},
        {"init": "jitter"},
        {"progressbar": "yes"},
        {"cores": 0},
        {"blas_cores": "all"},
        {"backend": "numbr"},
        {"compile_kwargs": "NUMBA"},
        {"compile_kwargs": {"mode": "NUMBR"}},
        {"mp_ctx": "frok"},
        {"jitter_max_retries": -1},
        {"nuts": 0.9},
        {"nuts": {"target_acept": 0.9}},
        {"nuts": {"maxdepth": 5}, "nuts_sampler": "pymc"},
        {"max_treedepth": 1.5},
        {"idata_kwargs": {"log_liklihood": False}},
    ],
    ids=str,
)
def test_a_mistyped_setting_is_named(options, route):
    with model_of(regression), pytest.raises((TypeError, ValueError)) as caught:
        conjmc.sample(route=route, **options)
    assert f"`{next(iter(options))}`" in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"nuts": {"max_treedepth": 12}, "init": "ADVI", "cores": 2, "blas_cores": "auto"},
        {"nuts": {"maxdepth": 12, "adaptation": "low_rank", "mass_matrix_gamma": 1e-4}},
        {"nuts": {"chain_method": "vectorized"}, "nuts_sampler": "numpyro"},
        {"backend": "c", "progressbar": "combined", "cores": None},
        {"compile_kwargs": {"mode": "NUMBA"}, "mp_ctx": "spawn", "jitter_max_retries": 0},
    ],
    ids=str,
)
def test_any_samplers_settings_keep_the_route(options):
    tree = conjmc.sample(2, model=model_of(regression), **options)
    assert tree["posterior"].attrs["conjmc_route"] == "quadrature"


def test_defaults_that_a_library_spells_out_leave_the_starts_to_conjmc():
    rivals = [[{"a": np.array(-1.0)}, {"a": np.array(1.0)}]]
    options = started_apart({"init": "auto", "nuts_sampler": "pymc"}, rivals, 2)
    assert options["initvals"] == rivals[0]
    assert "initvals" not in started_apart({"nuts_sampler": "nutpie"}, rivals, 2)


def test_finite_densities_whose_sum_overflows_need_no_pymc(monkeypatch):
    monkeypatch.delattr("conjmc.workflow.log_density.hand_over")
    draws = az.from_dict({"posterior": {"m": np.zeros((1, 8))}})
    with pm.Model():
        pm.Normal("y", pm.Normal("m"), observed=[1e154])
        found = conjmc.compute_log_likelihood(draws)["log_likelihood"]["y"]
    np.testing.assert_allclose(found, stats.norm.logpdf(1e154))
