"""`calibrate` on samplers with planted errors, and its rank tests on simulated draws."""

import functools
import logging
import warnings
from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import conjmc
from conjmc import checks
from conjmc.checks.calibration_report import make_report
from conjmc.checks.simulation import LogDensities, Simulator
from conjmc.checks.uniformity import CUTS, check_ranks, passing_shares, to_orders
from conjmc.mcmc import interrupts
from tests.checks.test_validate import (
    assorted_chains,
    autoregressive,
    failed_checks,
    html_rows,
    titles,
)

pytestmark = pytest.mark.usefixtures("_rare_alarms")
calibrate = functools.partial(checks.calibrate, random_seed=0, progressbar=False)
X = np.array([0.4, 0.9, 1.3, 2.0])
DESIGN = np.column_stack([np.ones(4), X])
COVARIANCE = np.linalg.inv(np.eye(2) + DESIGN.T @ DESIGN)  # a correlation of -0.71


def regression():
    with pm.Model(coords={"term": ["$a$", "<b>"]}) as model:
        w = pm.Normal("w", dims="term")
        pm.Normal("y", DESIGN @ w, 1, observed=pm.Data("y_data", np.zeros(4)))
    return model


def textbook(edit=lambda w, mean, rng: w, autocorrelation=0.0):
    """A sampler of `regression` that owes nothing to conjmc; `edit` plants an error in it."""

    def sampler(*, model, draws, chains, random_seed, progressbar):
        rng = np.random.default_rng(random_seed)
        mean = COVARIANCE @ DESIGN.T @ model["y_data"].get_value()
        noise = autoregressive(rng, 2, draws, autocorrelation)[:, 0]
        w = edit(mean + (np.linalg.cholesky(COVARIANCE) @ noise).T, mean, rng)
        posterior = xr.Dataset({"w": (("chain", "draw", "term"), w[None])})
        return xr.DataTree.from_dict({"posterior": posterior})

    return sampler


def judged(variables, rng):
    """The report on arrays of (element, simulation, true value and draws)."""
    orders = np.concatenate([to_orders(x.astype(float), 0) for x in variables])
    tests = check_ranks(orders, [len(x) for x in variables], rng)
    labels = [(f"v{i}", [f"v{i}[{j}]" for j in range(len(x))]) for i, x in enumerate(variables)]
    return make_report(labels, tests, orders.shape[1], {})


def verdicts(elements, simulations, autocorrelation, runs, seed=0):
    """Count the verdicts on correct draws, with this autocorrelation between the 125 kept."""
    rng, rows = np.random.default_rng(seed), elements * simulations // 4

    def verdict():
        parts = (assorted_chains(rng, rows, draws, autocorrelation) for draws in (1, 125))
        joined = (np.concatenate(pair, axis=2) for pair in zip(*parts, strict=True))
        return judged([x.reshape(-1, simulations, 126) for x in joined], rng).verdict

    return Counter(verdict() for _ in range(runs))


@pytest.fixture(scope="module")
def healthy():
    return calibrate(regression(), simulations=200, sampler=textbook())


