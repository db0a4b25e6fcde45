"""Updating and merging give what one pass over all the data gives."""

import copy
import functools
import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

import conjmc
from conjmc import models
from conjmc.updating import reducers
from tests import streams
from tests.streams import ALL, EXACT, ROWS_KEPT, rows

COUNT = 48


@functools.cache
def prepared(name):
    build, columns = ALL[name]
    data = columns(COUNT)
    prior = conjmc.posterior(build(rows(data, slice(0))))
    return data, prior, conjmc.posterior(build(data))


def assert_same(found, expected):
    tolerance = 1e-9 if expected.route == "exact" else 1e-4
    assert found.route == expected.route
    assert_allclose(found.log_evidence, expected.log_evidence, rtol=0, atol=tolerance)
    for name, spread in expected.std().items():
        assert_allclose(found.std()[name], spread, rtol=tolerance)
        assert np.all(abs(found.mean()[name] - expected.mean()[name]) <= tolerance * spread)


def stored_numbers(post):
    statistics = post._absorbed.statistics.values()
    tables = [x for stats in statistics for table in stats.keyed for x in vars(table).values()]
    return sum(x.size for x in tables + [x for t in statistics for own in t.kept for x in own])


@pytest.mark.parametrize("name", ALL)
def test_batches_give_the_one_pass_posterior(name):
    data, prior, whole = prepared(name)
    chained = prior.update(rows(data, slice(30, None))).update(rows(data, slice(29, 30)))
    assert_same(chained.update(rows(data, slice(29))), whole)
    kept = any(stats.kept for stats in chained._absorbed.statistics.values())
    assert kept == (name in ROWS_KEPT)


@pytest.mark.parametrize("name", ALL)
def test_a_model_with_rows_of_its_own_is_updated_and_merged(name):
    data, _, whole = prepared(name)
    # Three rows and four are also the numbers of features and of groups.
    first, second = (conjmc.posterior(ALL[name][0](rows(data, x))) for x in (slice(3), slice(3, 7)))
    merged = conjmc.merge([first, second.update(rows(data, slice(7, None)))])
    assert_allclose(merged.log_evidence, whole.log_evidence, rtol=0, atol=1e-9 + 4 * whole.error)


@pytest.mark.parametrize("name", EXACT)
def test_a_model_of_one_row_takes_many(name):
    data, _, whole = prepared(name)
    post = conjmc.posterior(ALL[name][0](rows(data, slice(1))))
    assert_same(post.update(rows(data, slice(1, None))), whole)


@pytest.mark.parametrize("name", ["regression", "crossed_slopes", "poisson_exposure", "coin"])
@given(st.permutations(range(COUNT)), st.lists(st.integers(0, COUNT), max_size=12))
def test_any_split_and_order(name, order, cuts):
    data, post, whole = prepared(name)
    for batch in np.split(np.array(order), sorted(cuts)):
        post = post.update(rows(data, batch))
    assert_same(post, whole)


@pytest.mark.parametrize("name", ["normal_wishart", "lognormal_gamma_groups", "categorical_groups"])
@given(st.lists(st.integers(0, 5), min_size=COUNT, max_size=COUNT), st.randoms())
def test_any_merge_tree(name, shard_of, random):
    data, prior, whole = prepared(name)
    nodes = [prior.update(rows(data, np.array(shard_of) == shard)) for shard in range(6)]
    while len(nodes) > 1:
        random.shuffle(nodes)
        count = random.randint(2, len(nodes))
        nodes = [conjmc.merge(nodes[:count]), *nodes[count:]]
    assert_same(nodes[0], whole)


@pytest.mark.parametrize("name", ["crossed_slopes", "multinomial", "matrix_regression"])
def test_a_batch_of_many_pieces(name):
    build, columns = ALL[name]
    data = columns(70_000)
    found, whole = prepared(name)[1].update(data), conjmc.posterior(build(data))
    assert_allclose(found.log_evidence, whole.log_evidence, rtol=1e-12)
    assert stored_numbers(found) < 5000


