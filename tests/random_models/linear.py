"""Linear models: a sum of random terms, under one of several kinds of noise."""

import numpy as np

from tests.random_models import expressions as ex
from tests.random_models import pieces


def linear(d, rows):
    logged = d.chance(0.1)
    unit = d.magnitude(-2, 0) if logged else d.unit()
    scale = d.choose(
        known_noise=lambda: None,
        conjugate_noise=lambda: _Scale.conjugate(d, tied=True),
        tied_noise=lambda: _Scale.conjugate(d, tied=True),
        untied_noise=lambda: _Scale.conjugate(d, tied=False),
        other_noise=lambda: _Scale(pieces.positive(d, unit, heavy=rows > 11), 1, unit, False),
    )
    terms = _Terms(d, rows, unit, scale if scale and scale.tied else None, logged)
    mean = terms.any()
    for _ in range(d.pick(0, 0, 1, 1, 2)):
        mean = mean + terms.any() if d.chance(0.8) else mean - terms.any()
    if d.chance(0.2):
        mean = (mean + d.column(unit * d.rng.normal(size=rows))) / d.pick(1, -2.0)
    mean, weights = d.maybe_named(mean), unit
    if d.chance(0.3):
        weights = d.column(unit * d.magnitude(-d.pick(0.5, 3), 0.5, rows))
    noise = scale.spread(d, weights) if scale else {"sigma": weights}
    if rows and scale and d.chance(0.08):
        noise = {key: pieces.nearly(d, x) for key, x in noise.items()}
    d.observe("LogNormal" if logged else "Normal", (rows,), mu=mean, **noise)
    if d.chance(0.12):
        d.tags.append("second_child")
        own = d.pick(lambda: noise, lambda: {"sigma": 2 * unit})()
        d.observe("Normal", (rows,), mu=0.5 * mean, **own)
    if d.chance(0.08):
        d.tags.append("prediction")
        own = scale.spread(d, unit) if scale else {"sigma": unit}
        d.variable("Normal", mu=2 * terms.first, **own)


class _Scale:
    """A variable of about `size`, whose power `exponent` is a standard deviation."""

    def __init__(self, x, exponent, size, tied):
        self.x, self.exponent, self.size, self.tied = x, exponent, size, tied

    @classmethod
    def conjugate(cls, d, tied):
        size = d.unit()
        x, sign = pieces.gamma_like(d, size, least=2)
        return cls(x, -sign / 2, size, tied)

    def spread(self, d, sd):
        return pieces.spread(d, self.x, self.exponent, sd / self.size**self.exponent)


