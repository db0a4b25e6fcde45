"""A hurdle is solved as its two parts are: a Bernoulli on y > 0, and the positive rows."""

import functools
import pickle

import dask.array as da
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pymc.distributions.mixture import _HurdleRV
from pymc.logprob.abstract import _logprob
from scipy import integrate, stats

import conjmc
from conjmc.graph.density import variable as density
from conjmc.graph.read.pymc_model import read_model
from conjmc.plan import make_plan
from conjmc.routes.pymc.fallback import _submodel
from tests import FILES
from tests.oracles import LEAST_P, assert_mean, flat_draws, grid_posterior, log_joint, midpoints
from tests.route_models import QUIET
from tests.updating.test_updating import assert_same

_rng = np.random.default_rng(0)
DATA = {"arm": _rng.integers(2, size=90), "segment": _rng.integers(3, size=90)}
DATA |= {"x": _rng.normal(size=90), "y": (_rng.random(90) < 0.5) * _rng.lognormal(1, 0.7, 90)}
ARM, Y = DATA["arm"], DATA["y"]


def rows(which):
    return {name: x[which] for name, x in DATA.items()}


def normal_gamma(shape=()):
    tau = pm.Gamma("tau", 2, 1, shape=shape)
    return pm.Normal("mu", 0, tau=tau / 10, shape=shape), tau


def beta(shape=()):
    return pm.Beta("p", 2, 3, shape=shape)


# Each takes a function that gives a column, and returns the positive part, psi and its parameters.
def by_arm(column):
    (mu, tau), arm = normal_gamma(2), column("arm")
    return "LogNormal", beta(2)[arm], {"mu": mu[arm], "sigma": tau[arm] ** -0.5}


def by_cell(column):
    (mu, tau), cell = normal_gamma((2, 3)), (column("arm"), column("segment"))
    return "LogNormal", beta((2, 3))[cell], {"mu": mu[cell], "sigma": 1 / pt.sqrt(tau[cell])}


def scalars(column):
    mu, tau = normal_gamma()
    return "LogNormal", 1 - beta(), {"mu": mu, "tau": tau}


def regression(column):
    sigma = pt.sqrt(pm.InverseGamma("variance", 3, 2))
    b = pm.Normal("b", 0, 3 * sigma, shape=2)
    return "LogNormal", beta(2)[column("arm")], {"mu": b[0] + b[1] * column("x"), "sigma": sigma}


def known_shape(column):
    arm = column("arm")
    return "Gamma", beta(2)[arm], {"alpha": 2.0, "beta": pm.Gamma("rate", 3, 1, shape=2)[arm]}


def free_shape(column):
    shape, rate = pm.Gamma("shape", 2, 1), pm.Gamma("rate", 3, 1)
    return "Gamma", beta(2)[column("arm")], {"alpha": shape, "beta": rate}


def known_psi(column):
    return "LogNormal", 0.4, dict(zip(("mu", "tau"), normal_gamma(), strict=True))


def known_amounts(column):
    return "LogNormal", beta(), {"mu": 1.0, "sigma": 0.8}


def hierarchy(column):
    segment = column("segment")
    p = pm.Beta("p", pm.Gamma("k", 4, 2), 2, shape=3)
    mu = pm.Normal("mu", pm.Normal("centre"), 0.5, shape=3)
    return "LogNormal", p[segment], {"mu": mu[segment], "sigma": pm.HalfNormal("sigma")}


def logistic(column):
    psi = pm.math.sigmoid(pm.Normal("w") * column("x"))
    return "LogNormal", psi, dict(zip(("mu", "tau"), normal_gamma(), strict=True))


def shared(column):
    z = pm.Normal("z")
    return "LogNormal", pm.math.sigmoid(z), {"mu": z + pm.Normal("mu"), "sigma": 0.8}


EXACT = [by_arm, by_cell, scalars, regression, known_shape, known_psi, known_amounts]
KEEPING_ROWS = [free_shape, logistic]
ALL = [*EXACT, *KEEPING_ROWS, hierarchy, shared]


