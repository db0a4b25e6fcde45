"""Shared coefficients, hierarchical scales and positive diagonals, against PyMC's gradient."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc.errors import Refused
from conjmc.graph.read.pymc_model import read_model
from conjmc.mcmc.kernels.slice import slice_step
from conjmc.routes.factor.kernels import shifts, triangle
from conjmc.routes.factor.normal import NormalSampler
from conjmc.routes.factor.read.component import read_factor_model
from tests.oracles import assert_mean, flat_draws
from tests.routes.factor import forms
from tests.routes.factor.forms import D, K, N, X, normal, ratings, scale, table, triangular
from tests.routes.factor.stein import MAX_ERROR, stein_error

QUICK = {"route": "gibbs", "progressbar": False, "random_seed": 0}
FORMS = {
    f"{kind}: {name}": build
    for kind in ("SHARED", "HIERARCHIES", "TRIANGLES")
    for name, build in getattr(forms, kind).items()
}


def read(build):
    with pm.Model() as model:
        build()
    return read_factor_model(read_model(model))


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_read_and_passes_the_guard(name):
    NormalSampler(read(FORMS[name])).check()


@pytest.mark.parametrize(
    "name",
    [
        "SHARED: not centred",
        "SHARED: covariates and groups",
        "HIERARCHIES: logs, not centred",
        "TRIANGLES: half normal",
        "TRIANGLES: growing scales",
    ],
)
def test_draws_follow_pymcs_density(name):
    with pm.Model() as model:
        FORMS[name]()
        assert stein_error(model, conjmc.sample(200, tune=20, **QUICK)) < MAX_ERROR


@pytest.mark.parametrize(
    "name",
    [
        "SHARED: covariates and groups",
        "HIERARCHIES: logs, not centred",
        "TRIANGLES: growing scales",
    ],
)
def test_start_values_map_back_to_the_variables(name):
    part, rng = read(FORMS[name]), np.random.default_rng(0)
    spans = part.reading.spans
    values = {name: rng.uniform(0.5, 1, (3, *shape)) for name, (_, shape) in spans.items()}
    found = part.variables(*part.arrays(values), None, rng)
    assert found.keys() == spans.keys() - part.score_names
    for variable, x in found.items():
        assert_allclose(x, values[variable])


def test_a_weak_diagonal_gives_each_mirror_image_its_weight():
    """The first column says little of the sign of the others' loadings, and its own cannot be 0."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 2))).Q
    x = 40**0.5 * basis @ np.array([[0.02, 2], [0.5, 0]])
    with pm.Model():
        first = pm.TruncatedNormal("d", 0, 1, lower=0.1, shape=1)
        table(pt.concatenate([first, normal("w", 1, 0.1)])[:, None], 0.5, x=x)
        tree = conjmc.sample(**QUICK)
    d, w = np.meshgrid(0.1 + (np.arange(200) + 0.5) / 200, np.linspace(-5, 5, 200))
    size = 0.25 + d**2 + w**2
    explained = np.sum((d[..., None] * x[:, 0] + w[..., None] * x[:, 1]) ** 2, axis=-1) / size
    logp = 2 * explained - 20 * np.log(size) - (d**2 + (w - 0.1) ** 2) / 2
    mass = np.exp(logp - logp.max())
    expected = np.array([np.average(f, weights=mass) for f in (w > 0, d, w**2)])
    assert 0.05 < expected[0] < 0.95
    d, w = (flat_draws(tree, name).ravel() for name in "dw")
    assert_mean(np.c_[w > 0, d, w**2].reshape(100, -1, 3).mean(1), expected, errors=4)


def test_a_first_column_of_noise_leaves_the_components_free_to_turn():
    """Given the scores, the loadings are tens of times more certain than they are overall."""
    rng = np.random.default_rng(0)
    truth = np.vstack([np.zeros(3), rng.normal(size=(D - 1, 3))])
    x = rng.normal(size=(300, 3)) @ truth.T + 0.3 * rng.normal(size=(300, D))
    with pm.Model():
        table(triangular(pm.HalfNormal("d", shape=3), 3), x=x)
        w = conjmc.sample(200, tune=20, var_names=["w"], **QUICK)["posterior"]["w"].to_numpy()
    w = w - w.mean((0, 1))
    assert np.all(np.sum(w[:, 1:] * w[:, :-1], axis=(0, 1)) < 0.6 * np.sum(w**2, axis=(0, 1)))


