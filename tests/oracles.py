"""References that share no code with conjmc."""

import warnings

import numpy as np
import pytensor
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.compile.mode import Mode
from scipy import special

UNCOMPILED = Mode(linker="py", optimizer=None)
STABILISED = UNCOMPILED.including("canonicalize", "stabilize")
LEAST_P = 1e-5  # of a test of right draws: about 4.5 standard errors


def log_joint(model, mode=UNCOMPILED):
    """PyMC's log density of the whole model, as a function of untransformed values by name."""
    model = remove_value_transforms(model)
    with pytensor.config.change_flags(cxx=""), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        terms = model.logp(sum=False)
        function = pytensor.function(model.value_vars, terms, mode=mode, on_unused_input="ignore")
    names = [variable.name for variable in model.value_vars]
    return lambda point: sum(term.sum() for term in function(*(point[name] for name in names)))


def gaussian_posterior(log_density, size):
    """The mean, covariance and log integral of a quadratic log density, from unit differences."""
    eye, origin = np.eye(size), log_density(np.zeros(size))
    ahead = np.array([log_density(step) for step in eye])
    pairs = np.array([[log_density(a + b) for a in eye] for b in eye])
    precision = ahead[:, None] + ahead - pairs - origin
    slope = ahead - origin + np.diag(precision) / 2
    cov = np.linalg.inv(precision)
    mean = cov @ slope
    return mean, cov, origin + slope @ mean / 2 + np.linalg.slogdet(2 * np.pi * cov)[1] / 2


def flat_draws(tree, name):
    values = tree["posterior"][name].values
    return values.reshape(-1, *values.shape[2:])


def assert_mean(draws, expected, errors=5):
    """The draws' mean lies within some standard errors of `expected`."""
    error = draws.std(0) / np.sqrt(len(draws))
    np.testing.assert_array_less(np.abs(draws.mean(0) - expected), errors * error + 1e-9)


def grid_posterior(log_density, *axes):
    """The log integral and each node's share of it, by the midpoint rule on evenly spaced axes."""
    heights = log_density(*np.meshgrid(*axes, indexing="ij"))
    log_cell = sum(np.log(axis[1] - axis[0]) for axis in axes)
    return special.logsumexp(heights) + log_cell, special.softmax(heights)


def midpoints(start, stop, count):
    return start + (np.arange(count) + 0.5) * (stop - start) / count


def normal_logpdf(residual, cov):
    """For a stack of dense covariance matrices."""
    solved = np.linalg.solve(cov, residual[:, None])[..., 0]
    return -(np.linalg.slogdet(2 * np.pi * cov)[1] + solved @ residual) / 2
