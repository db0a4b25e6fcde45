"""The kinds of model. Each adds its variables and `rows` rows of data to a draft."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

from tests.random_models import expressions as ex
from tests.random_models import pieces, supports
from tests.random_models.draft import Draft
from tests.random_models.hard import HARD_SHARES
from tests.random_models.linear import linear, robust_hierarchy


def proportions(d, rows):
    shared = d.chance(0.08)
    layout = pieces.layout(d, rows, scalar=shared)
    shape = layout.shape
    a, b = (0.6 + d.magnitude(-1, d.pick(1, 1, 4), d.pick(None, shape or None)) for _ in "ab")
    if d.chance(0.85):
        p = d.choose(
            beta=lambda: d.variable("Beta", shape, alpha=d.constant(a), beta=b),
            beta_moments=lambda: d.variable("Beta", shape, mu=a / (a + b), nu=a + b),
            unit_uniform=lambda: d.variable("Uniform", shape, lower=0, upper=1),
        )
    elif shape or d.chance(0.6):
        p = d.choose(
            short_uniform=lambda: d.variable("Uniform", shape, lower=0, upper=d.pick(0.6, 0.999)),
            logit_normal=lambda: ex.sigmoid(d.variable("Normal", shape, mu=-1.0, sigma=1.5)),
        )
    else:
        p = pieces.restricted(d, "Beta", 0.2, 0.7, alpha=2.0, beta=3.0)
    if d.chance(0.06):
        d.potential(d.pick(lambda: 2 * ex.log(p), lambda: -3 * p * p)())
    for _ in range(d.pick(1, 1, 2)):
        q = layout.spread(p)
        q = d.pick(lambda x: x, lambda x: x, lambda x: 1 - x, lambda x: -(x - 1.0) * 1)(q)
        if shared:
            q = q * d.variable("Beta", alpha=4.0, beta=2.0)
            shared = False
        elif d.chance(0.12):
            q = d.pick(
                lambda x: ex.clip(x, d.pick(1e-6, 0.2), d.pick(0.7, 1 - 1e-6)),
                lambda x: 0.05 + 0.9 * x,
                lambda x: x * d.pick(0.5, 1 - 1e-7),
                lambda x: x * x,
            )(q)
        _trials(d, d.maybe_named(q), layout)


def _trials(d, q, layout):
    n = np.ceil(d.magnitude(0, d.pick(1, 2, 7), layout.data)).astype(int)
    size = layout.data

    def chance():
        return {"p": q} if d.chance(0.7) else {"logit_p": ex.log(q) - ex.log1p(-q)}

    d.choose(
        bernoulli=lambda: d.observe("Bernoulli", size, **chance()),
        binomial=lambda: d.observe("Binomial", size, n=d.column(n), **chance()),
        geometric=lambda: d.observe("Geometric", size, p=q),
        negative_binomial=lambda: d.observe("NegativeBinomial", size, n=d.pick(3, 2.5), p=q),
        two_levels=lambda: d.observe("Categorical", size, p=ex.stack([1 - q, q], q.tensor.ndim)),
    )


def categories(d, rows):
    levels, groups = d.pick(2, 3, 3, 4, 4, 6), d.pick(0, 0, 1, 3)
    shape = (groups, levels) if groups else (levels,)
    p = d.variable("Dirichlet", shape, a=d.constant(0.7 + d.magnitude(-1, d.pick(1, 3), shape)))
    for _ in range(d.pick(1, 1, 2)):
        q = p[d.column(d.rng.integers(groups, size=rows))] if groups else p
        lead = (slice(None),) * bool(groups)
        q = d.pick(
            lambda x: x,
            lambda x: x,
            lambda x, lead=lead: x[(*lead, d.rng.permutation(levels))],
            lambda x, lead=lead: x / x.sum(len(lead))[(*lead, None)],
        )(q)
        if levels < 4 and groups < 2 and d.chance(0.25):
            q = 0.9 * q + 0.1 / levels
        _counts(d, d.maybe_named(q), rows, levels, q[(*lead, 0)])


def _counts(d, q, rows, levels, first):
    n = np.ceil(d.magnitude(0, d.pick(1, 2, 7), rows)).astype(int)
    d.choose(
        categorical=lambda: d.observe("Categorical", (rows,), p=q),
        logits=lambda: d.observe("Categorical", (rows,), logit_p=ex.log(q) + 0.3),
        multinomial=lambda: d.observe("Multinomial", (rows, levels), n=d.column(n), p=q),
        same_total=lambda: d.observe("Multinomial", (rows, levels), n=int(n.max(initial=1)), p=q),
        one_cell=lambda: d.observe("Binomial", (rows,), n=d.column(n), p=first),
    )


def rates(d, rows):
    shared = d.chance(0.08)
    layout, size, sign = pieces.layout(d, rows, scalar=shared), d.unit(), 1
    if d.chance(0.85):
        x, sign = pieces.gamma_like(d, size, layout.shape)
    elif layout.shape or d.chance(0.5):
        x = pieces.positive(d, size, layout.shape)
    elif rows > 6 and d.chance(0.5):
        x = d.variable("HalfFlat", scale=size)
    else:
        x = pieces.restricted(d, "Gamma", size / 2, 2 * size, alpha=2.0, beta=2 / size)
    if d.chance(0.06):
        d.potential(d.pick(lambda: -(x / size), lambda: -ex.square(ex.log(x / size)))())
    other = d.variable("Gamma", alpha=6.0, beta=6.0) if shared else None
    for _ in range(d.pick(1, 1, 2, 3)):
        _rate_child(d, layout, layout.spread(x), size, sign, other)


def _rate_child(d, layout, x, size, sign, other):
    unit, data = d.unit(), layout.data

    def link(exponent, level):
        factor = level / size ** (sign * exponent)
        if d.chance(0.5):
            factor = layout.by_row(d.column(factor * d.magnitude(-0.5, 0.5, data[0])))
        own = pieces.power(d, x, sign * exponent, factor)
        if other is not None:
            return own * other
        return pieces.nearly(d, own) if data[0] and d.chance(0.1) else own

    k = d.rng.uniform(0.7, 4)
    d.choose(
        poisson=lambda: d.observe("Poisson", data, mu=link(1, d.magnitude(-1, d.pick(1, 2, 6)))),
        exponential=lambda: d.observe("Exponential", data, lam=link(1, unit)),
        exponential_scale=lambda: d.observe("Exponential", data, scale=link(-1, unit)),
        gamma=lambda: d.observe("Gamma", data, alpha=k, beta=link(1, unit)),
        inverse_gamma=lambda: d.observe("InverseGamma", data, alpha=k, beta=link(1, unit)),
        half_normal=lambda: d.observe("HalfNormal", data, tau=link(1, unit**-2)),
        laplace=lambda: d.observe("Laplace", data, mu=3 * unit, b=link(-1, unit)),
        weibull=lambda: d.observe("Weibull", data, alpha=k, beta=link(-1 / k, unit)),
        pareto=lambda: d.observe("Pareto", data, alpha=link(1, 5.0), m=unit),
        normal=lambda: d.observe("Normal", data, mu=-unit, sigma=link(-0.5, unit)),
        log_normal=lambda: d.observe("LogNormal", data, mu=np.log(unit), tau=link(1, 4.0)),
        censored=lambda: d.observe("CensoredExponential", data, lam=link(1, 1 / unit), upper=unit),
    )


def multivariate(d, rows):
    width = d.pick(1, 2, 2, 2, 2, 3)
    sizes = d.unit() * d.magnitude(-d.pick(0.3, 3), 0.3, width)
    matrix, nu = pieces.covariance(d, sizes), width + d.pick(4, 6, 30)
    centre = sizes * d.rng.normal(0, d.pick(1, 1000), width)
    kind = d.choose(wishart=lambda: 0, scaled_matrix=lambda: 1, known_matrix=lambda: 2)
    if kind == 0:
        tau = d.variable("Wishart", (width, width), nu=nu, V=pieces.inverse(matrix) / nu)
    elif kind == 1:
        x, sign = pieces.gamma_like(d, 1.0, least=2)

    def spread(factor):
        if kind:
            return pieces.matrix_spread(d, matrix * factor, *([x, -sign / 2] if kind == 1 else []))
        if d.chance(0.7):
            return {"tau": tau / factor}
        return {"cov": factor * ex.curved(pt.linalg.inv, _inverse_of_batch, tau)}

    groups = d.pick(0, 0, 2)
    shape = (groups, width) if groups else (width,)
    mean = d.choose(
        conjugate_mean=lambda: d.variable("MvNormal", shape, mu=centre, **spread(d.pick(0.5, 9))),
        tied_mean=lambda: d.variable("MvNormal", shape, mu=centre, **spread(100.0)),
        loose_mean=lambda: d.variable("Normal", shape, mu=centre, sigma=3 * sizes),
    )
    if groups:
        mean = mean[d.column(d.rng.integers(groups, size=rows))]
    if d.chance(0.2):
        mean = mean[(*[slice(None)] * bool(groups), np.s_[::-1])] if kind == 2 else 0.5 * mean
    d.observe("MvNormal", (rows, width), mu=mean, **spread(1.0))


def _inverse_of_batch(matrix):
    """Gauss-Jordan elimination, which does not raise on a singular member."""
    width = len(matrix)
    eye = np.broadcast_to(np.eye(width)[..., None, None], matrix.shape)
    both = np.concatenate([matrix, eye], 1)
    for j in range(width):
        row = both[j] / both[j, j]
        both = both - both[:, j, None] * row
        both[j] = row
    return both[:, width:]


def correlated_effects(d, rows):
    unit, groups, rows = d.unit(), 3, max(rows, 6)
    packed = d.variable("LKJCholeskyCov", (3,), eta=d.pick(1.5, 2.0, 4.0), sigma=unit)
    chol = ex.affine(
        lambda x: pm.expand_packed_triangular(2, x),
        lambda x: np.array([[x[0], 0 * x[0]], [x[1], x[2]]]),
        packed,
    )
    effects = d.choose(
        centred=lambda: d.variable("MvNormal", (groups, 2), mu=np.zeros(2), chol=chol),
        non_centred=lambda: ex.matmul(d.variable("Normal", (groups, 2), sigma=1.0), chol.T),
    )
    index = d.column(d.rng.integers(groups, size=rows))
    mean = effects[index, 0] + effects[index, 1] * d.column(d.rng.normal(size=rows))
    d.observe("Normal", (rows,), mu=mean, sigma=d.pick(lambda *_: unit, pieces.positive)(d, unit))


def hierarchy(d, rows):
    """Conjugate elements under free hyperparameters, with one observation each."""
    groups, d.streams = max(rows, 3), False
    n = np.ceil(d.magnitude(0, d.pick(1, 2, 4), groups)).astype(int)
    strength = 1.5 + pieces.positive(d, d.magnitude(0.5, 2))
    if d.chance(0.5):
        mean = d.pick(lambda: d.variable("Beta", alpha=6.0, beta=8.0), lambda: ex.lift(0.4))()
        a, b = strength * mean, strength * (1 - mean)
        p = d.variable(
            "Beta", (groups,), **d.pick({"alpha": a, "beta": b}, {"mu": mean, "nu": strength})
        )
        y = d.observe("Binomial", (groups,), complete=True, n=d.constant(n), p=p)
        d.free[-1].guess = lambda v: stats.beta(a.array(v) + y, b.array(v) + n[:, None, None] - y)
        return
    unit = d.unit()
    rate = d.pick(lambda: pieces.gamma_like(d, 1 / unit, least=3)[0], lambda: 1 / unit)()
    rate, exposure = ex.lift(rate), ex.lift(n / unit / 10)
    x = d.variable("Gamma", (groups,), alpha=strength, beta=rate)
    y = d.observe("Poisson", (groups,), complete=True, mu=x * exposure)
    d.free[-1].guess = lambda v: stats.gamma(
        strength.array(v) + y, scale=1 / (rate.array(v) + exposure.array(v))
    )


def switchpoint(d, rows):
    rows, unit = max(rows, 4), d.unit()
    when = d.choose(
        discrete_uniform=lambda: d.variable(
            "DiscreteUniform", levels=range(1, 5), lower=1, upper=4
        ),
        indicator=lambda: 3 * d.variable("Bernoulli", levels=range(2), p=0.3),
        listed=lambda: d.variable("Categorical", levels=range(3), p=np.array([0.2, 0.5, 0.3])),
    )
    late = ex.at_least(d.column(np.arange(rows) % 6), when)
    if d.chance(0.5):
        x = d.variable("Gamma", (2,), alpha=2.0, beta=1 / unit)
        d.observe("Poisson", (rows,), mu=ex.where(late, x[0], x[1]) * (d.magnitude(0, 2) / unit))
    else:
        before, after = (d.variable("Normal", mu=unit, sigma=2 * unit) for _ in "ab")
        sigma = pieces.positive(d, unit) if d.chance(0.3) else unit
        d.observe("Normal", (rows,), mu=ex.where(late, before, after), sigma=sigma)


def generalised(d, rows):
    """Nothing is conjugate. With more than three coefficients, it is PyMC's."""
    width, size = d.pick(1, 1, 2, 2, 2, 3, 4, 5, 8), d.unit()
    design = d.column(d.rng.normal(size=(rows, width)) * size)
    if width == 2 and d.chance(0.4):
        d.tags.append("ordered")
        options = {"transform": pm.distributions.transforms.ordered}
        beta = d.variable(
            "Normal", (2,), support=supports.ordered(), options=options, sigma=1 / size
        )
        d.free[-1].value = d.free[-1].second_start = np.sort(d.free[-1].value, 0)
        d.has_evidence = False
    else:
        beta = d.variable("Normal", (width,), sigma=0.7 / size)
    eta = pieces.times(d, design, beta)
    d.choose(
        logistic=lambda: d.observe("Bernoulli", (rows,), logit_p=eta),
        inverse_logit=lambda: d.observe("Binomial", (rows,), n=20, p=ex.sigmoid(eta)),
        log_linear=lambda: d.observe("Poisson", (rows,), mu=ex.exp(eta + 1)),
        overdispersed=lambda: d.observe("NegativeBinomial", (rows,), mu=ex.exp(eta), alpha=3.0),
        heavy_tailed=lambda: d.observe("StudentT", (rows,), nu=5.0, mu=eta, sigma=0.5),
        cut_off=lambda: d.observe("TruncatedNormal", (rows,), mu=eta, sigma=1.0, lower=-1.0),
        curved_mean=lambda: d.observe("Normal", (rows,), mu=ex.tanh(eta), sigma=0.5),
    )


