"""Coefficients under each prior, and the Gaussian fields that a linear predictor may have."""

import functools

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.random_models.links.sketch import Groups, Twin, quantiles

_PRIORS = ("Normal", "Normal", "StudentT", "Laplace", "Cauchy", "Flat")
_LIGHT = [
    ("HalfNormal", {"sigma": 1.0}),
    ("HalfNormal", {"sigma": 2.5}),
    ("Exponential", {"lam": 1.0}),
    ("Gamma", {"alpha": 2.0, "beta": 2.0}),
    ("LogNormal", {"mu": -0.5, "sigma": 1.0}),
    ("Uniform", {"lower": 0.0, "upper": 5.0}),
]
_HEAVY = [
    ("HalfCauchy", {"beta": 1.0}),
    ("HalfCauchy", {"beta": 5.0}),
    ("HalfStudentT", {"nu": 3.0, "sigma": 2.5}),
    ("HalfNormal", {"sigma": 10.0}),
    ("InverseGamma", {"alpha": 1.0, "beta": 0.5}),
]


def coefficients(d, make, name, true, laws=_PRIORS):
    width = d.pick(10.0, 100.0) if "wide priors" in d.regimes else d.pick(1.0, 2.5)
    law = d.pick(*laws)
    # Elsewhere the data may be separated, and then the posterior would be improper.
    law = "Normal" if law == "Flat" and (d.regimes or d.rows < 50) else law
    parameters = {
        "Normal": {"mu": 0.0, "sigma": width},
        "StudentT": {"nu": d.pick(3.0, 7.0), "mu": 0.0, "sigma": width},
        "Laplace": {"mu": 0.0, "b": width},
        "Cauchy": {"alpha": 0.0, "beta": width},
        "Flat": {},
    }
    d.tags.append(f"{name} ~ {law}")
    return make(name, "coefficient", law, true, **parameters[law])


def regression(d, columns, suffix="", **options):
    x, true = d.rng.normal(size=(d.rows, columns)), d.rng.normal(0, 0.6, columns)
    level, centre = -3.0 if "rare events" in d.regimes else d.rng.normal(0.3, 0.7), 0
    if "all-zero level" in d.regimes and not suffix:
        x[:, 0], true[0] = np.arange(d.rows) % 4 == 0, -2
    elif "raw units" in d.regimes and not suffix:
        centre, unit = d.pick((50, 10), (2000, 10), (0, 1e4), (4e4, 1e4), (0, 1e-3))
        x[:, 0], true[0] = centre + unit * x[:, 0], true[0] / max(unit, centre / 4, 1)
        level -= centre * true[0]
    intercept = coefficients(d, d.unknown, f"a{suffix}", level, **options)
    if d.tags[-1] == "a ~ Normal" and d.tags[1] not in ("regression", "many_groups"):
        d.effects.append(len(d.truth) - 1)  # it trades off against the field's mean
    make = functools.partial(d.beside, intercept, centre) if centre else d.unknown
    slopes = coefficients(d, make, f"b{suffix}", true, **options)
    data = pm.Data(f"x{suffix}", x) if d.rng.random() < 0.3 else x
    product = d.pick(
        lambda b: data @ b if data is not x else pt.dot(x, b),
        lambda b: (b * data).sum(1),
        lambda b: sum(b[i] * data[:, i] for i in range(columns)),
    )
    return intercept, slopes.map(product, lambda b: x @ b)


def scale(d, name="s"):
    true = d.rng.uniform(0.3, 1.2)
    true = 1e-3 if "zero scale" in d.regimes else 3.0 if "huge scale" in d.regimes else true
    is_heavy = "heavy scale prior" in d.regimes
    if d.rng.random() < 0.12:
        shape = 0.01 if is_heavy else 2.0
        d.tags.append(f"{name} by its precision")
        tau = d.unknown(name, "precision", "Gamma", true**-2, alpha=shape, beta=shape)
        return tau.map(lambda x: x**-0.5)
    law, parameters = d.pick(*(_HEAVY if is_heavy else _LIGHT))
    d.tags.append(f"{name} ~ {law}")
    return d.unknown(name, "scale", law, true, **parameters)


def _index(d, size):
    return d.rng.permutation(np.arange(d.rows) % size)


def _effects(d, name, size, sigma, mean=None):
    """Centred or not."""
    noise = d.noise(size)
    if d.rng.random() < 0.5:
        effects = d.report(name, "effect", pm.Normal(name, shape=size), noise) * sigma
        return effects + mean if mean else effects
    symbol = pm.Normal(name, mean.symbol if mean else 0, sigma.symbol, shape=size)
    return d.report(
        name, "effect", symbol, lambda z: noise(z) * sigma.at(z) + (mean.at(z) if mean else 0)
    )


