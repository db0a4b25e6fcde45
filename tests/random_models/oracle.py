"""A draft's posterior by brute force. It shares no code with conjmc."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from tests.oracles import STABILISED, UNCOMPILED, log_joint
from tests.random_models import importance, integration, search
from tests.random_models.features import features
from tests.random_models.integration import CHAINS, DRAWS, Unsure
from tests.random_models.target import Target

METHODS = ("algebra", "grid", "importance", "chains")
_GLOBAL_DRAWS = 8192


@dataclass(frozen=True)
class Reference:
    """`mean` and `variance` have the free variables end to end; `errors` is as in `Integral`.

    `method` is the least accurate one used.
    """

    method: str
    log_evidence: float
    mean: np.ndarray
    variance: np.ndarray
    errors: np.ndarray
    draws: dict


@dataclass(frozen=True)
class GlobalReference:
    """`error` is six standard errors of the log evidence. `draws` are as from `reported`."""

    log_evidence: float
    error: float
    draws: np.ndarray


def solve(draft, rng):
    """Raises `Unsure` if any of its own checks fails."""
    discrete = [node for node in draft.free if node.levels]
    cases = [
        _solve_case(Target(draft, {n.name: x for n, x in zip(discrete, own, strict=True)}), rng)
        for own in itertools.product(*(node.levels for node in discrete))
    ]
    reference = _mixed(cases, rng) if discrete else cases[0]
    _check_against_pymc(draft, reference.draws)
    if reference.method == "chains":
        _check_chains(features(reported(draft, reference.draws)))
    return reference


def solve_globally(draft, rng):
    """For a posterior with any number of modes. Raises `Unsure` if any of its own checks fails."""
    target = Target(draft, {})
    if len(target.start):
        mixture = importance.cover(target.log_density, *search.explore(target, rng), rng)
        points, weights, log_evidence, error = importance.sample(target.log_density, mixture, rng)
        points = points[integration.resample(weights, _GLOBAL_DRAWS, rng)]
    else:
        points = np.empty((_GLOBAL_DRAWS, 0))
        [log_evidence], error = target.log_density(points[:1]), 0.0
    parts = [_draw_inner(target, own, rng)[0] for own in np.split(points, 16)]
    draws = {name: np.concatenate([part[name] for part in parts], -2) for name in parts[0]}
    _check_against_pymc(draft, draws)
    return GlobalReference(log_evidence, error, reported(draft, draws))


def reported(draft, draws):
    """The variables and Deterministics to compare, as (elements, draws)."""
    values = (x.array(draws) for x in draft.reported.values())
    return np.concatenate([x.reshape(-1, x.shape[-2]) for x in values])


def _solve_case(target, rng):
    start = target.start
    [height], mean, variance = target.moments(start[None])
    total = Reference("algebra", height, mean[:, 0], variance[:, 0], np.zeros(1 + len(mean)), {})
    points, blocks = np.tile(start, (DRAWS, 1)), []
    if len(start):
        scales = integration.widths(target.log_density, start)
        blocks = _independent_blocks(target, scales, rng)
    # Each block moves the density, and its own elements' moments, from their values at the start.
    for block in blocks:
        own = _integrate(target, block, scales[block], rng)
        moved = (own.mean != mean[:, 0]) | (np.abs(own.variance / variance[:, 0] - 1) > 1e-12)
        points[:, block] = own.points
        share = np.append(1, np.where(moved, np.sqrt(own.variance), 0))
        total = Reference(
            max(total.method, own.method, key=METHODS.index),
            total.log_evidence + (own.log_mass - height),
            total.mean + (own.mean - mean[:, 0]),
            total.variance + (own.variance - variance[:, 0]),
            total.errors + np.where(share == 0, 0, own.errors * share),
            {},
        )
    errors = np.where(total.errors == 0, 0, total.errors / np.append(1, np.sqrt(total.variance)))
    if len(blocks) > 1:
        _check_blocks(target, blocks, points[:: DRAWS // 64])
    draws, rounding = _draw_inner(target, points, rng)
    return replace(total, errors=errors + rounding, draws=draws)


def _draw_inner(target, points, rng):
    """All the variables at these outer points, and the rounding error of the log density."""
    distinct, which = np.unique(points, axis=0, return_inverse=True)
    conditional = target.at(distinct)
    draws, log_conditional = conditional.draw(rng, which)
    # Bayes' rule holds at every draw only if the inner variables have the distribution assumed.
    gaps = target.draft.log_joint(draws) - log_conditional - conditional.log_density[which]
    if not np.quantile(np.nan_to_num(np.abs(gaps), nan=np.inf), 0.99, method="higher") < 1e-3:
        raise Unsure("the conditional breaks Bayes' rule")
    return draws, np.median(np.abs(gaps))


def _independent_blocks(target, scales, rng):
    """Coordinates are linked if they interact in the log density, or move the same element."""
    size, linked = len(scales), False
    eye = np.eye(size)
    for _ in range(4):
        base, step = (
            target.start + scales * rng.normal(size=size),
            2 * scales * rng.normal(size=size),
        )
        points = base + step * np.vstack([0 * eye[0], eye, (eye[:, None] + eye).reshape(-1, size)])
        heights, means, variances = target.moments(points)
        single, pairs = heights[1 : size + 1], heights[size + 1 :].reshape(size, size)
        linked |= ~(np.abs(pairs - single - single[:, None] + heights[0]) < 1e-6)
        shifts, growth = (np.abs(x[:, 1 : size + 1] - x[:, :1]) for x in (means, variances))
        spread = shifts.max(1, keepdims=True) + np.sqrt(variances[:, :1])
        moves = (shifts > 1e-8 * spread) | (growth > 1e-8 * spread**2)
        linked |= moves.T @ moves
    count, labels = sparse.csgraph.connected_components(linked)
    return [np.flatnonzero(labels == label) for label in range(count)]


def _check_blocks(target, blocks, points):
    """At posterior draws, the blocks' effects must add, and no two may move the same element."""
    at_start, together = target.moments(target.start[None]), target.moments(points)
    apart = [target.moments(_embedded(target, block, points[:, block])) for block in blocks]
    sd = np.sqrt(together[1].var(1) + together[2].mean(1))[:, None]
    for i, unit in enumerate([1, sd, sd**2]):
        effects = np.abs([own[i] - at_start[i] for own in apart]) > 1e-6 * unit
        gaps = together[i] - at_start[i] - sum(own[i] - at_start[i] for own in apart)
        if not np.all(np.abs(gaps) <= 1e-5 * unit) or (i == 1 and effects.sum(0).max() > 1):
            raise Unsure("the blocks are not independent")


