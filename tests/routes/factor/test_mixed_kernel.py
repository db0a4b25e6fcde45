"""A joint-distribution test of the sweep for mixed columns (Geweke, JASA 99, 2004).

Parameters that were drawn from the prior are an exact posterior draw for data simulated from them,
and a correct sweep keeps them so. The simulation shares no code with the sweep.
"""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from conjmc.graph.read.pymc_model import read_model
from conjmc.routes.factor.kernels.hamiltonian import HamiltonianSweep
from conjmc.routes.factor.kernels.noncentred import NoncentredMoves
from conjmc.routes.factor.read.component import read_factor_model

N, K, CHAINS, SWEEPS = 10, 2, 8, 5
VIEW = np.array([0, 0, 1, 1, 1, 1, 0])
SEEN = np.arange(N) > 1


def observed_model():
    with pm.Model() as model:
        y = [pm.Data(f"data{j}", np.zeros(N, float if j < 2 else int)) for j in range(5)]
        z, relevance = pm.Normal("z", shape=(N, K)), pm.Gamma("relevance", 4, 4, shape=(2, K))
        w, sigma = pm.Normal("w", 0, relevance[VIEW]), pm.HalfNormal("sigma", 0.5, shape=2)
        mu = pm.Normal("mu", pm.Normal("mean", 0, 0.5), 0.5, shape=6)
        ordered = pm.distributions.transforms.ordered
        cutpoints = pm.Normal("cutpoints", shape=2, transform=ordered, initval=[-1, 1])
        pm.Normal("whole", z @ w[0] + mu[0], sigma[0], observed=y[0])
        pm.Normal("gaps", z[SEEN] @ w[1] + mu[1], sigma[1], observed=y[1][SEEN])
        pm.Categorical("label", logit_p=z @ w[2:5].T + mu[2:5], observed=y[2])
        rate, alpha = pt.exp(z @ w[5] + mu[5]), pm.Gamma("alpha", 4, 2)
        pm.NegativeBinomial("count", mu=rate, alpha=alpha, observed=y[3])
        pm.OrderedLogistic("rating", z @ w[6], cutpoints, observed=y[4])
    return model


def simulate(rng):
    relevance, mean = rng.gamma(4, 1 / 4, (2, K)), rng.normal(0, 0.5)
    x = {
        "z": rng.normal(size=(N, K)),
        "relevance": relevance,
        "w": rng.normal(0, relevance[VIEW]),
        "sigma": np.abs(rng.normal(0, 0.5, 2)),
        "mean": np.array(mean),
        "mu": rng.normal(mean, 0.5, 6),
        "cutpoints": np.sort(rng.normal(size=2)),
        "alpha": np.array(rng.gamma(4, 1 / 2)),
    }
    eta = x["z"] @ x["w"].T + np.append(x["mu"], 0)
    return x, [
        *rng.normal(eta[:, :2], x["sigma"]).T,
        np.argmax(eta[:, 2:5] + rng.gumbel(size=(N, 3)), axis=1),
        rng.poisson(np.exp(eta[:, 5]) * rng.gamma(x["alpha"], 1 / x["alpha"], N)),
        np.digitize(eta[:, 6] + rng.logistic(size=N), x["cutpoints"]),
    ]


def features(x, y):
    """Of draws on a first axis. They are bounded or logged, and some tie them to the data."""
    eta = x["z"] @ x["w"].mT + np.pad(x["mu"], [(0, 0), (0, 1)])[:, None]
    misses = (eta[:, SEEN, :2] - np.transpose(y[:2])[SEEN]) / x["sigma"][:, None]
    labels = special.softmax(eta[..., 2:5], axis=-1)[:, np.arange(N), y[2]]
    positive = [
        x["relevance"].prod(-1),
        x["sigma"],
        x["alpha"],
        np.diff(x["cutpoints"]),
        np.sum((x["w"] / x["relevance"][:, VIEW]) ** 2, axis=-1),
        np.sum(x["z"] ** 2, axis=(1, 2)),
        np.sum(x["z"].sum(1) ** 2, axis=1),
        np.sum(misses**2, axis=1),
        np.sum((x["mu"] - x["mean"][:, None]) ** 2, axis=1),
        np.sum((eta[..., 5] - np.log1p(y[3])) ** 2, axis=1),
        labels.mean(1),
        x["mean"] ** 2 + 0.1,
        x["cutpoints"].sum(1) ** 2 + 0.1,
    ]
    return np.column_stack([*map(np.log, positive), np.tanh(eta[..., 6] @ (y[4] - 1) / N)])


def worst_score(repeats):
    rng, model, changes, tuning = np.random.default_rng(0), observed_model(), [], None
    graph = read_model(model)
    for _ in range(repeats):
        x, y = simulate(rng)
        part = read_factor_model(graph.with_data({f"data{j}": v for j, v in enumerate(y)}))
        sweep = HamiltonianSweep(part.model, part.prior, part.items)
        draws = {name: np.stack([value] * CHAINS) for name, value in x.items()}
        scores = np.stack([part.scores(x, np.zeros((N, K)))] * CHAINS)
        with np.errstate(over="ignore"):  # as under the driver
            state = sweep.start((*part.arrays(draws), scores), 0.8, rng)
        # A metric from the point itself would not be a fixed one, so it is the last data set's.
        last, tuning = tuning, state.tuning
        if last is None or last.metric.root.shape != tuning.metric.root.shape:
            continue
        weak = {"weak_columns": (0, 1), "has_weak_scale": True, "paths": ((2, 3), 0.9)}
        state = replace(state, tuning=replace(tuning, metric=last.metric, **weak))
        with np.errstate(all="ignore"):
            for _ in range(SWEEPS):
                state, _ = sweep.step(state, rng)
        after = part.variables(state.loadings, state.tau, state.scores, rng)
        changes.append(features(after, y).mean(0) - features(draws, y)[0])
    assert np.all(np.std(changes, axis=0) > 0.02)
    return np.abs(stats.ttest_1samp(changes, 0).statistic).max()


def test_the_sweep_keeps_the_joint_distribution():
    assert worst_score(120) < 4.3


def test_a_scale_that_moved_without_its_jacobian_would_show(monkeypatch):
    right = NoncentredMoves._step

    def wrong(self, unknowns, groups, tau, density, *rest):
        scales = tau[:, unknowns] ** -0.5

        def tilted(change):
            logp, gradient = density(change)
            return logp + 5 * np.log(np.abs(scales + change)).sum(1, keepdims=True), gradient

        return right(self, unknowns, groups, tau, tilted, *rest)

    monkeypatch.setattr(NoncentredMoves, "_step", wrong)
    assert worst_score(90) > 4.3