def test_a_long_chain_stays_small_and_does_not_drift():
    build, columns = ALL["regression"]
    data, post, sizes = columns(3000), prepared("regression")[1], []
    for row in range(3000):
        post = post.update(rows(data, slice(row, row + 1)))
        sizes.append(stored_numbers(post))
    assert max(sizes[1500:]) <= max(sizes[:1500]) < 1000
    assert_same(post, conjmc.posterior(build(data)))


def test_digits_survive_a_large_offset():
    y = 1e8 + np.random.default_rng(0).normal(size=2000)
    prior = {"mu0": 1e8, "beta": 1e-3, "a": 2, "b": 2}
    post = conjmc.posterior(models.normal_gamma([], **prior))
    for batch in np.split(y, 100):
        post = post.update({"y": batch})
    shifted = y - 1e8
    scatter = shifted.var() * 2000 + 2 * shifted.mean() ** 2 / 2000.001
    assert_allclose(post.parameters["precision"]["beta"], 2 + scatter / 2, rtol=1e-8)


def test_no_rows_are_the_prior_and_an_empty_batch_changes_nothing():
    data, prior, whole = prepared("coin")
    for post in (prior, whole.prior(), prior.update({"y": []}), prior.update({})):
        assert post["p"].args == (2, 5)
        assert post.log_evidence == 0
    assert_same(whole.update({"y": []}).update({"y": [np.nan, None]}), whole)
    data, _, whole = prepared("centred_multilevel")
    assert_same(whole.update(rows(data, slice(0))), whole)


def test_a_group_with_no_data_keeps_its_prior():
    post = prepared("poisson_exposure")[1].update({"y": [3, 4], "w": [1.0, 2.0], "g": [2, 2]})
    assert_allclose(post["rate"].mean(), [2, 2, 9 / 4, 2])


def test_an_updated_posterior_predicts_and_draws():
    data, prior, whole = prepared("regression")
    post, new = prior.update(data), {"X": np.eye(3), "x": [0.0, 1.0, 2.0]}
    expected = whole.predictive("y", new).logpdf(0.5)
    assert_allclose(post.predictive("y", new).logpdf(0.5), expected)
    tree = post.sample(2500, random_seed=0)
    assert "observed_data" not in tree
    draws = tree["posterior"]["b"]
    assert list(draws["feature"]) == streams.COORDS["feature"]
    assert np.all(abs(draws.mean(["chain", "draw"]) - whole.mean()["b"]) < whole.std()["b"] / 20)
    assert_allclose(post.summary().loc["a", "sd"], whole.std()["a"])


def test_batches_may_leave_out_an_observed_variable():
    def build(first, second):
        with pm.Model() as model:
            mu = pm.Normal("mu")
            first = pm.Normal("first", mu, 1, observed=first)
            pm.Normal("second", 2 * mu + first, 1, observed=second)
            pm.Poisson("events", pm.Gamma("rate", 2, 2), observed=[1])
        return model

    post = conjmc.posterior(build([1.0], [2.0])).update({"events": [4, 0]})
    post = post.update({"first": [0.5, 0.0], "second": [1.0, 3.0]}).update({"first": [-1.0]})
    assert_allclose(post["rate"].mean(), 7 / 5)
    assert_allclose(post["mu"].mean(), (0.5 + 2 * 4.5) / (1 + 4 + 12))
    with pytest.raises(ValueError, match="no `first`"):
        post.update({"second": [1.0]})


def test_discount_weights_each_batch_by_its_age():
    post = prepared("coin")[1]
    for batch in ([1, 1, 0], [0], [], [1, 0]):
        post = post.update({"y": batch}, discount=0.5)
    assert_allclose(post["p"].args, [2 + 2 / 8 + 1, 5 + 1 / 8 + 1 / 4 + 1])
    with pytest.raises(ValueError, match="no evidence: `discount`"):
        _ = post.log_evidence


