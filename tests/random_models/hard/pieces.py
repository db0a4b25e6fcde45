"""What the hard kinds share: noise, nuisance terms, and data that sets the odds of two modes."""

import numpy as np
from scipy import optimize

from tests.random_models import expressions as ex
from tests.random_models import pieces


def log_odds(d):
    """Of a rival mode, to aim at."""
    size = d.choose(
        even=lambda: d.rng.uniform(0, 1),
        uneven=lambda: d.rng.uniform(1, 4),
        overwhelming=lambda: d.rng.uniform(6, 40),
    )
    return size * d.pick(-1, 1)


def tuned(d, odds_at, low, high):
    """The setting at which the rough log odds `odds_at` are as wanted, or else the nearer end."""
    wanted = log_odds(d)
    misses = [odds_at(end) - wanted for end in (low, high)]
    if misses[0] * misses[1] > 0:
        return (low, high)[np.abs(misses).argmin()]
    return optimize.brentq(lambda x: odds_at(x) - wanted, low, high, rtol=1e-3)


def contested(d, main, rival, designs, noise=None):
    """`main`, some of `rival`, and unit noise, such that two lists of designs compete to fit it.

    `noise` is the model's, which decides how a sum of squares counts.
    """
    base = main + d.rng.normal(size=len(main))
    bases = [np.linalg.qr(np.array(own, float))[0] for own in designs]

    def odds_at(size):
        y = base + size * rival
        first, second = (y @ y - ((y @ basis) ** 2).sum(1).max() for basis in bases)
        if noise is not None and noise.names:
            return len(y) / 2 * np.log(first / second)
        return (first - second) / 2

    return base + tuned(d, odds_at, 0.2, 3) * rival


def scale(d, size, known=0.0):
    """A standard deviation whose truth is `size`. It is fixed with probability `known`."""
    if d.chance(known):
        return ex.lift(size)
    if d.chance(0.4):
        return d.set_truth(d.variable("HalfNormal", sigma=size * d.magnitude(0.3, 1.3)), size)
    x = pieces.positive(d, size * d.rng.uniform(1, 3), heavy=True)
    return d.set_truth(x, np.log(size) if d.node(x).family == "Normal" else size)


def normal(d, size, shape=(), truth=None):
    """A coefficient whose prior is somewhat wider than `size`."""
    x = d.variable("Normal", shape, sigma=size * d.magnitude(0.1, 0.8))
    return x if truth is None else d.set_truth(x, truth)


def covariates(d, rows, unit):
    """Often none: a term with Normal coefficients, and its true values."""
    if d.chance(0.7):
        return 0.0, 0.0
    width = d.pick(1, 2, 3)
    design, truth = d.rng.normal(size=(rows, width)), unit * d.rng.normal(size=width)
    return pieces.times(d, d.column(design), normal(d, unit, (width,), truth)), design @ truth


def positions(d, rows):
    """Sorted places in (0, 1), evenly spaced or not."""
    return d.choose(
        regular=lambda: (np.arange(rows) + 0.5) / rows,
        irregular=lambda: np.sort(d.rng.random(rows)),
    )


def standardise_effects(d, effects, tau, estimates, errors):
    """`effects` are about Normal(0, `tau`), or are standardised and then multiplied by it.

    The data measure the scaled ones at about `estimates`, give or take `errors`.
    """
    node, errors, estimates = d.node(effects), ex.lift(errors), ex.lift(estimates)
    centred = bool(node.parameters["sigma"].names)

    def standardise(values):
        spread, error = tau.array(values), errors.array(values)
        kept = spread**2 / (spread**2 + error**2)
        unit = 1 if centred else spread
        return kept * estimates.array(values) / unit, np.sqrt(kept) * error / unit

    node.standardise = standardise


def effects(d, family, groups, tau, truth, **parameters):
    """The variable and the effects of the groups, centred or not."""
    if d.choose(centred=lambda: True, non_centred=lambda: False):
        x = d.set_truth(d.variable(family, (groups,), mu=0.0, sigma=tau, **parameters), truth)
        return x, x
    z = d.variable(family, (groups,), mu=0.0, sigma=1.0, **parameters)
    return z, d.set_truth(z, truth / d.at_truth(tau)) * tau
