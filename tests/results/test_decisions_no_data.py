"""Which elements `best` and `uplift` mark as having no data."""

import numpy as np
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st

import conjmc
from conjmc.results.decisions import elements
from conjmc.results.decisions.element_sources import Dependence
from tests.results.test_decisions import ARMS, model_of, solved

ARM = np.array([0, 2, 2, 0])  # the middle one has no rows
Y = np.array([1.0, 2.0, 3.0, 1.5])
COUNTS = np.array([4, 0, 2])


@pytest.fixture(autouse=True, scope="module")
def _few_draws():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elements, "_MOST_DRAWS", 200)
        yield


def normal(x):
    pm.Normal("y", x[ARM], observed=Y)


def rates(name="x"):
    return pm.Gamma(name, 2, 1, shape=3)


def non_centred():
    normal(pm.Deterministic("x", pm.Normal("m") + pm.HalfNormal("s") * pm.Normal("z", shape=3)))


def contrasts():
    base = pm.Normal("base")
    normal(pm.Deterministic("x", pt.stack([base, base + pm.Normal("b"), base + pm.Normal("c")])))


def lift():
    pm.Poisson("y", (g := rates("g"))[ARM], observed=[1, 0, 0, 3])
    pm.Deterministic("x", g / g[0] * pm.LogNormal("price"))


def visitors_but_no_buyers():
    pm.Binomial("y", COUNTS, p := pm.Beta("p", 1, 1, shape=3), observed=[1, 0, 0])
    pm.Normal("spent", (m := pm.Normal("m", shape=3))[0], observed=[2.0])
    pm.Deterministic("x", p * pt.exp(m))


def prediction():
    m = pm.Normal("m")
    pm.Normal("y", seen := pm.Normal("seen", m, shape=2), observed=Y[:2])
    pm.Deterministic("x", pt.stack([seen[0], pm.Normal("new", m), seen[1]]))


