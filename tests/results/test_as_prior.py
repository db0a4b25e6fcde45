"""A posterior used as a prior gives what one pass over all the data does."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph.traversal import graph_inputs
from scipy import stats

import conjmc
from tests.oracles import flat_draws, log_joint
from tests.versions import OLD_ROUNDING

RNG = np.random.default_rng(0)
N = 36
COORDS = {"g": ["u", "v", "w"], "k": [10, 20], "h": list("abcd")}
G, H = np.arange(N) % 3, RNG.integers(4, size=N)
X = RNG.normal(1, 1, (N, 2))
Y = RNG.normal(1, 2, (N, 2)) + X @ [[1, 0.5], [-1, 2]]
y = Y[:, 0]
COUNTS = RNG.poisson(3, N)
STAMPS = 1.7e9 + 10 * RNG.normal(size=N)
GAPS = np.where(np.arange(2 * N).reshape(N, 2) % 7 == 0, np.nan, Y)
COV = np.array([[2.0, 0.7], [0.7, 1.0]])


def wishart(**options):
    return pm.Wishart("L", pt.constant(3.3, dtype="float64"), COV, **options)


def labelled(values, *dims):
    return pmd.as_xtensor(values, dims=dims)


# Each case is the priors, and a likelihood of their variables `v` for the rows `r`.
CASES = {
    "beta": (
        lambda: pm.Beta("p", 0.1, 2.3, dims="g"),
        lambda v, r: pm.Binomial("y", 20, v["p"][G[r]], observed=COUNTS[r]),
    ),
    "dirichlet": (
        lambda: pm.Dirichlet("p", np.full((3, 4), 0.3), dims=("g", "h")),
        lambda v, r: pm.Categorical("y", v["p"][G[r]], observed=H[r]),
    ),
    "half-flat rate": (
        lambda: pm.HalfFlat("rate"),
        lambda v, r: pm.Poisson("y", v["rate"] * 0.7, observed=COUNTS[r]),
    ),
    "wishart": (
        wishart,
        lambda v, r: pm.MvNormal("y", np.zeros(2), tau=v["L"], observed=Y[r]),
    ),
    "normal-gamma by group": (
        lambda: pm.Normal("m", 0, tau=0.3 * pm.Gamma("t", 2, 1, dims="g"), dims="g"),
        lambda v, r: pm.Normal("y", v["m"][G[r]], tau=v["t"][G[r]], observed=y[r]),
    ),
    "normal-wishart": (
        lambda: pm.MvNormal("m", np.ones(2), tau=0.3 * wishart(), dims="k"),
        lambda v, r: pm.MvNormal("y", v["m"], tau=v["L"], observed=Y[r]),
    ),
    "normal-wishart by group": (
        lambda: pm.MvNormal("m", np.ones(2), tau=0.3 * wishart(shape=(3, 2, 2)), dims=("g", "k")),
        lambda v, r: pm.MvNormal("y", v["m"][G[r]], tau=v["L"][G[r]], observed=Y[r]),
    ),
    "regression": (
        lambda: (
            s := pm.InverseGamma("s", 3, 2),
            pm.Normal("b", 0, 2 * pt.sqrt(s), dims="k"),
            pm.Normal("a", 1, 3 * pt.sqrt(s)),
            pm.Normal("e", 0, pt.sqrt(s), dims="g"),
        ),
        lambda v, r: pm.Normal(
            "y", v["a"] + X[r] @ v["b"] + v["e"][G[r]], pt.sqrt(v["s"]), observed=y[r]
        ),
    ),
    "a regression for each group": (
        lambda: pm.Normal("B", 0, tau=pm.Gamma("t", 2, 1, dims="g")[:, None], dims=("g", "k")),
        lambda v, r: pm.Normal("y", (v["B"][G[r]] * X[r]).sum(1), tau=v["t"][G[r]], observed=y[r]),
    ),
    "matrix, correlated down its columns": (
        lambda: pm.Normal("B", 0, tau=pm.Gamma("t", 2, 1, dims="k"), shape=(2, 2)),
        lambda v, r: pm.Normal("y", X[r] @ v["B"], tau=v["t"], observed=Y[r]),
    ),
    "multivariate regression": (
        lambda: (
            L := wishart(),
            pm.MvNormal("B", np.zeros(2), tau=L, shape=(2, 2)),
            pm.MvNormal("a", np.zeros(2), tau=L / 4),
        ),
        lambda v, r: pm.MvNormal("y", v["a"] + X[r] @ v["B"], tau=v["L"], observed=Y[r]),
    ),
    "a vector with several precisions": (
        lambda: (
            t := pt.stack([pm.Gamma("t", 2, 1), 1 / pm.InverseGamma("s", 3, 2), 1.0]),
            pm.Normal("b", 0, tau=pt.repeat(t, 2)),
        ),
        lambda v, r: pm.Normal(
            "y",
            (v["b"].reshape((3, 2))[G[r]] * X[r]).sum(1),
            tau=pt.stack([v["t"], 1 / v["s"], 1.0])[G[r]],
            observed=y[r],
        ),
    ),
    "zero sum": (
        lambda: (
            s := pt.sqrt(pm.InverseGamma("s", 3, 2)),
            pm.ZeroSumNormal("z", s, dims="g"),
            pm.ZeroSumNormal("zz", s, dims=("g", "h"), n_zerosum_axes=2),
            pm.ZeroSumNormal("one", s, shape=1),
            pm.Normal("e", 0, 5 * s, dims="h"),
        ),
        lambda v, r: pm.Normal(
            "y",
            v["e"][H[r]] + v["z"][G[r]] + v["zz"][G[r], H[r]] + v["one"],
            pt.sqrt(v["s"]),
            observed=y[r],
        ),
    ),
    "scalars under a wishart": (
        lambda: (wishart(), pm.Flat("a"), pm.Flat("b")),
        lambda v, r: pm.MvNormal("y", pt.stack([v["b"], v["a"]]), tau=v["L"], observed=Y[r]),
    ),
    "timestamps": (
        lambda: (pm.Normal("a", 0, 1e10), pm.Normal("b", 0, 1)),
        lambda v, r: pm.Normal("y", v["a"] + v["b"] * STAMPS[r], 2, observed=y[r]),
    ),
    "timestamps in one vector": (
        lambda: pm.Normal("b", 0, [1e10, 1]),
        lambda v, r: pm.Normal("y", v["b"][0] + v["b"][1] * STAMPS[r], 2, observed=y[r]),
    ),
    "gaps": (
        lambda: pm.Normal("m", 0, 3),
        lambda v, r: pm.Normal("y", v["m"], 2, observed=GAPS[r, 0]),
    ),
    "gaps in vectors": (
        lambda: pm.Normal("m", 0, 3, dims="k"),
        lambda v, r: pm.MvNormal("y", v["m"], COV, observed=GAPS[r]),
    ),
    "pymc.dims": (
        lambda: (
            t := pmd.Gamma(
                "t", labelled(np.arange(2.0, 8).reshape(3, 2), "g", "k"), 1, dims=("k", "g")
            ),
            pmd.Normal("m", labelled(np.arange(3.0), "g"), t**-0.5, dims=("k", "g")),
            pmd.Dirichlet("p", labelled(np.ones((3, 4)), "g", "h"), core_dims="h", dims=("h", "g")),
            pmd.ZeroSumNormal("z", core_dims="g", dims=("g", "k")),
            pmd.Uniform("u", -1, 3, dims=("k", "g")),
        ),
        lambda v, r: (
            g := labelled(G[r], "row"),
            pmd.Normal(
                "y", v["m"].isel(g=g), v["t"].isel(g=g) ** -0.5, observed=labelled(Y[r], "row", "k")
            ),
            pmd.Normal("x", v["z"].isel(g=g), 1, observed=labelled(X[r], "row", "k")),
            pm.Categorical("c", v["p"].isel(g=g).transpose("row", "h").values, observed=H[r]),
        ),
    ),
}
IMPROPER = ("half-flat rate", "scalars under a wishart")
DETERMINISTIC = {
    "zero sum": {"z", "zz"},
    "scalars under a wishart": {"a", "b"},
    "timestamps in one vector": {"b"},
    "pymc.dims": {"z"},
}
pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


def build(case, rows, earlier=None):
    priors, likelihood = CASES[case]
    with pm.Model(coords={"row": range(N)[rows]} | ({} if earlier else COORDS)) as model:
        if earlier is None:
            priors()
        variables = earlier.as_prior() if earlier else {v.name: v for v in model.free_RVs}
        likelihood(variables, rows)
    return model, variables


@pytest.mark.parametrize("case", CASES)
def test_three_batches_give_the_one_pass_posterior(case):
    whole, originals = build(case, slice(None))
    expected, posteriors = conjmc.posterior(whole), [None]
    for rows in (slice(0, 11), slice(11, 24), slice(24, N)):
        model, variables = build(case, rows, posteriors[-1])
        assert conjmc.explain(model).route == "exact"
        posteriors.append(conjmc.posterior(model))
    last, rtol = posteriors[-1], 1e-6 if "timestamps" in case else 1e-9

    assert variables.keys() == originals.keys()
    assert variables.keys() - {v.name for v in model.free_RVs} == DETERMINISTIC.get(case, set())
    assert len(model.free_RVs) <= len(originals) + 1
    draws = last.sample(6000, chains=1, random_seed=0)
    for name in originals:
        assert model.named_vars_to_dims.get(name) == whole.named_vars_to_dims.get(name)
        mean, sd = expected.mean()[name], expected.std()[name]
        assert draws["posterior"][name].isel(chain=0, draw=0, drop=True).coords.equals(mean.coords)
        if name in DETERMINISTIC.get(case, ()):
            values = flat_draws(draws, name)
            assert np.all(np.abs(values.mean(0) - mean) < 0.07 * sd)
            assert_allclose(values.std(0), sd, rtol=0.07)
        else:
            assert_allclose(last.mean()[name], mean, rtol=rtol)
            assert_allclose(last.std()[name], sd, rtol=rtol)
    if case in IMPROPER:
        later = conjmc.log_evidence(build(case, slice(11, N), posteriors[1])[0])
        assert_allclose(sum(p.log_evidence for p in posteriors[2:]), later, rtol=rtol)
    else:
        assert_allclose(sum(p.log_evidence for p in posteriors[1:]), expected.log_evidence, rtol)


@pytest.mark.parametrize("case", ["regression", "normal-wishart", "a regression for each group"])
def test_pymc_gives_the_prior_the_density_of_the_old_posterior(case):
    old, _ = build(case, slice(None))
    post = conjmc.posterior(old)
    with pm.Model() as new:
        names = list(post.as_prior())
    prior, joint = log_joint(new), log_joint(old)
    draws = post.sample(3, chains=1, random_seed=0)
    for i in range(3):
        point = {name: flat_draws(draws, name)[i] for name in names}
        assert_allclose(prior(point), joint(point) - post.log_evidence, rtol=1e-9 + OLD_ROUNDING)


def test_wisharts_that_saw_different_numbers_of_rows():
    groups = np.array([0] * 3 + [1] * (N - 3))
    with pm.Model() as old:
        precision = wishart(shape=(2, 2, 2))
        mean = pm.MvNormal("m", np.zeros(2), tau=precision)
        pm.MvNormal("y", mean[groups], tau=precision[groups], observed=Y)
    with pm.Model() as new:
        conjmc.posterior(old).as_prior()
    point, expected = np.stack([COV, np.eye(2)]), 0
    for rows, matrix, value in zip((Y[:3], Y[3:]), point, X[:2], strict=True):
        weight, centre = 1 + len(rows), rows.sum(0) / (1 + len(rows))
        scale = np.linalg.inv(
            np.linalg.inv(COV) + rows.T @ rows - weight * np.outer(centre, centre)
        )
        expected += stats.multivariate_normal(centre, np.linalg.inv(weight * matrix)).logpdf(value)
        expected += stats.wishart(3.3 + len(rows), scale).logpdf(matrix)
    assert_allclose(log_joint(new)({"L": point, "m": X[:2]}), expected, rtol=1e-7)


def test_pm_sample_runs_on_it():
    def likelihood(v, r):
        mean = X[r] @ v["B"] + v["z"][G[r], None]
        pm.Normal("y", mean, tau=v["t"], observed=Y[r])

    def original(rows):
        with pm.Model(coords=COORDS, model=None) as model:
            t = pm.Gamma("t", 2, 1)
            pm.Normal("B", 0, tau=t, shape=(2, 2))
            pm.ZeroSumNormal("z", t**-0.5, dims="g")
            likelihood(model, rows)
        return conjmc.posterior(model)

    with pm.Model():
        likelihood(original(slice(30)).as_prior(), slice(30, N))
        draws = pm.sample(1000, tune=500, chains=2, cores=1, random_seed=0, progressbar=False)
    expected = original(slice(N))
    for name in ("t", "B", "z"):
        values, sd = flat_draws(draws, name), expected.std()[name]
        assert np.all(np.abs(values.mean(0) - expected.mean()[name]) < 0.2 * sd)
        assert_allclose(values.std(0), sd, rtol=0.12)


def test_many_groups_need_no_dense_matrix():
    count = 8000
    rng = np.random.default_rng(0)
    g, (x, values) = np.tile(np.arange(count), 4), rng.normal(size=(2, 4 * count))

    def observe(v, r):
        pm.Normal("y", v["m"] + v["a"][g[r]] + v["b"][g[r]] * x[r], observed=values[r])

    def original(rows):
        with pm.Model(model=None) as model:
            pm.Normal("a", shape=count), pm.Normal("b", shape=count), pm.Normal("m")
            observe(model, rows)
        return conjmc.posterior(model)

    with pm.Model() as model:
        observe(original(slice(2 * count)).as_prior(), slice(2 * count, None))
    assert max(np.size(getattr(x, "data", 0)) for x in graph_inputs(model.free_RVs)) < 4 * count
    assert_allclose(conjmc.posterior(model)["b"].std(), original(slice(None))["b"].std())


def test_variables_without_data_keep_their_prior():
    with pm.Model(coords=COORDS) as old:
        p = pm.Beta("p", 1, 1)
        seen = pm.Binomial("y", 10, p, observed=7)
        width = pm.HalfCauchy("width", pm.Data("scale", [0.1, 2.0]), dims="k")
        pm.Laplace("child", p + seen, width, dims="k")
        pm.Poisson("count", 3.3)
    post = conjmc.posterior(old)
    pm.set_data({"scale": [5.0, 5.0]}, model=old)
    with pm.Model() as new:
        assert list(post.as_prior()) == ["p", "width", "child", "count"]
    point = {"p": 0.6, "width": np.array([0.5, 1.5]), "child": np.array([7.0, 9.0]), "count": 2}
    expected = (
        stats.beta(8, 4).logpdf(0.6)
        + stats.halfcauchy(scale=[0.1, 2]).logpdf(point["width"]).sum()
        + stats.laplace(7.6, point["width"]).logpdf(point["child"]).sum()
        + stats.poisson(3.3).logpmf(2)
    )
    assert_allclose(log_joint(new)(point), expected, rtol=1e-7)
    assert conjmc.explain(new).route == "exact"
    assert "HalfCauchy" in new.str_repr()


@pytest.mark.parametrize(
    "labels", [list(pd.date_range("2024-01-01", periods=2)), [("a", "x"), ("b", "y")], None]
)
def test_coords_carry_over(labels):
    with pm.Model() as old:
        old.add_coord("d", labels, length=2)
        pm.Bernoulli("y", pm.Beta("p", 1, 1, dims="d"), observed=[0, 1])
    for coords in ({}, {"d": labels} if labels else {"d": ["x", "y"]}):
        with pm.Model(coords=coords) as new:
            conjmc.posterior(old).as_prior()
        assert new.coords == (old.coords if labels or not coords else {"d": ("x", "y")})


@pytest.mark.parametrize("labels", [["w", "v", "u"], ["u", "v"], ["u", "v", "x"]])
def test_other_coords_are_refused(labels):
    post = conjmc.posterior(build("regression", slice(None))[0])
    with pm.Model(coords={"g": labels}) as model, pytest.raises(ValueError, match=r"`g`.*`e`"):
        post.as_prior()
    assert not model.named_vars
    assert list(model.coords) == ["g"]


def test_a_taken_name_is_refused_unless_the_model_is_nested():
    post = conjmc.posterior(build("regression", slice(None))[0])
    with pm.Model() as model:
        pm.Normal("b")
        with pytest.raises(ValueError, match="already has `b`"):
            post.as_prior()
        assert list(model.named_vars) == ["b"]
        with pm.Model("old"):
            assert post.as_prior()["b"].name == "old::b"


def test_it_needs_a_model():
    with pytest.raises(TypeError, match="No model"):
        conjmc.posterior(build("beta", slice(None))[0]).as_prior()


@pytest.mark.parametrize(("shape", "axes"), [((2,), 1), ((3, 2), 1), ((2, 2), 2), ((1,), 1)])
def test_a_zero_sum_effect_with_two_levels_or_one(shape, axes):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 3, *shape))

    def original():
        return {"a": pm.Normal("a"), "z": pm.ZeroSumNormal("z", shape=shape, n_zerosum_axes=axes)}

    def observe(prior, y):
        pm.Normal("y", prior["a"] + prior["z"], observed=y)
        return conjmc.posterior()

    with pm.Model():
        early = observe(original(), first)
    with pm.Model():
        whole = observe(original(), np.concatenate([first, second]))
    with pm.Model():
        late = observe(early.as_prior(), second)
    assert early.log_evidence + late.log_evidence == pytest.approx(whole.log_evidence)
    z = late.sample(random_seed=0)["posterior"]["z"].values.reshape(-1, *shape)
    np.testing.assert_allclose(z.sum(-1), 0, atol=1e-12)
    np.testing.assert_allclose(z.mean(0), whole["z"].mean(), atol=0.04)
