"""Runs conjmc on one random model, and holds its answers to the oracle's."""

import contextlib
import logging
import re
import time
import traceback
import warnings
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
from scipy import stats

import conjmc
from conjmc.errors import ImproperError, Refused
from tests.random_models import oracle
from tests.random_models.features import LARGEST_Z, largest_z
from tests.random_models.integration import DRAWS, Unsure
from tests.random_models.recipes import generate

# Of the log evidence, and of means and sds in sds. The oracle's own error is added.
_TOLERANCES = {"exact": (1e-6, 1e-6), "quadrature": (1e-4, 2e-3)}
_LARGEST_ORACLE_ERROR = {"algebra": 1e-3, "grid": 2e-3, "importance": 0.15, "chains": 0}
_LEAST_DISCRETE_SD = 0.05  # the sd of a variable that is all but certain is no unit for errors
_LEVELS = np.array([0.05, 0.5, 0.95])


@dataclass
class Verdict:
    """`findings` has the details of each of `wrong`, `flagged`, `guard`, `crash` and `unsure`.

    `warned` says that the chains visibly disagree. The last four are kept of models with a link:
    conjmc's time and its words on the route, and the errors of the evidence and of each role.
    """

    seed: int
    hard: bool = False
    links: bool = False
    mixtures: bool = False
    tags: list = field(default_factory=list)
    route: str = "error"
    method: str = ""
    updated: bool = False
    warned: bool = False
    seconds: float = 0.0
    findings: dict = field(default_factory=dict)
    sampling_seconds: float = 0.0
    reason: str = ""
    evidence_error: float | None = None
    errors: dict = field(default_factory=dict)

    def note(self, kind, detail):
        self.findings.setdefault(kind, []).append(detail)


class _NeedsPyMC(Exception):
    """Stands in for `pm.sample`, whose answer is PyMC's own and would need compiling."""


def judge(seed, kind=None):
    """`kind` is a recipe to follow, in place of a random one."""
    return verdict_of(Verdict(seed), lambda verdict: _compare(generate(seed, kind), verdict))


@contextlib.contextmanager
def logged():
    """Collects the records of conjmc's log."""
    records, log = [], logging.getLogger("conjmc")
    with (
        mock.patch.object(log, "handle", records.append),
        mock.patch.object(log, "isEnabledFor", lambda level: level >= logging.INFO),
    ):
        yield records


