"""A model's log evidence, on any route that can give it."""

import math
from collections.abc import Sequence

import numpy as np

from conjmc import limits
from conjmc.errors import NotConjugateError, Refused
from conjmc.graph.density.normalised import why_unnormalised
from conjmc.graph.model import ModelGraph
from conjmc.mcmc.importance import Estimate
from conjmc.numerics.parallel import one_blas_thread
from conjmc.plan import Planner
from conjmc.results.prior_support import why_prior_is_cut_off
from conjmc.routes.protocol import Part


def evidence_of(graph: ModelGraph, rng: np.random.Generator) -> Estimate:
    """Raises `ValueError` if there is none, and `NotConjugateError` if it cannot be had."""
    planner = Planner(graph)
    if reason := why_unnormalised(graph):
        planner.check_proper()
        raise no_evidence(reason)
    plan = planner.checked(rng)
    try:
        if plan.fallback:
            plan.fallback.log_evidence(rng)  # it refuses, so no other part need be estimated
        if reason := why_prior_is_cut_off(plan):
            raise no_evidence(reason)
        with one_blas_thread(), np.errstate(all="ignore"):
            solved = [part.log_evidence(rng) for part in plan.parts if not part.is_sampler]
            sampled = _sampled([part for part in plan.parts if part.is_sampler], rng)
    except Refused as refused:
        raise NotConjugateError(
            f"the log evidence cannot be had. {refused} The model takes the {plan.route} route. "
            f"{plan.reason}".strip()
        ) from None
    value, error = map(sum, zip(sampled, *solved, strict=True))
    return Estimate(float(value - graph.carried.log_normalizer), float(error))


def no_evidence(reason: str) -> ValueError:
    return ValueError(f"there is no evidence: {reason}")


def _sampled(parts: Sequence[Part], rng: np.random.Generator) -> Estimate:
    """Their sum. The errors of many parts add up, so the whole is then repeated and averaged."""
    rounds = list[list[Estimate]]()
    while True:
        rounds.append([part.log_evidence(rng) for part in parts])
        found = [estimate for estimates in rounds for estimate in estimates]
        error = math.hypot(*(x.error for x in found)) / len(rounds)
        if error <= limits.MAX_EVIDENCE_ERROR or len(rounds) >= len(parts):
            return Estimate(sum(x.value for x in found) / len(rounds), error)