def hurdle(spelling, data, wrap=pm.Data):
    with pm.Model() as model:
        kind, psi, parameters = spelling(lambda name: wrap(name, data[name]))
        getattr(pm, f"Hurdle{kind}")("y", psi, **parameters, observed=data["y"])
    return model


def plain(spelling, data):
    return hurdle(spelling, data, lambda _, values: values)


def in_two_parts(spelling, data):
    seen = ~np.isnan(data["y"])
    y = data["y"][seen]
    with pm.Model() as model:
        kind, psi, parameters = spelling(lambda name: data[name][seen])
        pm.Bernoulli("bought", psi, observed=y > 0)
        parameters = {k: x[y > 0] if np.ndim(x) else x for k, x in parameters.items()}
        getattr(pm, kind)("amount", **parameters, observed=y[y > 0])
    return conjmc.posterior(model)


@functools.cache
def prepared(spelling):
    model = hurdle(spelling, rows(slice(0)))
    return model, conjmc.posterior(model), in_two_parts(spelling, DATA)


def batch(spelling, data):
    return {name: x for name, x in data.items() if name in prepared(spelling)[0].named_vars}


@pytest.mark.parametrize("spelling", ALL)
def test_one_pass_and_batches_give_the_posterior_of_the_two_parts(spelling):
    _, post, expected = prepared(spelling)
    assert expected.route == ("exact" if spelling in EXACT else "quadrature")
    assert_same(conjmc.posterior(plain(spelling, DATA)), expected)
    for which in (Y == 0, (Y > 0) & (ARM == 0), (Y > 0) & (ARM == 1)):
        post = post.update(batch(spelling, rows(which)))
    assert_same(post, expected)
    assert bool(post._absorbed.statistics["y"].kept) == (spelling in KEEPING_ROWS)


def test_bayes_rule_holds_with_pymcs_density():
    model = hurdle(known_shape, DATA)
    post, point = conjmc.posterior(model), {"p": np.array([0.3, 0.6]), "rate": np.array([0.5, 0.9])}
    posterior = sum(post[name].logpdf(x).sum() for name, x in point.items())
    assert_allclose(post.log_evidence + posterior, log_joint(model)(point), rtol=1e-7)
    assert "Beta posterior, in closed form" in conjmc.explain(model).treatments["p"]


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0, 0.5, 3, 1e6])), max_size=6))
def test_any_rows_give_the_textbook_posterior(pairs):
    arm, y = np.reshape(pairs, (-1, 2)).T
    data = {"arm": arm.astype(int), "y": y.astype(float)}
    buyers, others, spent = (np.bincount(data["arm"], x, 2) for x in (y > 0, y == 0, y))
    for post in (conjmc.posterior(plain(known_shape, data)), prepared(known_shape)[1].update(data)):
        assert post.route == "exact"
        assert_allclose(post["p"].mean(), (2 + buyers) / (5 + buyers + others))
        assert_allclose(post["rate"].mean(), (3 + 2 * buyers) / (1 + spent))


@pytest.mark.parametrize("spelling", [known_psi, known_amounts])
def test_a_batch_of_zeros_has_its_evidence(spelling):
    post = prepared(spelling)[1].update({"y": [0, 0]})
    assert_allclose(np.exp(post.log_evidence), 0.6**2 if spelling is known_psi else 3 / 5 * 4 / 6)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_gaps_are_skipped_and_then_drawn():
    data = DATA | {"y": np.where(np.arange(len(Y)) < 2, np.nan, Y)}
    post, expected = conjmc.posterior(plain(known_shape, data)), in_two_parts(known_shape, data)
    for found in (post, prepared(known_shape)[1].update(batch(known_shape, data))):
        assert_allclose(found.log_evidence, expected.log_evidence)
    draws = flat_draws(post.sample(random_seed=0), "y")
    assert_allclose(draws[0, 2:], Y[2:])
    assert_mean(draws[:, :2] > 0, expected["p"].mean()[ARM[:2]])
    assert_mean(draws[:, :2], post.predictive("y").mean()[:2])


