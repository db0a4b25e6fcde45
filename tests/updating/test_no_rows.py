"""A model with no rows says beforehand what its first batch will meet."""

import re

import numpy as np
import pymc as pm
import pytest

import conjmc
from conjmc.updating.outlook import warn_of_obstacles

NONE, X = np.empty(0), np.random.default_rng(0).normal(size=(12, 5))
REAL, FLIPS = X.sum(1) + np.sin(np.arange(12)), np.arange(12) % 2


def linear():
    return pm.Data("X", np.empty((0, 5))) @ pm.Normal("b", shape=5)


def known_noise():
    pm.Normal("y", linear(), 1, observed=NONE)
    return {"X": X, "y": REAL}


def unknown_noise():
    pm.Normal("y", linear(), pm.HalfNormal("sigma"), observed=NONE)
    return {"X": X, "y": REAL}


def many_scales():
    sigma = pm.HalfNormal("sigma", shape=4)[pm.Data("group", NONE.astype(int))]
    pm.Normal("y", pm.Normal("mu"), sigma, observed=NONE)
    return {"group": np.arange(12) % 4, "y": REAL}


def logistic():
    pm.Bernoulli("y", logit_p=linear(), observed=NONE)
    return {"X": X, "y": FLIPS}


def beside_other_data():
    pm.Poisson("count", pm.Gamma("rate", 2, 1), observed=[3, 1])
    return logistic()


def counts_that_must_add_up():
    p = pm.math.softmax(pm.Normal("b", shape=5))
    pm.Multinomial("y", 10, p, observed=np.empty((0, 5)))
    return {"y": [[2] * 5]}


def truncated():
    pm.Truncated("y", pm.StudentT.dist(4, mu=linear()), lower=2, observed=NONE)
    return {"X": X, "y": 3 + abs(REAL)}


def above_a_threshold():
    pm.Pareto("y", pm.Gamma("alpha", 2, 1), 5, observed=NONE)
    return {"y": [6.0]}


def revenue():
    pm.HurdleLogNormal("y", pm.Beta("p", 1, 1), linear(), 1, observed=NONE)
    return {"X": X, "y": FLIPS * np.exp(REAL)}


def no_buyers_yet():
    rate = pm.math.exp(pm.Data("X", X) @ pm.Normal("b", shape=5))
    pm.HurdleGamma("y", pm.Beta("p", 1, 1), 2, rate, observed=np.zeros(12))
    return {"X": X, "y": FLIPS * np.exp(REAL)}


def centred():
    x = pm.Data("x", NONE)
    pm.Normal("y", pm.Normal("b") * (x - x.sum() / 12), observed=NONE)
    return {"x": X[:, 0], "y": REAL}


def plain_index():
    pm.Bernoulli("y", pm.Beta("p", 1, 1, shape=2)[NONE.astype(int)], observed=NONE)
    return {"y": FLIPS}


def built(build):
    with pm.Model():
        batch = build()
        return batch, conjmc.explain(), conjmc.posterior()


@pytest.mark.parametrize("build", [known_noise, unknown_noise, above_a_threshold, revenue])
def test_the_route_that_is_foretold_is_taken(build, caplog):
    batch, explanation, prior = built(build)
    route = prior.update(batch).route
    assert explanation.route == prior.route == "exact"
    assert f"`y` has no rows yet. With them, the model takes the {route} route." in str(explanation)
    warn_of_obstacles(prior._graph, lambda: prior._absorbed.updatable)
    assert not caplog.records


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (logistic, "sampler for `b`"),
        (beside_other_data, "sampler for `b`"),
        (truncated, "sampler for `b`"),
        (many_scales, "sampler for `sigma`"),
        (counts_that_must_add_up, "sampler for `b`"),
        (no_buyers_yet, "no rows above 0 yet.*sampler for `b`"),
        (centred, "mixes the rows of `x`"),
        (plain_index, "Wrap it in `pm.Data`"),
    ],
)
def test_a_first_batch_that_will_be_refused_is_foretold(build, cause, caplog):
    batch, explanation, prior = built(build)
    assert "`update` will refuse them" in explanation.outlook
    assert re.search(cause, explanation.outlook)
    assert "for the data so far" in str(explanation).splitlines()[0]
    assert "will refuse them" in explanation._repr_html_()
    caplog.clear()
    warn_of_obstacles(prior._graph, lambda: prior._absorbed.updatable)
    assert caplog.messages == [explanation.outlook]
    with pytest.raises(ValueError, match="call `conjmc.sample`" if "sampler" in cause else cause):
        _ = prior.update(batch).route


def test_a_model_with_rows_has_no_outlook():
    with pm.Model():
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[0, 0])
        assert not conjmc.explain().outlook
