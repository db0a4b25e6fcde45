"""The warning names what failed, by how much, and whether predictions rest on it."""

import re

import arviz as az
import numpy as np
import pymc as pm
import pytest

import conjmc
from conjmc import run
from conjmc.graph.read.pymc_model import read_model
from conjmc.mcmc.convergence import Quantity, rank_diagnostics, warn_unless_converged
from conjmc.mcmc.naming import Names
from conjmc.plan import Planner
from conjmc.routes.factor.monitor import Monitor

QUICK = {"progressbar": False, "random_seed": 0}
NAMED = [Quantity("`a`", predictive=True), Quantity("`b`", predictive=False), Quantity("`c`", True)]


def warnings_of(caplog):
    return [x.message for x in caplog.records if x.levelname == "WARNING"]


def apart(*shifts):
    """Independent draws, with the first chain of each quantity shifted."""
    series = np.random.default_rng(0).normal(size=(len(shifts), 4, 500))
    series[:, 0] += np.array(shifts)[:, None]
    return series


def test_one_warning_has_the_worst_quantity_and_arvizs_figures(caplog):
    series = apart(1, 0, 3)
    warn_unless_converged(series, NAMED)
    [text] = warnings_of(caplog)
    found = re.search(r"`c` has an R-hat of (\S+) \(limit 1.01\) .* of (\d+) \(needs 400\)", text)
    summary = az.summary(az.from_dict({"posterior": {"c": series[2]}}), round_to="none")
    assert float(found[1]) == pytest.approx(summary["r_hat"].item(), abs=1e-3)
    assert int(found[2]) == int(summary["ess_bulk"].item())
    assert "1 of 2 monitored. Predictions are affected." in text


@pytest.mark.parametrize("draws", [100, 333])
def test_the_diagnostics_are_arvizs(draws):
    """With heavy tails, autocorrelation, ties, and a chain that differs only in scale."""
    x = np.random.default_rng(0).standard_cauchy((20, 3, draws))
    series = np.concatenate([x, x.cumsum(2), x.round(), x > 1, x * np.c_[[1, 1, 5]]])
    r_hat, ess = rank_diagnostics(series)
    np.testing.assert_allclose(r_hat, [az.rhat(one) for one in series])
    np.testing.assert_allclose(ess, [az.ess(one) for one in series])


def test_a_chain_that_differs_only_in_scale_warns(caplog):
    warn_unless_converged(apart(0) * np.c_[[1, 1, 1, 3]], NAMED[:1])
    assert "`a` has an R-hat" in caplog.text


@pytest.mark.parametrize(
    ("shifts", "expected"),
    [((0, 3, 0), "Predictions are not affected"), ((1, 3, 0), "are affected: `a` has an R-hat")],
)
def test_a_prior_scale_does_not_hide_what_predictions_rest_on(shifts, expected, caplog):
    warn_unless_converged(apart(*shifts), NAMED)
    assert "converged: `b` has" in caplog.text
    assert expected in caplog.text


def test_nothing_is_said_of_predictions_where_that_is_unknown(caplog):
    warn_unless_converged(apart(0, 3, 1), [*NAMED[:2], Quantity("`c`")])
    assert "`b`" in caplog.text
    assert "Predictions" not in caplog.text


def test_many_independent_series_and_a_constant_raise_no_alarm(caplog):
    series = apart(*np.zeros(300))
    series[0] = 1
    warn_unless_converged(series, NAMED * 100)
    assert not warnings_of(caplog)


@pytest.mark.parametrize("values", [np.nan, np.arange(4.0)[:, None]], ids=["nan", "stuck"])
def test_a_broken_series_warns(values, caplog):
    series = apart(0, 0, 0)
    series[2] = values
    warn_unless_converged(series, NAMED)
    assert "converged: `c` has" in caplog.text


@pytest.fixture
def monitored(monkeypatch):
    """Each name that a run checks, with its series."""
    calls = []

    def record(series, quantities):
        calls.append({x.name: own for x, own in zip(quantities, series, strict=True)})

    monkeypatch.setattr(run, "warn_unless_converged", record)
    return calls


def labelled_factor_model():
    x = np.random.default_rng(0).normal(size=(30, 4))
    with pm.Model(coords={"column": list("pqrs"), "k": [0, 1]}) as model:
        w = pm.Normal("w", 0, pm.HalfNormal("r", dims="k")[:, None], dims=("k", "column"))
        mean = pm.Normal("z", shape=(30, 2)) @ w + pm.Normal("mu", dims="column")
        pm.Normal("x", mean, pm.HalfNormal("sigma", dims="column"), observed=x)
    return model


def test_a_factor_models_series_are_what_their_names_say(monitored):
    found = conjmc.sample(20, tune=0, model=labelled_factor_model(), **QUICK)["posterior"]
    [series], w = monitored, found["w"]
    expected = {
        "the variance implied by `w[:, q]`": (w.sel(column="q") ** 2).sum("k"),
        "the covariance implied by `w[:, q]` and `w[:, s]`": w[..., 1].dot(w[..., 3], dim="k"),
        "`sigma[r]`": found["sigma"].sel(column="r"),
        "`mu[s]`": found["mu"].sel(column="s"),
        "the prior scale ranked 1 of 2 by width in `r`": -2 * np.log(found["r"].max("k")),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(series[name], values)


def test_only_prior_scales_are_said_to_leave_predictions_alone():
    part = Planner(read_model(labelled_factor_model())).draft.parts[0].factors
    quantities = Monitor(part).quantities(Names(part.graph))
    assert [x.predictive for x in quantities] == ["`r`" not in x.name for x in quantities]
    assert Quantity("`mu[3]`", True, ("mu", 3)) in quantities


def test_the_parts_of_a_model_are_checked_together_under_their_own_names(monitored):
    rng, group = np.random.default_rng(0), np.arange(80) % 40
    with pm.Model(coords={"site": [f"s{i}" for i in range(40)], "arm": list("abcd")}):
        effect = pm.Normal("effect", 0, pm.HalfNormal("spread"), dims="site")
        pm.StudentT(
            "y", 4, mu=effect[group], sigma=pm.HalfNormal("s"), observed=rng.normal(size=80)
        )
        sd = pm.HalfNormal("sd", dims="arm")
        pm.Normal("v", pm.Normal("level"), sd, observed=rng.normal(size=(30, 4)))
        found = conjmc.sample(20, tune=20, **QUICK)["posterior"]
    [series] = monitored
    expected = {"`spread`": found["spread"], "`s`": found["s"], "`sd[c]`": found["sd"][..., 2]}
    for name, values in expected.items():
        np.testing.assert_allclose(series[name], values)
    for name in series:
        if site := re.fullmatch(r"`effect\[(\w+)\]`", name):
            np.testing.assert_allclose(series[name], found["effect"].sel(site=site[1]))