class _Terms:
    """Terms of a mean, each of about `unit`. If `tied`, their priors scale with the noise."""

    def __init__(self, d, rows, unit, tied, modest):
        self.d, self.rows, self.unit, self.tied, self.modest = d, rows, unit, tied, modest
        self.first, self.can_be_flat = None, rows > 11

    def any(self):
        if self.d.chance(0.08):
            return self.near_miss()
        return self.d.choose(
            intercept=self.intercept,
            slope=self.slope,
            regression=self.regression,
            correlated=lambda: self.regression(correlated=True),
            groups=self.groups,
            hierarchy=lambda: self.groups(pooled=True),
            walk=self.walk,
        )

    def normal(self, size, shape=(), mu=None):
        d = self.d
        if mu is None:
            mu = size * d.rng.normal(
                0, 1 if self.modest else d.pick(0, 1, 1, 1e5), d.pick(None, shape or None)
            )
        if self.can_be_flat and not shape and d.chance(0.1):
            self.can_be_flat = False
            return self.noted(d.variable("Flat", scale=size))
        sd = size * d.magnitude(-1, 0 if self.modest else d.pick(1, 1, 1, 4))
        own = self.tied.spread(d, sd) if self.tied else d.pick({"sigma": sd}, {"tau": sd**-2})
        x = d.variable("Normal", shape, mu=mu, **own)
        d.maybe_surprise(lambda value: value + np.asarray(sd)[..., None, None] * d.pick(5, -12))
        return self.noted(x)

    def noted(self, x):
        if self.first is None:
            self.first = x[(0,) * x.tensor.ndim] if x.tensor.ndim else x
        return x

    def covariate(self, size, shape=()):
        """At times far from zero, as a timestamp is."""
        offset = 0 if self.modest else self.d.pick(0, 0, 0, 3, 1e4)
        return self.d.column(size * (offset + self.d.rng.normal(size=(self.rows, *shape))))

    def intercept(self):
        return self.normal(self.unit)

    def slope(self):
        size = self.d.unit()
        return self.normal(self.unit / size) * self.covariate(size)

    def regression(self, correlated=False):
        d, width = self.d, self.d.pick(1, 2, 3)
        sizes = np.array([d.unit() for _ in range(width)]) if d.chance(0.5) else np.ones(width)
        if correlated:
            matrix, tied = pieces.covariance(d, self.unit / sizes), self.tied
            if tied:
                matrix = matrix / tied.size ** (2 * tied.exponent)
            own = pieces.matrix_spread(d, matrix, *([tied.x, tied.exponent] if tied else []))
            beta = self.noted(d.variable("MvNormal", (width,), mu=self.unit / sizes, **own))
        else:
            beta = self.normal(self.unit / sizes, (width,))
        return pieces.times(d, self.covariate(sizes, (width,)), beta)

    def groups(self, pooled=False):
        d, shape = self.d, (self.d.pick(2, 3, 4),)
        if pooled and d.chance(0.7):
            tau = pieces.positive(d, self.unit)
        elif self.tied:
            tau = pieces.power(
                d, self.tied.x, self.tied.exponent, self.unit / self.tied.size**self.tied.exponent
            )
        else:
            tau = self.unit
        effects = d.choose(
            centred=lambda: d.variable("Normal", shape, mu=self.intercept(), sigma=tau),
            about_zero=lambda: d.variable("Normal", shape, sigma=tau),
            non_centred=lambda: d.variable("Normal", shape, sigma=1.0) * tau,
            zero_sum=lambda: d.variable("ZeroSumNormal", shape, sigma=tau),
        )
        own = self.noted(effects)[d.column(d.rng.integers(shape[0], size=self.rows))]
        return own * self.covariate(1.0) if d.chance(0.2) else own

    def walk(self):
        steps = self.normal(self.unit, (4,))
        path = self.d.choose(
            cumsum=steps.cumsum,
            differences=lambda: steps[1:] - steps[:-1],
            restacked=lambda: ex.stack([steps[3], steps.sum(0), -steps[0]]),
            set_to_zero=lambda: ex.affine(lambda x: x[0].set(0), _without_first, steps),
        )
        return path[self.d.column(self.d.rng.integers(3, size=self.rows))]

    def near_miss(self):
        d, unit = self.d, self.unit

        def plain():
            return d.variable("Normal", mu=unit, sigma=unit)

        def mirrored(x):
            d.free[-1].second_start = -d.free[-1].value
            return x

        def penalised():
            x = plain()
            d.potential(-((x / unit) ** d.pick(2, 4)))
            return x

        coefficient = d.choose(
            clip=lambda: ex.clip(plain(), d.pick(0, -5) * unit, d.pick(2, 7) * unit),
            absolute=lambda: ex.absolute(mirrored(plain())),
            exp=lambda: unit * ex.exp(plain() / unit / 2),
            product=lambda: mirrored(plain()) * mirrored(d.variable("Normal", mu=1.0, sigma=0.3)),
            laplace_prior=lambda: d.variable("Laplace", mu=0.0, b=unit),
            student_prior=lambda: d.variable("StudentT", nu=6.0, mu=0.0, sigma=unit),
            penalised=penalised,
            restricted=lambda: pieces.restricted(d, "Normal", 0.0, 2 * unit, sigma=unit),
        )
        return self.noted(coefficient) * d.column(d.rng.normal(size=self.rows))


def _without_first(x):
    return np.concatenate([0 * x[:1], x[1:]])


def robust_hierarchy(d, rows):
    rows, unit, groups = max(rows, 8), d.unit(), d.pick(2, 3)
    tau = d.variable("LogNormal", mu=np.log(unit), sigma=0.4) if d.chance(0.7) else unit
    effects = d.choose(
        centred=lambda: d.variable("Normal", (groups,), sigma=tau),
        non_centred=lambda: d.variable("Normal", (groups,), sigma=1.0) * tau,
    )
    mean = d.variable("Normal", mu=3 * unit, sigma=unit)
    mean = mean + effects[d.column(d.rng.integers(groups, size=rows))]
    nu = d.variable("Gamma", alpha=6.0, beta=1.0) if d.chance(0.3) else d.pick(3.0, 7.0)
    sigma = d.variable("Gamma", alpha=5.0, beta=5 / unit) if d.chance(0.7) else unit
    d.observe("StudentT", (rows,), nu=nu, mu=mean, sigma=sigma)
