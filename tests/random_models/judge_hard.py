"""Runs conjmc on one hard model: it may be right, or show that it is unsure, but not be wrong."""

import functools
import logging
import re

import arviz as az
import numpy as np

import conjmc
from conjmc.errors import ImproperError
from tests.random_models import cache
from tests.random_models.features import LARGEST_Z, interval_z, largest_z, percentiles, tail_z
from tests.random_models.judge import Verdict, flat_draws, logged, verdict_of
from tests.random_models.recipes import generate

_LARGEST_RHAT = 1.01
_EVIDENCE_TOLERANCE = 0.01  # beside the oracle's own error
_MEAN_TOLERANCE = 0.1  # in sds: six standard errors of the oracle's mean
_ORACLE_EFFECTIVE_DRAWS = 4000


def judge_hard(seed, kind=None, folder=None):
    """`kind` is a recipe to follow, and `folder` keeps the oracle's answers."""

    def compare(verdict):
        draft = generate(seed, kind, hard=True)
        verdict.tags = draft.tags
        reference = functools.cache(lambda: cache.reference(draft, seed, folder))
        _check_posterior(draft, reference, verdict)
        _check_draws(draft, reference, verdict)

    return verdict_of(Verdict(seed, hard=True), compare)


def outcome(verdict):
    """One word for each model. `declined` ones were left to `pm.sample`."""
    found = (kind for kind in ("wrong", "crash", "unsure", "flagged") if kind in verdict.findings)
    return next(found, "declined" if verdict.route == "mcmc" else "right")


def _check_draws(draft, reference, verdict):
    with logged() as records:
        tree = conjmc.sample(model=draft.model, random_seed=verdict.seed, progressbar=False)
    verdict.route, draws = tree["posterior"].attrs["conjmc_route"], flat_draws(tree)
    if broken := [name for name, x in draws.items() if not np.isfinite(x).all()]:
        verdict.note("wrong", f"{', '.join(broken)} is not finite")
        return
    own = np.concatenate([draws[name] for name in draft.reported])
    names = [name for name in draft.reported for _ in draws[name]]
    warnings = [x.getMessage() for x in records if x.levelno >= logging.WARNING]
    chains = own.reshape(len(own), tree["posterior"].sizes["chain"], -1)
    verdict.warned = any(re.search(r"\br[-_]?hat", x, re.IGNORECASE) for x in warnings) or any(
        az.rhat(x) > _LARGEST_RHAT for x in chains if np.ptp(x)
    )
    by_element = interval_z(own, reference().draws)
    for what, z in {
        f"a share of {names[by_element.argmax()]}": by_element.max(),
        "the tails": tail_z(own, reference().draws),
        "the moments": largest_z(own, reference().draws),
    }.items():
        if not z < LARGEST_Z:
            kind = "flagged" if verdict.warned else "wrong"
            verdict.note(kind, f"{what}: off by {z:.1f} standard errors")


def _check_posterior(draft, reference, verdict):
    """It has no chains to disagree, so it must be right or refuse."""
    try:
        post = conjmc.posterior(draft.model)
    except conjmc.NotConjugateError:
        return
    verdict.route = post.route
    try:
        log_evidence = post.log_evidence
    except ImproperError:
        raise
    except ValueError:
        pass
    else:
        gap = abs(log_evidence - reference().log_evidence)
        if not (draft.has_evidence and gap < _EVIDENCE_TOLERANCE + reference().error):
            verdict.note("wrong", f"the log evidence: off by {gap:.2g}")
    means, sds, start = post.mean(), post.std(), 0
    for name, expression in draft.reported.items():
        shape = np.shape(draft.at_truth(expression))
        draws = reference().draws[start : (start := start + int(np.prod(shape)))]
        if name in means and name in draft.truth:
            # A mode too light for the oracle's draws can move a mean, but then also widens the sd.
            unit = np.maximum(draws.std(1), sds[name].values.ravel())
            gap = np.max(np.abs(means[name].values.ravel() - draws.mean(1)) / unit)
            if not gap < _MEAN_TOLERANCE:
                verdict.note("wrong", f"the mean of {name}: off by {gap:.2g} sds")
            if not (z := _cdf_z(post[name], shape, draws)) < LARGEST_Z:
                verdict.note("wrong", f"the cdf of {name}: off by {z:.1f} standard errors")


def _cdf_z(marginal, shape, draws):
    edges = percentiles(draws).T[[1, 3, 10, 30, 50, 70, 90, 97, 99]]
    found = np.array([np.ravel(marginal.cdf(x.reshape(shape))) for x in edges])
    expected = (draws <= edges[..., None]).mean(2)
    errors = np.sqrt((expected * (1 - expected) + 1e-3) / _ORACLE_EFFECTIVE_DRAWS)
    return np.max(np.abs(found - expected) / errors)