@pytest.mark.parametrize("name", [name for name in ALL if name not in ROWS_KEPT])
def test_discounting_two_copies_by_half_leaves_one(name):
    data, prior, whole = prepared(name)
    early = rows(data, slice(20))
    post = prior.update(early).update(early).update(early, discount=0.35)  # 1.7 copies
    post.mean()  # the guard passes on fractions
    post = post.update(rows(data, slice(20, None)), discount=1 / 1.7)
    for key, spread in whole.std().items():
        assert_allclose(post.std()[key], spread, rtol=1e-9 if name in EXACT else 1e-4)


def test_discount_under_quadrature_is_a_power_of_the_likelihood():
    old, new = np.array([0.3, -1.2, 2.0]), np.array([4.0])
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 2), pm.HalfNormal("sigma", 2), observed=old)
        post = conjmc.posterior().update({"y": new}, discount=0.3)
    mu, sigma = np.meshgrid(np.linspace(-12, 12, 801), np.linspace(0.01, 14, 801))
    terms = stats.norm(mu[..., None], sigma[..., None]).logpdf([*old, *new]) @ [0.3, 0.3, 0.3, 1]
    density = np.exp(terms) * stats.norm.pdf(mu, 0, 2) * stats.norm.pdf(sigma, 0, 2)
    total, *sums = (integrate.simpson(integrate.simpson(density * x)) for x in (1, mu, sigma))
    assert_allclose([post["mu"].mean(), post["sigma"].mean()], np.array(sums) / total, rtol=1e-4)


@pytest.mark.parametrize("discount", [0, -1, 1.5, np.nan])
def test_discount_is_a_share(discount):
    with pytest.raises(ValueError, match="`discount` must be"):
        prepared("coin")[2].update({"y": [1]}, discount=discount)


def test_kept_rows_cannot_be_discounted():
    with pytest.raises(ValueError, match="rows of `y` have none"):
        prepared("student_t")[2].update({"y": [1.0]}, discount=0.9)


def test_a_first_batch_that_leaves_no_closed_form_is_refused_at_once():
    with pm.Model():
        X = pm.Data("X", np.empty((0, 8)))
        pm.Bernoulli("y", logit_p=X @ pm.Normal("b", shape=8), observed=np.empty(0))
        prior = conjmc.posterior()
    with pytest.raises(conjmc.NotConjugateError, match="`b`"):
        prior.update({"X": np.eye(8), "y": np.ones(8)})


def test_data_that_bounds_a_variable():
    with pm.Model():
        pm.Uniform("y", 0, pm.Uniform("top", 1, 10), observed=[0.5])
        post = conjmc.posterior()
    with pytest.raises(ValueError, match=r"`y`.*impossible"):
        post.update({"y": [11.0]})


def test_the_guard_catches_wrong_statistics(monkeypatch):
    reduce = reducers._Probability.reduce
    monkeypatch.setattr(
        reducers._Probability, "reduce", lambda self, y, *rest: reduce(self, 1 - y, *rest)
    )
    with pytest.raises(ValueError, match="statistics of `y`"):
        prepared("coin")[2].update({"y": [1, 1, 1]}).mean()


def test_shared_descent_is_refused():
    data, prior, whole = prepared("coin")
    child = prior.update(data)
    copied = pickle.loads(cloudpickle.dumps(child))
    merged = conjmc.merge([child, whole])
    for shards in (
        [whole, whole],
        [child, copied],
        [whole.update(data), whole.update(data)],
        [child, prior, child.update(data)],
        [merged, whole],
    ):
        with pytest.raises(ValueError, match="descend from the same data"):
            conjmc.merge(shards)
    assert_same(conjmc.merge([prior, prior, child]), whole)


