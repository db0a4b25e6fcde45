"""The plan, the posterior and the estimators, as text and as HTML."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import sklearn
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import conjmc
from conjmc import models

NAME = "$a$ <img src=x> & 'b'"
QUICK = {"draws": 20, "chains": 2, "random_state": 0}


class Page(HTMLParser):
    """What a reader sees of some HTML, before and after unfolding it."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.open, self.seen, self.whole = set(), [], "", ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.whole += data
        if self.open.count("details") == self.open.count("summary"):
            self.seen += data


@pytest.mark.parametrize("call", [conjmc.explain, conjmc.posterior])
def test_names_stay_text_and_the_theme_sets_the_colours(call):
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal(NAME), observed=[1.0, 2.0])
        shown = call()
    markup = shown._repr_html_()
    assert NAME in repr(shown)
    assert Page(markup).seen.count(NAME) >= 2
    assert "img" not in Page(markup).tags
    assert markup.startswith("<div class='tex2jax_ignore mathjax_ignore'>")
    assert set(re.findall(r"(?:color|background): (\w+)", markup)) <= {"inherit", "none"}


def test_a_posterior_shows_every_variable():
    with pm.Model():
        p = pm.Beta("p", 2, 5)
        pm.Bernoulli("y", p, observed=[1, 0, 1])
        pm.Binomial("next", 10, p)
        assert repr(conjmc.posterior()).splitlines() == [
            "Posterior, exact route",
            "  p ~ Beta(alpha=4, beta=6)",
            "  next ~ Binomial given p, as in the prior",
        ]


def test_two_hundred_variables_fit_on_a_screen():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        for i in range(170):
            pm.Beta(f"rate_{i}", 1, 1 + i)
        weights = pm.math.stack([pm.Normal(f"weight_{i}") for i in range(29)])
        mean = rng.normal(size=(40, 29)) @ weights
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rng.normal(size=40))
        plan, post = conjmc.explain(), conjmc.posterior()
    for shown in (plan, post):
        assert len(repr(shown).splitlines()) < 35
        assert len(Page(shown._repr_html_()).seen) < 800
    assert repr(plan).splitlines()[1].startswith("  sigma: quadrature.")
    for text in (repr(plan), Page(plan._repr_html_()).whole):
        assert all(variable.name in text for variable in model.free_RVs)
    page = Page(post._repr_html_())
    assert "Beta(alpha=1, beta=170)" in page.whole
    assert "weight_3 and 25 more" in page.whole


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(50, 1)) + rng.normal(size=(50, 5))
    return pd.DataFrame(values, columns=[NAME, *"bcde"])


def test_a_fitted_estimator_shows_what_it_found(table):
    cca = models.CCA(1, 0, **QUICK)
    call = repr(cca)
    assert cca._repr_mimebundle_()["text/plain"] == call
    assert "Fitted to" not in cca._repr_html_()

    bundle = cca.fit(table.iloc[:, :3], table.iloc[:, 3:])._repr_mimebundle_()
    assert repr(cca) == call
    for shown in (*bundle.values(), cca._repr_html_()):
        assert "Fitted to 3 columns and 2 targets, by 2 chains of 20 draws." in shown
        assert f"{cca.explained_variance_by_view_['y'].iloc[0]:.1%}" in shown
        assert f"{cca.canonical_correlations_[0]:.3f}" in shown
        assert "<img" not in shown
    with sklearn.config_context(display="text"):
        assert list(cca._repr_mimebundle_()) == ["text/plain"]


def test_a_categorical_estimator_counts_its_levels(table):
    fit = models.CategoricalPCA(1, progressbar=False, **QUICK).fit(table > 0)
    assert "5 columns with 10 levels" in fit._repr_html_()
    assert "<img" not in fit._repr_html_()


def test_an_estimator_shows_inside_a_pipeline(table):
    markup = make_pipeline(StandardScaler(), models.PPCA(1, **QUICK)).fit(table)._repr_html_()
    assert "explained_variance_ratio_" in markup
    assert "ppca0" in markup


def test_a_plan_for_mcmc_says_each_cause_once_and_gives_no_idle_advice():
    with pm.Model():
        level = pm.Normal("level", pm.Normal("state"), pm.HalfNormal("sd"), shape=48)
        pm.Bernoulli("y", logit_p=pm.math.tanh(level) * pm.Normal("slope"), observed=[0, 1] * 24)
        plan = conjmc.explain()
    for text in (repr(plan), Page(plan._repr_html_()).whole):
        assert [text.count(x) for x in ("limit", "logistic", "Beta", "Gamma")] == [1, 1, 0, 0]