def test_translations_keep_the_fit_and_the_prior():
    model, rng = read(forms.SHARED["biases"]).model, np.random.default_rng(0)
    tau, [shared] = np.ones((4000, model.unknowns)), np.flatnonzero(model.shared.any(0))
    sd = np.where(model.normal, model.loading_prior.at(tau), np.inf) ** -0.5
    loadings = model.centre + sd * rng.normal(size=sd.shape)
    loadings[..., shared] = loadings[:, :1, shared]
    design = np.ones((len(tau), N, model.free.shape[1]))
    design[..., : model.latent] = rng.normal(size=(len(tau), N, model.latent))
    fit, before = design @ loadings.mT, loadings[:, 0, shared].copy()
    shifts.Shifts(model).translate(design, loadings, tau, rng)
    assert_allclose(design @ loadings.mT, fit, atol=1e-9)
    assert np.std(loadings[:, 0, shared] - before) > 0.5
    means = np.c_[design[..., : model.latent].mean(1) * N**0.5, (loadings[:, 0, shared] - 1) / 5]
    assert_allclose(means.T @ means / len(tau), np.eye(means.shape[1]), atol=0.1)


@pytest.mark.parametrize("width", [0.5, 50])
def test_slice_steps_keep_their_density(width):
    rng, exact = np.random.default_rng(0), stats.gamma(2)
    first = x = exact.rvs(5000, rng)
    for _ in range(3):
        steps, gain = slice_step(lambda t, x=x: exact.logpdf(x + t), width, x.shape, rng)
        assert_allclose(gain, exact.logpdf(x + steps) - exact.logpdf(x), atol=1e-12)
        x = x + steps
    assert np.mean(x != first) > 0.99
    assert stats.kstest(x, exact.cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("owner", "method", "name"),
    [
        (shifts.Shifts, "_prior_terms", "SHARED: biases"),
        (triangle.Triangle, "_own_terms", "TRIANGLES: growing scales"),
    ],
)
def test_the_guard_catches_a_faulty_move(owner, method, name, monkeypatch):
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: [1.01 * x for x in right(*arguments)])
    with pytest.raises(Refused, match="differs from PyMC's log density"):
        NormalSampler(read(FORMS[name])).check()


def test_a_real_parent_is_not_cut_off_where_its_exponential_overflows():
    with pm.Model():
        sigma = pm.TruncatedNormal("sigma", normal("m", (), 800, 10), 1000, lower=0, shape=D)
        table(sigma=sigma)
        with pytest.raises(conjmc.NotConjugateError, match="beyond ±600"):
            conjmc.sample(400, chains=1, initvals={"m": 590}, **QUICK)


NEAR_MISSES = {
    "a covariate of the cell": lambda: ratings(normal("slope") * np.sin(forms.RATINGS)),
    "a mean of all loadings": lambda: table(normal("w", (D, K), normal("m"))),
    "two flat offsets": lambda: table(offsets=pm.Flat("mu") + pm.Flat("b", shape=D)),
    "a raw scale that is used twice": lambda: table(
        normal("w", (D, K), 0, (raw := scale("raw", K)) * scale("s")), raw[0]
    ),
    "one diagonal for all": lambda: table(triangular(scale("d"))),
    "a diagonal that is the noise": lambda: table(triangular(d := scale("d", K)), d[0]),
    "all positive": lambda: table(
        scale("w", (D, K)), offsets=normal("a", N)[:, None] * normal("b", D)
    ),
    "a diagonal of either sign": lambda: table(triangular(scale("d", K) * (scale("s") - 1))),
    "a flat parent": lambda: table(sigma=pm.HalfNormal("sigma", pm.HalfFlat("s"), shape=D)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    with pytest.raises(Refused):
        read(NEAR_MISSES[name])


def test_labels_under_hierarchical_scales_follow_pymcs_density():
    with pm.Model() as model:
        w = normal("w", (D, K), 0, pm.HalfNormal("r", scale("s"), shape=K))
        offsets = normal("b", D) + (scale("sd_a") * normal("a", N))[:, None]
        logits = (normal("z", (N, K)) @ w.T + offsets) / 4  # PyMC's gradient is NaN beyond 37
        pm.Bernoulli("x", logit_p=logits, observed=X > 0)
        assert stein_error(model, conjmc.sample(200, tune=50, **QUICK)) < MAX_ERROR