def shard(alpha=2.0, sigma=1.0, groups="ab", link=lambda x: x, extra=False, family=pm.Normal):
    with pm.Model(coords={"group": list(groups)}) as model:
        b = pm.Normal("b", 0, alpha, dims="group")
        if extra:
            pm.Normal("c")
        family("y", b[pm.Data("g", [0, 1])] * link(pm.Data("x", [1.0, 2])), sigma, observed=[1, 3])
    return model


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"alpha": 2.001}, "the prior of `b`"),
        ({"sigma": 2.0}, "the likelihood of `y`"),
        ({"link": pm.math.sqrt}, "the likelihood of `y`"),
        ({"groups": "ba"}, "the coords of `group`: the order"),
        ({"groups": "ac"}, "the coords of `group`: `b` against `c`"),
        ({"groups": "abc"}, "the shape of `b`"),
        ({"extra": True}, "the free variables: none against `c`"),
        ({"family": pm.LogNormal}, "the distribution of `y`: `Normal` against `LogNormal`"),
    ],
)
def test_different_models_neither_merge_nor_load(change, difference, tmp_path):
    post = conjmc.posterior(shard())
    with pytest.raises(ValueError, match=difference):
        conjmc.merge([post, conjmc.posterior(shard(**change))])
    post.save(tmp_path / "post.nc")
    with pytest.raises(ValueError, match=difference):
        conjmc.load(tmp_path / "post.nc", shard(**change))


def _observe(mean):
    pm.Normal("y", mean, 1, observed=[1.0, 2.0, 0.5])


SUBTLE = {
    "hinge": lambda a, x, g, k: _observe(a * pt.maximum(x - 30 - k, 0)),
    "threshold": lambda a, x, g, k: _observe(a * (x / 10 > 3 + k / 100)),
    "shifted log": lambda a, x, g, k: _observe(a * pt.log(x - 1 - k)),
    "table": lambda a, x, g, k: _observe(a * pt.constant([1.0, 1, 1 + k])[g]),
    "component": lambda a, x, g, k: pm.Censored(
        "y", (pm.Normal, pm.Logistic)[k].dist(a, 1), -5, 5, observed=[1.0]
    ),
    "custom": lambda a, x, g, k: pm.CustomDist(
        "y", a, logp=lambda y, a: pm.logp(pm.Normal.dist(a, 1 + k), y), observed=[1.0]
    ),
    "wall": lambda a, x, g, k: (_observe(a), pm.Potential("wall", pt.switch(a < 9 + k, 0, -50))),
}


@pytest.mark.parametrize("name", SUBTLE)
def test_subtle_differences_are_seen(name, tmp_path):
    def build(k):
        with pm.Model() as model:
            SUBTLE[name](pm.Normal("a"), pm.Data("x", [25.0, 45, 70]), pm.Data("g", [0, 1, 2]), k)
        return model

    conjmc.posterior(build(0)).save(tmp_path / "post.nc")
    conjmc.load(tmp_path / "post.nc", build(0))
    with pytest.raises(ValueError, match="differ in"):
        conjmc.load(tmp_path / "post.nc", build(1))


def test_shards_start_from_a_flat_prior():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), 2, observed=[9.0])
        prior = conjmc.posterior().prior()
    with pytest.raises(ValueError, match="improper"):
        prior.mean()
    post = conjmc.merge([prior.update({"y": [1, 2]}), copy.deepcopy(prior).update({"y": [3, 6]})])
    assert_allclose([post["mu"].mean(), post["mu"].std()], [3, 1])


def test_shards_built_on_plain_arrays_with_gaps_merge():
    def build(x, y):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("a") + pm.Normal("b") * np.array(x), 1, observed=np.array(y))
        return conjmc.posterior(model)

    with pytest.warns(pm.exceptions.ImputationWarning):
        gappy = build([0.0, 1, 2], [1, np.nan, 2])
    merged = conjmc.merge([build([3.0, 4], [5.0, 4]), gappy])
    assert_same(merged, build([0.0, 2, 3, 4], [1.0, 2, 5, 4]))


@pytest.mark.parametrize(("shards", "error"), [([], ValueError), ([shard()], TypeError)])
def test_merge_takes_posteriors(shards, error):
    with pytest.raises(error, match="Posterior"):
        conjmc.merge(shards)
