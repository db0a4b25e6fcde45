"""Heavy tails let a posterior side with either of two sources that conflict."""

import itertools

import numpy as np

from tests.random_models import expressions as ex
from tests.random_models.hard.pieces import effects, normal, scale, standardise_effects, tuned
from tests.random_models.pieces import times


def _heavy(d, nu, mu, sigma):
    """conjmc leaves `pm.Cauchy` to PyMC if there are over three unknowns."""
    if nu == 1 and sum(node.size for node in d.free) <= 3:
        return "Cauchy", {"alpha": mu, "beta": sigma}
    return "StudentT", {"nu": nu, "mu": mu, "sigma": sigma}


def _observe(d, y, nu, mu, sigma):
    family, parameters = _heavy(d, nu, mu, sigma)
    d.observe(family, y.shape, data=y, **parameters)


def prior_conflict(d, _):
    """A few readings lie many of the prior's scales from its centre."""
    unit, rows = d.unit(), d.pick(1, 1, 2, 3)
    centre, spread = unit * d.pick(0, 0, 50), unit * d.magnitude(-1.5, 1)
    distance = max(unit, spread) * d.magnitude(0.8, 3)
    y = centre + distance + unit * d.rng.normal(size=rows)
    nu = d.pick(1, 1, 2.0, 3.0)

    def odds_at(prior_nu):
        at_prior = -rows * (nu + 1) * np.log(distance / unit)
        return at_prior + prior_nu * np.log(distance / spread) + np.log(distance / unit)

    family, prior = _heavy(d, tuned(d, odds_at, 1, 30), centre, spread)
    mean = d.set_truth(d.variable(family, **prior), y.mean())
    d.start((mean, centre))
    d.scan((mean, centre + distance * np.linspace(-0.5, 1.5, 200)))
    if d.chance(0.25):  # Normal noise of unknown size, which is heavy-tailed once integrated
        variance = d.variable("InverseGamma", alpha=nu / 2 + 1, beta=unit**2)
        d.start((mean, centre), (d.set_truth(variance, unit**2), distance**2))
        d.observe("Normal", (rows,), data=y, mu=mean, sigma=ex.sqrt(variance))
    else:
        _observe(d, y, nu, mean, scale(d, unit, known=0.7))


def _robust_fit(design, y, nu, beta, sigma, is_free):
    """A few steps of EM: the log likelihood, but for a constant, and where it was reached."""
    for _ in range(12):
        weights = (nu + 1) / (nu + ((y - design @ beta) / sigma) ** 2)
        beta = np.linalg.solve((weights * design.T) @ design, (weights * design.T) @ y)
        squares = (y - design @ beta) ** 2
        sigma = np.sqrt(weights @ squares / len(y)) if is_free else sigma
    return -np.sum((nu + 1) / 2 * np.log1p(squares / sigma**2 / nu) + np.log(sigma)), beta, sigma


def _contaminated(d, design, nu, is_free, offsets=0.0):
    """Spoil some rows. Gives the design, the data, and two rival (coefficients, noise) fits.

    The design's first column is the intercept's, and the noise has unit scale.
    """
    rows, width = design.shape
    truth, noise = d.rng.normal(0, 2, width), d.rng.normal(size=rows)
    recorded, slope = design.copy(), np.eye(width)[-1]
    if width > 1 and d.choose(misrecorded=lambda: True, outliers=lambda: False):
        bad = np.arange(rows) < max(1, rows * d.rng.uniform(0.03, 0.12))
        recorded[bad, -1] = d.pick(lambda x: x + d.magnitude(1, 2), lambda x: 100 * x)(
            design[bad, -1]
        )

        def case(size):
            beta = truth * (1 - slope) + size * slope
            return design @ beta + noise, beta, beta * (1 - slope)

        low, high = 0.7, 30
    else:
        order, shift = d.rng.permutation(rows), d.magnitude(0.9, 1.7) * np.eye(width)[d.pick(0, -1)]

        def case(share):
            bad = order < share * rows
            return design @ truth + bad * (design @ shift) + noise, truth, truth + shift

        low, high = 0.1, 0.6

    def fits(setting):
        y, *starts = case(setting)
        spreads = (np.median(np.abs(y - recorded @ beta)) if is_free else 1.0 for beta in starts)
        pairs = zip(starts, spreads, strict=True)
        return y, [_robust_fit(recorded, y, nu, *pair, is_free) for pair in pairs]

    y, found = fits(tuned(d, lambda x: np.diff([fit[0] for fit in fits(x)[1]])[0], low, high))
    return recorded, y + offsets, [fit[1:] for fit in found]