class TestPlantedErrors:
    def test_correct_sampler_passes(self, healthy):
        assert (healthy.verdict, healthy.passed, healthy.draws) == ("calibrated", True, 125)
        labels = ["w[$a$]", "w[<b>]", "log likelihood of y", "log density"]
        assert list(healthy.table.index) == list(healthy.ranks) == labels

    @pytest.mark.parametrize(
        ("edit", "label", "check", "sign"),
        [
            (lambda w, mean, rng: w + np.array([0.3, 0]), "w[$a$]", "location", 1),
            (lambda w, mean, rng: mean + 1.5 * (w - mean), "w[<b>]", "spread", 1),
            (lambda w, mean, rng: mean + 0.7 * (w - mean), "w[<b>]", "spread", -1),
            (lambda w, mean, rng: np.maximum(w, mean - 0.6), "w[<b>]", "lower_tail", -1),
            (lambda w, mean, rng: np.minimum(w, mean + 0.6), "w[<b>]", "upper_tail", -1),
            (lambda w, mean, rng: rng.permuted(w, axis=0), "w[<b>]", "correlation", 1),
            (lambda w, mean, rng: rng.normal(size=w.shape), "log likelihood of y", "location", -1),
            (lambda w, mean, rng: 0 * w + mean, "w[<b>]", "spread", -1),
        ],
        ids=["shift", "wide", "narrow", "lower", "upper", "independent", "prior", "point"],
    )
    @pytest.mark.usefixtures("_usual_alarms")
    def test_error_is_caught(self, edit, label, check, sign):
        report = calibrate(regression(), simulations=400, sampler=textbook(edit))
        assert (report.verdict, report.passed) == ("miscalibrated", False)
        assert sign * report.table.loc[label, check] > report.critical_z
        assert f"{check} (z = " in repr(report)

    def test_autocorrelated_draws_are_thinned(self):
        report = calibrate(regression(), simulations=200, sampler=textbook(autocorrelation=0.9))
        assert report.passed
        assert report.draws < 125

    def test_sticky_draws_are_no_verdict_on_the_sampler(self):
        report = calibrate(regression(), simulations=100, sampler=textbook(autocorrelation=0.999))
        assert not report.table["passed"].all()
        assert report.verdict == "inconclusive"
        assert "autocorrelated" in report.reason


class TestFailures:
    def test_failed_simulations_are_listed_and_prevent_a_pass(self):
        calls = iter(range(40))

        def flaky(w, mean, rng):
            number = next(calls)
            if number == 3:
                raise RuntimeError("<out> of luck")
            return w * np.nan if number == 7 else w

        report = calibrate(regression(), simulations=40, sampler=textbook(flaky))
        assert (report.verdict, report.reason) == ("inconclusive", "2 of 40 simulations failed.")
        assert report.failures[3] == "RuntimeError: <out> of luck"
        assert "`w` NaN" in report.failures[7]
        assert set(range(40)) - set(report.ranks.index) == {3, 7}
        assert "&lt;out&gt;" in report._repr_html_()

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({"simulations": 5}, ValueError, "at least 10"),
            ({"simulations": 20.5}, ValueError, "integer"),
            ({"var_names": "y"}, ValueError, "are not among"),
            ({"tunes": 5}, TypeError, "tunes"),
            ({"draws": 20}, ValueError, "gave 20 draws"),
            (
                {"sampler": lambda **_: xr.DataTree.from_dict({"posterior": None})},
                ValueError,
                "'w'",
            ),
        ],
    )
    def test_bad_arguments(self, options, error, message):
        with pytest.raises(error, match=message):
            calibrate(regression(), **options)

    @pytest.mark.parametrize(
        ("add", "message"),
        [
            (lambda w: pm.Flat("f"), "`f` is improper"),
            (lambda w: pm.Potential("penalty", -w.sum()), "Potential `penalty`"),
            (
                lambda w: pm.Normal("o", shape=2, transform=pm.distributions.transforms.ordered),
                "`o` has the transform",
            ),
            (lambda w: pm.Normal("t", w[0], observed=X, total_size=9), "`t` is rescaled"),
            (lambda w: pm.ICAR("i", W=1 - np.eye(3, dtype=int)), "`i` cannot be drawn"),
        ],
    )
    def test_models_that_cannot_be_simulated(self, add, message):
        with regression() as model:
            add(model["w"])
            with pytest.raises(ValueError, match=message):
                calibrate()

    def test_no_data(self):
        with pm.Model():
            pm.Normal("y", pm.Normal("mu"), observed=np.empty(0))
            with pytest.raises(ValueError, match="no observed data"):
                calibrate()