def many_groups(d):
    """Each has `d.per_group` rows, or about that many."""
    count, sigma = d.rows // d.per_group, scale(d)
    index = np.sort(np.append(np.arange(count), d.rng.integers(count, size=d.rows - count)))
    index = d.pick(index, np.arange(d.rows) * count // d.rows)
    true = d.true(sigma) * d.rng.normal(size=count)
    if d.rng.random() < 0.5:
        symbol, reported = pm.Normal("u", 0, sigma.symbol, shape=count), lambda z, u: u
    else:
        symbol, reported = sigma.symbol * pm.Normal("u", shape=count), lambda z, u: u / sigma.at(z)
    d.groups, d.roles["u"] = Groups("u", index, sigma, true, reported), "effect"
    return Twin(symbol[index], lambda _: 0.0)


def few_groups(d):
    return _effects(d, "u", size := d.pick(3, 5, 7), scale(d))[_index(d, size)]


def crossed(d):
    first, second = _effects(d, "u", 4, scale(d)), _effects(d, "v", 3, scale(d, "t"))
    return first[_index(d, 4)] + second[_index(d, 3)]


def nested(d):
    regions = _effects(d, "v", 2, scale(d, "t"))
    return _effects(d, "u", 4, scale(d), regions[np.arange(4) // 2])[_index(d, 4)]


def _linear(d, name, symbol, sigma, root):
    """A variable that is `sigma` times `root` times standard normals."""
    noise = d.noise(root.shape[1])
    return d.report(name, "effect", symbol, lambda z: sigma.at(z) * (root @ noise(z)))


def zero_sum(d):
    sigma, size = scale(d), d.pick(3, 6)
    basis = np.linalg.eigh(np.eye(size) - 1 / size)[1][:, 1:]
    symbol = pm.ZeroSumNormal("u", sigma.symbol, shape=size)
    return _linear(d, "u", symbol, sigma, basis)[_index(d, size)]


def correlated_slopes(d):
    size, x, eta = 3, d.rng.normal(size=d.rows), d.pick(1.0, 2.0, 4.0)
    chol, *_ = pm.LKJCholeskyCov("cov", n=2, eta=eta, sd_dist=pm.Exponential.dist(1.0, shape=2))
    sd, sd_score = quantiles("Exponential", lam=1.0)
    share = quantiles("Beta", alpha=eta, beta=eta)[0]
    true = 1e-3 if "zero scale" in d.regimes else 2.5 if "huge scale" in d.regimes else 0.7
    at = d.scores([*sd_score([true, 0.5]), d.rng.normal()]).start
    first, second = d.noise(size), d.noise(size)

    def packed(z):
        r = 2 * share(z[at + 2]) - 1
        return np.vstack([sd(z[at]), sd(z[at + 1]) * [r, np.sqrt(1 - r**2)]])

    def effects(z):
        a, b, c = packed(z)
        return np.stack([a * first(z), b * first(z) + c * second(z)], axis=1)

    d.report("cov", "scale", None, packed)
    if d.rng.random() < 0.5:
        u = pm.MvNormal("u", pt.zeros(2), chol=chol, shape=(size, 2))
    else:
        u = pm.Deterministic("u", pm.Normal("z", shape=(size, 2)) @ chol.T)
    d.report("u", "effect", u, lambda z: effects(z).reshape(2 * size, -1))
    index, design = _index(d, size), np.column_stack([np.ones(d.rows), x])
    matrix = (np.eye(size)[index][:, :, None] * design[:, None]).reshape(d.rows, -1)
    return Twin(u[index, 0] + u[index, 1] * x, lambda z: matrix @ d.reported["u"](z))


def spline(d):
    x, size = d.rng.uniform(0, 5, (d.rows, 1)), 6
    basis = np.maximum(0, 1 - np.abs(x - np.arange(size)))
    steps = _effects(d, "u", size, scale(d)) * 0.5
    return steps.map(lambda u: pt.dot(basis, pt.cumsum(u)), lambda u: basis @ u.cumsum(0))


def _kernel(d):
    sigma = scale(d)
    length = d.unknown("length", "shape", "InverseGamma", 1.0, alpha=6.0, beta=6.0)
    return sigma, length


def hsgp(d):
    (sigma, length), x, half = _kernel(d), np.linspace(-2, 2, d.rows)[:, None], 4.0
    cov = sigma.symbol**2 * pm.gp.cov.ExpQuad(1, length.symbol)
    symbol = pm.gp.HSGP(m=[5], L=[half], cov_func=cov).prior("u", x)
    frequencies, noise = np.pi * np.arange(1, 6) / 2 / half, d.noise(5)
    basis = np.sin(frequencies * (x + half)) / np.sqrt(half)
    d.report("u_hsgp_coeffs", "effect", None, noise)

    def at(z):
        ell = length.at(z)
        density = np.sqrt(2 * np.pi) * ell * np.exp(-((ell * frequencies[:, None]) ** 2) / 2)
        return basis @ (sigma.at(z) * np.sqrt(density) * noise(z))

    return Twin(symbol, at)


def latent_gp(d):
    (sigma, length), x = _kernel(d), np.arange(4.0)[:, None]
    cov = sigma.symbol**2 * pm.gp.cov.Matern32(1, length.symbol)
    symbol, noise = pm.gp.Latent(cov_func=cov).prior("u", x, jitter=1e-6), d.noise(4)

    def at(z):
        r = np.sqrt(3) * np.abs(x - x.T) / length.at(z)[0, :, None, None].clip(0, 1e3)
        variance = sigma.at(z)[0, :, None, None].clip(0, 1e100) ** 2
        cov = variance * ((1 + r) * np.exp(-r) + 1e-12 * np.eye(4)) + 1e-6 * np.eye(4)
        return np.matvec(np.linalg.cholesky(cov), noise(z).T).T

    return d.report("u", "effect", symbol, at)[_index(d, 4)]


def series(d):
    """A random walk, or an autoregression."""
    sigma, size, start = scale(d), 6, pm.Normal.dist(0, 1)
    noise = d.noise(size)
    if d.rng.random() < 0.5:
        rho = None
        symbol = pm.GaussianRandomWalk("u", sigma=sigma.symbol, init_dist=start, shape=size)
    else:
        law = d.pick(("Normal", {"mu": 0, "sigma": 0.5}), ("Uniform", {"lower": -1, "upper": 1}))
        rho = d.unknown("rho", "shape", law[0], [0.5], **law[1])
        symbol = pm.AR("u", rho.symbol, sigma.symbol, init_dist=start, shape=size)

    def at(z):
        path, factor = [noise(z)[0]], rho.at(z)[0] if rho else 1
        for step in sigma.at(z) * noise(z)[1:]:
            path.append(factor * path[-1] + step)
        return np.array(path)

    return d.report("u", "effect", symbol, at)[np.arange(d.rows) * size // d.rows]


def areas(d):
    """A CAR or an ICAR on a ring."""
    sigma, size = scale(d), 6
    ring = np.roll(np.eye(size, dtype=int), 1, 1) + np.roll(np.eye(size, dtype=int), -1, 1)
    values, vectors = np.linalg.eigh(ring)
    if d.rng.random() < 0.5:
        rho, noise = d.unknown("rho", "shape", "Beta", 0.6, alpha=2, beta=2), d.noise(size)
        symbol = pm.CAR("u", np.zeros(size), ring, rho.symbol, sigma.symbol**-2)

        def at(z):
            return vectors @ (sigma.at(z) * noise(z) / np.sqrt(2 - rho.at(z) * values[:, None]))

        return d.report("u", "effect", symbol, at)[_index(d, size)]
    precisions, noise = np.append(2 - values[:-1], 1e6 / size), d.noise(size)
    root = vectors / np.sqrt(precisions)
    field = d.report("u", "effect", pm.ICAR("u", W=ring), lambda z: root @ noise(z))
    return (field * sigma)[_index(d, size)]


def heavy_effects(d):
    """Student-t effects, or a lasso."""
    sigma, size = scale(d), 5
    if d.rng.random() < 0.5:
        symbol = pm.StudentT("u", 4.0, mu=0, sigma=sigma.symbol, shape=size)
        unit = quantiles("StudentT", nu=4.0, mu=0.0, sigma=1.0)[0]
    else:
        symbol = pm.Laplace("u", 0, sigma.symbol, shape=size)
        unit = quantiles("Laplace", mu=0.0, b=1.0)[0]
    noise = d.noise(size)
    return d.report("u", "effect", symbol, lambda z: sigma.at(z) * unit(noise(z)))[_index(d, size)]


FIELDS = {
    None: 24,
    many_groups: 28,
    few_groups: 8,
    crossed: 4,
    nested: 3,
    zero_sum: 3,
    correlated_slopes: 4,
    spline: 3,
    hsgp: 3,
    latent_gp: 2,
    series: 5,
    areas: 4,
    heavy_effects: 3,
}
