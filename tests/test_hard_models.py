"""A slice of the hard models, their oracle against closed forms, and proof that they can fail."""

import logging
import re

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.mode import Mode
from scipy import special, stats

import conjmc
from tests.random_models import __main__ as command
from tests.random_models import cache, features, importance
from tests.random_models import expressions as ex
from tests.random_models.hard import hierarchies, overflow
from tests.random_models.integration import Unsure
from tests.random_models.judge_hard import judge_hard, outcome
from tests.random_models.planting import changing
from tests.random_models.recipes import generate

SHARES, CENTRES = np.array([0.6, 0.04, 0.36]), np.array([-8.0, 0, 8])


def three_modes(d, _):
    """The datum says nothing of `x`, so its posterior is its prior."""
    x = d.variable("NormalMixture", w=SHARES, mu=CENTRES, sigma=np.ones(3))
    d.observe("Normal", (1,), data=[0.0], mu=x, sigma=1e4)
    d.scan((x, np.linspace(-12, 12, 50)))


def test_a_slice_of_hard_models(capsys):
    status = command.main(["15", "--hard", "--first", "5"])
    report = capsys.readouterr().out
    assert status == 0, report
    right = {row: int(n) for row, n in re.findall(r"\| (\w+) \| \d+ \| (\d+)", report)}
    assert right["all"] >= 10, report  # flagging or declining everything is no pass
    assert all(right.get(route) for route in ("quadrature", "collapsed", "nearly_conjugate")), (
        report
    )


def assert_share(inside, expected):
    assert abs(inside.mean() - expected) < 6 * np.sqrt(expected * (1 - expected) / 4000)


def assert_evidence(reference, expected):
    assert abs(reference.log_evidence - expected) < reference.error < 0.055


def _marginal(y, design):
    """Under standard Normal coefficients and noise."""
    return stats.multivariate_normal.logpdf(y, cov=design @ design.T + np.eye(len(y)))


def test_the_oracle_weighs_the_candidates_for_a_change_point():
    t = np.arange(1.0, 60)
    y = 2.5 * ((t > 15) & (t < 45)) + 0.3 * np.sin(t)

    def step(d, _):
        when = d.set_truth(d.variable("Uniform", lower=0, upper=60), 15.5)
        levels = d.variable("Normal", (2,), sigma=1.0)
        d.observe("Normal", y.shape, data=y, mu=ex.where(when > t, levels[0], levels[1]), sigma=1.0)
        d.scan((when, np.arange(60) + 0.5))

    cells = [_marginal(y, 1.0 * np.column_stack([t <= c, t > c])) for c in range(60)]
    reference, late = cache.reference(generate(0, step), 0), special.softmax(cells)[30:].sum()
    assert 0.05 < late < 0.95
    assert_evidence(reference, special.logsumexp(cells) - np.log(60))
    assert_share(reference.draws[0] > 30, late)


def test_a_scan_finds_a_narrow_mode_that_no_start_is_near():
    def spike(d, _):
        prior = {"w": np.array([0.7, 0.3]), "mu": np.array([0, 3.21]), "sigma": np.array([1, 1e-4])}
        x = d.set_truth(d.variable("NormalMixture", **prior), 0.0)
        d.observe("Normal", (1,), data=[2.0], mu=x, sigma=2.0)
        d.scan((x, np.arange(-5, 5, 7e-4)))

    parts = [0.7, 0.3] * stats.norm.pdf(2, [0, 3.21], np.hypot(2, [1, 1e-4]))
    reference = cache.reference(generate(0, spike), 0)
    assert_evidence(reference, np.log(parts.sum()))
    assert_share(np.abs(reference.draws[0] - 3.21) < 1e-3, parts[1] / parts.sum())


def test_the_oracle_finds_mirror_images_in_eight_dimensions_unaided():
    y = np.linspace(1, 2, 8)

    def mirrored(d, _):
        x = d.set_truth(d.variable("Normal", (8,), mu=0.1, sigma=1.0), y)
        sign = ex.where(x[0] > 0, 1.0, -1.0)
        d.observe("Normal", (8,), data=y, mu=sign * x, sigma=0.1)

    parts = [stats.norm.logpdf(y, sign * 0.1, np.hypot(1, 0.1)).sum() for sign in (1, -1)]
    reference = cache.reference(generate(0, mirrored), 0)
    assert_evidence(reference, special.logsumexp(parts))
    assert_share(reference.draws[0] < 0, special.softmax(parts)[1])


def test_uneven_weights_are_no_answer(monkeypatch):
    def one_frame(height, wide, points, rng):
        return importance.Mixture(wide, [type(wide)(np.array([-8.0]), np.eye(1) / 100)], [0.0])

    monkeypatch.setattr(importance, "cover", one_frame)
    monkeypatch.setattr(importance, "_adapted", lambda mixture, *_: mixture)
    with pytest.raises(Unsure, match="effective points"):
        cache.reference(generate(0, three_modes), 0)


