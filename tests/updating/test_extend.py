"""`extend` gives what the new model gives on all the old rows, or names what stops it."""

import dataclasses
import pickle

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc.updating import reducers

pytestmark = pytest.mark.filterwarnings("error:the new model's own rows")

OLD = {"arm": [*"abc"], "segment": [*"uv"]}
GROWN = {"arm": [*"cdab"], "segment": [*"wvxu"]}
TURNED = {"arm": [*"cab"], "segment": [*"vu"]}
BY_LABEL = dict(zip("abcduvwx", [1.0, 2.5, 0.7, 4.0, 1.5, 0.6, 3.0, 2.0], strict=True))
SEGMENT_OF = {"a": "u", "b": "v", "c": "v", "d": "x"}
CASES = {}


class Columns:
    """The same rows for any coords: made by label, and read by position."""

    def __init__(self, coords, count, seed):
        rng, self.coords = np.random.default_rng(seed), coords
        self.labels = {dim: rng.choice(labels, count) for dim, labels in OLD.items()}
        self.x, self.real = rng.normal(size=(2, count))
        self.counts, self.binary = rng.poisson(3, count), rng.integers(2, size=count)
        self._wide = dict(zip("abc", rng.normal(size=(3, count)), strict=True))

    def codes(self, dim):
        return np.array([self.coords[dim].index(x) for x in self.labels[dim]], dtype=int)

    def index(self, dim):
        return pm.Data(f"{dim}_of_row", self.codes(dim))

    def table(self, dim):
        return np.array([BY_LABEL[label] for label in self.coords[dim]])

    def wide(self, absent):
        blank = np.full(len(self.x), absent)
        return np.column_stack([self._wide.get(arm, blank) for arm in self.coords["arm"]])


def case(define):
    CASES[define.__name__] = define
    return define


def build(define, coords, count=0, seed=0):
    with pm.Model(coords=coords) as model:
        define(Columns(coords, count, seed))
    return model


@case
def arms(d):
    p = pm.Beta("p", d.table("arm"), 2, dims="arm")
    pm.Bernoulli("y", p[d.index("arm")], observed=d.binary)


@case
def arms_by_segment(d):
    p = pm.Beta("p", 1, d.table("segment"), dims=("arm", "segment"))
    pm.Bernoulli("y", p[d.index("arm"), d.index("segment")], observed=d.binary)


@case
def rates_with_a_lookup(d):
    rate, arm = pm.Gamma("rate", 2, 1, dims="arm"), d.index("arm")
    pm.Poisson("y", rate[arm] * pm.Data("size", d.table("arm"))[arm], observed=d.counts)


@case
def switched(d):
    p, q = pm.Beta("p", 1, 1, dims="arm"), pm.Beta("q", 1, 1, dims="segment")
    chosen = pt.switch(pm.Data("x", d.x) > 0, p[d.index("arm")], q[d.index("segment")])
    pm.Bernoulli("y", chosen, observed=d.binary)


@case
def normal_gamma(d):
    tau, arm = pm.Gamma("tau", 3, 2, dims="arm"), d.index("arm")
    mu = pm.Normal("mu", d.table("arm"), tau=tau, dims="arm")
    pm.Normal("y", mu[arm], tau=tau[arm], observed=d.real)


@case
def group_effects(d):
    a, b = pm.ZeroSumNormal("a", dims="arm"), pm.Normal("b", dims="segment")
    pm.Normal("y", a[d.index("arm")] + b[d.index("segment")] * pm.Data("x", d.x), observed=d.real)


@case
def one_hot(d):
    design = pt.eye(len(d.coords["arm"]))[d.index("arm")]
    pm.Normal("y", design @ pm.Normal("b", dims="arm"), observed=d.real)


@case
def nested(d):
    parent = pm.Data("parent", [d.coords["segment"].index(SEGMENT_OF[x]) for x in d.coords["arm"]])
    a, b, arm = pm.Normal("a", dims="arm"), pm.Normal("b", dims="segment"), d.index("arm")
    pm.Normal("y", a[arm] + b[parent[arm]], observed=d.real)