def gaussian_process(d, rows):
    rows, unit, span, d.streams = min(max(rows, 3), 7), d.unit(), d.unit(), False
    x = d.rng.uniform(0, 4 * span, rows)
    length = d.variable("LogNormal", mu=np.log(span), sigma=0.5)
    height = pieces.positive(d, unit) if d.chance(0.6) else ex.lift(unit)
    kernel = height**2 * ex.exp(-np.abs(x[:, None] - x) / length)
    if d.chance(0.5):
        mean = d.variable("Normal", sigma=unit) * np.ones(rows)
        d.observe("MvNormal", (rows,), mu=mean, cov=kernel + 0.1 * unit**2 * np.eye(rows))
    else:
        curve = d.variable("MvNormal", (rows,), mu=np.zeros(rows), cov=kernel)
        d.observe("Normal", (rows,), mu=curve, sigma=0.4 * unit)


def factors(d, _):
    """Only what a rotation leaves alone is compared."""
    rows, columns, rank, unit, d.streams = (
        d.pick(6, 9),
        d.pick(3, 4),
        d.pick(1, 1, 2),
        d.unit(),
        False,
    )
    z = d.variable("Normal", (rows, rank), sigma=1.0)
    w = d.variable("Normal", (columns, rank), sigma=unit)
    d.reported.clear()
    d.named(ex.matmul(w, w.T))
    mean = d.named(ex.matmul(z, w.T))
    if d.chance(0.5):
        mean = mean + d.variable("Normal", (columns,), mu=5 * unit, sigma=unit)
    noise = d.choose(
        known_noise=lambda: {"sigma": unit},
        gamma_noise=lambda: {"tau": d.variable("Gamma", alpha=4.0, beta=3 * unit**2)},
        column_noise=lambda: {
            "sigma": d.variable("LogNormal", (columns,), mu=np.log(unit), sigma=0.4)
        },
    )
    if d.chance(0.25):
        d.observe("Normal", (columns, rows), mu=mean.T, sigma=unit)
    else:
        d.observe("Normal", (rows, columns), mu=mean, **noise)


def two_parts(d, rows):
    for _ in range(2):
        d.pick(proportions, categories, rates, linear)(d, rows)


_SHARES = {
    proportions: 16,
    categories: 7,
    rates: 21,
    linear: 31,
    multivariate: 6,
    correlated_effects: 0.7,
    hierarchy: 3,
    switchpoint: 2,
    generalised: 7,
    gaussian_process: 1.5,
    factors: 0.9,
    robust_hierarchy: 0.9,
    two_parts: 3,
}


def generate(seed, kind=None, hard=False):
    """The model of this seed. A draft whose data PyMC cannot hold is drawn again."""
    kinds = HARD_SHARES if hard else _SHARES
    for attempt in range(100):
        d, shares = Draft([seed, attempt]), np.array(list(kinds.values()))
        recipe = kind or d.rng.choice(list(kinds), p=shares / shares.sum())
        d.tags.append(recipe.__name__)
        try:
            with d.model, warnings.catch_warnings(action="ignore"):
                recipe(d, d.pick(1, 2, 3, 5, 8, 8, 12, 12, 20, 30) * (not d.chance(0.01)))
        except OverflowError:
            continue
        return d
    raise RuntimeError(f"seed {seed} gives no model")