@pytest.mark.parametrize("name", overflow.SPELLINGS)
def test_pymc_gets_each_overflowing_spelling_right(name):
    stable, spellings = overflow.SPELLINGS[name]
    x, values = pt.matrix(), np.array([[800.0, 801, -900], [-800, -801, -802]])
    count = 2 if name == "logaddexp" else 1
    expected = stable(*[values[..., None, None], values[..., None, None] + 1][:count])[..., 0, 0]
    for spelling in spellings:
        with pytensor.config.change_flags(cxx=""):
            run = pytensor.function([x], spelling(*[x, x + 1][:count]), mode=Mode("py", "fast_run"))
        assert_allclose(run(values), expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("oracle")


def _plant(monkeypatch, change):
    """`change` takes conjmc's (chains, draws) of the only variable, and alters them in place."""
    sample = conjmc.sample

    def changed(**options):
        tree = sample(**options)
        [x] = tree["posterior"].data_vars.values()
        change(x.values)
        return tree

    monkeypatch.setattr(conjmc, "sample", changed)


def _redraw(x, where):
    x[where] = np.random.default_rng(0).choice(x[~where], where.sum())


def dropped_mode(x):
    _redraw(x, np.abs(x) < 4)


def wrong_weight(x):
    x[:, ::7] = -np.abs(x[:, ::7])
    x[:, 1::7] = -np.abs(x[:, 1::7])


def wall(x):
    _redraw(x, x > 9.5)


def overflowed(x):
    x[0, 0] = np.inf


def stuck_chain(x):
    _redraw(x[0], x[0] > -4)


def warned_of_a_dropped_mode(x):
    dropped_mode(x)
    logging.getLogger("conjmc").warning("The rhat statistic is larger than 1.01")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda _: None, "right"),
        (dropped_mode, "wrong"),
        (wrong_weight, "wrong"),
        (wall, "wrong"),
        (overflowed, "wrong"),
        (lambda x: (wrong_weight(x), stuck_chain(x)), "flagged"),
        (warned_of_a_dropped_mode, "flagged"),
    ],
)
def test_an_error_planted_in_the_draws_is_found(monkeypatch, folder, change, expected):
    _plant(monkeypatch, change)
    verdict = judge_hard(0, three_modes, folder)
    assert outcome(verdict) == expected, verdict


class _Shifted:
    def __init__(self, marginal):
        self.mean, self.std = marginal.mean, marginal.std
        self.cdf = lambda x: marginal.cdf(x - 0.5)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("log_evidence", lambda x: x - 0.1, "log evidence"),
        ("mean", lambda x: x + 1.5, "the mean"),
        ("__getitem__", _Shifted, "the cdf"),
    ],
)
def test_an_error_planted_in_the_posterior_is_found(monkeypatch, folder, name, change, words):
    changing(monkeypatch, conjmc.Posterior, name, change)
    _plant(monkeypatch, warned_of_a_dropped_mode)  # which is no excuse for it
    verdict = judge_hard(0, three_modes, folder)
    assert outcome(verdict) == "wrong"
    assert words in " ".join(verdict.findings["wrong"])


def test_lost_dependence_is_found(monkeypatch):
    def ridge(d, _):
        d.observe("Normal", (1,), mu=d.variable("Normal", (2,), sigma=1.0).sum(0), sigma=0.5)

    _plant(monkeypatch, lambda x: np.random.default_rng(0).shuffle(x[..., 0], axis=1))
    [finding] = judge_hard(0, ridge).findings["wrong"]
    assert "moments" in finding


def test_light_tails_show_in_all_elements_together():
    def draws(count, nu):
        rng = np.random.default_rng(count)
        return rng.standard_t(nu, (16, count)) / stats.t.ppf(0.9, nu)

    reference = draws(8192, 4)
    assert features.tail_z(draws(4000, 4), reference) < features.LARGEST_Z
    assert features.tail_z(draws(4000, 7), reference) > features.LARGEST_Z


def test_a_model_left_to_pymc_is_counted_apart():
    def logistic(d, _):
        d.observe("Bernoulli", (50,), logit_p=d.variable("Laplace", (50,), mu=0.0, b=1.0).cumsum())

    tables = command.hard_tables([judge_hard(0, logistic)])
    assert tables.endswith(
        "| mcmc | 1 | 0 | 0 | 1 | 0 | 0 | 0 | 0 |\n| all | 1 | 0 | 0 | 1 | 0 | 0 | 0 | 0 |"
    )


def test_the_oracles_answers_are_kept(monkeypatch, tmp_path):
    draft = generate(0, three_modes)
    first = cache.reference(draft, 0, tmp_path)
    monkeypatch.setattr(cache.oracle, "solve_globally", None)
    assert_array_equal(cache.reference(draft, 0, tmp_path).draws, first.draws)


@pytest.mark.parametrize(("seed", "kind"), [(20114, None), (110, hierarchies.two_scales)])
def test_the_mode_in_which_the_data_overrules_the_prior_of_a_spread(seed, kind):
    """In the other mode the noise, with a scale for each of three sets of rows, takes it all up."""
    verdict = judge_hard(seed, kind)
    assert (verdict.tags[0], outcome(verdict)) == ("two_scales", "right"), verdict.findings