@case
def centred(d):
    a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("tau"), dims="arm")
    pm.Normal("y", a[d.index("arm")], observed=d.real)


@case
def non_centred(d):
    a = pm.Normal("mu") + pm.HalfNormal("tau") * pm.Normal("z", dims="arm")[d.index("arm")]
    pm.Normal("y", a * pm.Data("x", d.x), observed=d.real)


@case
def categories(d):
    p = pm.Dirichlet("p", d.table("segment"), dims=("arm", "segment"))
    pm.Categorical("y", p[d.index("arm")], observed=d.codes("segment"))


@case
def counts_of_categories(d):
    counts = np.ceil(np.abs(3 * d.wide(0.0))).astype(int)
    p = pm.Dirichlet("p", d.table("arm"), dims="arm")
    pm.Multinomial("y", pm.Data("n", counts.sum(1)), p, observed=counts)


@case
def counts_in_a_matrix(d):
    n, y = np.zeros((2, len(d.coords["arm"]), len(d.coords["segment"])), dtype=int)
    np.add.at(n, (d.codes("arm"), d.codes("segment")), 1)
    np.add.at(y, (d.codes("arm"), d.codes("segment")), d.binary)
    pm.Binomial("y", pm.Data("n", n), pm.Beta("p", 1, 2, dims=("arm", "segment")), observed=y)


@case
def with_dims(d):
    pm.modelcontext(None).add_coord("row", range(len(d.x)))
    arm, segment = (pmd.Data(f"{x}_of_row", d.codes(x), dims="row") for x in OLD)
    mu = pmd.Normal("mu", dims=("segment", "arm")).isel(arm=arm, segment=segment)
    pmd.Normal("y", mu, 1.5, observed=pmd.Data("y_data", d.real, dims="row"))


@case
def revenue(d):
    arm, tau = d.index("arm"), pm.Gamma("tau", 3, 1, dims="arm")
    p, mu = pm.Beta("p", 1, 1, dims="arm"), pm.Normal("mu", 0, tau=tau, dims="arm")
    pm.HurdleLogNormal("y", p[arm], mu[arm], tau[arm] ** -0.5, observed=d.binary * np.exp(d.real))


@case
def revenue_with_no_sale_yet(d):
    p, rate = pm.Beta("p", 1, 1, dims="segment"), pm.Gamma("rate", 3, 1, dims="arm")
    pm.HurdleGamma("y", p[d.index("segment")], 2, rate[d.index("arm")], observed=0 * d.real)


@case
def kept_rows(d):
    scale = pm.Data("scale", d.table("arm"), dims="arm")[d.index("arm")]
    pm.StudentT("y", nu=4, mu=pm.Normal("mu"), sigma=scale, observed=d.real)


@case
def unread_likelihood(d):
    scale = pt.as_tensor(d.table("arm"))[d.index("arm")]
    pm.Truncated("y", pm.Normal.dist(pm.Normal("mu"), scale), lower=-5, observed=d.real)


def reordered_columns(d):
    X = pm.Data("X", d.wide(0.0))
    pm.Normal("y", X @ pm.Normal("b", 0, d.table("arm"), dims="arm"), observed=d.real)


def vectors(d):
    tau = pm.Wishart("tau", nu=6, V=np.diag(d.table("arm")) + 0.2, dims=("arm", "arm_too"))
    pm.MvNormal("y", pm.MvNormal("mu", 0, tau=tau, dims="arm"), tau=tau, observed=d.wide(0.0))


def assert_same(found, expected):
    tolerance = 1e-9 if expected.route == "exact" else 1e-4
    assert_allclose(found.log_evidence, expected.log_evidence, atol=tolerance)
    for name, mean in expected.mean().items():
        assert_allclose(found[name].mean(), mean, atol=tolerance)
        assert_allclose(found[name].std(), expected[name].std(), atol=tolerance)
        assert found.mean()[name].coords.equals(mean.coords)


@pytest.mark.parametrize("name", CASES)
def test_it_is_the_new_model_on_the_old_rows(name):
    post = conjmc.posterior(build(CASES[name], OLD, 30))
    expected = conjmc.posterior(build(CASES[name], GROWN, 30))
    assert_same(post.extend(build(CASES[name], GROWN)), expected)