class TestModels:
    def test_awkward_model_passes_and_is_left_alone(self, caplog):
        with pm.Model() as model:
            mu = pm.Normal("mu", initval=0.3)
            with pytest.warns(pm.exceptions.ImputationWarning):
                pm.Normal("y", mu, 1, observed=[0.2, np.nan, 1])
            pm.Normal("whole", mu, 0.3, observed=pm.Data("integers", np.array([1, 2])))
            series, slope = pm.Data("series", X), pm.Normal("slope")
            pm.Normal("next", slope * series[:-1], 1, observed=series[1:])
            p = pm.Dirichlet("p", np.ones(3))
            pm.Categorical("k", p, observed=pm.Data("seen", np.array([0, 2])))
            pm.Deterministic("tenths", pm.Binomial("new", 3, p[0]) * 0.1)
            pm.Deterministic("total", p.sum())
            pm.Deterministic("nothing", pm.ZeroSumNormal("effect", shape=3).sum())
        values = dict(model.rvs_to_values)
        with caplog.at_level(logging.INFO, "conjmc"):
            report = calibrate(model, simulations=60, draws=125)
            assert logging.getLogger("conjmc").level == logging.INFO
        assert report.passed, report
        assert not caplog.records
        assert {"y_unobserved[0]", "tenths", "log likelihood of next"} < set(report.table.index)
        assert not report.table.loc[["total", "nothing"], "spread"].any()
        assert model.rvs_to_values == values
        assert model["seen"].get_value().tolist() == [0, 2]

    def test_quadrature(self):
        with pm.Model():
            pm.Normal("y", pm.Normal("b") * X, pm.HalfNormal("sigma"), observed=X)
            report = calibrate(simulations=30, var_names=iter(["sigma"]), route="quadrature")
        assert report.passed
        assert list(report.table.index) == ["sigma", "log likelihood of y", "log density"]

    def test_named_dims(self):
        with pm.Model(coords={"a": ["x", "y"], "b": range(4)}):
            mu = pmd.Normal("mu", 0, 1, dims=("b", "a"))
            pmd.Normal("y", mu, 1, observed=pmd.as_xtensor(DESIGN.T, dims=("a", "b")))
            assert calibrate(simulations=30).passed

    def test_pymc_samples_the_simulated_data(self):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mu", 0, 10), 0.1, observed=X)

        def metropolis(**options):
            step = pm.Metropolis(model=options["model"], compile_kwargs={"mode": "FAST_COMPILE"})
            return pm.sample(step=step, tune=600, compute_convergence_checks=False, **options)

        report = calibrate(model, simulations=10, sampler=metropolis, draws=500)
        assert report.passed, report

    def test_sampler_may_build_its_own_model(self):
        def wrong_prior(*, model, **options):
            with pm.Model():
                w = pm.Normal("w", 3, 0.5, shape=2)
                pm.Normal("y", DESIGN @ w, 1, observed=model["y_data"].get_value())
                return conjmc.sample(**options)

        with regression() as model:
            report = calibrate(simulations=10, sampler=wrong_prior)
            assert pm.modelcontext(None) is model
        assert (report.verdict, report.failures) == ("miscalibrated", {})

    def test_seed(self):
        first, second, third = (
            calibrate(regression(), simulations=10, sampler=conjmc.sample, random_seed=seed).ranks
            for seed in (1, 1, 2)
        )
        assert first.equals(second)
        assert not first.equals(third)

    def test_data_with_another_use_keeps_its_values(self):
        with pm.Model() as model:
            data = pm.Data("data", X)
            pm.Normal("y", pm.Normal("mu", data.mean()), observed=data)
        simulator = Simulator(model, 0)
        simulator.simulate()
        assert_array_equal(simulator.model["data"].get_value(), X)
        assert not np.isin(simulator.model.rvs_to_values[simulator.model["y"]].get_value(), X).any()

    def test_log_densities_match_scipy(self):
        simulator = Simulator(regression(), 0)
        densities, w = LogDensities(simulator.model), np.random.default_rng(0).normal(size=(5, 2))
        simulator.simulate()
        likelihood = stats.norm.logpdf(simulator.model["y_data"].get_value(), w @ DESIGN.T).sum(1)
        assert_allclose(densities({"w": w}), [likelihood, likelihood + stats.norm.logpdf(w).sum(1)])


