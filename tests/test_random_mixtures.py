"""A slice of the random mixtures, and proof that their oracle and their judge can be trusted."""

import re

import numpy as np
import pytest
from scipy import special, stats

from conjmc.routes.mixture import jumps
from tests.oracles import midpoints
from tests.random_models import __main__ as command
from tests.random_models.judge_mixtures import judge_mixtures, outcome
from tests.random_models.mixtures import oracle
from tests.random_models.mixtures.columns import Normal
from tests.random_models.mixtures.priors import Positive, Weights
from tests.random_models.mixtures.recipes import Draft
from tests.random_models.mixtures.spelling import Spelling
from tests.random_models.planting import changing


def test_a_slice_of_mixtures(capsys):
    status = command.main(["8", "--mixtures", "--first", "2"])
    report = capsys.readouterr().out
    assert status == 0, report
    assert int(re.search(r"\| mixture \| \d+ \| (\d+)", report)[1]) >= 7, report


# Modes that only a jump, or only a rare start, reaches; weights that round; data at 1e9.
@pytest.mark.parametrize("seed", [25, 26, 28, 35, 91, 115, 153, 332, 1018])
def test_what_random_mixtures_found(seed):
    assert outcome(verdict := judge_mixtures(seed)) == "right", verdict


def test_the_judge_sees_jumps_that_leave_out_their_proposal(monkeypatch):
    changing(monkeypatch, jumps, "propose", lambda x: (*x[:2], 0 * x[2]))
    assert outcome(judge_mixtures(26)) == "wrong"


def test_the_judge_sees_labels_that_are_too_sure(monkeypatch):
    changing(monkeypatch, jumps.MixtureSweep, "coefficients", lambda x: 1.3 * x)
    assert outcome(judge_mixtures(11)) == "wrong"


@pytest.mark.parametrize("rows", [9, 40], ids=["enumerated", "counted"])
def test_the_oracle_agrees_with_a_grid(rows):
    y = np.round(2 * np.random.default_rng(1).normal(3.0 * (np.arange(rows) % 3 == 0))) / 2
    column = Normal(y, np.array([0, 1.0]), 2.0, Positive("HalfNormal", np.array([1.5])))
    weights, spelling = Weights("fixed", np.array([0.6, 0.4])), Spelling("batch", np.arange(rows))
    draws = oracle.solve(Draft([], [column], weights, spelling), np.random.default_rng(0))
    mu, sigma = midpoints(-7, 8, 75), midpoints(0.1, 5, 49)
    each = stats.norm.pdf(y, mu[:, None, None], sigma[:, None])
    logps = np.log(0.6 * each[:, None] + 0.4 * each + 1e-300).sum(3) - sigma**2 / 4.5
    shares = special.softmax(logps - (mu[:, None] ** 2 + (mu - 1) ** 2)[..., None] / 8)
    expected = [shares.sum((1, 2)) @ mu, shares.sum((0, 2)) @ mu, shares.sum((0, 1)) @ sigma]
    found = np.column_stack([draws["mu"], draws["sigma"][:, 0]])
    assert np.all(np.abs(found.mean(0) - expected) < 5 * found.std(0) / np.sqrt(len(found)))