@pytest.mark.parametrize("define", [reordered_columns, vectors, counts_in_a_matrix])
def test_labels_may_only_change_their_order(define):
    old, new = (coords | {"arm_too": coords["arm"]} for coords in (OLD, TURNED))
    post = conjmc.posterior(build(define, old, 30))
    assert_same(post.extend(build(define, new)), conjmc.posterior(build(define, new, 30)))


@settings(max_examples=8)
@given(st.permutations("abcd"), st.permutations("uvwx"), st.integers(1, 3), st.integers(1, 4))
def test_counts_follow_their_labels(arm, segment, arms_before, segments_before):
    def model(coords, n, y):
        with pm.Model(coords=coords) as made:
            p = pm.Beta("p", 1, 1, dims=("arm", "segment"))
            pm.Binomial("y", pm.Data("n", n), p, observed=y)
        return made

    old = {"arm": [*"abcd"][:arms_before], "segment": [*"uvwx"][:segments_before]}
    y = np.arange(arms_before * segments_before).reshape(arms_before, -1)
    none = np.zeros((4, 4), dtype=int)
    post = conjmc.posterior(model(old, 2 * y + 1, y))
    mean = post.extend(model({"arm": arm, "segment": segment}, none, none)).mean()["p"]
    expected = np.full((4, 4), 0.5)
    expected[:arms_before, :segments_before] = (y + 1) / (2 * y + 3)
    assert_allclose(mean.sortby(["arm", "segment"]), expected)


def test_new_outcomes_were_missing_in_the_old_rows():
    def outcomes(d):
        pm.Normal("y", pm.Normal("mu", dims="arm"), 2, observed=d.wide(0.0))

    post = conjmc.posterior(build(outcomes, OLD, 5)).extend(build(outcomes, GROWN))
    assert_allclose(post["mu"].mean(), Columns(GROWN, 5, 0).wide(0.0).sum(0) / (4 + 5))
    assert_allclose(post["mu"].var(), [4 / 9, 1, 4 / 9, 4 / 9])


def test_kept_rows_in_a_fixed_layout_skip_the_new_cells():
    def model(labels, y, likelihood):
        with pm.Model(coords={"arm": labels}) as made:
            likelihood(pm.Normal("mu", dims="arm"), y)
        return made

    def logistic(mu, y):
        pm.Logistic("y", mu, 1, observed=y)

    def truncated(mu, y):
        pm.Truncated("y", pm.Normal.dist(mu), lower=0, observed=y)

    post = conjmc.posterior(model(["a"], [2.0], logistic))
    with pytest.warns(UserWarning, match="not absorbed"):
        later = post.extend(model(["b", "a"], [0.0, 0.0], logistic))
    assert_allclose(later["mu"].mean(), [0, post["mu"].mean()[0]], atol=1e-4)
    assert_allclose(later.log_evidence, post.log_evidence, atol=1e-4)
    with pytest.raises(ValueError, match="cannot skip"):
        conjmc.posterior(model(["a"], [2.0], truncated)).extend(model([*"ba"], [1.0, 1], truncated))


def test_elements_that_are_alike_at_the_check_point_keep_their_labels():
    def either(d):
        rate = pt.switch(pm.Bernoulli("high", 0.5, dims="arm"), 4.0, 2.0)
        pm.Poisson("y", rate[d.index("arm")], observed=d.counts)

    post, longer = conjmc.posterior(build(either, OLD, 9)), OLD | {"arm": [*"abcd"]}
    assert_same(post.extend(build(either, longer)), conjmc.posterior(build(either, longer, 9)))
    with pytest.raises(ValueError, match="`high` is discrete"):
        post.extend(build(either, GROWN))

    sure = conjmc.posterior(build(categories, {"arm": [*"ab"], "segment": ["u"]}))
    post = sure.update({"arm_of_row": ["a"], "y": ["u"]})
    post = post.extend(build(categories, {"arm": [*"ba"], "segment": [*"uv"]}))
    assert_allclose(post["p"].mean()[:, 0], [1.5 / 2.1, 2.5 / 3.1])

    def clipped(labels):
        with pm.Model(coords={"arm": labels}) as model:
            mu = pt.maximum(pm.Normal("mu", dims="arm"), 9)
            pm.Logistic("y", mu, observed=np.ones(len(labels)))
        return model

    with pytest.raises(ValueError, match="unclear which labels"):
        conjmc.posterior(clipped(["a"])).extend(clipped([*"ba"]))