MODELS = {
    "index": lambda: normal(pm.Normal("x", shape=3)),
    "no trials": lambda: pm.Binomial("y", COUNTS, pm.Beta("x", 1, 1, shape=3), observed=0 * COUNTS),
    "no exposure": lambda: pm.Poisson("y", COUNTS * rates(), observed=COUNTS),
    "design": lambda: pm.Normal("y", np.eye(3)[ARM] @ pm.Normal("x", shape=3), observed=Y),
    "gaps": lambda: pm.Normal("y", pm.Normal("x", shape=3), observed=np.array([[1, np.nan, 2]])),
    "censored": lambda: pm.Censored("y", pm.Exponential.dist(rates()[ARM]), None, 3, observed=Y),
    "zero sum": lambda: normal(pm.ZeroSumNormal("x", shape=3)),
    "centred": lambda: normal(pm.Normal("x", pm.Normal("m"), pm.HalfNormal("s"), shape=3)),
    "above the cells": lambda: normal(pm.Normal("cell", pm.Normal("x", shape=3))),
    "non-centred": non_centred,
    "contrasts": contrasts,
    "lift": lift,
    "visitors but no buyers": visitors_but_no_buyers,
    "prediction": prediction,
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("case", MODELS)
def test_an_arm_without_rows(case):
    post = solved(MODELS[case])
    assert post.best("x").has_data.tolist() == [True, False, True]
    if case in ("index", "no trials", "no exposure", "design", "non-centred", "contrasts", "lift"):
        with_statistics = conjmc.merge([post, post.prior()])
        assert with_statistics.best("x").has_data.tolist() == [True, False, True]
        assert not post.prior().best("x").has_data.any()


def test_the_zeros_of_a_hurdle_say_nothing_of_the_amounts():
    def build():
        p, x = pm.Beta("p", 1, 1, shape=3), pm.Normal("x", shape=3)
        pm.HurdleLogNormal("y", p[ARM], x[ARM], 1, observed=Y * (ARM == 0))

    post = solved(build)
    for found in (post, conjmc.merge([post, post.prior()])):
        assert found.best("p").has_data.tolist() == [True, False, True]
        assert found.best("x").has_data.tolist() == [True, False, False]


def test_a_category_that_nobody_chose_has_data():
    counts = np.array([[3, 0, 1], [0, 0, 0]])

    def build():
        pm.Multinomial("y", counts.sum(1), pm.Dirichlet("x", np.ones((2, 3))), observed=counts)

    assert solved(build).best("x", dim="x_dim_1").has_data.tolist() == [True] * 3 + [False] * 3


def test_an_empty_segment_and_a_new_arm_under_additive_effects():
    def build():
        x = pm.Deterministic("x", pm.Normal("a", shape=(3, 1)) + pm.Normal("b", shape=3))
        pm.Normal("y", x[ARM, [0, 0, 1, 1]], observed=Y)

    found = solved(build).best("x", dim="x_dim_0").has_data.unstack()
    assert found.values.tolist() == [[True, False, True]] * 2 + [[False] * 3]


@settings(max_examples=8)
@given(st.lists(st.lists(st.sampled_from(ARMS), min_size=1, max_size=2), min_size=2, max_size=2))
def test_marks_follow_the_batches(tmp_path_factory, batches):
    def build():
        tau = pm.Gamma("tau", 2, 2, dims="arm")
        arm, x = pm.Data("i", np.zeros(0, int)), pm.Normal("x", tau=tau, dims="arm")
        pm.Normal("y", x[arm], tau=tau[arm], observed=pm.Data("seen", np.zeros(0)))

    model, path = model_of(build, arm=ARMS), tmp_path_factory.mktemp("marks") / "post.nc"
    first, second = ({"i": list(map(ARMS.index, x)), "seen": [0.0] * len(x)} for x in batches)
    prior = conjmc.posterior(model)
    discounted = prior.update(first).update(second, discount=0.1)
    discounted.save(path)
    merged = conjmc.merge([prior.update(first), prior.update(second)])
    for post in (discounted, merged, conjmc.load(path, model)):
        assert post.best("x").has_data.tolist() == [x in batches[0] + batches[1] for x in ARMS]


@pytest.mark.parametrize("hurdle", [False, True])
def test_the_marks_follow_their_labels_through_extend(hurdle):
    def model(arms):
        with pm.Model(coords={"arm": arms}) as model:
            x = pm.Gamma("x", 2, 1, dims="arm")[pm.Data("i", np.full(2, arms.index("a")))]
            if hurdle:
                pm.HurdleGamma("y", pm.Beta("p", 1, 1), 2, x, observed=[0, 1.0])
            else:
                pm.Poisson("y", x, observed=[0, 1])
        return model

    post = conjmc.posterior(model(["a", "b"])).extend(model(["c", "b", "a"]))
    assert post.best("x").has_data.to_dict() == {"c": False, "b": False, "a": True}
    post = post.update({"i": ["c"], "y": [2]})
    assert post.best("x").has_data.to_dict() == {"c": True, "b": False, "a": True}


def test_uplift_stays_a_series_of_floats():
    post = solved(MODELS["index"])
    uplift = post.uplift("x", 1, 0)
    assert (uplift.dtype, len(uplift), uplift.name) == (float, 5, "x[1] (no data) - x[0]")
    assert (uplift.attrs["of_has_data"], uplift.attrs["over_has_data"]) == (False, True)


WEIGHTS = np.array([[1.0, 0, 2], [0, 0, 1]])
EXPRESSIONS = {
    "sum": lambda x: x.sum(0),
    "cumsum": lambda x: x.cumsum(0),
    "left": lambda x: x @ WEIGHTS,
    "right": lambda x: WEIGHTS @ x,
    "sparse": lambda x: pytensor.sparse.structured_dot(scipy.sparse.csr_matrix(WEIGHTS), x),
    "both": lambda x: x @ x.T,
    "softmax": lambda x: pt.special.softmax(x, axis=1),
    "switch": lambda x: pt.switch(WEIGHTS.T > 0, x, x[::-1]),
    "increment": lambda x: x[0][[1, 1]].inc(x[2]),
    "set": lambda x: x[0].set(x[1] ** [0, 2]),
    "join": lambda x: pt.concatenate([x[1], pt.ones(2), x[:, 0]]),
    "shape": lambda x: pt.ones_like(x) * x[0] / x.shape[0],
}


@pytest.mark.parametrize("case", EXPRESSIONS)
def test_dependence_against_changing_each_element(case):
    post = solved(lambda: pm.Deterministic("z", EXPRESSIONS[case](pm.Normal("x", shape=(3, 2)))))
    graph, point = post._plan.graph, np.random.default_rng(0).uniform(1, 2, (3, 2))
    symbol = graph.deterministics["z"]
    still, *moved = (
        graph.evaluator({"x": point + step.reshape(3, 2)})([symbol])[0].ravel()
        for step in np.eye(7, 6, -1)
    )
    rows = scipy.sparse.eye_array(len(still), format="csr")
    found = Dependence(graph, {"x": point}).sources([(symbol, rows)])["x"].toarray()
    assert np.array_equal(found > 0, np.transpose(abs(moved - still) > 1e-9))