def test_a_table_of_days_by_arms_with_dims_and_gaps():
    table = Y[:20].reshape(10, 2)
    with pm.Model(coords={"arm": ["a", "b"], "day": range(10)}):
        p, rate = pmd.Beta("p", 2, 3, dims="arm"), pm.Gamma("rate", 3, 1)
        pm.HurdleGamma("y", p.values, 2, rate, observed=table, dims=("day", "arm"))
        post = conjmc.posterior().update({"y": [[np.nan, 4.0], [0.0, np.nan]]})
    buyers = (table > 0).sum(0) + np.array([0, 1])
    assert_allclose(post["p"].mean(), (2 + buyers) / 16)
    assert_allclose(post["rate"].mean(), (3 + 2 * buyers.sum()) / (table.sum() + 5))
    assert post.predictive("y").mean().shape == (2,)


def test_statistics_merge_pickle_save_and_come_from_dask(tmp_path):
    model, prior, expected = prepared(by_cell)
    first, second = (batch(by_cell, rows(which)) for which in (slice(40), slice(40, None)))
    prior.update({name: da.from_array(x, 7) for name, x in first.items()}).save(tmp_path / "a.nc")
    shards = conjmc.load(tmp_path / "a.nc", model), pickle.loads(pickle.dumps(prior.update(second)))
    assert_same(conjmc.merge(shards), expected)
    assert_same(shards[0].update(second), expected)


def test_discount_weighs_both_parts():
    prior = prepared(known_shape)[1]
    post = prior.update({"arm": [0, 0, 0], "y": [0, 2, 4]}).update({}, discount=0.5)
    assert_allclose(post["p"].mean()[0], (2 + 1) / (5 + 1.5))
    assert_allclose(post["rate"].mean()[0], (3 + 2) / (1 + 3))


def with_kept_rows():
    with pm.Model() as model:
        x, lift, sigma = pm.Data("x", np.empty(0)), pm.Data("lift", 0.9), pm.Data("sigma", 0.8)
        p, b = pm.Beta("p", 2, 3), pm.Normal("b")
        pm.HurdleLogNormal("y", lift * p, b * x, sigma, observed=np.empty(0))
    return model


def test_a_file_of_format_1_with_a_hurdles_rows_opens():
    """It has the first four rows, and a single value in each of two `pm.Data`."""
    x, y = np.array([0.5, -1, 2, 1, 0.3]), np.array([0, 0.7, 5, 0, 1.5])
    post = conjmc.load(FILES / "hurdle_format_1.nc", with_kept_rows())
    post = post.update({"x": x[4:], "y": y[4:]})

    def logp(p, b):
        amounts = stats.lognorm.logpdf(y[y > 0], 0.8, scale=np.exp(b[..., None] * x[y > 0]))
        prior = stats.beta.logpdf(p, 2, 3) + stats.norm.logpdf(b)
        return prior + amounts.sum(-1) + 3 * np.log(0.9 * p) + 2 * np.log1p(-0.9 * p)

    expected, _ = grid_posterior(logp, midpoints(0, 1, 200), midpoints(-4, 4, 200))
    assert_allclose(post.log_evidence, expected, atol=1e-4)


@pytest.mark.parametrize("spelling", [by_arm, known_shape, hierarchy, shared])
def test_the_predictive_is_a_ratio_of_evidences_with_an_atom(spelling):
    post = prepared(spelling)[1].update(batch(spelling, DATA))
    new = batch(spelling, {"arm": [1], "segment": [2]})
    frozen = post.predictive("y", new)
    for y in (0.0, 2.5):
        ratio = post.update(new | {"y": [y]}).log_evidence - post.log_evidence
        assert_allclose(frozen.logpdf(y), ratio, atol=1e-4)
    atom = frozen.pdf(0).item()
    mass = integrate.fixed_quad(lambda y: frozen.pdf(y[:, None]).ravel(), 0, 3, n=60)[0]
    assert_allclose(np.ravel([frozen.cdf(y) for y in (-1, 0, 3)]), [0, atom, atom + mass], 1e-5)
    assert_allclose(frozen.sf(3), 1 - atom - mass, 1e-5)
    quantiles = np.ravel([frozen.ppf(q) for q in (0, atom / 2, atom - 1e-6, atom + mass, 1, 2)])
    assert_allclose(quantiles, [0, 0, 0, 3, np.inf, np.nan], 1e-4)
    draws = frozen.rvs((4000, 1), random_state=0)
    assert_mean(np.hstack([draws == 0, draws <= 3]), [atom, atom + mass])
    if spelling is by_arm:  # a log-t has no moments
        assert np.isposinf([frozen.mean(), frozen.var()]).all()
    else:
        y = np.exp(logs := midpoints(-5, 7, 200))[:, None]
        mean, square = (np.sum(y ** (n + 1) * frozen.pdf(y)) * (logs[1] - logs[0]) for n in (1, 2))
        assert_allclose(np.ravel([frozen.mean(), frozen.var()]), [mean, square - mean**2], 1e-3)