def unlabelled(count, coords=None):
    with pm.Model(coords=coords) as model:
        p = pm.Beta("p", 1, 1, shape=count)
        pm.Bernoulli("y", p[pm.Data("arm_of_row", np.empty(0, int))], observed=np.empty(0))
    return model


def test_a_dim_without_labels_grows_at_its_end():
    batch = {"arm_of_row": [0, 1], "y": [1, 0]}
    post = conjmc.posterior(unlabelled(2)).update(batch)
    assert_allclose(post.extend(unlabelled(3))["p"].mean(), [2 / 3, 1 / 3, 1 / 2])
    with pytest.raises(ValueError, match="`p` shrinks"):
        post.extend(unlabelled(1))
    post = conjmc.posterior(unlabelled(2, {"arm": [*"ab"]})).update(batch)
    with pytest.raises(ValueError, match=r"`p` has no labels.*`arm`"):
        post.extend(unlabelled(3, {"arm": [*"cab"]}))


def test_the_experiment_goes_on(tmp_path):
    old, new = build(arms, OLD), build(arms, GROWN)
    prior = conjmc.posterior(old)
    first = prior.update({"arm_of_row": [*"aab"], "y": [1, 1, 0]})
    first.save(tmp_path / "old.nc")
    with pytest.raises(ValueError, match=r"old model.*`extend`"):
        conjmc.load(tmp_path / "old.nc", new)
    post = conjmc.load(tmp_path / "old.nc", old).extend(new)
    post = pickle.loads(pickle.dumps(post)).update({"arm_of_row": [*"dd"], "y": [1, 1]})
    shard = prior.update({"arm_of_row": ["c"], "y": [0]}).extend(new)
    conjmc.merge([post, shard]).save(tmp_path / "new.nc")
    post = conjmc.load(tmp_path / "new.nc", new)
    assert_allclose(post["p"].mean(), stats.beta([0.7, 6, 3, 2.5], [3, 2, 2, 3]).mean())
    assert post.best("p")["probability_best"].argmax() == 1
    with pytest.raises(ValueError, match="descend from the same data"):
        conjmc.merge([post, first.extend(new)])
    with pytest.raises(ValueError, match="`extend`"):
        conjmc.merge([post, prior])


def test_a_prior_from_earlier_data_must_be_the_same():
    def model(labels, y):
        with pm.Model():
            pm.Normal("noise", 0, pm.HalfNormal("sigma"), observed=y)
            earlier = conjmc.posterior()
        with pm.Model(coords={"arm": labels}) as made:
            mu = pm.Normal("mu", dims="arm")[pm.Data("arm_of_row", np.empty(0, int))]
            pm.Normal("y", mu, earlier.as_prior()["sigma"], observed=np.empty(0))
        return made

    batch, new = {"arm_of_row": [*"ab"], "y": [1.0, 2.0]}, model([*"cba"], [0.5, -1.0])
    post = conjmc.posterior(model([*"ab"], [0.5, -1.0])).update(batch)
    assert_same(post.extend(new), conjmc.posterior(new).update(batch))
    with pytest.raises(ValueError, match="other data"):
        post.extend(model([*"cba"], [0.5, -2.0]))


def test_labels_that_only_batches_gave_keep_their_places():
    post = conjmc.posterior(build(reordered_columns, OLD, 5))
    seen = dataclasses.replace(post._absorbed, columns={("X", 1): ("x1", "x2", "x3")})
    post = conjmc.Posterior(post._model, seen)
    assert post.extend(build(reordered_columns, OLD))._absorbed.columns == seen.columns
    with pytest.raises(ValueError, match="batches gave `X` labels"):
        post.extend(build(reordered_columns, TURNED))


