"""A posterior from quadrature as the prior of another model."""

import functools
import itertools

import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc.plots.model_fit import Fit
from tests.oracles import flat_draws, log_joint

N = 36
rng = np.random.default_rng(3)
X, G = rng.normal(size=(N, 2)), np.arange(N) % 4
y = X @ [1.0, -0.5] + 0.4 * G + rng.normal(size=N)
Y = rng.normal([1, 2], size=(N, 2))
COUNTS = rng.poisson(1 + 2 * G)
GAPS = np.where(np.arange(N) % 7 == 2, np.nan, y)
DAY = rng.permutation(N)
COORDS = {"g": list("abcd"), "c": ["u", "v"]}
ALL = slice(None)
pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


def coefficients():
    pm.Normal("b", 0, 3, dims="c")


def regression_priors():
    coefficients()
    pm.HalfNormal("sigma", 2)


def regression(v, r):
    pm.Normal("y", X[r] @ v["b"], v["sigma"], observed=y[r])


def centred():
    pm.Normal("a", pm.Normal("mu", 0, 3), pm.HalfNormal("tau", 1), dims="g")
    pm.Exponential("sigma", 1)


def two_parts_and_more():
    regression_priors()
    pm.Gamma("rate", pm.HalfNormal("shape", 3), 1, dims="g")
    pm.Beta("p", 1, 1)
    pm.Normal("untouched", pm.modelcontext(None)["b"], 1)


def labelled(values, *dims):
    return pmd.as_xtensor(pt.as_tensor(values), dims=dims)


CASES = {
    "regression": (regression_priors, regression),
    "gaps": (
        regression_priors,
        lambda v, r: pm.Normal("y", X[r] @ v["b"], v["sigma"], observed=GAPS[r]),
    ),
    "centred": (centred, lambda v, r: pm.Normal("y", v["a"][G[r]], v["sigma"], observed=y[r])),
    "not centred": (
        lambda: (pm.Normal("mu"), pm.HalfNormal("tau"), pm.ZeroSumNormal("z", dims="g")),
        lambda v, r: pm.Normal("y", (v["mu"] + v["tau"] * v["z"])[G[r]], 1, observed=y[r]),
    ),
    "rates of success": (
        lambda: pm.Beta("p", pm.Gamma("k", 4, 1), 3, dims="g"),
        lambda v, r: pm.Binomial("y", 20, v["p"][G[r]], observed=COUNTS[r]),
    ),
    "switchpoint": (
        lambda: (pm.DiscreteUniform("at", 10, 17), pm.Gamma("rate", 2, 1, dims="c")),
        lambda v, r: pm.Poisson(
            "y", pt.switch(DAY[r] < v["at"], v["rate"][0], v["rate"][1]), observed=COUNTS[r]
        ),
    ),
    "student": (
        lambda: (pm.Normal("m", 0, 3), pm.HalfCauchy("sigma", 1)),
        lambda v, r: pm.StudentT("y", nu=4, mu=v["m"], sigma=v["sigma"], observed=y[r]),
    ),
    "logistic": (
        coefficients,
        lambda v, r: pm.Bernoulli("y", logit_p=X[r] @ v["b"], observed=y[r] > 0),
    ),
    "a bound that is a variable": (
        lambda: pm.Uniform("sigma", 0, pm.Uniform("top", 1, 4)),
        lambda v, r: pm.Normal("y", 0, v["sigma"], observed=y[r]),
    ),
    "simplex": (
        lambda: pm.Dirichlet("w", [2, 2]),
        lambda v, r: pm.Poisson("y", v["w"][0] * 5 + v["w"][1] * G[r], observed=COUNTS[r]),
    ),
    "vectors": (
        regression_priors,
        lambda v, r: pm.MvNormal("y", v["b"], v["sigma"] ** 2 * np.eye(2), observed=Y[r]),
    ),
    "several parts": (
        two_parts_and_more,
        lambda v, r: (
            regression(v, r),
            pm.Poisson("n", v["rate"][G[r]], observed=COUNTS[r]),
            pm.Bernoulli("up", v["p"], observed=y[r] > 0),
        ),
    ),
    "pymc.dims": (
        lambda: pmd.Normal("b", 0, pmd.HalfNormal("tau", 2), dims=("c",)),
        lambda v, r: pmd.Normal("y", v["b"], 1, observed=labelled(Y[r], "row", "c")),
    ),
    "flat": (
        lambda: (pm.Flat("b", dims="c"), pm.HalfNormal("sigma", 2)),
        regression,
    ),
    "ordered, with a Potential": (
        lambda: pm.Potential(
            "near",
            -(
                pm.Normal(
                    "b",
                    0,
                    3,
                    dims="c",
                    transform=pm.distributions.transforms.ordered,
                    initval=[0, 1],
                )[0]
                ** 2
            ),
        ),
        lambda v, r: pm.Normal("y", v["b"], 1, observed=Y[r]),
    ),
}
UNNORMALISED = ("flat", "ordered, with a Potential")


