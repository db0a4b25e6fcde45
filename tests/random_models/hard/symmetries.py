"""Modes that are mirror images or relabellings of each other, exactly or nearly."""

import itertools

import numpy as np

from tests.random_models import expressions as ex
from tests.random_models.hard.pieces import covariates, log_odds, normal, scale
from tests.random_models.pieces import times


def signed(d, truth):
    """A Normal variable. Half of the time its prior's mean sets odds on the mirror image."""
    sigma = np.abs(truth).max() * d.magnitude(0, 0.7)
    odds = log_odds(d) if d.chance(0.5) else 0.0
    mean = np.clip(odds * sigma**2 * truth / (2 * np.sum(truth**2)), -3 * sigma, 3 * sigma)
    return d.set_truth(d.variable("Normal", np.shape(truth), mu=mean, sigma=sigma), truth)


def even_function(d, _):
    """Only the size of a signed unknown, or of a linear predictor, is measured."""
    rows, unit, size, width = d.pick(6, 15, 40), d.unit(), d.unit(), d.pick(1, 1, 2, 3, 5)
    truth = size * d.rng.uniform(0.5, 2, width) * d.rng.choice([-1, 1], width)
    rows += 4 * width
    if width == 1:
        x = signed(d, truth := truth[0])
        inner = x * d.column(d.rng.uniform(0.5, 1.5, rows) / size)
    else:
        x = signed(d, truth)
        inner = times(d, d.column(d.rng.normal(size=(rows, width)) / size / width**0.5), x)
    d.start((x, -truth))
    even = d.choose(
        power=lambda: inner**2,
        square=lambda: ex.square(inner),
        self_product=lambda: inner * inner,
        absolute=lambda: ex.absolute(inner),
        hypotenuse=lambda: ex.sqrt(0.25 + inner**2),
    )
    if width < 4 and d.chance(0.3):
        d.choose(
            poisson=lambda: d.observe("Poisson", (rows,), complete=True, mu=1 + 20 * even),
            spread=lambda: d.observe("Normal", (rows,), complete=True, sigma=unit * (0.1 + even)),
        )
        return
    gain = unit * d.magnitude(0.3, 1.3)
    mean = normal(d, unit) + gain * d.maybe_named(even) + covariates(d, rows, unit)[0]
    d.observe("Normal", (rows,), complete=True, mu=mean, sigma=scale(d, unit, known=0.3))


def product(d, _):
    """A signed factor multiplies a coefficient, or a whole set of effects."""
    rows, unit, size, groups = d.pick(12, 25, 50), d.unit(), d.unit(), d.pick(1, 1, 3, 5)
    truth = size * d.rng.uniform(0.7, 2)
    factor = signed(d, truth)
    d.start((factor, -truth))
    effects = d.variable("Normal", (groups,), mu=d.pick(0.0, 0.0, 0.3), sigma=1.0)
    index = d.column(d.rng.integers(groups, size=rows))
    x = d.column(d.rng.normal(size=rows) * unit / size * d.magnitude(0, 1))
    mean = d.maybe_named(effects * factor)[index] * x
    if d.chance(0.3):  # a second signed factor, and so four modes
        other = signed(d, 1.0)
        mean = mean * other
        d.start((other, -1.0))
        d.start((other, -1.0), (factor, -truth))
        # The data may fix only their product, along four long arms.
        sizes = np.outer([-1, 1], np.geomspace(1e-3, 30, 24)).ravel()
        d.scan((factor, truth * np.sort(sizes)), (other, np.sort(sizes)))
    mean = mean + normal(d, unit)
    d.observe("Normal", (rows,), complete=True, mu=mean, sigma=scale(d, unit, known=0.3))


def mixture(d, _):
    """Up to three unknowns. The data may have more clusters than the model has components."""
    rows, unit, parts = d.pick(12, 30, 80), d.unit(), d.pick(2, 2, 2, 3)
    clusters = max(parts, d.pick(2, 2, 3))
    centres = (np.arange(clusters) - d.rng.uniform(0, clusters - 1)) * d.rng.uniform(2.5, 8) * unit
    labels = d.rng.choice(clusters, rows, p=d.rng.dirichlet(np.full(clusters, 8)))
    y = centres[labels] + unit * d.rng.normal(size=rows)
    tilt = d.pick(0, 0, 0.2, 1) * np.ptp(centres) * np.linspace(-0.5, 0.5, parts)
    means = d.variable("Normal", (parts,), mu=tilt, sigma=np.ptp(centres) * d.magnitude(0, 0.7))
    d.set_truth(means, centres[:parts])
    for chosen in itertools.permutations(centres, parts):
        d.start((means, chosen))
    w, sigma = d.rng.dirichlet(np.full(parts, d.pick(1e9, 300, 20))), np.full(parts, unit)
    if parts == 2 and d.chance(0.4):
        share = d.set_truth(d.variable("Beta", alpha=d.pick(2.0, 3.0), beta=2.0), 0.5)
        w = ex.stack([share, 1 - share])
    elif parts == 2 and d.chance(0.5):
        sigma = scale(d, unit) * np.ones(parts)
    d.observe("NormalMixture", (rows,), data=y, w=w, mu=means, sigma=sigma)


def spike_and_slab(d, _):
    """Each coefficient has a narrow mode at zero, and a wide one at its estimate."""
    rows, unit, width = d.pick(15, 40), d.unit(), d.pick(1, 2, 3, 3)
    design, error = d.rng.normal(size=(rows, width)), unit / np.sqrt(rows)
    truth = error * d.rng.uniform(1, 5, width) * d.rng.choice([-1, 1], width)
    share, spreads = d.pick(0.5, 0.8), error * np.array([d.magnitude(-2.5, -0.7), 8])
    prior = {"w": np.array([share, 1 - share]), "mu": np.zeros(2), "sigma": spreads}
    beta = d.set_truth(d.variable("NormalMixture", (width,), **prior), truth)
    mean = normal(d, unit) + times(d, d.column(design), beta)
    for included in itertools.product([0, 1], repeat=width):
        d.start((beta, truth * included))
    d.observe("Normal", (rows,), complete=True, mu=mean, sigma=scale(d, unit, known=0.3))
