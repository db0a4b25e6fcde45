"""From Bambi's notebooks. Priors are Bambi's defaults unless they are given."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
from numpy.random import Generator
from scipy import interpolate, special


def _coin(rng: Generator, logit: np.ndarray) -> np.ndarray:
    return rng.binomial(1, special.expit(logit))


def vote(rng: Generator) -> bambi.Model:
    """ANES_logistic_regression, recalled."""
    party, age = rng.choice(3, 373, p=[0.44, 0.33, 0.23]), rng.integers(18, 90, 373)
    y = _coin(rng, np.array([1.7, 1.4, -0.5])[party] + np.array([0.01, -0.03, -0.07])[party] * age)
    rows = pd.DataFrame({"y": y, "party": party.astype(str), "age": age})
    return bambi.Model("y ~ party + party:age", rows, family="bernoulli")


def upper_decile(rng: Generator) -> bambi.Model:
    """Quantile_regression, recalled."""
    age = 21 * rng.beta(0.7, 1, 7294)
    y = (16 + 0.015 * age**2) * rng.lognormal(0, 0.08 + 0.002 * age)
    rows = pd.DataFrame({"y": y, "age": age})
    model = bambi.Model("y ~ bs(age, df=12)", rows, family="asymmetriclaplace", priors={"kappa": 3})
    model.set_alias({"bs(age, df=12)": "curve"})  # nutpie cannot take a comma in a dim's name
    return model


def pig_growth(rng: Generator) -> bambi.Model:
    """bayesian_multi-level_regression, recalled."""
    pig, week = np.divmod(np.arange(861), 12)
    y = rng.normal(rng.normal(16, 4.5, 72)[pig] + rng.normal(7, 0.65, 72)[pig] * (week + 1), 2.5)
    rows = pd.DataFrame({"y": y, "week": week + 1, "pig": pig})
    return bambi.Model("y ~ week + (week | pig)", rows)


def dose_by_site(rng: Generator) -> bambi.Model:
    """causal_effects, first."""
    rows = pd.DataFrame({"dose": rng.integers(3, size=128) / 2, "z": rng.integers(2, size=128)})
    rows["x"], rows["site"] = rng.normal(size=128), np.arange(128) % 8
    mean = rows.dose * (1 + rows.z) + rows.x / 2 + rng.normal(0, 0.3, 8)[rows.site]
    return bambi.Model("y ~ dose * z + x + (1 | site)", rows.assign(y=rng.normal(mean, 0.6)))


def mundlak(rng: Generator) -> bambi.Model:
    """fixed_random, recalled."""
    group, hidden, z = rng.integers(30, size=2000), rng.normal(0, 1.5, 30), rng.normal(size=30)
    rows = pd.DataFrame({"x": rng.normal(hidden[group]), "z": z[group], "group": group})
    rows["y"] = _coin(rng, rows.x - 2 + hidden[group] - rows.z / 2)
    rows["average"] = rows.groupby("group").x.transform("mean")
    return bambi.Model("y ~ x + z + average + (1 | group)", rows, family="bernoulli")


def horseshoe(rng: Generator) -> bambi.Model:
    """horseshoe_prior."""
    x = rng.normal(size=(100, 50))
    rows = pd.DataFrame(x).add_prefix("x")
    term = f"c({', '.join(rows)})"
    rows["y"] = rng.normal(1 + x[:, :5] @ [5, -4, 6, -5, 5])
    model = bambi.Model(f"y ~ {term}", rows, priors={term: bambi.Prior("Horseshoe")})
    model.set_alias({term: "slopes"})
    return model


def bike_hires(rng: Generator) -> bambi.Model:
    """lss_examples, recalled."""
    hour = np.arange(348) % 24
    mean, alpha = np.exp(4.6 - 1.4 * np.cos((hour - 3) * np.pi / 12)), 1.5 + hour / 8
    rows = pd.DataFrame({"y": rng.negative_binomial(alpha, alpha / (alpha + mean)), "hour": hour})
    spline = "bs(hour, 8, intercept=True)"
    formula = bambi.Formula(f"y ~ 0 + {spline}", f"alpha ~ 0 + {spline}")
    model = bambi.Model(formula, rows, family="negativebinomial")
    model.set_alias({"mu": {spline: "curve"}, "alpha": {spline: "spread"}})
    return model


def high_income(rng: Generator) -> bambi.Model:
    """model_comparison, recalled."""
    age, hours = rng.normal(size=(2, 30_000))
    sex, race = rng.binomial(1, [[0.67], [0.9]], (2, 30_000))
    y = _coin(rng, -2 + sex + 0.6 * race + age - 0.5 * age**2 + 0.5 * hours)
    rows = pd.DataFrame({"y": y, "age": age, "hours": hours, "sex": sex, "race": race})
    cubics = " + ".join(f"{x} + I({x} ** 2) + I({x} ** 3)" for x in ("age", "hours"))
    return bambi.Model(f"y ~ {cubics} + sex + race", rows, family="bernoulli")


def years_in_post(rng: Generator) -> bambi.Model:
    """ordinal_regression, recalled."""
    career = np.round(rng.gamma(2.5, 4.5, 1233))
    years = np.minimum(rng.geometric(special.expit(-1 - 0.07 * career)), 36)
    rows = pd.DataFrame({"y": pd.Categorical(years, ordered=True), "career": career})
    return bambi.Model("y ~ 0 + career", rows, family="sratio")


def titanic(rng: Generator) -> bambi.Model:
    """plot_comparisons, recalled."""
    deck, sex, age = rng.integers(3, size=756), rng.integers(2, size=756), rng.gamma(4, 7.5, 756)
    y = _coin(rng, 1 - deck + 2.5 * sex - 0.04 * age)
    rows = pd.DataFrame({"y": y, "deck": deck.astype(str), "sex": sex.astype(str), "age": age})
    return bambi.Model("y ~ deck * sex * age", rows, family="bernoulli")


def body_fat(rng: Generator) -> bambi.Model:
    """prior_sensitivity, first."""
    x = (rng.normal(size=(251, 1)) + rng.normal(0, 0.6, (251, 13))) * np.geomspace(1, 12, 13)
    rows = pd.DataFrame(x - x.mean(axis=0)).add_prefix("x")
    priors = {
        "Intercept": bambi.Prior("StudentT", nu=3, mu=0, sigma=9.2),
        "sigma": bambi.Prior("HalfStudentT", nu=3, sigma=9.2),
        "common": bambi.Prior("Normal", mu=0, sigma=1),
    }
    y = rng.normal(19 + 0.7 * x[:, -1] - 1.5 * x[:, 0], 4.3)
    return bambi.Model(f"y ~ {' + '.join(rows)}", rows.assign(y=y), priors=priors)


def three_smooths(rng: Generator) -> None:
    """smooth_examples. Released Bambi has no penalised splines, so these are PyMC's terms."""
    year, month, site = np.indices((20, 12, 2)).reshape(3, -1)
    damp = rng.uniform(size=480)
    y = rng.normal(17 - 8 * np.cos(month * np.pi / 6) + site * (1.5 - year / 6) + 3 * damp**2)
    mean = pm.Normal("intercept", 17, 15) + pm.Normal("site", 0, 30) * site
    smooths = {"month": (month, 8, 1), "a": (year, 6, 1 - site), "b": (year, 6, site)}
    for name, (x, size, where) in (smooths | {"damp": (damp, 6, 1)}).items():
        knots = np.r_[0, 0, 0, np.linspace(0, 1, size - 2), 1, 1, 1]
        basis = interpolate.BSpline.design_matrix(x / x.max(), knots, 3).toarray()
        weights = pm.Normal(f"{name}_weights", 0, pm.HalfNormal(f"{name}_sd", 8), shape=size)
        mean += where * ((basis - basis.mean(axis=0)) @ weights)
    pm.Normal("y", mean, pm.HalfStudentT("sigma", 4, 6), observed=y)


