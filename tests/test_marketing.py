"""pymc-marketing's models inside `conjmc.patched()`. It needs PyMC 6.3: see `make test-lowest`."""

import arviz as az
import numpy as np
import pandas as pd
import pytest

import conjmc

clv = pytest.importorskip("pymc_marketing.clv")
mmm = pytest.importorskip("pymc_marketing.mmm")

SETTINGS = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}


def customers(count):
    """Purchases until each customer drops out, and what they spend on average."""
    rng = np.random.default_rng(0)
    age, rate = rng.uniform(25, 40, count), rng.gamma(1.5, 1 / 6, count)
    times = rng.exponential(1 / rate[:, None], (count, 100)).cumsum(1)
    made = (times < age[:, None]) & (np.arange(100) < rng.geometric(rng.beta(2, 6, (count, 1))))
    frequency = made.sum(1)
    bills = np.maximum(frequency, 1)
    return pd.DataFrame(
        {
            "customer_id": np.arange(count),
            "frequency": frequency,
            "recency": (times * made).max(1),
            "T": age,
            "monetary_value": rng.gamma(4 * bills, 1 / (bills * rng.gamma(4, 1 / 15, count))),
        }
    )


def campaigns(weeks=60):
    """Spend on two channels and a price, and the sales that they bring."""
    rng = np.random.default_rng(0)
    tv, radio, price = rng.gamma(2, 1, weeks), rng.gamma(2, 1, weeks), rng.normal(size=weeks)
    dates = pd.date_range("2024-01-01", periods=weeks, freq="W-MON")
    carried = np.convolve(tv, [0.6, 0.3, 0.1])[:weeks]
    sales = 3 + 4 * np.tanh(carried / 3) + 2 * np.tanh(radio / 3) - 0.5 * price
    table = pd.DataFrame({"date": dates, "tv": tv, "radio": radio, "price": price})
    return table, pd.Series(sales + rng.normal(0, 0.3, weeks), name="y")


def media_mix():
    table, sales = campaigns()
    model = mmm.MMM(
        date_column="date",
        channel_columns=["tv", "radio"],
        control_columns=["price"],
        adstock=mmm.GeometricAdstock(l_max=4),
        saturation=mmm.LogisticSaturation(),
    )
    model.fit(table[:50], sales[:50], target_accept=0.95, **SETTINGS)
    ahead = model.sample_posterior_predictive(
        table[50:], include_last_observations=True, combined=False, random_seed=0, progressbar=False
    )
    return model.idata, ahead["y"]


def purchases():
    table, model = customers(300), clv.BetaGeoModel()
    model.fit(data=table, **SETTINGS)
    return model.idata, model.expected_purchases(table[:8], future_t=10)


def spend():
    table, model = customers(300).query("frequency > 0"), clv.GammaGammaModel()
    model.fit(data=table, **SETTINGS)
    return model.idata, model.expected_customer_spend(table[:8])


def test_a_media_mix_predicts_the_weeks_ahead():
    with conjmc.patched():
        idata, ahead = media_mix()
    assert idata["posterior"].attrs["conjmc_route"] == "collapsed"
    ahead = ahead * idata["constant_data"]["target_scale"]
    mean, sd = ahead.mean(("chain", "draw")), ahead.std(("chain", "draw"))
    assert (abs(mean - campaigns()[1][50:].to_numpy()) < 4 * sd).all()
    assert sd.max() < 0.5  # the noise has 0.3, and the sales about 1


def assert_agree(ours, theirs):
    """The quartiles, to within their Monte Carlo errors."""
    assert ours.dims == theirs.dims
    for share in (0.25, 0.5, 0.75):
        first, second = (x.quantile(share, ("chain", "draw")) for x in (ours, theirs))
        errors = (az.mcse(x, method="quantile", prob=share) for x in (ours, theirs))
        assert (abs(first - second) <= 6 * np.hypot(*errors)).all(), ours.name


@pytest.mark.parametrize("workflow", [media_mix, purchases, spend], ids=lambda x: x.__name__)
def test_agrees_with_plain_pymc(workflow):
    with conjmc.patched():
        ours, predicted = workflow()
    theirs, expected = workflow()
    assert ours["posterior"].attrs["conjmc_route"] != "mcmc"
    assert set(ours.children) >= {x for x in theirs.children if not x.startswith("warmup")}
    for group in {"posterior", "constant_data", "observed_data"} & set(theirs.children):
        assert set(ours[group].data_vars) == set(theirs[group].data_vars)
    for name, draws in theirs["posterior"].data_vars.items():
        assert_agree(ours["posterior"][name], draws)
    assert_agree(predicted, expected)


def test_a_pareto_model_of_purchases_agrees_with_plain_pymc():
    table, ours, theirs = customers(100), clv.ParetoNBDModel(), clv.ParetoNBDModel()
    with conjmc.patched():
        ours.fit(data=table, method="mcmc", **SETTINGS)
    theirs.fit(data=table, method="demz", tune=3000, draws=6000, **SETTINGS)
    assert ours.idata["posterior"].attrs["conjmc_route"] == "collapsed"
    for name, draws in theirs.idata["posterior"].data_vars.items():
        assert_agree(ours.idata["posterior"][name], draws)
