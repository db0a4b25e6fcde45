"""`best`, `uplift` and `compare`, against SciPy, closed forms and independent draws."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import conjmc
from conjmc import compare

RNG = np.random.default_rng(0)
ARMS = ["a", "b", "c"]
COV = np.array([[1, 0.95, -0.3], [0.95, 1, -0.2], [-0.3, -0.2, 2]])
MEAN = np.array([0.2, 0.0, -0.3])


def model_of(build, **coords):
    with pm.Model(coords=coords) as model:
        build()
    return model


def solved(build, **coords):
    return conjmc.posterior(model_of(build, **coords))


def vector(kind, *parameters, **options):
    arrays = (np.array(x, dtype=float) for x in parameters)
    return solved(lambda: kind("x", *arrays, **options))


def student(alpha, mean=MEAN, shape=()):
    """Normals that share a precision, or with `shape` have one each."""
    return solved(lambda: pm.Normal("x", mean, tau=pm.Gamma("t", alpha, alpha, shape=shape)))


def hierarchy():
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 0.5)
    pm.Normal("y", pm.Normal("x", mu, tau, shape=3), 1, observed=[1.0, 0.0, -2.0])


def hierarchy_draws(count):
    """By importance sampling of tau, and dense conditioning given it."""
    y, tau = np.array([1.0, 0.0, -2.0]), np.abs(RNG.normal(0, 0.5, (count, 1, 1)))
    prior = 25 + tau**2 * np.eye(3)
    inverse = np.linalg.inv(prior + np.eye(3))
    weights = np.sqrt(np.linalg.det(inverse)) * np.exp(-inverse @ y @ y / 2)
    x = RNG.normal(0, 5, (count, 1)) + tau[:, 0] * RNG.normal(size=(count, 3))
    x += np.matvec(prior @ inverse, y - x - RNG.normal(size=(count, 3)))
    return x[RNG.choice(count, count, p=weights / weights.sum())]


def assert_ranks_like(table, draws):
    losses = draws.max(1, keepdims=True) - draws
    wins = (losses == 0) / (losses == 0).sum(1, keepdims=True)
    columns = {"probability_best": (wins, "probability"), "expected_loss": (losses, "loss")}
    for column, (values, key) in columns.items():
        error = np.hypot(values.std(0) / np.sqrt(len(draws)), table.attrs[f"{key}_error"])
        assert np.all(np.abs(table[column] - values.mean(0)) <= 5 * error + 1e-9)


def test_very_unequal_arms():
    post = solved(
        lambda: pm.Binomial("y", [1172, 1], pm.Beta("p", 1, 1, dims="arm"), observed=[461, 0]),
        arm=["old", "new"],
    )
    table, old = post.best("p"), stats.beta(462, 712)
    # The new arm is Beta(1, 2), whose cdf is a polynomial.
    assert_allclose(table.probability_best["old"], 1 - old.expect(lambda p: (1 - p) ** 2), 1e-8)
    assert round(table.probability_best["old"], 3) == 0.632
    assert_allclose(table.expected_loss["old"], old.expect(lambda p: (1 - p) ** 3 / 3), 1e-8)
    assert table.index.equals(pd.Index(["old", "new"], name="arm"))
    assert table.attrs["method"] == "integration"


def test_a_million_observations_against_none():
    table = vector(pm.Beta, [300_001, 1], [700_001, 1]).best("x")
    known = stats.beta(300_001, 700_001)
    assert_allclose(table.probability_best, [known.mean(), 1 - known.mean()], 1e-9)
    squares = known.var() + np.array([1 - known.mean(), known.mean()]) ** 2
    assert_allclose(table.expected_loss, squares / 2, 1e-8)


SHAPES = st.floats(-3, 6).map(lambda x: 10**x)


@given(SHAPES, SHAPES, st.floats(-3, 3), st.booleans())
def test_two_gammas_of_any_shape(first, second, log_ratio, inverse):
    rates = np.array([first, second * np.exp(log_ratio / np.sqrt(1 + min(first, second)))])
    post = vector(pm.InverseGamma if inverse else pm.Gamma, [first, second], rates)
    smaller = special.betainc(first, second, rates[0] / rates.sum())
    table = post.best("x", minimize=not inverse)
    assert_allclose(table.probability_best, [smaller, 1 - smaller], atol=1e-8)


@given(st.lists(SHAPES, min_size=2, max_size=5), st.booleans())
def test_betas_with_mass_beyond_the_floats(shapes, mirrored):
    # The cdf of Beta(a, 1) is x**a, so the largest is Beta(sum(a), 1).
    a = np.array(shapes)
    post = vector(pm.Beta, *((1, a) if mirrored else (a, 1)))
    table = post.best("x", minimize=mirrored)
    assert_allclose(table.probability_best, a / a.sum(), atol=1e-8)
    assert_allclose(table.expected_loss, 1 / (a + 1) - 1 / (a.sum() + 1), rtol=1e-6, atol=1e-14)


def test_a_thousand_arms():
    a = RNG.uniform(0.5, 50, 1000)
    assert_allclose(vector(pm.Beta, a, 1).best("x").probability_best, a / a.sum(), 1e-7)


def test_heavy_tails():
    for shapes in ([0.5, 3, 4], [0.5, 1, 4]):
        assert np.isposinf(vector(pm.InverseGamma, shapes, 2).best("x").expected_loss).all()
    lowest = vector(pm.InverseGamma, [0.5, 3, 4], 2).best("x", minimize=True)
    assert np.isinf(lowest.expected_loss).tolist() == [True, False, False]
    heavy, light, lightest = (stats.invgamma(a, scale=2) for a in (0.5, 3, 4))
    loss = integrate.quad(lambda x: lightest.sf(x) * (1 - heavy.sf(x) * light.sf(x)), 0, np.inf)
    assert_allclose(lowest.expected_loss[2], loss[0], 1e-7)
    for shape in ((), 3):
        assert np.isinf(student(0.5, shape=shape).best("x").expected_loss).all()
    # Half the mean difference of two Paretos, nearly all of it far out in the tail.
    barely = vector(pm.Pareto, [1.002, 1.002], 1).best("x")
    assert_allclose(barely.expected_loss, 1.002 / 0.002 / 1.004, 1e-6)


def test_an_arm_with_a_vague_prior_and_no_data():
    def build():
        t = pm.Gamma("t", 1e-3, 1e-3, shape=2)
        pm.Normal("y", pm.Normal("x", 0, tau=t)[0], tau=t[0], observed=np.linspace(4, 6, 1000))

    post = solved(build)
    known, vague = post["x"].mean()[0], stats.t(2e-3)
    assert_allclose(post.best("x").probability_best[0], vague.cdf(known), 1e-6)


def test_normals_far_from_zero():
    table = vector(pm.Normal, 1e9 + np.array([0, 2**-7, -1]), 2**-7).best("x")
    assert_allclose(table.probability_best[1], stats.norm.cdf(0.5**0.5), 1e-5)


COUNT = 200_000
WISHART = np.linalg.inv(COV)
# The posterior, independent draws of it, and the methods of `best` and of `uplift`.
VECTORS = {
    "u-shaped": (
        lambda: vector(pm.Beta, [0.3, 0.5, 20], [0.3, 0.4, 9]),
        lambda: RNG.beta([0.3, 0.5, 20], [0.3, 0.4, 9], (COUNT, 3)),
        "integration integration",
    ),
    "own precisions": (
        lambda: student(3, shape=3),
        lambda: MEAN + RNG.standard_t(6, (COUNT, 3)),
        "integration integration",
    ),
    "dirichlet": (
        lambda: vector(pm.Dirichlet, [0.5, 2, 3]),
        lambda: RNG.dirichlet([0.5, 2, 3], COUNT),
        "integration integration",
    ),
    "dirichlet of two": (
        lambda: vector(pm.Dirichlet, [0.5, 2]),
        lambda: RNG.dirichlet([0.5, 2], COUNT),
        "integration exact",
    ),
    "correlated": (
        lambda: vector(pm.MvNormal, MEAN, COV),
        lambda: RNG.multivariate_normal(MEAN, COV, COUNT),
        "draws exact",
    ),
    "correlated through another variable": (
        lambda: solved(lambda: pm.Normal("x", MEAN[:2] + pm.Normal("m") * np.array([1, 2]))),
        lambda: RNG.multivariate_normal(MEAN[:2], [[2, 2], [2, 5]], COUNT),
        "exact exact",
    ),
    "shared precision": (
        lambda: student(3),
        lambda: stats.multivariate_t(MEAN, df=6).rvs(COUNT, RNG),
        "draws exact",
    ),
    "two with a shared precision": (
        lambda: student(3, MEAN[:2]),
        lambda: stats.multivariate_t(MEAN[:2], df=6).rvs(COUNT, RNG),
        "exact exact",
    ),
    "normal-wishart": (
        lambda: solved(lambda: pm.MvNormal("x", MEAN, tau=pm.Wishart("L", 9, WISHART))),
        lambda: stats.multivariate_t(MEAN, COV / 7, df=7).rvs(COUNT, RNG),
        "draws exact",
    ),
    "zero sum": (
        lambda: vector(pm.ZeroSumNormal, 1, shape=3),
        lambda: RNG.normal(size=(COUNT, 3)) @ (np.eye(3) - 1 / 3),
        "draws exact",
    ),
    "hierarchy": (lambda: solved(hierarchy), lambda: hierarchy_draws(COUNT), "draws draws"),
    "deterministic": (
        lambda: solved(
            lambda: pm.Deterministic("x", pm.Beta("p", 2, 3) ** np.arange(1, 4) * [1, 2, 3])
        ),
        lambda: RNG.beta(2, 3, (COUNT, 1)) ** np.arange(1, 4) * [1, 2, 3],
        "draws draws",
    ),
    "linear deterministic": (
        lambda: solved(
            lambda: pm.Deterministic("x", pt.stack([0, pm.Normal("a", 1), 2 * pm.Normal("b")]))
        ),
        lambda: RNG.normal([0, 1, 0], [0, 1, 2], (COUNT, 3)),
        "draws exact",
    ),
    "ties": (
        lambda: vector(pm.Poisson, [0.5, 1, 0.2]),
        lambda: RNG.poisson([0.5, 1, 0.2], (COUNT, 3)),
        "draws draws",
    ),
}


def assert_describes(series, values, moments=True):
    lower, upper = series.iloc[2:4]
    assert np.mean(values < lower) - 0.004 < 0.055 < np.mean(values <= lower) + 0.004
    assert np.mean(values < upper) - 0.004 < 0.945 < np.mean(values <= upper) + 0.004
    assert_allclose(series["probability_positive"], np.mean(values > 0), atol=0.007)
    if moments:
        assert_allclose(series["mean"], values.mean(), atol=0.015 * values.std())
        assert_allclose(series["sd"], values.std(), rtol=0.02)
    else:
        assert not np.isfinite(series[["mean", "sd"]]).any()


@pytest.mark.parametrize("case", VECTORS)
def test_against_joint_draws(case):
    make, draw, methods = VECTORS[case]
    post, draws = make(), draw()
    table, uplift = post.best("x"), post.uplift("x", 1, 0)
    assert_ranks_like(table, draws)
    assert_ranks_like(post.best("x", minimize=True), -draws)
    assert_allclose(table.probability_best.sum(), 1, 1e-8)
    assert_describes(uplift, draws[:, 1] - draws[:, 0])
    assert [table.attrs["method"], uplift.attrs["method"]] == methods.split()


@pytest.mark.parametrize(
    "case", ["u-shaped", "own precisions", "dirichlet", "correlated", "hierarchy"]
)
def test_a_ratio_to_what_may_be_zero_has_no_moments(case):
    make, draw, _ = VECTORS[case]
    draws = draw()
    assert_describes(make().uplift("x", 1, 0, relative=True), draws[:, 1] / draws[:, 0] - 1, False)


def test_relative_uplift_of_rates():
    post = solved(lambda: pm.Gamma("x", [30, 4e5, 1.5], [7, 1e5, 1], dims="arm"), arm=ARMS)
    for over, shape, rate in (("b", 4e5, 1e5), ("c", 1.5, 1)):
        uplift = post.uplift("x", "a", over, relative=True, ci_prob=0.95)
        ratio = stats.betaprime(30, shape, loc=-1, scale=rate / 7)
        assert_allclose(
            uplift, [ratio.mean(), ratio.std(), *ratio.interval(0.95), ratio.sf(0)], 1e-7
        )
    assert list(uplift.index[:4]) == list(post.summary(0.95).columns[:4])


def test_relative_uplift_of_probabilities():
    draws = RNG.beta([60, 45], [400, 500], (COUNT, 2))
    uplift = vector(pm.Beta, [60, 45], [400, 500]).uplift("x", 0, 1, relative=True)
    assert_describes(uplift, draws[:, 0] / draws[:, 1] - 1)


def test_uplift_of_vague_and_heavy_variables():
    vague = vector(pm.Gamma, [1e-3, 1e-3], 1e-3).uplift("x", 0, 1, relative=True)
    assert_allclose(vague, [np.inf, np.inf, -1, np.inf, 0.5])
    heavy = vector(pm.InverseGamma, [1e-5, 1e-5], 1).uplift("x", 0, 1)
    assert_allclose(heavy, [np.nan, np.inf, -np.inf, np.inf, 0.5])
    cauchy = student(0.5, shape=3).uplift("x", 0, 1)
    known = stats.cauchy(0.2, 2)
    assert_allclose(cauchy, [np.nan, np.nan, *known.interval(0.89), known.sf(0)], 1e-7)


def test_elements_are_found_by_label_not_position():
    days = pd.date_range("2024-01-01", periods=2)
    for labels, of, over in (([1, 0], 1, 0), (days, "2024-01-01", days[1])):
        post = solved(lambda: pm.Normal("x", [3, 1], dims="d"), d=labels)
        assert post.uplift("x", of, over)["mean"] == 2
        assert list(post.best("x").index) == list(labels)


@pytest.mark.parametrize("labels", [[1, 2, 3], [3, 1, 2], [True, False], [False, True], [2.0, 0.0]])
def test_numbers_and_booleans_are_labels(labels, tmp_path):
    means = 10.0 ** np.arange(len(labels))
    model = model_of(lambda: pm.Normal("x", means, dims="arm"), arm=labels)
    conjmc.posterior(model).save(tmp_path / "post.nc")
    for post in (conjmc.posterior(model), conjmc.load(tmp_path / "post.nc", model)):
        assert post.uplift("x", labels[1], labels[0])["mean"] == 9
        assert post.uplift("x", *np.array(labels[:2]))["mean"] == -9
        assert post.best("x").expected_loss.idxmin() == labels[-1]
        for other in (-1, 1 if isinstance(labels[0], bool) else True):
            with pytest.raises(KeyError, match="has no element"):
                post.uplift("x", other, labels[0])


def test_positions_that_may_be_labels_are_refused():
    def build():
        pm.Deterministic("twice", 2 * pm.Normal("x", [1, 10, 100], dims="arm"))

    post = solved(build, arm=[1, 2, 3])
    with pytest.raises(ValueError, match=r"labels of `arm`, or the positions .*\(3, 2\)"):
        post.uplift("twice", 2, 1)
    assert post.uplift("twice", 1, 0)["mean"] == 18
    assert solved(build, arm=[0, 1, 2]).uplift("twice", 2, 1)["mean"] == 180


def test_bad_requests():
    post = solved(
        lambda: (pm.Beta("x", 1, 1, dims="arm"), pm.Normal("s"), pm.Normal("m", shape=(2, 2))),
        arm=ARMS,
    )
    with pytest.raises(ValueError, match="`s` must be a vector"):
        post.best("s")
    with pytest.raises(ValueError, match=r"`m` has 2 dims.*dim='m_dim_0' or dim='m_dim_1'"):
        post.best("m")
    for dim in ("page", 0, ["arm"]):
        with pytest.raises(ValueError, match=r"`x` has no dim .*pass dim='arm'"):
            post.uplift("x", "a", "b", dim=dim)
    with pytest.raises(TypeError, match="dim="):
        post.best("x", "arm")
    with pytest.raises(KeyError, match=r"`z` is not a free variable.*`x`"):
        post.best("z")
    for label in ("z", 0, ["a"]):
        with pytest.raises(KeyError, match=r"`x` has no element .*'a', 'b', 'c'"):
            post.uplift("x", "a", label)
    with pytest.raises(ValueError, match="same element"):
        post.uplift("x", "a", "a")
    with pytest.raises(ValueError, match="ci_prob"):
        post.uplift("x", "a", "b", ci_prob=95)


FLIPS = RNG.permutation(np.arange(100) < 80).astype(int)
X = RNG.normal(size=20)
Y = np.exp(X + RNG.normal(size=20))
GROUP = np.arange(20) % 2


def coin(flips=FLIPS):
    return model_of(lambda: pm.Bernoulli("flips", pm.Beta("p", 1, 1), observed=flips))


def level(y=Y):
    return model_of(lambda: pm.Normal("level", pm.Normal("m"), observed=y))


def line(y=Y, x=X):
    return model_of(lambda: pm.Normal("y", pm.Normal("b") * x, observed=y))


def fixed(kind, *parameters, y):
    return model_of(lambda: kind("y", *parameters, observed=y))


def test_bayes_factor():
    table = compare({"fair": fixed(pm.Bernoulli, 0.5, y=FLIPS), "uniform": coin()})
    factor = special.beta(81, 21) * 2.0**100
    assert list(table.index) == ["uniform", "fair"]
    assert_allclose(factor, 2.3417e7, 1e-4)
    assert_allclose(table.log_evidence["fair"], -100 * np.log(2))
    assert_allclose(table.log_bayes_factor, [0, -np.log(factor)])
    assert_allclose(table.probability, np.array([factor, 1]) / (1 + factor))


SAME_DATA = {
    "float32": lambda: line(Y.astype("float32")),
    "a column": lambda: line(Y[:, None], X[:, None]),
    "a gap": lambda: line(np.insert(Y, 3, np.nan), np.insert(X, 3, 9)),
    "shuffled, where order cannot matter": lambda: level(Y[::-1]),
    "split": lambda: model_of(
        lambda: [pm.Normal(f"y{g}", pm.Normal(f"m{g}"), observed=Y[g == GROUP]) for g in (1, 0)]
    ),
    "log-normal": lambda: model_of(lambda: pm.LogNormal("y", 0, pm.HalfNormal("s"), observed=Y)),
    "censored, but nowhere": lambda: fixed(pm.Censored, pm.Normal.dist(), None, 1e3, y=Y),
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("case", SAME_DATA)
def test_the_same_values_however_they_are_held(case):
    table = compare({"line": line(), "other": SAME_DATA[case]()})
    expected = stats.multivariate_normal(cov=np.eye(20) + np.outer(X, X)).logpdf(Y)
    assert_allclose(table.log_evidence["line"], expected)
    assert table.log_evidence.is_monotonic_decreasing


SHARES = np.array([0.2, 0.8])
OTHER_DATA = {
    "logs": (line, lambda: line(np.log(Y)), "transformation"),
    "one value": (line, lambda: line(Y + 1e-4 * (X[7] == X)), "where the other has"),
    "lost digits": (lambda: level(Y + 1e9), lambda: level((Y + 1e9).astype("float32")), "where"),
    "subset": (level, lambda: level(Y[1:]), "20 against 19"),
    "a gap": (level, lambda: level(np.where(X > 0, np.nan, Y)), "20 against"),
    "order": (line, lambda: line(Y[::-1]), "another order"),
    "a total": (coin, lambda: fixed(pm.Binomial, 100, 0.5, y=80), "100 against 1"),
    "density": (coin, lambda: level(FLIPS), "a probability to values .* a density"),
    "censored": (level, lambda: fixed(pm.Censored, pm.Normal.dist(), None, Y.max(), y=Y), "prob"),
    "hurdle": (lambda: level(FLIPS), lambda: fixed(pm.HurdleLogNormal, 0.5, 0, 1, y=FLIPS), "prob"),
    "simplex": (lambda: level(SHARES), lambda: fixed(pm.Dirichlet, [1, 1], y=SHARES), "simplex"),
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("case", OTHER_DATA)
def test_other_data_is_refused(case):
    first, second, cause = OTHER_DATA[case]
    with pytest.raises(ValueError, match=f"`one` and `two`.*{cause}"):
        compare({"one": first(), "two": second()})


def test_an_exchangeable_model_does_not_vouch_for_two_others():
    with pytest.raises(ValueError, match="`b` and `c`"):
        compare({"a": level(), "b": line(), "c": line(Y[::-1])})


def test_posteriors_are_compared_too():
    expected = compare({"level": level(), "line": line()})
    assert compare({"level": conjmc.posterior(level()), "line": line()}).equals(expected)
    assert not expected.error.any()
    with pytest.raises(ValueError, match="20 against 19"):
        compare({"all": conjmc.posterior(level()), "fewer": conjmc.posterior(level(Y[1:]))})
    updated = conjmc.posterior(level(Y[:5])).update({"level": Y[5:]})
    with pytest.warns(UserWarning, match="`level`, so conjmc cannot check"):
        assert_allclose(compare({"level": updated, "line": line()}), expected)


def test_errors_name_the_model():
    flat = model_of(lambda: pm.Normal("y", pm.Flat("m"), observed=Y))
    with pytest.raises(ValueError, match=r"model `flat`.*improper"):
        compare({"level": level(), "flat": flat})
    hard = model_of(lambda: pm.Normal("y", pm.Laplace("m", 0, 1, shape=60).sum(), observed=Y))
    with pytest.raises(conjmc.NotConjugateError, match="model `hard`"):
        compare({"level": level(), "hard": hard})
    with pytest.raises(TypeError, match="`post` must be a PyMC model"):
        compare({"post": conjmc.explain(level())})
    with pytest.raises(TypeError, match="dict"):
        compare([level()])
    with pytest.raises(ValueError, match="empty"):
        compare({})
