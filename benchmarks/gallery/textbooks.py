"""From PyMC's ports of three textbooks. All are recalled."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.random import Generator
from scipy import special


def ability_and_extraversion(rng: Generator) -> None:
    """BCM/CaseStudies/ExtrasensoryPerception."""
    truth = special.ndtr(rng.normal([0.05, 0.2], [0.12, 0.6], (100, 2)))
    sd = 1 / pt.sqrt(pm.Gamma("precision", 0.001, 0.001, shape=2))
    shared = pm.Uniform("r", -1, 1) * sd[0] * sd[1]
    cov = pt.stack([pt.stack([sd[0] ** 2, shared]), pt.stack([shared, sd[1] ** 2])])
    traits = pm.MvNormal("traits", pm.Normal("mu", 0, tau=0.001, shape=2), cov, shape=(100, 2))
    p = pm.math.invprobit(traits)
    pm.Binomial("hits", 60, p[:, 0], observed=rng.binomial(60, truth[:, 0]))
    pm.Normal("score", 100 * p[:, 1], 3, observed=rng.normal(100 * truth[:, 1], 3))


def knower_levels(rng: Generator) -> None:
    """BCM/CaseStudies/NumberConceptDevelopment."""
    child, truth = np.repeat(np.arange(20), 21), rng.integers(6, size=20)
    level = pm.Categorical("level", np.full(6, 1 / 6), shape=20)
    for task, size in {"give": 15, "cards": 50}.items():
        asked, answers = rng.choice([1, 2, 3, 4, 5, 8, 10], 420), np.arange(1, size + 1)
        # By level, row and answer: a known number is favoured if asked for, and else avoided.
        is_known = answers <= np.array([0, 1, 2, 3, 4, size])[:, None, None]
        power = is_known * np.where(answers == asked[:, None], 1, -1)
        odds = 25.0 ** power[truth[child], np.arange(420)] / answers
        y = rng.multinomial(1, odds / odds.sum(axis=1, keepdims=True)).argmax(axis=1)
        own = pt.constant(power)[level[child], np.arange(420)]
        odds = pm.Dirichlet(f"{task}_base", np.ones(size)) * pm.Uniform(f"{task}_v", 1, 1000) ** own
        pm.Categorical(task, odds / odds.sum(axis=1, keepdims=True), observed=y)


def exemplar_groups(rng: Generator) -> None:
    """BCM/CaseStudies/TheGCMModelofCategorization."""
    place = rng.normal(size=(2, 8))
    apart, is_first = np.abs(place[:, :, None] - place[:, None, :]), np.arange(8) < 4

    def chance(exp, c, w):
        c, w = c[:, None, None], w[:, None, None]
        similarity = exp(-c * (w * apart[0] + (1 - w) * apart[1]))
        return (similarity * is_first).sum(axis=-1) / similarity.sum(axis=-1)

    truth = chance(np.exp, rng.uniform(1, 2, 40), rng.choice([0.2, 0.8], 40))
    truth[:8] = 0.5
    guesses = pm.Bernoulli("guesses", pm.Uniform("guessing", 0, 1), shape=40)
    group = pm.Bernoulli("group", pm.Uniform("second", 0, 1), shape=40)
    low = pm.Uniform("low", 0, 1)
    centres = pt.stack([low, pt.minimum(low + pm.Uniform("gap", 0, 1), 1)])
    c_mean, c_sd = pm.Uniform("c_mean", 0, 5), pm.Uniform("c_sd", 0.01, 3)
    c = pm.TruncatedNormal("c", c_mean, c_sd, lower=0, shape=40)
    w = pm.TruncatedNormal("w", centres[group], pm.Uniform("w_sd", 0.01, 1), lower=0, upper=1)
    p = pt.switch(guesses[:, None], 0.5, chance(pt.exp, c, w))
    pm.Binomial("y", 8, p, observed=rng.binomial(8, truth))


def surveys_returned(rng: Generator) -> None:
    """BCM/ParameterEstimation/Binomial."""
    sent, rate = pm.DiscreteUniform("sent", 1, 500), pm.Beta("rate", 1, 1)
    pm.Binomial("returned", sent, rate, observed=rng.binomial(100, 0.22, 5))


def asthma_deaths(rng: Generator) -> None:
    """BDA3/chap_02."""
    pm.Poisson("deaths", 2 * pm.Gamma("rate", 3, 5), observed=3)


def speed_of_light(rng: Generator) -> None:
    """BDA3/chap_06."""
    y = np.r_[-40, -5, rng.normal(28, 5, 64)]
    pm.Normal("y", pm.Uniform("mu", 10, 40), pm.Uniform("sigma", 0, 20), observed=y)


def globe_tosses(rng: Generator) -> None:
    """Rethinking_2/Chp_02."""
    pm.Binomial("water", 9, pm.Uniform("p", 0, 1), observed=6)


def robust_divorce(rng: Generator) -> None:
    """Rethinking_2/Chp_07."""
    age = rng.normal(size=50)
    rate, y = rng.normal(-0.7 * age, 0.7), -0.6 * age + 0.6 * rng.standard_t(4, 50)
    mean = pm.Normal("a", 0, 0.2) + pm.Normal("b", 0, 0.5) * rate + pm.Normal("c", 0, 0.5) * age
    pm.StudentT("y", nu=2, mu=mean, sigma=pm.Exponential("sigma", 1), observed=y)


def admissions(rng: Generator) -> None:
    """Rethinking_2/Chp_11."""
    for name, mean in {"admitted": 146, "rejected": 231}.items():
        rate = pm.math.exp(pm.Normal(f"log_{name}", 0, 1.5))
        pm.Poisson(name, rate, observed=rng.poisson(rng.gamma(2, mean / 2, 12)))


def unseen_cats(rng: Generator) -> None:
    """Rethinking_2/Chp_15."""
    cat, is_seen = rng.binomial(1, 0.5, 1000), rng.random(1000) > 0.2
    notes = rng.poisson(5 - 3 * cat)
    a, b, k = pm.Normal("a", 0, 1), pm.Normal("b", 0, 0.5), pm.Beta("k", 2, 2)
    pm.Bernoulli("cat", k, observed=cat[is_seen])
    pm.Poisson("notes", pt.exp(a + b * cat[is_seen]), observed=notes[is_seen])
    present, absent = (pm.logp(pm.Poisson.dist(pt.exp(x)), notes[~is_seen]) for x in (a + b, a))
    pm.Potential("unseen", pm.math.logaddexp(pt.log(k) + present, pt.log(1 - k) + absent))
