"""Runs conjmc on one model with a link, and keeps its errors so that they can be pooled."""

import contextlib
import time
import warnings

import numpy as np
from scipy import special

import conjmc
from tests.random_models import cache
from tests.random_models.features import LARGEST_Z, interval_z, largest_z, tail_z
from tests.random_models.judge import Verdict, flat_draws, logged, verdict_of
from tests.random_models.links import oracle
from tests.random_models.links.recipes import generate

_EVIDENCE_TOLERANCE = 0.05  # what conjmc promises, beside the oracle's own error
_EVIDENCE_EVERY = 10  # seeds, as it costs more than the draws
_FINE_NODES = 120
_TAIL = 0.01
_LEVELS = np.array([0.01, 0.03, 0.1, 0.5, 0.9, 0.97, 0.99])
ERRORS = ("mean", "sd", "lower tail", "upper tail")


def judge_links(seed, folder=None, **recipe):
    """`recipe` is as for `generate`, and `folder` keeps the oracle's answers."""

    def compare(verdict):
        d = generate(seed, **recipe)
        verdict.tags = d.tags
        with _watched(verdict) as messages:
            tree = conjmc.sample(model=d.model, random_seed=seed, progressbar=False)
        verdict.route, verdict.warned = tree["posterior"].attrs["conjmc_route"], len(messages) > 1
        reference = cache.kept(oracle.Reference, oracle.solve, d, seed, folder, "links")
        _check_draws(d, flat_draws(tree), reference, verdict)
        if d.groups and "wrong" in verdict.findings:  # few nodes can miss a noise scale near zero
            del verdict.findings["wrong"]
            with np.errstate(all="ignore"):
                reference = oracle.solve(d, np.random.default_rng(seed), _FINE_NODES)
            _check_draws(d, flat_draws(tree), reference, verdict)
        if seed % _EVIDENCE_EVERY == 0:
            _check_evidence(d, reference, verdict)

    return verdict_of(Verdict(seed, links=True), compare)


@contextlib.contextmanager
def _watched(verdict):
    """Notes the time, the warnings of NumPy that get out, and what conjmc says of its route."""
    start = time.process_time()
    with logged() as records, warnings.catch_warnings(record=True, action="always") as caught:
        try:
            yield records
        finally:
            verdict.sampling_seconds = time.process_time() - start
            verdict.reason = " ".join(record.getMessage() for record in records)
            for text in {
                f"{x.filename}:{x.lineno}: {x.message}"
                for x in caught
                if issubclass(x.category, RuntimeWarning)
            }:
                verdict.note("crash", text)


def _check_draws(d, draws, reference, verdict):
    names, counts = np.unique(reference.names, return_counts=True)
    counts = dict(zip(names, counts, strict=True))
    own = np.concatenate([draws[name][: counts[name]] for name in dict.fromkeys(reference.names)])
    if not np.isfinite(own).all():
        verdict.note("wrong", "some draws are not finite")
        return
    # On the oracle's normal scores, means and sds exist whatever the tails.
    expected = _scores(reference.draws, reference.draws)
    found = _scores(own, reference.draws)
    errors = _summaries(found) - _summaries(expected)
    roles = np.array([d.roles[name] for name in reference.names])
    verdict.errors = {str(role): errors[:, roles == role].mean(1).tolist() for role in set(roles)}
    worst = np.unravel_index(np.argmax(np.abs(errors) * [[1], [1], [10], [10]]), errors.shape)
    most = f"most in the {ERRORS[worst[0]]} of {reference.names[worst[1]]} ({errors[worst]:+.3f})"
    for what, z in {
        "the moments": largest_z(found, expected),
        "a share": interval_z(found, expected, _LEVELS).max(),
        "the tails": tail_z(found, expected),
    }.items():
        if not z < LARGEST_Z:
            kind = "flagged" if verdict.warned else "wrong"
            verdict.note(kind, f"{what}: off by {z:.1f} standard errors, {most}")


def _scores(draws, reference):
    ranks = [
        (np.searchsorted(row, x) + np.searchsorted(row, x, "right") + 1) / 2
        for x, row in zip(draws, np.sort(reference), strict=True)
    ]
    return special.ndtri(np.array(ranks) / (reference.shape[1] + 1))


def _summaries(scores):
    edge = special.ndtri(_TAIL)
    tails = [np.mean(scores < edge, 1), np.mean(scores > -edge, 1)]
    return np.array([scores.mean(1), scores.std(1), *tails])


def _check_evidence(d, reference, verdict):
    try:
        gap = conjmc.log_evidence(d.model, random_seed=verdict.seed) - reference.log_evidence
    except conjmc.NotConjugateError:
        verdict.tags.insert(2, "evidence refused")
    except ValueError as error:
        if "there is no evidence" not in str(error):
            raise
    else:
        verdict.evidence_error = float(gap)
        if not abs(gap) < _EVIDENCE_TOLERANCE + reference.error:
            verdict.note("wrong", f"the log evidence: off by {gap:.2g}")


def pooled(verdicts):
    """For each role: its models, the mean of each of `ERRORS`, and their standard errors."""
    errors = {}
    for verdict in (verdict for verdict in verdicts if not verdict.warned):
        for role, values in verdict.errors.items():
            errors.setdefault(role, []).append(values)
    return {
        role: (len(x), np.mean(x, 0), np.std(x, 0, ddof=1) / np.sqrt(len(x)))
        for role, x in sorted(errors.items())
        if len(x) > 1
    }