def _embedded(target, block, points):
    whole = np.tile(target.start, (len(points), 1))
    whole[:, block] = points
    return whole


def _integrate(target, block, scales, rng):
    def height(points):
        return target.log_density(_embedded(target, block, points))

    def evaluate(points):
        return target.moments(_embedded(target, block, points))

    start = target.start[block]
    frame, log_mass = integration.fit_frame(height, start, scales, rng)
    if not np.array_equal(target.start, target.second_start):
        other, other_mass = integration.fit_frame(height, target.second_start[block], scales, rng)
        if other_mass > log_mass + 40:
            frame = other
        elif other_mass > log_mass - 40 and np.linalg.norm(frame.whiten(other.centre[None])) > 4:
            if len(block) > 3:
                raise Unsure("two modes in many dimensions")
            return integration.on_two_grids(evaluate, [frame, other], rng)
    if len(block) <= 3:
        return integration.on_grid(evaluate, frame, rng)
    sampled = integration.by_importance(evaluate, frame, rng)
    return sampled or integration.by_chains(height, frame, start, rng)


def _mixed(cases, rng):
    fields = ("log_evidence", "mean", "variance", "errors")
    *summary, which = integration.mix(*([getattr(c, f) for c in cases] for f in fields), rng)
    draws = {n: np.choose(which, [case.draws[n] for case in cases]) for n in cases[0].draws}
    return Reference(max((case.method for case in cases), key=METHODS.index), *summary, draws)


def _check_against_pymc(draft, draws):
    """The SciPy density must be the model's, at the truth and at two posterior draws."""
    pymc_log_joint = log_joint(draft.model, STABILISED if draft.overflows else UNCOMPILED)
    gaps = {
        f"{node.name}_unobserved": node.value[node.missing][:, 0, 0]
        for node in draft.observed
        if node.missing is not None
    }
    for values in [draft.truth, *({n: x[..., [i], :] for n, x in draws.items()} for i in (0, -1))]:
        values = {node.name: _exactly(node, values[node.name]) for node in draft.free}
        [own] = draft.log_joint(values, with_gaps=False)
        try:
            theirs = pymc_log_joint({name: x[..., 0, 0] for name, x in values.items()} | gaps)
        except NotImplementedError as error:  # as for an MvNormal with no rows
            raise Unsure("PyTensor cannot run PyMC's density uncompiled") from error
        if not abs(own - theirs) < 1e-5 + 2e-7 * abs(own):  # PyMC holds some constants as float32
            raise Unsure(f"the SciPy density is not PyMC's: {own} against {theirs}")


def _exactly(node, value):
    """PyMC holds a zero sum to an absolute tolerance, which rounding breaks in large units."""
    if node.family != "ZeroSumNormal":
        return value
    return np.concatenate([value[:-1], -value[:-1].cumsum(0)[-1:]])


def _check_chains(values):
    """The two sets of starts must agree, as must early and late draws, and chains must mix."""
    chains = values.reshape(len(values), CHAINS, -1)
    means = chains.mean(2)
    early, late = (half.mean(2) for half in np.split(chains, 2, axis=2))
    for contrast in (np.subtract(*np.split(means, 2, axis=1)), early - late):
        errors = contrast.std(1, ddof=1) / np.sqrt(contrast.shape[1])
        if np.any(np.abs(contrast.mean(1)) > 5 * errors):
            raise Unsure("the chains disagree")
    if np.any(means.var(1) / CHAINS > values.var(1) / 400):
        raise Unsure("the chains have under 400 effective draws")
