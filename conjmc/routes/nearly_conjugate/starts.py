"""Starts from which to look for other modes of a field.

Modes differ in which rows count as outliers, in which priors give way, or in the scales. So each
start trusts some of the rows that are not concave for a few steps, or has scales of its own.
"""

from collections.abc import Sequence

import numpy as np

from conjmc.graph.read.likelihoods import likelihood_of
from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.design import Design
from conjmc.routes.nearly_conjugate.guide import Guide
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint
from conjmc.routes.nearly_conjugate.newton import approach, maximise

type Point = tuple[Array, Hyper]  # columns of the field, and their hyperparameters

_TRUSTING_STEPS, _CONCENTRATIONS = 3, 6
_KEPT = 0.55  # of the rows, in a step of least trimmed squares
_PRIOR_WEIGHT, _PRIOR_ENTRIES = 1e4, 3
_TOGETHER, _ALONE, _MOST_ALONE = (-3, -1.5, 1.5, 3, 6), (-3, 3), 4  # changes in log scales
_WIDER = np.array([3.0, 5.0, 5.0, 8.0])  # changes in the logs of the field's own scales


def repeated(hyper: Hyper, like: Array) -> Hyper:
    return hyper.take(np.zeros(like.shape[1], dtype=int))


def from_subsets(
    guide: Guide, x: Array, given: Sequence[Array], count: int, rng: np.random.Generator
) -> Array:
    """From near the mode `x`, from about where PyMC starts, and from the other `given` points."""
    joint, centre = guide.joint, guide.centre
    white = rng.standard_normal((joint.size, count)) * 10 ** rng.uniform(0, 1.5, count)
    starts = x + guide.given(centre).colour(white)
    starts[:, ::2] = given[0] + rng.uniform(-1, 1, starts[:, ::2].shape)
    starts = _within_support(joint, np.hstack([starts, *given[1:]]), x, centre)
    trusting = _trusting_at_random(joint, starts.shape[1], count, rng)
    starts = approach(trusting, starts, repeated(centre, starts), _TRUSTING_STEPS)
    starts = _within_support(joint, starts, x, centre)
    if joint.has_heavy_tails:
        fits = _without_outliers(joint, x, starts[:, : count // 4], centre)
        fits = np.hstack([fits, _with_priors(joint, x, centre, rng)])
        starts = np.hstack([starts, _within_support(joint, fits, x, centre)])
    return starts


def all_noise(joint: Joint, x: Array, origin: Array, rng: np.random.Generator) -> list[Point]:
    """Fits from the `origin`, at hyperparameters from the prior, with far wider noise than at `x`.

    Where priors conflict with the data, they may hold while the noise takes up the whole misfit.
    """
    scales, kinds = joint.log_scales, (likelihood_of(v.op) for v in joint.marginal.graph.observed)
    if not (joint.dimension and len(scales) and any(k and k.scale is not None for k in kinds)):
        return []
    starts = origin.repeat(len(_WIDER), axis=1)
    starts[scales] = x[scales] + _WIDER
    hyper = joint.hyper(joint.marginal.coordinates.scatter(rng, len(_WIDER)))
    ends = maximise(joint, starts, hyper)
    kept = np.flatnonzero(ends.converged & np.any(ends.x[scales] > x[scales] + 1, axis=0))
    return [(ends.x[:, kept], hyper.take(kept))] if len(kept) else []


def other_scales(guide: Guide, rng: np.random.Generator) -> Array:
    """Offsets of the hyperparameters, of all together and of a few alone."""
    dimension = guide.joint.dimension
    alone = np.eye(dimension)[rng.permutation(dimension)[: _MOST_ALONE * (dimension > 1)]]
    offsets = [np.outer(_TOGETHER, np.ones(dimension)), *(x * alone for x in _ALONE)]
    return np.asarray(np.vstack(offsets) * np.maximum(np.linalg.norm(guide.mode.root, axis=1), 1))


def _within_support(joint: Joint, starts: Array, mode: Array, hyper: Hyper) -> Array:
    """Drawn towards the mode until their density is not absurdly low."""
    floor, hyper = -1e4 * (1 + np.abs(joint.logp(mode, hyper))), repeated(hyper, starts)
    for _ in range(20):
        if (valid := joint.logp(starts, hyper) > floor).all():
            break
        starts = np.where(valid, starts, mode + np.nan_to_num(starts - mode) / 3)
    return starts


def _trusting_at_random(joint: Joint, starts: int, random: int, rng: np.random.Generator) -> Joint:
    """A quarter of the random starts, and all the others, trust every row."""
    rows = sum(block.rows for block in joint.blocks if not block.is_concave)
    least = min(0.5, 2 * joint.size / rows)
    shares = least * (0.7 / least) ** rng.random(starts)
    shares[3 * random // 4 :] = 1
    return joint.with_blocks(
        [
            block
            if block.is_concave or not block.is_by_row
            else block.reweighted((rng.random((block.rows, starts)) < shares) / shares)
            for block in joint.blocks
        ]
    )


def _without_outliers(joint: Joint, x: Array, others: Array, hyper: Hyper) -> Array:
    """Fits to rows that may be free of outliers, then steps of least trimmed squares.

    With many coefficients no random subset is. So these are the rows of low leverage, those on
    either side of the fit, and those that it or one of the `others` fits best or worst.
    """

    def first(design: Design, z: Array) -> Array:
        residuals = design(z[:, :1])
        ranked = [*_leverages(design), residuals, -residuals, -np.abs(residuals)]
        return np.hstack([*ranked, np.abs(design(z))])

    starts = np.hstack([x, others])
    z = joint.z(starts, repeated(hyper, starts))
    starts = np.hstack([x.repeat(5, axis=1), starts])
    hyper = repeated(hyper, starts)
    for step in range(_CONCENTRATIONS):
        blocks = []
        for block in joint.blocks:
            if block.residual is None or not block.is_by_row:
                blocks.append(block)
                continue
            design = block.designs[block.residual]
            scores = np.abs(design(z)) if step else first(design, z)
            blocks.append(block.reweighted(1.0 * (scores <= np.quantile(scores, _KEPT, axis=0))))
        starts = approach(joint.with_blocks(blocks), starts, hyper, 2 if step else 8)
        z = joint.z(starts, hyper)
    return starts


def _leverages(design: Design) -> list[Array]:
    """Each row's distance from the middle, in all the columns and in its farthest."""
    gaps = np.abs(design.dense - np.median(design.dense, axis=0))
    usual = np.quantile(gaps, 0.6, axis=0)
    scores = np.divide(gaps, usual, out=np.zeros(gaps.shape), where=usual > 0)
    return [np.sum(scores**2, axis=1)[:, None], scores.max(1, initial=0)[:, None]]


def _with_priors(joint: Joint, x: Array, hyper: Hyper, rng: np.random.Generator) -> Array:
    """Fits in which all heavy-tailed priors hold, or a random half. Their rows have few entries."""
    blocks = []
    for block in joint.blocks:
        if block.residual is None:
            blocks.append(block)
            continue
        design = block.designs[block.residual]
        entries = np.count_nonzero(design.dense, axis=1)
        entries += np.diff(design.thin.indptr) if len(design.rest) else 0
        holds = (entries <= _PRIOR_ENTRIES)[:, None] & (rng.random((block.rows, 2)) < [1, 0.5])
        blocks.append(block.reweighted(np.where(holds, _PRIOR_WEIGHT, 1.0)))
    starts = x.repeat(2, axis=1)
    return approach(joint.with_blocks(blocks), starts, repeated(hyper, starts), 8)
