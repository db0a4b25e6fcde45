"""Links written out by hand, where `exp` overflows but PyMC's rewritten graph does not."""

import numpy as np
import pytensor.tensor as pt
from scipy import special

from tests.random_models import expressions as ex
from tests.random_models.hard.pieces import normal, scale
from tests.random_models.pieces import times

_LIMIT = np.log(np.finfo(float).max)

# For each function: a stable NumPy version, and spellings. Vectors lie along the last axis.
SPELLINGS = {
    "softplus": (
        lambda x: np.logaddexp(0, x),
        [lambda x: pt.log1p(pt.exp(x)), lambda x: pt.log(1 + pt.exp(x))],
    ),
    "sigmoid": (
        special.expit,
        [lambda x: pt.exp(x) / (1 + pt.exp(x)), lambda x: 1 / (1 + pt.exp(-x))],
    ),
    "logsumexp": (
        lambda x: np.logaddexp.reduce(x, -3),
        [lambda x: pt.log(pt.exp(x).sum(-1)), lambda x: pt.log(pt.sum(pt.exp(x), axis=-1))],
    ),
    "logaddexp": (np.logaddexp, [lambda x, y: pt.log(pt.exp(x) + pt.exp(y))]),
    "softmax": (
        lambda x: special.softmax(x, -3),
        [lambda x: pt.exp(x) / pt.exp(x).sum(-1, keepdims=True)],
    ),
}


def _by_hand(d, name, *operands):
    d.overflows, (stable, spellings) = True, SPELLINGS[name]
    d.tags.append(name)
    return ex.curved(d.pick(*spellings), stable, *operands)


def _large(d, error):
    """Where overflow cuts through the posterior, or takes all of it."""
    return d.choose(
        straddling=lambda: _LIMIT + error * d.rng.uniform(-1.5, 1.5),
        beyond=lambda: _LIMIT * d.magnitude(0.1, 1),
    )


def _near(d, truth, shape=()):
    """A Normal prior on both sides of the limit."""
    x = d.variable("Normal", shape, mu=truth * d.pick(0, 0.7), sigma=truth * d.rng.uniform(0.5, 2))
    return d.set_truth(x, truth)


def softplus_link(d, _):
    """Softplus keeps a scale, a rate or a mean positive, in units that make it about 1,000."""
    rows = d.pick(8, 20, 50)

    def positive(truth, shape=()):
        x = _by_hand(d, "softplus", _near(d, truth, shape))
        return d.named(x) if d.chance(0.5) else x

    def spread():
        groups = d.pick(1, 1, 2, 4)
        size = rows * groups
        sigma = positive(_large(d, _LIMIT / np.sqrt(2 * rows)), (groups,))
        mean = normal(d, _LIMIT) if groups > 1 or d.chance(0.5) else 0.0
        index = d.column(np.arange(size) % groups)
        d.observe("Normal", (size,), complete=True, mu=mean, sigma=sigma[index])

    def rate():
        level, x = _near(d, _large(d, 30)), d.column(d.rng.normal(size=rows))
        eta = level + normal(d, 20, truth=d.rng.normal(0, 15)) * x
        d.observe("Poisson", (rows,), complete=True, mu=_by_hand(d, "softplus", eta))

    def slope():
        x, unit = d.rng.normal(size=rows), d.magnitude(1.5, 2.7)
        mean = positive(_large(d, unit / np.sqrt(rows))) * d.column(x) + normal(d, unit)
        d.observe("Normal", (rows,), complete=True, mu=mean, sigma=scale(d, unit, known=0.3))

    d.choose(spread=spread, rate=rate, slope=slope)


def steep_sigmoid(d, _):
    """A response to doses that span several powers of ten."""
    rows, size = d.pick(25, 50), d.unit()
    slope = d.set_truth(d.variable("LogNormal", mu=-np.log(size), sigma=0.7), 1 / size)
    middle = d.set_truth(d.variable("Normal", mu=3 * size, sigma=2 * size), 3 * size)
    doses = np.append(d.rng.uniform(0, 7, rows - 3), _large(d, 150) * np.array([0.05, 0.3, 1]))
    eta = slope * (d.column(size * doses) - middle)
    y = 1 * (d.rng.random(rows) < special.expit(doses - 3))

    def curve():
        unit = d.unit()
        mean = normal(d, 8 * unit, truth=8 * unit) * _by_hand(d, "sigmoid", eta)
        d.observe("Normal", (rows,), complete=True, mu=mean, sigma=scale(d, unit, known=0.5))

    d.choose(
        curve=curve,
        bernoulli=lambda: d.observe("Bernoulli", (rows,), data=y, p=_by_hand(d, "sigmoid", eta)),
        log_loss=lambda: d.potential((y * eta - _by_hand(d, "softplus", eta)).sum(0)),
    )


def choices(d, _):
    """Choices among options by an attribute that is far from zero, such as a calendar year."""
    rows, options, size = d.pick(15, 40), d.pick(2, 3, 5), d.unit()
    x = d.rng.normal(size=(rows, options)) + _large(d, 150)
    eta = normal(d, 1 / size, truth=1 / size) * d.constant(size * x)
    if d.chance(0.4):
        eta = eta + normal(d, 0.5) * d.constant(d.rng.normal(size=x.shape))
    y = (d.at_truth(eta) + d.rng.gumbel(size=x.shape)).argmax(1)

    def conditional_logit():
        if options == 2:
            total = _by_hand(d, "logaddexp", eta[:, 0], eta[:, 1])
        else:
            total = _by_hand(d, "logsumexp", eta)
        d.potential((eta[np.arange(rows), y] - total).sum(0))

    d.choose(
        conditional_logit=conditional_logit,
        categorical=lambda: d.observe(
            "Categorical", (rows,), data=y, p=_by_hand(d, "softmax", eta)
        ),
    )


def overflowing_deterministic(d, _):
    """A plain regression, of whose large coefficients a function is reported."""
    rows, unit = d.pick(10, 30), d.magnitude(0, 1)
    truth = _large(d, unit / np.sqrt(rows))
    beta = d.set_truth(_near(d, truth, (3,)), truth + d.rng.normal(size=3))
    mean = times(d, d.column(d.rng.normal(size=(rows, 3))), beta)
    sigma = scale(d, unit, known=0.4)
    if d.chance(0.3):
        d.observe("StudentT", (rows,), complete=True, nu=5.0, mu=mean, sigma=sigma)
    else:
        d.observe("Normal", (rows,), complete=True, mu=mean, sigma=sigma)
    d.named(_by_hand(d, d.pick("softplus", "sigmoid", "logsumexp", "softmax"), beta))