def build(case, rows, earlier=None):
    priors, likelihood = CASES[case]
    with pm.Model(coords={"row": range(N)[rows]} | ({} if earlier else COORDS)) as model:
        if earlier is None:
            priors()
        variables = earlier.as_prior() if earlier else {v.name: v for v in model.free_RVs}
        likelihood(variables, rows)
    return model, variables


def solved(case, rows, earlier=None):
    return conjmc.posterior(build(case, rows, earlier)[0])


def assert_same(found, expected, names):
    for name in names:
        mean, sd = expected.mean()[name], expected.std()[name]
        assert found.mean()[name].coords.equals(mean.coords)
        assert np.all(np.abs(found.mean()[name] - mean) <= 1e-3 * sd)
        assert_allclose(found.std()[name], sd, rtol=2e-3)


@pytest.mark.parametrize("case", CASES)
def test_three_batches_give_the_one_pass_posterior(case):
    whole, originals = build(case, ALL)
    expected, posteriors = conjmc.posterior(whole), [None]
    for rows in (slice(0, 12), slice(12, 24), slice(24, N)):
        model, variables = build(case, rows, posteriors[-1])
        posteriors.append(conjmc.posterior(model))
        assert posteriors[-1].route == "quadrature"

    assert variables.keys() == originals.keys()
    assert not model.potentials
    assert_same(posteriors[-1], expected, originals)
    if case in UNNORMALISED:
        later = solved(case, slice(12, N), posteriors[1]).log_evidence
        assert_allclose(sum(p.log_evidence for p in posteriors[2:]), later, atol=1e-3)
        return
    assert_allclose(sum(p.log_evidence for p in posteriors[1:]), expected.log_evidence, atol=1e-3)
    if case not in ("gaps", "pymc.dims"):
        # PyMC's own density of the last model is that of one pass, given the first two batches.
        draws = expected.sample(1, chains=1, random_seed=0)
        point = {name: flat_draws(draws, name)[0] for name in originals}
        before = posteriors[1].log_evidence + posteriors[2].log_evidence
        assert_allclose(log_joint(model)(point), log_joint(whole)(point) - before, atol=1e-3)


def test_the_evidence_of_a_new_likelihood_is_that_of_a_grid():
    first = solved("student", slice(20))
    with pm.Model():
        known = first.as_prior()
        pm.Logistic("z", known["m"], known["sigma"], observed=y[20:])
        second = conjmc.posterior()
    m, sigma = np.meshgrid(np.linspace(-3, 4, 200), np.linspace(0.05, 5, 200))
    old = stats.t.logpdf(y[:20, None, None], 4, m, sigma).sum(0)
    old = np.exp(old) * stats.norm.pdf(m, 0, 3) * stats.halfcauchy.pdf(sigma)
    new = old * np.exp(stats.logistic.logpdf(y[20:, None, None], m, sigma).sum(0))
    assert_allclose(second.log_evidence, np.log(new.sum() / old.sum()), atol=2e-3)
    assert_allclose(second["sigma"].mean(), np.average(sigma, weights=new), rtol=1e-3)


@settings(max_examples=4)
@given(st.lists(st.integers(1, N - 1), min_size=1, max_size=4, unique=True), st.booleans())
def test_any_split_gives_one_pass_and_one_earlier_variable(cuts, has_statistics):
    case, post, evidence = "regression" if has_statistics else "switchpoint", None, 0
    for start, stop in itertools.pairwise([0, *sorted(cuts), N]):
        post = solved(case, slice(start, stop), post)
        evidence += post.log_evidence
    assert_allclose(evidence, solved(case, ALL).log_evidence, atol=1e-3)
    assert len(post._graph.earlier) == 1


def test_the_model_does_not_grow_with_the_old_rows():
    def size(rows):
        values = np.random.default_rng(0).normal(size=(2, rows))
        with pm.Model():
            outcome = pm.Data("outcome", values[1])
            b, sigma = pm.Normal("b", 0, outcome.std()), pm.HalfNormal("sigma")
            pm.Normal("y", b * values[0], sigma, observed=outcome)
            post = conjmc.posterior()
        with pm.Model() as model:
            post.as_prior()
        return len(cloudpickle.dumps(model))

    assert size(50_000) < 1.1 * size(50)


