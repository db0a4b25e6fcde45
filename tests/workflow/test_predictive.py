"""Predictive draws beside PyMC's own, which run in Python here."""

import warnings
from unittest.mock import patch

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import conjmc
from conjmc import limits
from tests.graph.test_generators import DRAWN, SETTINGS
from tests.oracles import LEAST_P

FAINT = 1e-10  # noise that leaves a draw equal to its mean, so that the libraries can be compared


@pytest.fixture(autouse=True)
def _in_python():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def outcome(call, *args, **options):
    """The result or the kind of error, and the kinds of warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call(*args, **options)
        except Exception as error:
            result = type(error)
    return result, {x.category for x in caught if issubclass(x.category, UserWarning)}


def assert_same(ours, theirs):
    assert set(ours.children) == set(theirs.children)
    for name in theirs.children:
        a, b = ours[name].to_dataset(), theirs[name].to_dataset()
        xr.testing.assert_allclose(a, b, atol=1e-6)
        assert dict(a.dtypes) == dict(b.dtypes)


def compare(trace, **options):
    """Hold conjmc to PyMC, and say which of them drew, if either could."""
    (ours, said), (theirs, expected) = (
        outcome(x.sample_posterior_predictive, trace.copy(deep=True), progressbar=False, **options)
        for x in (conjmc, pm)
    )
    assert said == expected
    if isinstance(theirs, type):
        assert ours is theirs
        return None
    assert_same(ours, theirs)
    group = ours.children.get(
        "predictions" if options.get("predictions") else "posterior_predictive"
    )
    return None if group is None else group.attrs["inference_library"]


def layered():
    with pm.Model(coords={"group": ["a", "b"], "row": range(3)}) as model:
        x, index = pm.Data("x", [1.0, 2, 4], dims="row"), pm.Data("index", [0, 1, 0], dims="row")
        top = pm.Normal("top", pm.Data("centre", 1.0), FAINT)
        effect = pm.Normal("effect", top + np.arange(2), FAINT, dims="group")
        twice = pm.Deterministic("twice", 2 * effect, dims="group")
        mean = pm.Deterministic("mean", twice[index] * x, dims="row")
        y = pm.Normal(
            "y", mean, FAINT, observed=pm.Data("seen", [0.0, 1, 2], dims="row"), dims="row"
        )
        pm.Deterministic("excess", y + top, dims="row")
        pm.Normal("z", y.sum(), FAINT, observed=3.0)
    return model


def made_up(model, drop=()):
    """A trace whose values are unrelated, so that it shows which of them a result rests on."""
    rng, prior = np.random.default_rng(0), conjmc.sample_prior_predictive(3, model)
    group = xr.concat([prior["prior"].to_dataset()] * 2, "chain").drop_vars(drop)
    group = group.map(lambda x: x.copy(data=rng.normal(size=x.shape)))
    rest = {name: prior[name] for name in ("observed_data", "constant_data") if name in prior}
    return xr.DataTree.from_dict({"posterior": group.assign_coords(chain=[3, 7]), **rest})


CHANGES = {
    "nothing": lambda: None,
    "values": lambda: pm.set_data({"x": [5.0, 6, 7]}),
    "a rounding": lambda: pm.set_data({"x": [1 + 1e-15, 2, 4]}),
    "observations": lambda: pm.set_data({"seen": [9.0, 9, 9]}),
    "a prior": lambda: pm.set_data({"centre": 5.0}),
    "rows": lambda: pm.set_data({"x": [3.0], "index": [1], "seen": [0.0]}, coords={"row": [9]}),
    "groups": lambda: pm.modelcontext(None).set_dim("group", 2, ["c", "d"]),
}
STORED = ["top", "effect", "twice", "mean", "excess"]


def some(names):
    return st.none() | st.lists(st.sampled_from(names), unique=True, min_size=1, max_size=3)


@settings(max_examples=60)
@given(
    st.sampled_from(list(CHANGES)),
    some(STORED),
    st.fixed_dictionaries(
        {"var_names": some([*STORED, "y", "z", "x"])},
        optional={
            "sample_vars": some([*STORED, "y"]),
            "freeze_vars": some(STORED),
            "predictions": st.booleans(),
            "extend_inferencedata": st.booleans(),
        },
    ),
)
def test_the_same_variables_are_kept_and_resampled(change, absent, options):
    with layered() as model:
        trace = made_up(model, absent or ())
        CHANGES[change]()
        compare(trace, **options)


@pytest.mark.parametrize(
    ("change", "absent", "options", "library"),
    [
        ("nothing", [], {}, "conjmc"),
        ("nothing", ["effect", "mean"], {"var_names": "y"}, "conjmc"),
        ("nothing", [], {"sample_vars": "effect", "var_names": ["y", "top"]}, "conjmc"),
        ("nothing", [], {"sample_dims": ["draw", "chain"]}, "conjmc"),
        ("nothing", [], {"idata_kwargs": {"coords": {"row": list("uvw")}}}, "conjmc"),
        ("values", [], {"freeze_vars": ["mean"]}, "conjmc"),
        ("rows", [], {"predictions": True, "extend_inferencedata": True}, "conjmc"),
        ("groups", [], {"sample_vars": ["effect", "y"]}, "conjmc"),
        ("groups", [], {}, "pymc"),
        ("a prior", [], {}, "pymc"),
        ("nothing", ["top"], {}, "pymc"),
        ("nothing", [], {"backend": "FAST_COMPILE"}, "pymc"),
        ("nothing", [], {"var_names": ["typo"]}, None),
        ("nothing", [], {"typo": 1}, None),
    ],
)
def test_who_draws(change, absent, options, library):
    with layered() as model:
        trace = made_up(model, absent)
        CHANGES[change]()
        assert compare(trace, **options) == library


@pytest.mark.parametrize(("old", "new"), [(1.7e9, 1.7e9 + 3600), (1e-9, 5e-9)])
def test_a_change_of_data_counts_in_any_units(old, new):
    with pm.Model():
        x = pm.Data("x", [old])
        mean = pm.Deterministic("mean", pm.Normal("a") + (x - old) / (new - old))
        pm.Normal("y", mean, FAINT, observed=[0.0])
        trace = made_up(pm.modelcontext(None))
        pm.set_data({"x": [new]})
        drawn = conjmc.sample_posterior_predictive(trace, return_inferencedata=False)
    np.testing.assert_allclose(drawn["y"][..., 0], trace["posterior"]["a"] + 1, atol=1e-6)


def test_pymc_predicts_from_a_fit_in_single_precision():
    with pytensor.config.change_flags(floatX="float32"), pm.Model():
        pm.Normal("y", pm.Normal("a") * pm.Data("x", [0.1, 0.2]), FAINT, observed=[0.1, 0.2])
        assert compare(conjmc.sample(2, chains=1)) == "conjmc"


def test_other_traces():
    with layered() as model:
        trace, options = made_up(model), {"freeze_vars": ["top", "effect"]}
        group = trace["posterior"].to_dataset()
        assert compare(group) == "pymc"  # nothing shows that the data of the priors is as it was
        for other in (
            trace["posterior"],
            group.transpose("row", "draw", ...),
            group.isel(draw=[2]),
        ):
            assert compare(other, **options) == "conjmc"
        stacked = group.stack(sample=["chain", "draw"])
        assert compare(stacked, sample_dims=["sample"], **options) == "conjmc"
        assert compare(group.isel(group=[0]), **options) is None
        points = [{name: x.to_numpy()[0, 0] for name, x in group.items()}]
        ours, theirs = (
            conjmc.sample_posterior_predictive(x, return_inferencedata=False, **options)
            for x in (group, points)
        )
        np.testing.assert_allclose(ours["y"][:1, :1], theirs["y"], atol=1e-6)
        conjmc.sample_posterior_predictive(trace, extend_inferencedata=True)
        assert compare(trace, extend_inferencedata=True) == "conjmc"  # with a warning


def with_gaps():
    pm.Normal(
        "y", pm.Normal("a", 0, FAINT) + np.arange(3), FAINT, observed=np.array([1, np.nan, 2])
    )


def with_potential():
    pm.Potential("push", a := pm.Normal("a", 0, FAINT))
    pm.Normal("y", a, FAINT, observed=[[1.0, 2]])


def with_dims():
    a = pmd.Normal("a", 0, FAINT, dims=("two", "one"))
    mean = pmd.Deterministic("mean", a + pmd.Data("x", [1.0, 2], dims="two"), dims=("one", "two"))
    seen = pmd.as_xtensor(np.zeros((2, 1)), dims=("two", "one"))
    pmd.Normal("y", 2 * mean + a, FAINT, observed=seen, dims=("two", "one"))


def with_a_graph_for_a_distribution():
    def dist(mean, size):
        return pt.exp(pm.Normal.dist(mean, FAINT, size=size))

    pm.CustomDist("y", pm.Normal("a", 0, FAINT), dist=dist, observed=[1.0, 2])


def with_users_generator():
    def random(mean, rng, size):
        return np.full(size, mean)

    pm.CustomDist("y", pm.Normal("a", 0, FAINT), random=random, observed=[1.0, 2])


def with_a_loop():
    start = pm.Normal.dist(pm.Normal("a", 0, FAINT), FAINT)
    pm.AR("y", [0.5], FAINT, init_dist=start, observed=[1.0, 2, 3])


def with_shares_that_do_not_sum_to_one():
    pm.Categorical("y", pt.abs(pm.Normal("a", 1, FAINT, shape=2)) * FAINT, observed=[0, 1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "library"),
    [
        (with_gaps, "conjmc"),
        (with_potential, "conjmc"),
        (with_dims, "conjmc"),
        (with_a_graph_for_a_distribution, "conjmc"),
        (with_users_generator, "pymc"),
        (with_a_loop, "pymc"),
        (with_shares_that_do_not_sum_to_one, "pymc"),
    ],
)
def test_kinds_of_model(build, library):
    with pm.Model(coords={"one": [5], "two": ["u", "v"]}) as model:
        build()
        assert compare(made_up(model)) == library
        (ours, said), (theirs, expected) = (
            outcome(x.sample_prior_predictive, 3) for x in (conjmc, pm)
        )
    assert_same(ours, theirs)
    assert (said, ours["prior"].attrs["inference_library"]) == (expected, library)


@pytest.mark.parametrize("rows", [1, 2])
def test_new_rows_under_a_fixed_shape_are_left_to_pymc(rows):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pm.Data("x", np.ones(3)), FAINT, observed=np.ones(3))
        trace = made_up(model)
        pm.set_data({"x": np.ones(rows)})
        assert compare(trace) != "conjmc"


LIKELIHOODS = {
    "Normal": lambda m: pm.Normal.dist(m, 0.5),
    "StudentT": lambda m: pm.StudentT.dist(3, mu=m, sigma=2),
    "Bernoulli": lambda m: pm.Bernoulli.dist(logit_p=m),
    "NegativeBinomial": lambda m: pm.NegativeBinomial.dist(mu=pt.exp(m), alpha=2),
    "OrderedLogistic": lambda m: pm.OrderedLogistic.dist(m, pt.constant([-1.0, 1.0])),
    "ZeroInflatedPoisson": lambda m: pm.ZeroInflatedPoisson.dist(0.7, pt.exp(m)),
    "HurdleLogNormal": lambda m: pm.HurdleLogNormal.dist(0.7, m, 1),
    "Truncated": lambda m: pm.Truncated.dist(pm.Exponential.dist(pt.exp(m)), upper=2),
    "Censored": lambda m: pm.Censored.dist(pm.Normal.dist(m), lower=0, upper=None),
    "NormalMixture": lambda m: pm.NormalMixture.dist([0.3, 0.7], pt.stack([m, -m], -1), 0.3),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_draws_follow_pymcs(name, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_ROWS", 1000)
    offsets, count = np.array([0.0, 1.0]), 2000
    with pm.Model() as model:
        mean = pm.Flat("a") + offsets
        model.register_rv(LIKELIHOODS[name](mean), "y", observed=np.ones(2))
        trace = xr.Dataset({"a": (("chain", "draw"), np.outer([-1, 1], np.ones(count)))})
        group = conjmc.sample_posterior_predictive(trace, random_seed=0)["posterior_predictive"]
    assert group.attrs["inference_library"] == "conjmc"
    ours = group["y"].to_numpy()
    means = pt.constant(trace["a"].to_numpy()[..., None] + offsets)
    theirs = pm.draw(LIKELIHOODS[name](means), random_seed=0)
    assert ours.dtype == theirs.dtype
    assert stats.ks_2samp(ours, theirs, axis=1).pvalue.min() > LEAST_P
    assert stats.spearmanr(*ours[0].T).pvalue > LEAST_P
    assert stats.spearmanr(ours[0, :500, 0], ours[0, 500:1000, 0]).pvalue > LEAST_P  # two chunks


def test_every_known_generator_is_used():
    left = set()
    trace = xr.Dataset({"a": (("chain", "draw", "a_dim_0"), SETTINGS[None])})
    for name in DRAWN.keys() - {"PolyaGamma"}:  # which needs a further package
        with pm.Model() as model:
            model.register_rv(DRAWN[name](pm.Flat("a", shape=2)), "x", default_transform=None)
        with patch("pymc.sample_posterior_predictive") as theirs:
            conjmc.sample_posterior_predictive(trace, model, var_names="x")
        left |= {name} if theirs.called else set()
    assert not left


def test_a_car_is_drawn_from_its_density():
    line = np.eye(3, k=1) + np.eye(3, k=-1)
    with pm.Model():
        pm.CAR("y", np.ones(3), line, 0.8, 4.0)
        drawn = conjmc.sample_prior_predictive(2000, random_seed=0, return_inferencedata=False)
    white = (drawn["y"] - 1) @ np.linalg.cholesky(4 * (np.diag(line.sum(0)) - 0.8 * line))
    assert stats.kstest((white**2).sum(1), stats.chi2(3).cdf).pvalue > LEAST_P
    with pm.Model() as lopsided:
        pm.CAR("y", np.ones(3), line + np.eye(3, k=2), 0.8, 4.0)
    with pytest.raises(ValueError, match="adjacency"):
        conjmc.sample_prior_predictive(2, lopsided)


def test_the_prior_predictive_is_joint():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 1, 2), 1, observed=[0.0, 0.0])
        drawn = conjmc.sample_prior_predictive(4000, random_seed=0, return_inferencedata=False)
        assert list(conjmc.sample_prior_predictive(2, var_names=iter("a"))["prior"]) == ["a"]
    assert stats.kstest(drawn["a"], stats.norm(1, 2).cdf).pvalue > LEAST_P
    assert stats.kstest((drawn["y"].T - drawn["a"]).ravel(), stats.norm.cdf).pvalue > LEAST_P


def test_labels_that_are_tuples():
    with pm.Model(coords={"cell": [("a", 1), ("b", 2)]}):
        pm.Normal("y", pm.Normal("a", dims="cell"), FAINT, observed=[1.0, 2], dims="cell")
        trace = conjmc.sample(3)
        drawn = conjmc.sample_posterior_predictive(trace)["posterior_predictive"]["y"]
    xr.testing.assert_allclose(drawn, trace["posterior"]["a"])


def test_seeds():
    with pm.Model():
        pm.Normal("y", pm.Normal("a"), observed=0.0)
        trace, rng = conjmc.sample(random_seed=0), np.random.default_rng(0)
        first, again, *advanced = (
            conjmc.sample_posterior_predictive(trace, random_seed=x, return_inferencedata=False)[
                "y"
            ]
            for x in (0, 0, rng, rng, np.random.RandomState(0))
        )
    np.testing.assert_array_equal(first, again)
    assert len({x[0, 0] for x in advanced}) == 3
    # The same seed for the fit and the predictive must not tie the noise to the parameter.
    a = trace["posterior"]["a"].to_numpy()
    assert stats.pearsonr(a.ravel(), (first - a).ravel()).pvalue > LEAST_P


def test_a_result_that_cannot_fit_is_refused():
    with pm.Model() as model:
        pm.Normal("wide", shape=10**5)
    with pytest.raises(ValueError, match="draws of `wide`"):
        conjmc.sample_prior_predictive(10**9, model)