def test_a_discount_stays():
    post = conjmc.posterior(build(arms, OLD)).update({"arm_of_row": ["a"], "y": [1]})
    post = post.update({"arm_of_row": ["b"], "y": [0]}, discount=0.5).extend(build(arms, GROWN))
    assert_allclose(post["p"].mean(), stats.beta([0.7, 4, 1.5, 2.5], [2, 2, 2, 3]).mean())
    with pytest.raises(ValueError, match="discount"):
        _ = post.log_evidence


@pytest.mark.parametrize("define", [arms, kept_rows])
def test_the_new_models_own_rows_are_never_absorbed_nor_lost_in_silence(define):
    post = conjmc.posterior(build(define, OLD, 10))
    expected = conjmc.posterior(build(define, GROWN, 10))
    assert_same(post.extend(build(define, GROWN, 10)), expected)
    with pytest.warns(UserWarning, match="own rows of `y` are not absorbed"):
        assert_same(post.extend(build(define, GROWN, 12, seed=1)), expected)


def by_position(d):
    p = pm.Beta("p", np.arange(len(d.coords["arm"])) + 1, 1, dims="arm")
    pm.Bernoulli("y", p[d.index("arm")], observed=d.binary)


def table_by_position(d):
    size = pm.Data("size", np.arange(len(d.coords["arm"])) + 1.0, dims="arm")
    pm.Poisson("y", pm.Gamma("rate", 1, 1) * size[d.index("arm")], observed=d.counts)


def noise_by_count(d):
    mu = pm.Normal("mu", dims="arm")
    pm.Normal("y", mu[d.index("arm")], len(d.coords["arm"]), observed=d.real)


def centred_by_hand(d):
    mu = pm.Normal("mu", dims="arm")
    pm.Normal("y", (mu - mu.mean())[d.index("arm")], observed=d.real)


def softmax(d):
    pm.Categorical("y", logit_p=pm.Normal("z", dims="segment"), observed=d.codes("segment"))


def computed_index(d):
    scale = pt.as_tensor(d.table("arm"))[pm.Data("number", d.codes("arm") + 1) - 1]
    pm.StudentT("y", nu=4, mu=pm.Normal("mu"), sigma=scale, observed=d.real)


def mixed_rows(d):
    x = pm.Data("x", np.append(d.x, [1.0, 2.0]))
    mu = pm.Normal("mu", dims="arm")[0] * (x - x.mean())
    pm.Normal("y", mu, observed=np.append(d.real, [1.0, 2.0]))


def more_variables(d):
    arms(d)
    if "d" in d.coords["arm"]:
        pm.Normal("extra")


@pytest.mark.parametrize(
    ("define", "coords", "cause"),
    [
        (arms, {"arm": [*"adc"]}, "`arm` has lost `b`"),
        (arms, {"arm": [*"abca"]}, "`arm` has a label twice"),
        (reordered_columns, GROWN, "`X` goes from 3 to 4 columns"),
        (vectors, GROWN, "the prior of `mu`"),
        (by_position, GROWN, "the prior of `p`"),
        (table_by_position, GROWN, "the likelihood of `y`"),
        (noise_by_count, GROWN, "the likelihood of `y`"),
        (centred_by_hand, GROWN, "the likelihood of `y`"),
        (softmax, {"segment": [*"uvw"]}, "softmax"),
        (computed_index, GROWN, "index is computed"),
        (mixed_rows, GROWN, "rows"),
        (more_variables, GROWN, "the free variables: none against `extra`"),
    ],
)
def test_what_would_change_the_old_data_is_refused(define, coords, cause):
    old, new = (x | {"arm_too": x["arm"]} for x in (OLD, OLD | coords))
    post = conjmc.posterior(build(define, old, 20))
    with pytest.raises(ValueError, match=cause):
        post.extend(build(define, new))


def test_the_guard_catches_statistics_that_are_numbered_wrongly(monkeypatch):
    monkeypatch.setattr(reducers._Conjugate, "renumbered", lambda self, table, *_: table)
    with pytest.raises(ValueError, match="statistics of `y`"):
        conjmc.posterior(build(arms, OLD, 30)).extend(build(arms, GROWN))