def two_groups(rng: Generator) -> bambi.Model:
    """t-test, recalled."""
    rows = pd.DataFrame({"y": rng.normal([6, 8], [2.5, 2], (160, 2)).ravel()})
    return bambi.Model("y ~ 0 + group", rows.assign(group=["a", "b"] * 160))


def fish_caught(rng: Generator) -> bambi.Model:
    """zero_inflated_regression, recalled."""
    bait, camper, child = rng.binomial([[1], [1], [3]], [[0.86], [0.6], [0.23]], (3, 248))
    people = rng.integers(1, 5, 248)
    y = rng.poisson(np.exp(-1.5 + 1.5 * bait + 0.3 * camper + 0.6 * people - 0.8 * child))
    y *= _coin(rng, people + camper - 2 * child - 1.5)
    rows = pd.DataFrame({"y": y, "bait": bait, "camper": camper, "child": child, "people": people})
    terms = "bait + camper + people + child"
    formula = bambi.Formula(f"y ~ {terms}", f"psi ~ {terms}")
    return bambi.Model(formula, rows, family="hurdle_poisson")


def quintic(rng: Generator) -> bambi.Model:
    """generalized_linear_models/GLM-model-selection, of PyMC's gallery."""
    x = rng.choice(100, 30, replace=False)
    rows = pd.DataFrame({"x": (x - x.mean()) / x.std(), "y": rng.normal(2 * x + 3 * x**2, 500)})
    return bambi.Model("y ~ x + " + " + ".join(f"I(x ** {k})" for k in range(2, 6)), rows)
