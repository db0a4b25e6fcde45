"""Checks the Gibbs sampler's conditionals against PyMC's own log density."""

from collections.abc import Callable

import numpy as np

from conjmc.eliminate.guard import agrees, log_joint, mismatch
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.hamiltonian import HamiltonianSweep
from conjmc.routes.factor.kernels.shifts import Shifts
from conjmc.routes.factor.kernels.triangle import Triangle
from conjmc.routes.factor.read.component import FactorComponent


def check_conditionals(part: FactorComponent, loadings: Array, tau: Array) -> None:
    """Redraw each block in turn; PyMC's density must change as the block's conditional does."""
    model, rng = part.model, np.random.default_rng(0)
    given, loadings, tau = Conditionals(model, model.table), loadings[None], tau[None]
    score_noise = rng.standard_normal((2, 1, len(model.table.pattern), model.latent))
    loading_noise = rng.standard_normal((2, *loadings.shape)) * model.free
    first = given.scores(loadings, tau, score_noise[0])  # as for the result, then as in a sweep
    scores = given.scores_from(given.score_terms(loadings, tau), score_noise[1])
    design = given.with_fixed(scores)
    second, third = (given.loadings(design, tau, noise, loadings) for noise in loading_noise)
    squares = given.squares(design, third)
    later = part.prior.update(tau, model.n_terms, squares, rng)
    before, after = (
        part.prior.log_conditional(np.log(x[:, 1:]), model.n_terms, squares).sum()
        for x in (tau, later)
    )

    states = [
        (loadings, tau, first),
        (loadings, tau, scores),
        (second, tau, scores),
        (third, tau, scores),
        (third, later, scores),
    ]
    logps, sizes = zip(*(_by_pymc(part, *state) for state in states), strict=True)
    gaps = {
        "scores": logps[1] - logps[0] - _noise_change(score_noise),
        "loadings": logps[3] - logps[2] - _noise_change(loading_noise),
        "precisions": logps[4] - logps[3] - (after - before),
    }
    # Each of these moves says what it adds to the log density.
    for block, move in _joint_moves(part).items():
        point = design.copy(), third.copy(), tau.copy()
        gain = move(*point, given.moments(design), rng)
        logp, _ = _by_pymc(part, point[1], point[2], point[0][..., : model.latent])
        gaps[block] = logp - logps[3] - gain[0]
    # Data at a large offset leaves each residual with fewer digits.
    digits = np.finfo(float).eps * np.sqrt(model.table.squares @ model.noise.at(tau)[0])
    for block, gap in gaps.items():
        _require(part, f"conditional of the {block}", gap, max(sizes), 256 * digits)


def _joint_moves(part: FactorComponent) -> dict[str, Callable[..., Array]]:
    model, moves = part.model, dict[str, Callable[..., Array]]()
    if model.shared.any():
        moves["shared coefficients"] = lambda *arguments: Shifts(model)(*arguments)[1]
    if model.diagonal:
        moves["positive loadings"] = Triangle(model, part.prior)
    return moves


def check_density(part: FactorComponent, sweep: HamiltonianSweep, tau: Array) -> None:
    """The density that the Hamiltonian steps accept by must change as PyMC's does."""
    model, rng, gaps, tau = part.model, np.random.default_rng(0), [], tau[None].copy()
    auxiliary, cells = sweep.items.auxiliary, model.table.sizes @ model.table.counts
    counts = model.n_terms - np.bincount(model.noise.index, cells, model.unknowns)  # of the priors
    for _ in range(2):
        design = sweep.design(rng.normal(0, 0.5, (1, *part.places.scores.shape)))
        sizes = 0.3 / np.maximum(np.abs(design[0]).max(1), 1) / np.sqrt(len(design[0]))
        loadings = model.centre[None] + model.free * rng.normal(0, sizes, model.free.shape)
        loadings += model.shared * rng.normal(0, sizes) / np.abs(model.shared).max(0, initial=1)
        sweep.normal.fit(design, loadings, tau)
        scores = design[:, : model.latent].mT
        squares = model.squares(scores, loadings)
        terms = (model.loading_prior, loadings - model.centre), (model.score_prior, scores)
        fixed = sum(np.sum(prior.at(tau) * x**2, where=prior.index == 0) for prior, x in terms)
        unknown = part.prior.log_conditional(np.log(tau[:, 1:]), counts, squares).sum()
        logp, size = _by_pymc(part, loadings, tau, scores)
        gaps.append(logp - (sweep.log_likelihood(design, loadings, tau)[0] + unknown - fixed / 2))
        squares = model.squares(scores, loadings, sweep.normal.squares(design, loadings))
        tau = part.prior.update(tau, model.n_terms, squares, rng)
        free = auxiliary.unconstrained(tau) + rng.normal(0, 0.03, len(auxiliary))
        tau = _within_bounds(part, tau, auxiliary.places, auxiliary.constrained(free)[:, 1:])
    # The density of a large count is a small difference of terms as large as y log y.
    y = np.abs(model.table.values[:, sweep.items.columns])
    digits = np.finfo(float).eps * np.sum(y * np.log1p(y))
    _require(part, "density", gaps[1] - gaps[0], size, 16 * digits)


def _within_bounds(part: FactorComponent, tau: Array, places: Array, logs: Array) -> Array:
    """With these `logs` at those of the `places` whose priors allow them."""
    moved = tau.copy()
    moved[:, places] = np.exp(logs)
    is_allowed = part.prior.log_prior(np.log(moved[:, 1:])) > -np.inf
    moved[:, 1:] = np.where(is_allowed, moved[:, 1:], tau[:, 1:])
    return moved


def _by_pymc(
    part: FactorComponent, loadings: Array, tau: Array, scores: Array
) -> tuple[float, float]:
    point = part.variables(loadings, tau, scores, np.random.default_rng(0))
    log_density, size = log_joint(part.graph, {name: x[0, ...] for name, x in point.items()})
    return log_density + part.log_correction(tau[0], scores[0]), size


def _require(
    part: FactorComponent, what: str, gap: float, size: float, rounding: float = 0
) -> None:
    if not agrees(gap, size, rounding):
        raise mismatch((v.name for v in part.graph.free), f"The factor model's {what}", gap)


def _noise_change(noise: Array) -> float:
    return float(np.sum(noise[0] ** 2) - np.sum(noise[1] ** 2)) / 2
