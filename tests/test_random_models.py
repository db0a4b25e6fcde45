"""A slice of the differential test, and proof that it can fail."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytensor.scalar as ps
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from conjmc import Posterior
from conjmc.eliminate import closed_form, guard
from conjmc.families.gamma import Gamma
from conjmc.graph.read import rules
from conjmc.routes.nearly_conjugate import evidence, sampler
from tests import random_models
from tests.random_models import __main__ as command
from tests.random_models import expressions as ex
from tests.random_models import integration, oracle, recipes
from tests.random_models.judge import judge
from tests.random_models.judge_links import judge_links, pooled
from tests.random_models.links import oracle as link_oracle
from tests.random_models.links import outcomes, predictors
from tests.random_models.links.recipes import generate as generate_links
from tests.random_models.planting import changing
from tests.versions import needs_lkj


def counts(d, _):
    d.streams = True
    d.observe("Poisson", (6,), mu=d.variable("Gamma", alpha=3.0, beta=0.5))


def two_effects(d, _):
    first, second = (d.variable("Normal", sigma=2.0) for _ in range(2))
    d.observe("Normal", (3,), complete=True, mu=first + second, sigma=1.0)


def clipped(d, _):
    mean = ex.clip(d.variable("Normal", sigma=1.0), -2.5, 2.5)
    d.observe("Normal", (1,), mu=mean, sigma=1.0)


def test_a_slice_of_random_models(tmp_path, capsys):
    log = tmp_path / "verdicts.jsonl"
    status = command.main(["40", "--log", str(log)])
    report = capsys.readouterr().out
    assert status == 0, report
    for route in ("exact", "quadrature"):
        models, agree = map(int, re.search(rf"\| {route} \| (\d+) \| (\d+)", report).groups())
        assert agree >= max(0.9 * models, 10), report
    command.main(["40", "--log", str(log)])
    assert capsys.readouterr().out == report
    assert len(log.read_text().splitlines()) == 40


@pytest.mark.parametrize(
    ("kind", "seed", "route"),
    [
        (recipes.factors, 3, "gibbs"),
        (recipes.robust_hierarchy, 1, "nearly_conjugate"),
        pytest.param(recipes.correlated_effects, 0, "collapsed", marks=needs_lkj),
        (counts, 0, "exact"),
        (two_effects, 0, "exact"),
        (clipped, 0, "quadrature"),
    ],
)
def test_each_route_agrees(kind, seed, route):
    verdict = judge(seed, kind)
    assert (verdict.route, verdict.findings) == (route, {})


def _shuffled(draws):
    rng = np.random.default_rng(0)
    return {name: rng.permutation(values) for name, values in draws.items()}


@pytest.mark.parametrize(
    ("kind", "owner", "name", "change", "finding", "words"),
    [
        (counts, Posterior, "log_evidence", lambda x: x + 1e-5, "wrong", "log evidence"),
        (clipped, Posterior, "log_evidence", lambda x: x + 3e-4, "wrong", "log evidence"),
        (counts, Posterior, "mean", lambda x: x * (1 + 1e-5), "wrong", "moments"),
        (two_effects, Posterior, "std", lambda x: x * (1 + 1e-5), "wrong", "moments"),
        (counts, Gamma, "draw", lambda x: 1.05 * x, "wrong", "the draws are off"),
        (two_effects, closed_form.ClosedForm, "draw", _shuffled, "wrong", "the draws are off"),
        (counts, Gamma, "marginals", lambda x: stats.norm(x.mean(), 2 * x.std()), "wrong", "cdf"),
        (counts, Gamma, "log_kernel", lambda x: x + 1e-3, "guard", "differs from PyMC"),
        (counts, Posterior, "std", lambda x: 1 / 0, "crash", "ZeroDivisionError"),
    ],
)
def test_a_planted_error_is_found(monkeypatch, kind, owner, name, change, finding, words):
    changing(monkeypatch, owner, name, change)
    assert words in " ".join(judge(0, kind).findings[finding])


def test_an_ignored_clip_is_found_though_the_guard_misses_it(monkeypatch):
    monkeypatch.setitem(rules._ELEMENTWISE, ps.Clip, lambda x, low, high: x)
    monkeypatch.setattr(guard, "check_exact", lambda *_: None)
    verdict = judge(0, clipped)
    assert (verdict.route, list(verdict.findings)) == ("exact", ["wrong"])


def test_a_lost_row_is_found(monkeypatch):
    update = Posterior.update
    monkeypatch.setattr(
        Posterior, "update", lambda post, batch: update(post, {k: x[1:] for k, x in batch.items()})
    )
    assert "in batches" in judge(0, counts).findings["wrong"][0]


def infinite_variance(d, _):
    d.observe("Exponential", (1,), scale=d.variable("InverseGamma", alpha=0.8, beta=1.0))


def another_density(d, rows):
    counts(d, rows)
    d.free[0].parameters["alpha"] = ex.lift(3.01)


def wrong_guess(d, _):
    d.observe("Poisson", (2,), mu=d.variable("Gamma", (2,), alpha=3.0, beta=0.5))
    d.free[0].guess = lambda _: stats.gamma(np.full((2, 1, 1), 3.0))


def hidden_curve(d, _):
    mean = ex.affine(lambda x: x**3, lambda x: x**3, d.variable("Normal", sigma=1.0))
    d.observe("Normal", (2,), mu=mean, sigma=1.0)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (infinite_variance, "the integral's error"),
        (another_density, "not PyMC's"),
        (wrong_guess, "Bayes' rule"),
        (hidden_curve, "Bayes' rule"),
    ],
)
def test_the_oracle_knows_when_it_has_no_answer(kind, words):
    verdict = judge(0, kind)
    assert list(verdict.findings) == ["unsure"]
    assert words in verdict.findings["unsure"][0]
    assert "| all | 1 | 0 | 0 | 0 | 0 | 1 |" in command.table([verdict])


def test_chains_that_have_not_mixed_are_no_answer(monkeypatch):
    by_chains = integration.by_chains

    def stuck(*arguments):
        own = by_chains(*arguments, thinning=1)
        return dataclasses.replace(own, points=np.repeat(own.points[::32], 32, axis=0))

    monkeypatch.setattr(integration, "by_importance", lambda *_: None)
    monkeypatch.setattr(integration, "by_chains", stuck)
    assert "chains" in judge(0, recipes.robust_hierarchy).findings["unsure"][0]


def test_the_oracle_gives_a_textbook_answer():
    draft = recipes.generate(0, counts)
    y = draft.observed[0].value.ravel()
    with np.errstate(all="ignore"):
        reference = oracle.solve(draft, np.random.default_rng(0))
    alpha, beta = 3 + y.sum(), 6.5
    ratio = special.gammaln(alpha) - alpha * np.log(beta) - special.gammaln(3) + 3 * np.log(0.5)
    assert_allclose(reference.log_evidence, ratio - special.gammaln(y + 1).sum(), rtol=1e-10)
    assert_allclose([reference.mean, reference.variance], [[alpha / beta], [alpha / beta**2]])


def test_only_the_judges_import_conjmc():
    files = Path(random_models.__file__).parent.rglob("*.py")
    importing = [f.name for f in files if re.search(r"(from|import) conjmc", f.read_text())]
    assert sorted(importing) == ["judge.py", "judge_hard.py", "judge_links.py", "judge_mixtures.py"]


def test_a_slice_of_models_with_a_link(capsys):
    status = command.main(["6", "--first", "1", "--links"])
    report = capsys.readouterr().out
    assert status == 0, report
    models, right = map(int, re.search(r"\| nearly_conjugate \| (\d+) \| (\d+)", report).groups())
    assert right == models >= 4, report


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 0.25 * x.std(),
        lambda x: x + 0.2 * (x - x.mean()),
        lambda x: np.minimum(x, np.quantile(x, 0.95)),
    ],
    ids=["shifted", "widened", "cut off"],
)
def test_a_planted_error_in_draws_with_a_link_is_found(monkeypatch, change):
    changing(monkeypatch, sampler, "variables", lambda x: x | {"a": change(x["a"])})
    verdict = judge_links(1, outcome=outcomes.poisson)
    assert " of a " in verdict.findings["wrong"][0]


def test_a_planted_error_in_an_evidence_with_a_link_is_found(monkeypatch):
    recipe = {"outcome": outcomes.poisson, "regimes": ["rare events"]}
    assert judge_links(0, **recipe).findings == {}
    changing(monkeypatch, evidence, "_log_weights", lambda x: x + 0.2)
    assert "log evidence" in judge_links(0, **recipe).findings["wrong"][0]


def test_pooling_finds_an_error_that_no_one_model_shows(monkeypatch):
    def narrowed(x):
        return x - 0.03 * (x - x.mean((0, 1)))

    changing(monkeypatch, sampler, "variables", lambda x: {k: narrowed(x[k]) for k in x})
    verdicts = [judge_links(seed, outcome=outcomes.poisson) for seed in range(1, 9)]
    assert not any(verdict.findings for verdict in verdicts)
    _, errors, standard_errors = pooled(verdicts)["coefficient"]
    assert errors[1] < -4 * standard_errors[1]


def test_the_oracle_integrates_groups_as_gauss_hermite_does():
    d = generate_links(3, outcomes.bernoulli, predictors.many_groups)
    nodes, weights = special.roots_hermitenorm(60)
    z, index = d.truth[:, None], d.groups.index
    terms = d.log_likelihood(d.eta.at(z) + d.groups.scale.at(z) * nodes, z)
    masses = [np.exp(terms[index == k].sum(0)) @ weights / weights.sum() for k in set(index)]
    expected = np.log(masses).sum() + stats.norm.logpdf(z).sum() + sum(f(z) for f in d.factors)
    target, rng = link_oracle._Target(d, is_centred=False), np.random.default_rng(0)
    heights, _ = target.evaluate(np.tile(d.truth, (500, 1)), rng)
    assert special.logsumexp(heights, b=1 / 500) == pytest.approx(expected, abs=0.01)