@pytest.mark.filterwarnings("ignore:No safe default transform")
def test_an_unobserved_hurdle_has_the_marginal_that_its_draws_follow():
    with hurdle(known_shape, DATA) as model:
        pm.HurdleGamma("next", model["p"], 2.0, model["rate"])
        post = conjmc.posterior()
    draws = flat_draws(post.sample(random_seed=0), "next")
    assert_mean(draws, post["next"].mean())
    assert_mean(draws <= 2, post["next"].cdf(2))


def test_log_likelihood_and_compare():
    data = rows(slice(12))
    first, second = (plain(spelling, data) for spelling in (known_shape, by_arm))
    tree = conjmc.sample(5, model=first, idata_kwargs={"log_likelihood": True}, **QUIET)
    p, rate = (tree["posterior"][name].values[0, 0][data["arm"]] for name in ("p", "rate"))
    amounts = np.log(p) + stats.gamma.logpdf(data["y"], 2, scale=1 / rate)
    expected = np.where(data["y"] > 0, amounts, np.log1p(-p))
    assert_allclose(tree["log_likelihood"]["y"][0, 0], expected)
    assert list(tree["observed_data"]) == ["y"]

    table = conjmc.compare({"gamma": first, "lognormal": second})
    assert_allclose(table.loc["lognormal", "log_evidence"], in_two_parts(by_arm, data).log_evidence)