def test_different_likelihoods_of_the_same_rows_are_not_joined():
    likelihoods = [
        lambda v, name: pm.Normal(name, X @ v["b"], v["sigma"], observed=y),
        lambda v, name: pm.Normal(name, X @ v["b"], v["sigma"] ** 2, observed=y),
        lambda v, name: pm.Normal(name, X @ v["b"][::-1], v["sigma"], observed=y),
        lambda v, name: pm.Logistic(name, 0, v["sigma"], observed=y),
        lambda v, name: pm.Gumbel(name, 0, v["sigma"], observed=y),
        lambda v, name: pm.Normal(name, X @ v["b"], v["sigma"], observed=y),
    ]
    with pm.Model(coords=COORDS) as whole:
        regression_priors()
        for i, likelihood in enumerate(likelihoods):
            likelihood(whole, f"y{i}")
    post = solved("regression", ALL)
    for likelihood in likelihoods[1:]:
        with pm.Model():
            likelihood(post.as_prior(), "y")
            post = conjmc.posterior()
    assert_same(post, conjmc.posterior(whole), ["b", "sigma"])


def streaming(earlier=None):
    with pm.Model(coords=COORDS) as model:
        earlier.as_prior() if earlier else regression_priors()
        mean = pm.Data("X", np.empty((0, 2))) @ model["b"]
        pm.Normal("y", mean, model["sigma"], observed=np.empty(0))
    return model


def batch(start, stop):
    return {"X": X[start:stop], "y": y[start:stop]}


def test_it_goes_with_update_merge_save_and_load(tmp_path):
    prior, path = conjmc.posterior(streaming()), tmp_path / "post.nc"
    conjmc.merge([prior.update(batch(0, 5)), prior.update(batch(5, 12))]).save(path)
    first = conjmc.load(path, streaming())

    start = conjmc.posterior(streaming(first))
    assert_same(start, first, ["b", "sigma"])
    assert abs(start.log_evidence) < 1e-3
    other = conjmc.posterior(streaming(solved("regression", slice(12))))
    conjmc.merge([start.update(batch(12, 20)), other.update(batch(20, 30))]).save(path)
    second = conjmc.load(path, streaming(first))
    assert_same(second.prior(), first, ["b", "sigma"])

    third, expected = solved("regression", slice(30, N), second), solved("regression", ALL)
    assert_same(third, expected, ["b", "sigma"])
    evidence = first.log_evidence + second.log_evidence + third.log_evidence
    assert_allclose(evidence, expected.log_evidence, atol=1e-3)
    for model in (streaming(), streaming(solved("regression", slice(13)))):
        with pytest.raises(ValueError, match="the data behind the prior"):
            conjmc.load(path, model)


def test_a_discounted_posterior_is_a_proper_prior():
    first = conjmc.posterior(streaming()).update(batch(0, 20)).update(batch(20, N), discount=0.5)
    again = conjmc.posterior(streaming(first))
    assert_same(again, first, ["b", "sigma"])
    assert abs(again.log_evidence) < 1e-3


def test_the_old_data_are_no_observations():
    model, _ = build("regression", slice(20, N), solved("regression", slice(20)))
    options = {"idata_kwargs": {"log_likelihood": True}, "progressbar": False}
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        tree = conjmc.sample(5, chains=1, model=model, **options)
    assert list(tree["observed_data"]) == list(tree["log_likelihood"]) == ["y"]
    assert tree["log_likelihood"]["y"].shape == (1, 5, N - 20)
    assert not tree["constant_data"].data_vars
    table = conjmc.compare({"informed": model, "fresh": build("regression", slice(20, N))[0]})
    assert table.index[0] == "informed"


@pytest.mark.parametrize("case", ["centred", "switchpoint"])
def test_pymc_draws_the_old_posterior(case):
    post = solved(case, ALL)
    model, variables = build(case, ALL, post)
    with pytensor.config.change_flags(cxx=""):
        draw = functools.partial(pm.draw, list(variables.values()), mode="FAST_COMPILE")
        found = draw(1500, random_seed=0)
        assert all(
            np.array_equal(x[:5], z) for x, z in zip(found, draw(5, random_seed=0), strict=True)
        )
        assert not np.array_equal(found[-1][:5], draw(5, random_seed=1)[-1])
    draws = post.sample(1500, chains=1, random_seed=1)
    ours, theirs = (
        np.column_stack(x) for x in (found, [flat_draws(draws, name) for name in variables])
    )
    assert len(np.unique(ours[:, -1])) == 1500
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-5
    assert_allclose(np.corrcoef(ours.T), np.corrcoef(theirs.T), atol=0.18)
    assert [x.dtype for x in found] == [model[name].dtype for name in variables]