def _noise(d, unit, nu):
    sigma = scale(d, unit, known=0.3)
    if d.chance(0.15):
        return d.set_truth(d.variable("Gamma", alpha=2.0, beta=d.pick(0.1, 0.5)), nu), sigma
    return nu, sigma


def _coefficients(d, design, fits, unit, sigma):
    """The linear predictor and its intercept, with a start at each fit."""
    size, width = d.unit(), design.shape[1]
    largest = unit * np.abs([beta for beta, _ in fits]).max()
    intercept = mean = normal(d, largest, truth=unit * fits[0][0][0])
    if width > 1:
        slopes = normal(d, largest / size, (width - 1,), unit * fits[0][0][1:] / size)
        mean = intercept + times(d, d.column(design[:, 1:] * size), slopes)
    for beta, spread in fits:
        pairs = [(intercept, unit * beta[0])]
        pairs += [(slopes, unit * beta[1:] / size)] if width > 1 else []
        d.start(*pairs)
        if sigma.names:
            is_log = d.node(sigma).family == "Normal"
            d.start(*pairs, (sigma, np.log(unit * spread) if is_log else unit * spread))
    return mean, intercept


def _design(d, rows, width):
    return np.column_stack([np.ones(rows), d.rng.normal(size=(rows, width - 1))])


def contaminated_regression(d, _):
    width, unit, nu = d.pick(1, 2, 2, 3, 3, 4, 6), d.unit(), d.pick(1, 1, 2.0, 3.0, 4.0)
    degrees, sigma = _noise(d, unit, nu)
    design = _design(d, d.pick(15, 30, 80) + 3 * width, width)
    design, y, fits = _contaminated(d, design, nu, bool(sigma.names))
    _observe(d, unit * y, degrees, _coefficients(d, design, fits, unit, sigma)[0], sigma)


def contaminated_hierarchy(d, _):
    """Random intercepts, with spoilt rows throughout or with one group that is split in two."""
    groups, each, unit, nu = d.pick(3, 4, 5), d.pick(6, 8, 12), d.unit(), d.pick(2.0, 3.0, 4.0)
    index, truth = np.tile(np.arange(groups), each), d.rng.normal(0, d.pick(0.5, 1.5), groups)
    degrees, sigma = _noise(d, unit, nu)
    if is_split := d.choose(split_group=lambda: True, spoilt_rows=lambda: False):
        design, gap = _design(d, len(index), d.pick(1, 2)), d.rng.uniform(8, 20)
        beta = d.rng.normal(0, 2, design.shape[1])
        y, fits = design @ beta + d.rng.normal(size=len(index)), [(beta, 1.0)]
        truth = 0.3 * gap * d.rng.normal(size=groups)
        truth[0] = -gap / 2
        y += truth[index]
        y[np.flatnonzero(index == 0)[: each // 2 + d.pick(0, 0, 1)]] += gap
    else:
        design = _design(d, len(index), d.pick(2, 3))
        design, y, fits = _contaminated(d, design, nu, bool(sigma.names), truth[index])
    mean, intercept = _coefficients(d, design, fits, unit, sigma)
    tau = scale(d, unit * (0.5 + truth.std()))
    variable, own = effects(d, "Normal", groups, tau, unit * truth)
    estimates, errors = unit * truth, sigma * (1.3 / each**0.5)
    if is_split:
        estimates[0], errors = 0, errors + unit * gap / 2 * np.eye(groups)[0]
        d.start((variable, d.at_truth(variable) * np.where(np.arange(groups), 1, -1)))
    else:  # a group may side with its spoilt rows, if it has many
        residuals = (y - design @ fits[0][0]).reshape(each, groups)
        low, middle, high = np.quantile(residuals, [0.25, 0.5, 0.75], axis=0, method="nearest")
        for side, alone in itertools.product((low, high), np.eye(groups + 1, groups, dtype=bool)):
            for beta, _ in fits:  # the effects make up for either intercept
                levels = np.where(alone, side, middle) + fits[0][0][0] - beta[0]
                shifted = d.at_truth(variable) / truth * levels
                d.start((intercept, unit * beta[0]), (variable, shifted))
    # The effects make up for the intercept's distance from the nearer of the rival fits.
    first, last = (unit * fits[i][0][0] for i in (0, -1))
    last = last if abs(last - first) > 5 * unit else first
    nearer = ex.where(ex.absolute(intercept - first) < ex.absolute(intercept - last), first, last)
    standardise_effects(d, variable, tau, estimates - (intercept - nearer), errors)
    _observe(d, unit * y, degrees, mean + own[d.column(index)], sigma)