def verdict_of(verdict, compare):
    """Adds what `compare` notes, and any crash or guard mismatch on the way."""
    start = time.process_time()
    refusals = mock.patch.object(Refused, "__init__", autospec=True, side_effect=Refused.__init__)
    with (
        refusals as refused,
        mock.patch("pymc.sample", side_effect=_NeedsPyMC),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            compare(verdict)
        except _NeedsPyMC:
            verdict.route = "mcmc"
        except Unsure as error:
            verdict.note("unsure", str(error))
        except Exception:
            verdict.note("crash", traceback.format_exc(limit=-4))
    # Every refusal counts, also one that the planner gets round and so never shows.
    for reason in {call.args[2] for call in refused.call_args_list if len(call.args) > 2}:
        if "differs from PyMC" in reason:
            verdict.note("guard", reason)
    verdict.seconds = time.process_time() - start
    return verdict


def _compare(draft, verdict):
    options, verdict.tags = {"draws": DRAWS // 4, "random_seed": verdict.seed}, draft.tags
    try:
        post = conjmc.posterior(draft.model)
        verdict.route, tree = post.route, post.sample(**options)
    except conjmc.NotConjugateError as error:
        if re.match("the model takes the mcmc route", str(error)):
            raise _NeedsPyMC from None
        post, tree = None, conjmc.sample(model=draft.model, progressbar=False, **options)
        verdict.route = tree["posterior"].attrs["conjmc_route"]
    draws, answers = flat_draws(tree), {}
    if post is not None:
        answers["one pass"] = _answer(draft, post)
        _check_quantiles(draft, post, draws, verdict)
        if updated := _in_batches(draft, post, verdict.seed):
            answers["in batches"], verdict.updated = _answer(draft, updated), True
            _check_batches(answers, {post.route, updated.route}, verdict)

    with np.errstate(all="ignore"):
        reference = oracle.solve(draft, np.random.default_rng(verdict.seed))
    verdict.method = reference.method
    if post is not None:
        _check_answer(draft, answers["one pass"], reference, verdict)
    own = np.concatenate([draws[name] for name in draft.reported])
    if not (z := largest_z(own, oracle.reported(draft, reference.draws))) < LARGEST_Z:
        verdict.note("wrong", f"the draws are off by {z:.1f} standard errors")


def flat_draws(tree):
    """Each variable as (elements, draws), chain after chain."""
    count = tree["posterior"].sizes["chain"] * tree["posterior"].sizes["draw"]
    return {
        name: np.moveaxis(x.values, (0, 1), (-2, -1)).reshape(-1, count)
        for name, x in tree["posterior"].data_vars.items()
    }


def _answer(draft, post):
    """The evidence, if there is one, and the moments of the variables that have them."""
    try:
        log_evidence = post.log_evidence
    except ValueError:
        log_evidence = np.nan
    means, sds = post.mean(), post.std()
    known = np.concatenate([np.full(node.value.size, node.name in means) for node in draft.free])
    mean, sd = (
        np.concatenate(
            [[], *(x[node.name].values.ravel() for node in draft.free if node.name in x)]
        )
        for x in (means, sds)
    )
    return log_evidence, mean, sd, known


def _differences(answer, log_evidence, mean, sd, least_sd=0):
    """Of the log evidence, and then of each element's moments in sds, less float64's spacing."""
    moved = np.maximum(np.abs(answer[1] - mean), np.abs(answer[2] - sd))
    same = ((answer[1] == mean) & (answer[2] == sd)) | (moved <= 1e-14 * np.abs(mean))
    with np.errstate(all="ignore"):
        return np.append(
            abs(answer[0] - log_evidence), np.where(same, 0, moved / np.maximum(sd, least_sd))
        )


def _allowed(route, size):
    return np.repeat(_TOLERANCES[route], [1, size])


def _check_answer(draft, answer, reference, verdict):
    if np.isnan(answer[0]) == draft.has_evidence:
        verdict.note("wrong", "the evidence is " + ("missing" if draft.has_evidence else "made up"))
    if reference.method == "chains":
        raise Unsure("chains give no evidence, and only rough moments")
    known = answer[3]
    mean, sd = reference.mean[known], np.sqrt(reference.variance[known])
    errors = reference.errors[np.append(True, known)]
    least_sd = np.concatenate(
        [np.full(n.value.size, _LEAST_DISCRETE_SD * bool(n.levels)) for n in draft.free]
    )
    gaps = _differences(answer, reference.log_evidence, mean, sd, least_sd[known])
    gaps[0] = gaps[0] if draft.has_evidence else 0
    sure = errors <= _LARGEST_ORACLE_ERROR[reference.method]
    margin = errors * (1 if reference.method == "importance" else 3)
    for i in np.flatnonzero(sure & sure[0] & ~(gaps <= _allowed(verdict.route, len(sd)) + margin))[
        :3
    ]:
        what = f"the moments of element {i - 1}" if i else "the log evidence"
        verdict.note("wrong", f"{what}: off by {gaps[i]:.2g}, oracle's error {errors[i]:.1g}")
    if not sure.all():
        verdict.note("unsure", f"the integral's error is {np.max(errors):.1g}")


def _check_quantiles(draft, post, draws, verdict):
    """The marginals must be those of conjmc's own draws, which are held to the oracle's."""
    means = post.mean()
    for node in (node for node in draft.free if node.name in means and not node.levels):
        own = draws[node.name].T.reshape(DRAWS, *node.value.shape[:-2])
        points = np.quantile(own, _LEVELS, axis=0)
        found = np.reshape([post[node.name].cdf(x) for x in points], (len(_LEVELS), -1))
        ranks = DRAWS * _LEVELS[:, None]
        chance = stats.beta.cdf(found, ranks, DRAWS - ranks)
        if not np.all((chance > 1e-8) & (chance < 1 - 1e-8)):
            verdict.note("wrong", f"the cdf of {node.name} is not that of its draws")


def _in_batches(draft, post, seed):
    """The posterior from the same rows, shuffled and cut in three. None if `update` refuses."""
    lengths = {len(values) for values in draft.batch.values()}
    if not draft.streams or len(lengths) > 1:
        return None
    rng = np.random.default_rng(seed)
    order = rng.permutation(lengths.pop())
    try:
        post = post.prior()
        for rows in np.split(order, np.sort(rng.integers(len(order) + 1, size=2))):
            post = post.update({name: values[rows] for name, values in draft.batch.items()})
        _ = post.route
    except (conjmc.NotConjugateError, ImproperError) as error:  # too few rows, or none
        draft.tags.append(f"update refused: {error}")
        return None
    return post


def _check_batches(answers, routes, verdict):
    first, second = answers.values()
    gaps = _differences(second, *first[:3]) if np.array_equal(first[3], second[3]) else [1, np.inf]
    gaps[0] = 0 if np.isnan([first[0], second[0]]).all() else gaps[0]
    if not np.all(gaps <= 2 * _allowed(max(routes), len(gaps) - 1)):
        verdict.note("wrong", f"in batches: off by {gaps[0]:.2g} and {np.max(gaps[1:]):.2g} sds")