def test_pm_sample_runs_on_it():
    first, expected = solved("regression", slice(24)), solved("regression", ALL)
    with build("regression", slice(24, N), first)[0]:
        draws = pm.sample(1000, tune=500, chains=2, cores=1, random_seed=0, progressbar=False)
    assert list(draws["observed_data"]) == ["y"]
    for name in ("b", "sigma"):
        values, sd = flat_draws(draws, name), expected.std()[name]
        assert np.all(np.abs(values.mean(0) - expected.mean()[name]) < 0.25 * sd)
        assert_allclose(values.std(0), sd, rtol=0.2)


def test_the_evidence_is_refused_only_if_the_old_posterior_reaches_invalid_values():
    def evidence(shift):
        with pm.Model():
            pm.Logistic("y", pm.Normal("m", 0, 5), 1, observed=y[:12] - y[:12].mean() + shift)
            first = conjmc.posterior()
        with pm.Model():
            pm.Poisson("n", first.as_prior()["m"], observed=3)
            return first, conjmc.log_evidence()

    first, found = evidence(6)
    m = np.linspace(1, 11, 400)
    expected = np.trapezoid(first["m"].pdf(m) * stats.poisson.pmf(3, m), m)
    assert_allclose(found, np.log(expected), atol=2e-3)
    with pytest.raises(ValueError, match="`m` has no density, as `n` needs"):
        evidence(0.3)


def test_the_prior_plot_has_the_old_posterior():
    first = solved("regression", slice(20))
    second = solved("regression", slice(20, N), first)
    assert_same(Fit(second, None, 0).prior(["b"]).posterior, first, ["b"])


def test_what_cannot_be_carried_is_refused_by_name():
    with pm.Model():
        rows = np.where(np.arange(Y.size).reshape(Y.shape) == 3, np.nan, Y)
        pm.MvNormal("y", np.zeros(2), pm.HalfNormal("v") * (1 + np.eye(2)), observed=rows)
        post = conjmc.posterior()
    with pm.Model() as model, pytest.raises(conjmc.NotConjugateError, match="`y_unobserved`"):
        post.as_prior()
    assert not model.named_vars

    model, _ = build("regression", ALL, solved("regression", ALL))
    with pytest.raises(ValueError, match="lost `sigma`"):
        conjmc.posterior(pm.do(model, {"sigma": 1.0}))
    assert conjmc.posterior(pm.observe(model, {"sigma": 1.0})).route == "exact"


def test_pm_sample_keeps_a_category_in_range():
    means = np.array([0.0, 0.5, 1.0])
    with pm.Model():
        pm.Normal("y", pt.as_tensor(means)[pm.Categorical("k", [0.5, 0.3, 0.2])], 3, observed=y[:9])
        first = conjmc.posterior()
    with pm.Model(), pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        pm.Normal("y", pt.as_tensor(means)[first.as_prior()["k"]], 3, observed=y[9:18])
        options = {"progressbar": False, "compute_convergence_checks": False}
        draws = pm.sample(1000, tune=0, chains=1, random_seed=0, **options)
    weights = [0.5, 0.3, 0.2] * stats.norm.pdf(y[:18, None], means, 3).prod(0)
    assert_allclose(np.bincount(flat_draws(draws, "k")) / 1000, weights / weights.sum(), atol=0.08)


def test_the_gaps_of_a_covariate_stay_as_helpers():
    x = np.where(np.arange(N) % 12 == 3, np.nan, X[:, 0])

    def solve(rows, earlier=None):
        with pm.Model():
            known = earlier.as_prior() if earlier else {"sigma": pm.HalfNormal("sigma")}
            assert list(known) == ["sigma"]
            pm.Normal("y", pm.Normal("x", observed=x[rows]), known["sigma"], observed=y[rows])
            return conjmc.posterior()

    last = solve(slice(24, N), solve(slice(12, 24), solve(slice(12))))
    assert_same(last, solve(ALL), ["sigma"])


def test_a_new_variable_may_need_the_collapsed_sampler():
    def model(earlier=None):
        with pm.Model(coords=COORDS) as model:
            if earlier:
                earlier.as_prior()
            else:
                centred()
                pm.Normal("old", model["a"][G], model["sigma"], observed=y)
            ratio = pm.LogNormal("ratio", 0, 0.3, dims="c")
            pm.Normal("y", model["a"][G], model["sigma"] * ratio[DAY % 2], observed=Y[:, 0])
        return model

    found, expected = (
        conjmc.sample(500, model=x, chains=2, random_seed=0, progressbar=False)
        for x in (model(solved("centred", ALL)), model())
    )
    assert found["posterior"].attrs["conjmc_route"] == "collapsed"
    for name in ("a", "sigma", "ratio"):
        ours, theirs = flat_draws(found, name), flat_draws(expected, name)
        assert np.all(np.abs(ours.mean(0) - theirs.mean(0)) < 0.3 * theirs.std(0))
