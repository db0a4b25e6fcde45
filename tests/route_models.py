"""A small model for each way of drawing."""

import numpy as np
import pymc as pm

from conjmc import models

QUIET = {"progressbar": False, "quiet": True, "compute_convergence_checks": False}


def _groups(count, rows=6):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(count), rows)
    return group, rng.normal(size=count)[group] + rng.standard_t(4, len(group)) / 2


def exact(groups=8):
    group, y = _groups(groups)
    with pm.Model() as model:
        scale = pm.Gamma("scale", 2, 2)
        effect = pm.Normal("effect", 0, tau=scale, shape=groups)
        pm.Normal("y", effect[group], tau=scale, observed=y)
        pm.Poisson("count", pm.Gamma("rate", 2, 1), observed=[3, 1])
    return model


def quadrature(groups=8):
    group, y = _groups(groups)
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("scale"), shape=groups)
        pm.Normal("y", effect[group], pm.HalfNormal("noise"), observed=y)
    return model


def collapsed(groups=8):
    group, y = _groups(groups)
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("scale"), shape=groups)
        noise = pm.HalfNormal("noise", shape=3)
        pm.Normal("y", effect[group], noise[np.arange(len(y)) % 3], observed=y)
    return model


def student_t(groups=40):
    group, y = _groups(groups)
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("scale"), shape=groups)
        pm.StudentT("y", nu=4, mu=effect[group], sigma=pm.HalfNormal("noise"), observed=y)
    return model


def logistic(groups=8):
    group, y = _groups(groups, 12)
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("scale"), shape=groups)
        pm.Bernoulli("y", logit_p=effect[group], observed=y > 0)
    return model


def mixture(rows=40):
    y = np.random.default_rng(0).normal(6.0 * (np.arange(rows) % 2))
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=rows)
        pm.Normal("y", pm.Normal("mu", 3, 5, shape=2)[z], pm.HalfNormal("scale"), observed=y)
    return model


def table(rows=60):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 2)) @ rng.normal(size=(2, 5)) + rng.normal(size=(rows, 5)) / 2


def factors(rows=60):
    return models.ppca(table(rows), 2)


def categorical(rows=60):
    return models.categorical_pca((table(rows) > 0).astype(int), 1)


def mcmc(groups=44):
    """Too many unknowns to propose at once, with neither a Gaussian prior nor a linear mean."""
    with pm.Model() as model:
        effect = pm.Gumbel("effect", 0, 1, shape=groups)
        pm.Logistic(
            "y", pm.math.tanh(effect), pm.HalfNormal("scale"), observed=_groups(groups, 1)[1]
        )
    return model


OWN = {
    exact: "exact",
    quadrature: "quadrature",
    logistic: "nearly_conjugate",
    collapsed: "collapsed",
    student_t: "nearly_conjugate",
    mixture: "mixture",
    factors: "gibbs",
    categorical: "gibbs",
}
CHAINS = [logistic, collapsed, student_t, mixture, factors, categorical]


def small(model):
    """The name of a small variable."""
    return "scale" if "scale" in model.named_vars else "mu"