class TestDisplay:
    def test_rank_plot(self, healthy):
        figure = healthy.plot(["w[$a$]", "log density"])
        plt.close(figure)
        assert figure.get_suptitle().startswith("Calibration: calibrated")
        assert titles(figure) == [r"w[\$a\$]", "log density"]
        x, excess = figure.axes[1].lines[-1].get_data()
        ecdf = stats.ecdf(healthy.ranks["log density"]).cdf
        assert_allclose(x[2::2] + excess[2::2], ecdf.evaluate(x[2::2]))

    def test_band_holds_the_counts_that_pass(self):
        least, most = (np.rint(200 * share) for share in passing_shares(200, 3.5))
        counts, level = stats.binom(200, CUTS), special.ndtr(-3.5)
        assert np.all((counts.cdf(least - 1) < level) & (counts.cdf(least) >= level))
        assert np.all((counts.sf(most) < level) & (counts.sf(most - 1) >= level))

    def test_html_keeps_names_as_text(self, healthy):
        assert [row[0] for row in html_rows(healthy)[1:]] == list(healthy.table.index)


class TestArrayStatistics:
    @given(st.lists(st.integers(-3, 3) | st.floats(allow_nan=False, width=32), min_size=1))
    def test_orders_match_scipy(self, values):
        assert_array_equal(
            to_orders(np.array(values, float), 0) + 1, stats.rankdata(values, "dense")
        )

    @pytest.mark.parametrize("autocorrelation", [0, 0.5])
    @pytest.mark.usefixtures("_usual_alarms")
    def test_false_alarms_are_rare(self, autocorrelation):
        # A true rate of 1% gives more than 5 in 80 about once in 6,000.
        assert verdicts(5, 100, autocorrelation, runs=80)["calibrated"] >= 75

    def test_single_errors_among_a_thousand_elements(self):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((1000, 300, 41))
        x[1::2] = 0.8 * x[::2] + 0.6 * x[1::2]
        x[10, :, 1:] += 0.5
        x[20, :, 1:] *= 1.5
        x[30, :, 1:] = rng.permuted(x[30, :, 1:], axis=1)
        x[40, :, 1:] += np.sign(x[40, :, 1:]) * (np.abs(x[40, :, 1:]) < 1)  # a hole
        failed = failed_checks(judged([x], rng))
        assert set(failed) <= {f"v0[{i}]" for i in (10, 11, 20, 21, 30, 31, 40, 41)}
        for i, check in (10, "location"), (20, "spread"), (30, "correlation"), (40, "shape"):
            assert check in failed[f"v0[{i}]"]


@pytest.mark.parametrize("check", [checks.validate, checks.calibrate])
def test_bad_arguments_are_named(check):
    with pytest.raises(TypeError, match=r"`model` must be a `pm\.Model`, not a Posterior"):
        check(conjmc.posterior(regression()))
    with pytest.raises(ValueError, match="`random_seed` must be"):
        check(regression(), random_seed=-1)
    with pytest.raises(ValueError, match="`draws` must be"):
        check(regression(), draws=2.5)


def test_an_interrupted_chain_ends_the_calibration():
    def sampler(**options):
        interrupts.accept(500, 1000)
        return textbook()(**options)

    with pytest.raises(KeyboardInterrupt):
        calibrate(regression(), sampler=sampler, simulations=10)


def test_a_notebook_without_widgets_is_not_warned_at_each_refresh():
    def sampler(**options):
        warnings.warn('install "ipywidgets" for Jupyter support', stacklevel=1)
        warnings.warn("another", stacklevel=1)
        return textbook()(**options)

    with pytest.warns(UserWarning, match="another") as caught:
        calibrate(regression(), sampler=sampler, simulations=10)
    assert not any("ipywidgets" in str(warning.message) for warning in caught)


def test_panels_are_shared_among_variables_and_free_ones_lead():
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        mean = pm.Deterministic("mean", a + b * np.linspace(-3, 3, 40))
        pm.Normal("y", mean, observed=np.zeros(40))
    shown = titles(calibrate(model, simulations=20).plot(max_elements=5))
    plt.close("all")
    assert set(shown[:2]) == {"a", "b"}
    assert sum(title.startswith("mean") for title in shown) == 1
