"""Hierarchies whose spread has two modes, or whose effects have heavy tails."""

import numpy as np

from tests.random_models import supports
from tests.random_models.hard.pieces import effects, normal, scale, standardise_effects, tuned


def two_scales(d, _):
    """The prior holds the groups' variance near zero, and the data hold it large."""
    groups, each, unit = d.pick(4, 6, 8), d.pick(2, 3, 4), d.unit()
    index, alpha, small = (
        np.tile(np.arange(groups), each),
        d.pick(0.5, 1.0, 2.0),
        d.magnitude(-5, -2),
    )
    pattern, noise = d.rng.normal(size=groups), d.rng.normal(size=groups * each)
    by_group = d.chance(0.3)
    sigma = scale(d, unit, known=0.4)

    def odds_at(size):
        y = (size * pattern[index] + noise).reshape(each, groups)
        within, between = each * y.var(0).sum(), each * groups * y.mean(0).var()
        gain = y.size / 2 * np.log1p(between / within) if sigma.names else between / 2
        cost = (groups - 1) / 2 * (1 + np.log(1 + between / groups))
        return gain - cost - alpha * np.log(size**2 / small)

    size = tuned(d, odds_at, 1, 30)
    if d.choose(precision=lambda: True, variance=lambda: False):
        x, power = d.variable("Gamma", alpha=alpha, beta=small * unit**2), -2
    else:
        x, power = d.variable("InverseGamma", alpha=alpha, beta=small * unit**2), 2
    tau = d.set_truth(x, (size * unit) ** power) ** (1 / power)
    d.scan((x, (unit * np.geomspace(1e-4, 300, 60)) ** power))
    mean = (
        normal(d, 3 * unit) + effects(d, "Normal", groups, tau, unit * pattern)[1][d.column(index)]
    )
    if by_group:
        ratios = d.set_truth(d.variable("LogNormal", (3,), mu=0.0, sigma=0.5), 1.0)
        sigma = sigma * ratios[d.column(index % 3)]
    y = unit * (size * pattern[index] + noise)
    d.observe("Normal", y.shape, data=y, mu=mean, sigma=sigma)


def student_t_effects(d, _):
    """A meta-analysis, at times with a study that is far from the others."""
    groups, unit, nu = d.pick(4, 5, 6, 8), d.unit(), d.pick(2.0, 3.0, 4.0, 7.0)
    errors, spread = unit * d.rng.uniform(0.7, 1.5, groups), unit * d.pick(0.3, 0.6, 1.5)
    truth = spread * d.rng.normal(size=groups)
    truth[0] += unit * d.pick(0, 0, 4, 7)
    y = truth + errors * d.rng.normal(size=groups)
    tau = scale(d, spread)
    variable, own = effects(d, "StudentT", groups, tau, truth, nu=nu)
    d.node(variable).support = supports.heavy_tailed((groups,))
    standardise_effects(d, variable, tau, y - np.median(y), 1.3 * errors)
    mean = d.maybe_named(normal(d, unit) + own)
    d.observe("Normal", (groups,), data=y, mu=mean, sigma=errors)