@pytest.mark.parametrize("spelling", [by_arm, hierarchy, shared, free_shape])
def test_a_posterior_is_the_next_prior(spelling, monkeypatch):
    first = conjmc.posterior(plain(spelling, rows(slice(40))))
    with pm.Model():
        known = first.as_prior()
        for name in ("Beta", "Gamma", "Normal", "HalfNormal"):
            monkeypatch.setattr(pm, name, lambda name, *_, **__: known[name])
        kind, psi, parameters = spelling(rows(slice(40, None)).get)
        monkeypatch.undo()
        getattr(pm, f"Hurdle{kind}")("y", psi, **parameters, observed=Y[40:])
        second = conjmc.posterior()
    expected = prepared(spelling)[2]
    assert_allclose(first.log_evidence + second.log_evidence, expected.log_evidence, atol=1e-4)
    for name, mean in expected.mean().items():
        assert_allclose(second.mean()[name], mean, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Data in y contains missing", "ignore:invalid value.*cast")
@pytest.mark.parametrize("kind", ["Poisson", "NegativeBinomial"])
def test_counts_have_their_bernoulli_part_in_closed_form(kind):
    y, extra = np.array([0, 0, 3, 1, 0, 2, 5]), {"alpha": 2.0} if kind != "Poisson" else {}
    with pm.Model():
        p, mu, observed = beta(), pm.Gamma("mu", 2, 1), np.append(y, np.nan)
        getattr(pm, f"Hurdle{kind}")("y", p, mu, **extra, observed=observed)
        post = conjmc.posterior()
    assert post.parameters["p"] == {"family": "Beta", "alpha": 6, "beta": 6}

    def logp(p, mu):
        counts = stats.nbinom(2, 2 / (2 + mu)) if extra else stats.poisson(mu)
        positive = sum(counts.logpmf(k) - counts.logsf(0) for k in y[y > 0])
        prior = stats.beta.logpdf(p, 2, 3) + stats.gamma.logpdf(mu, 2)
        return prior + positive + 4 * np.log(p) + 3 * np.log1p(-p)

    expected, _ = grid_posterior(logp, midpoints(0, 1, 50), midpoints(0, 25, 800))
    assert_allclose(post.log_evidence, expected, atol=2e-4)
    drawn = flat_draws(post.sample(random_seed=0), "y_unobserved")
    assert stats.binomtest(int(np.sum(drawn > 0)), drawn.size, 0.5).pvalue > LEAST_P


def test_a_scale_must_be_valid_on_the_rows_that_are_zero_too():
    """In PyMC, the zero at x = -2 rules out slopes above 0.5."""
    x, y = np.array([-2.0, 1.0, 1.0]), np.array([0.0, 9.0, 0.1])

    def build(which):
        with pm.Model():
            sigma = 1 + pm.Uniform("slope", 0, 1) * pm.Data("x", x[which])
            pm.HurdleLogNormal("y", beta(), 0, sigma, observed=y[which])
            return conjmc.posterior()

    slopes = midpoints(0, 0.5, 500)
    _, weights = grid_posterior(lambda b: stats.lognorm.logpdf(y[1:, None], 1 + b).sum(0), slopes)
    for post in (build(slice(3)), build(slice(0)).update({"x": x, "y": y})):
        assert_allclose(post["slope"].mean(), weights @ slopes, atol=1e-3)


@pytest.mark.parametrize("in_dims", [False, True])
def test_pymc_gets_only_the_part_that_needs_it(in_dims):
    X = np.random.default_rng(1).normal(size=(len(Y), 45)) / 7
    with pm.Model(coords={"column": range(45)}) as model:
        w = pmd.Normal("w", dims="column").values if in_dims else pm.Normal("w", dims="column")
        mu, tau = normal_gamma()
        pm.HurdleLogNormal("y", pm.math.sigmoid(pm.math.tanh(X @ w)), mu, tau=tau, observed=Y)
    explanation = conjmc.explain(model)
    assert explanation.route == "collapsed"
    assert "closed form" in explanation.treatments["tau"]
    plan, w = make_plan(read_model(model)), np.linspace(-1, 1, 45)
    part = _submodel(model, plan.fallback.component)
    expected = stats.bernoulli.logpmf(Y > 0, stats.logistic.cdf(np.tanh(X @ w))).sum()
    found = part.compile_logp(mode="FAST_COMPILE")({"w": w})
    assert_allclose(found, expected + stats.norm.logpdf(w).sum())


def test_a_hurdle_with_another_density_is_not_split(monkeypatch):
    """Here PyMC's were to truncate the positive part without saying so in the graph."""
    usual = _logprob.dispatch(_HurdleRV)
    monkeypatch.setattr(density, "_GRAPHS", {})
    _logprob.register(_HurdleRV, lambda op, y, *args, **kw: usual(op, y, *args) + 0.01 * (y[0] > 0))
    try:
        post = conjmc.posterior(plain(known_amounts, DATA))
    finally:
        _logprob.register(_HurdleRV, usual)
    assert post.route == "quadrature"
    expected = prepared(known_amounts)[2].log_evidence + 0.01 * np.sum(Y > 0)
    assert_allclose(post.log_evidence, expected, atol=1e-4)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"`y`.*at least 0, but holds -2.0 at index 2"):
        conjmc.posterior(plain(scalars, {"y": np.array([0, 1, -2.0])}))
    with pytest.raises(ValueError, match=r"`y`.*at least 0, but holds -2.0"):
        prepared(scalars)[1].update({"y": [0, 1, -2.0]})
    with pm.Model():
        pm.HurdleLogNormal("y", beta(), 0, np.array([-1.0, 1.0]), observed=[0, 2.0])
        with pytest.raises(ValueError, match=r"`y`.*sigma > 0"):
            conjmc.posterior()
    with pm.Model():  # every buyer pays one price
        mu, sigma = pm.Normal("mu"), pm.HalfNormal("sigma")
        pm.HurdleLogNormal("y", beta(), mu, sigma, observed=[0, 9.99, 9.99, 0, 9.99])
        with pytest.raises(ValueError, match=r"`sigma` is improper.*3 values of `y`"):
            conjmc.posterior()
