"""From PyMC's example gallery."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.random import Generator
from scipy import special


def structural_equations(rng: Generator) -> None:
    """case_studies/CFA_SEM."""
    rows = 283
    causes = rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 1]], rows)
    mediators = causes @ [[0.1, 0.2], [0.3, 0.3]] + rng.normal(0, 0.6, (rows, 2))
    scores = np.c_[mediators, causes]
    scores = np.c_[scores, scores @ [0.2, 0.4, 0.1, 0.3] + rng.normal(0, 0.6, rows)]
    y = 5 + np.repeat(scores, 3, axis=1) + rng.normal(0, 0.5, (rows, 15))

    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
    support = pm.MvNormal("support", 0, chol=chol, shape=(rows, 2))
    other, _, _ = pm.LKJCholeskyCov("other", n=2, eta=1, sd_dist=pm.Exponential.dist(1, shape=2))
    scales = pm.MvNormal("scales", 0, chol=other, initval=np.ones(2))
    a, b = pm.Normal("a", 0, 0.5, shape=4), pm.Normal("b", 0, 0.5, shape=4)
    friends, parents = support[:, 0], support[:, 1]
    academic = pm.Normal("academic", a[0] * friends + a[1] * parents, scales[0])
    social = pm.Normal("social", a[2] * friends + a[3] * parents, scales[1])
    factors = [academic, social, friends, parents]
    factors.append(pm.Normal("content", sum(b[i] * x for i, x in enumerate(factors)), 1))
    intercepts, columns = pm.Normal("intercepts", 3, 10, shape=15), []
    for k, factor in enumerate(factors):
        loadings = pt.set_subtensor(pm.Normal(f"loadings{k}", 1, 1, shape=3)[0], 1)
        columns += [intercepts[3 * k + j] + factor * loadings[j] for j in range(3)]
    pm.Normal("y", pt.stack(columns).T, pm.InverseGamma("noise", 5, 10, shape=15), observed=y)


def revenue_test(rng: Generator) -> None:
    """case_studies/bayesian_ab_testing_introduction, recalled."""
    buyers = rng.binomial(100_000, [0.1, 0.11, 0.12])
    rate, decay = pm.Beta("rate", 5000, 5000, shape=3), pm.Gamma("decay", 9000, 900, shape=3)
    pm.Binomial("buyers", np.full(3, 100_000), rate, observed=buyers)
    pm.Gamma("revenue", alpha=buyers, beta=decay, observed=rng.gamma(buyers, 10))
    per_visitor = pm.Deterministic("per_visitor", rate / decay)
    pm.Deterministic("uplift", per_visitor[1:] / per_visitor[0] - 1)


def straight_line(rng: Generator) -> None:
    """case_studies/blackbox_external_likelihood_numpy."""
    x = np.arange(10.0)
    mean = pm.Uniform("slope", -10, 10) * x + pm.Uniform("intercept", -10, 10)
    pm.Normal("y", mean, 1, observed=rng.normal(3 + 0.4 * x))


def censored_growth(rng: Generator) -> None:
    """case_studies/longitudinal_models."""
    child, grade = np.divmod(np.arange(270), 6)
    grade, female = grade + 1, rng.integers(2, size=45)[child]
    y = np.clip(np.round(rng.gumbel(rng.normal(9, 6, 45)[child] - female, 6)), 0, 68)
    mean = 0
    for power in range(4):
        x = pm.Data(f"grade{power}", grade**power)
        shared = pm.Normal(f"shared{power}", *((0, 1) if power else (6, 2)))
        spread = pm.Exponential(f"spread{power}", 1)
        own = pm.Normal(f"own{power}", 0 if power else 3, spread, shape=45)
        mean += (shared + own[child]) * x + pm.Normal(f"female{power}") * (female * x)
    score = pm.Gumbel.dist(pm.Deterministic("mean", mean), pm.Normal("scale", 7, 1))
    pm.Censored("y", score, lower=0, upper=68, observed=y + 1e-25)


def golf_putts(rng: Generator) -> None:
    """case_studies/putting_workflow."""
    feet = np.r_[0.3, 1:15, np.linspace(16, 75, 16)]
    tries, threshold = np.round(2e5 / (1 + feet)).astype(int), np.arcsin(0.107 / feet)

    def chance(cdf, angle, length):
        reach = (feet + 1) * length
        return (2 * cdf(threshold / angle) - 1) * (cdf(2 / reach) - cdf(-1 / reach))

    share = rng.binomial(tries, chance(special.ndtr, 0.018, 0.08)) / tries
    share = np.minimum(rng.normal(share, 0.003), 0.9997)
    angle, length, extra = (pm.HalfNormal(name) for name in ("angle", "length", "extra"))
    p = pm.Deterministic("p", chance(lambda x: (1 + pt.erf(x / pt.sqrt(2.0))) / 2, angle, length))
    pm.Normal("share", p, pt.sqrt(p * (1 - p) / tries + extra**2), observed=share)


def simpsons_paradox(rng: Generator) -> None:
    """causal_inference/GLM-simpsons-paradox."""
    group = np.repeat(np.arange(5), 20)
    x = rng.normal(group - 2, 0.5)
    y = rng.normal(1.5 * (group - 2) - 0.5 * x, 0.3)
    x, group = pm.Data("x", x), pm.Data("group", group)
    u, v = (pm.Normal(name, 0, pm.Gamma(f"{name}_sd", 2, 2), shape=5) for name in "uv")
    mean = pm.Normal("a", 0, 5) + u[group] + (pm.Normal("b", 0, 5) * x + v[group] * x)
    pm.Normal("y", pm.Deterministic("mean", mean), pm.Gamma("sigma", 2, 2), observed=y)


def excess_deaths(rng: Generator) -> None:
    """causal_inference/excess_deaths."""
    time = np.arange(168)
    warmth = rng.normal(9 - 6 * np.cos(time * np.pi / 6))
    y = rng.normal(47_000 + 25 * time - 750 * warmth, 2500)
    trend = pm.TruncatedNormal("trend", 0, 50, lower=0)
    months = pm.ZeroSumNormal("months", 3000, shape=12)
    mean = pm.Normal("level", 40_000, 10_000) + trend * time + months[time % 12]
    mean = pm.Deterministic("mean", mean + pm.Normal("warmth", 0, 200) * warmth)
    pm.TruncatedNormal("y", mean, pm.HalfNormal("sigma", 2000), lower=0, observed=y)


def meta_analysis(rng: Generator) -> None:
    """causal_inference/multiple_experiments_meta_analysis."""
    visitors, truth = rng.integers(300, 3000, 8), rng.normal(-2.2, 0.2, 8)
    lift = pm.Normal("mu", 0, 0.5) + pm.HalfNormal("tau", 0.5) * pm.Normal("z", shape=8)
    base = pm.Normal("base", -2, 1, shape=8)
    arms = {"a": (base, truth), "b": (base + lift, rng.normal(truth + 0.2, 0.25))}
    for arm, (logit, true) in arms.items():
        p = pm.Deterministic(f"p_{arm}", pm.math.invlogit(logit))
        pm.Binomial(arm, visitors, p, observed=rng.binomial(visitors, special.expit(true)))


def kronecker_process(rng: Generator) -> None:
    """gaussian_processes/GP-Kron."""
    u, v = np.linspace(0, 5, 50)[:, None], np.linspace(0, 3, 30)[:, None]
    y = rng.normal(np.sin(2 * u) * np.cos(2 * np.pi * v.T), 0.5).ravel()
    first, second = (pm.TruncatedNormal(x, 1, 0.5, lower=0.5, upper=1.5) for x in ("l1", "l2"))
    wave = pm.HalfNormal("eta", 0.5) ** 2 * pm.gp.cov.Cosine(1, ls=second)
    process = pm.gp.LatentKron(cov_funcs=[pm.gp.cov.Matern52(1, ls=first), wave])
    pm.Normal("y", process.prior("f", Xs=[u, v]), pm.HalfNormal("sigma", 0.5), observed=y)


def student_t_process(rng: Generator) -> None:
    """gaussian_processes/GP-TProcess."""
    x = np.linspace(0, 10, 150)
    y = rng.poisson((3 * np.sin(x) + 2 * np.cos(1.7 * x)) ** 2)
    kernel = pm.HalfCauchy("eta", 3) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 2))
    f = pm.gp.TP(scale_func=kernel, nu=pm.Gamma("nu", 2, 1)).prior("f", X=x[:, None])
    pm.Poisson("y", pt.square(f), observed=y)


def handmade_kernel(rng: Generator) -> None:
    """gaussian_processes/gaussian_process."""
    x = np.linspace(-5, 5, 101)
    height, decay, noise = (pm.HalfCauchy(name, 5) for name in ("height", "decay", "noise"))
    cov = pt.fill_diagonal(height * pt.exp(-decay * (x - x[:, None]) ** 2), height + noise)
    pm.MvNormal("y", np.zeros(101), cov, observed=rng.normal(np.sin(1.4 * x), 0.3))


def flagged_outliers(rng: Generator) -> None:
    """generalized_linear_models/GLM-robust-with-outlier-detection."""
    x, error = rng.normal(0, 0.5, 20), rng.uniform(0.05, 0.2, 20)
    y = np.r_[0.8, -0.9, 0.7, rng.normal(x, error)[3:]]
    beta = pm.Normal("beta", 0, 10, shape=2)
    on_line = pm.logp(pm.Normal.dist(beta[0] + beta[1] * x, error), y)
    wide = pm.Normal.dist(pm.Normal("centre", 0, 10), error + pm.HalfNormal("extra", 10))
    flag = pm.Bernoulli("flag", pm.Uniform("share", 0, 0.5), shape=20)
    pm.Potential("fit", ((1 - flag) * on_line).sum() + (flag * pm.logp(wide, y)).sum())


def tree_counts(rng: Generator) -> None:
    """mixture_models/dirichlet_mixture_of_multinomials."""
    counts = rng.multinomial(50, rng.dirichlet([2.7, 1.8, 0.9, 0.5, 0.1], 10))
    weights = pm.Dirichlet("shares", np.ones(5)) * pm.LogNormal("concentration", 1, 1)
    pm.DirichletMultinomial("counts", 50, weights, observed=counts)


def saturated_sensor(rng: Generator) -> None:
    """survival_analysis/censored_data."""
    reading = pm.Normal.dist(pm.Normal("mu", 0, 6.5), pm.HalfNormal("sigma", 6.5))
    pm.Censored("y", reading, lower=3, upper=16, observed=rng.normal(13, 5, 500).clip(3, 16))


def linear_diffusion(rng: Generator) -> None:
    """time_series/Euler-Maruyama_and_SDEs."""
    path = [0.1]
    for shock in rng.normal(0, 0.005 * np.sqrt(0.1), 199):
        path.append(0.922 * path[-1] + shock)
    parameters = (-pm.HalfCauchy("decay", 1), pm.Uniform("root", 0.005, 0.5) ** 2)
    x = pm.EulerMaruyama(
        "x", 0.1, lambda x, a, b: (a * x, b), parameters, shape=200, initval=np.array(path)
    )
    pm.Normal("y", x, 0.005, observed=rng.normal(path, 0.005))
