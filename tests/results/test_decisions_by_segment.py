"""`best` and `uplift` along one dim of an array, against SciPy and independent draws."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

import conjmc
from conjmc.mcmc import memory
from conjmc.plan import Plan
from conjmc.results.decisions import elements
from tests.results.test_decisions import ARMS, COV, assert_describes, assert_ranks_like, solved

COORDS = {"arm": ARMS, "device": ["phone", "desktop"]}
DIMS = ("arm", "device")
COUNT = 100_000
A = np.array([[3.0, 40], [5, 35], [4, 28]])
MEAN = np.array([[0.2, 1], [0, 2], [-0.3, 1.5]])
SHAPE = (COUNT, 3, 2)


def matrix(kind, *parameters, **options):
    return solved(lambda: kind("x", *parameters, dims=DIMS, **options), **COORDS)


def turned(kind, *parameters, **options):
    return solved(lambda: kind("x", *parameters, dims=DIMS[::-1], **options), **COORDS)


def shared(dim):
    def build():
        tau = pm.Gamma("t", 4, 4, dims=dim)
        pm.Normal("x", MEAN, tau=tau[:, None] if dim == "arm" else tau, dims=DIMS)

    return solved(build, **COORDS)


def wishart():
    precision = pm.Wishart("L", 9, np.linalg.inv(COV))
    pm.MvNormal("x", MEAN.T, tau=precision, dims=DIMS[::-1])


def product():
    pm.Deterministic("x", pm.Beta("p", A, 5) * pm.Gamma("g", 3, 1, shape=(3, 1)), dims=DIMS)


def hierarchy():
    x = pm.Normal("x", 0, pm.HalfNormal("s"), dims=DIMS)
    pm.Normal("y", x, 1, observed=MEAN)


def hierarchy_draws(rng):
    s = np.abs(rng.normal(size=(5 * COUNT, 1, 1)))
    weights = stats.norm.pdf(MEAN, 0, np.hypot(s, 1)).prod((1, 2))
    shrink = 1 / (1 + rng.choice(s, COUNT, p=weights / weights.sum()) ** -2)
    return rng.normal(shrink * MEAN, np.sqrt(shrink))


# The posterior, its draws as arm by device, and the methods of `best` and of `uplift`.
MATRICES = {
    "beta": (lambda: matrix(pm.Beta, A, 7), lambda r: r.beta(A, 7, SHAPE), "integration " * 2),
    "dirichlet of the arms": (
        lambda: turned(pm.Dirichlet, A.T),
        lambda r: np.stack([r.dirichlet(a, COUNT) for a in A.T], axis=2),
        "integration " * 2,
    ),
    "dirichlet for each arm": (
        lambda: matrix(pm.Dirichlet, A),
        lambda r: np.stack([r.dirichlet(a, COUNT) for a in A], axis=1),
        "integration " * 2,
    ),
    "a precision for each arm": (
        lambda: shared("arm"),
        lambda r: MEAN + r.standard_t(8, SHAPE),
        "integration " * 2,
    ),
    "a precision for each device": (
        lambda: shared("device"),
        lambda r: MEAN + r.normal(size=SHAPE) / np.sqrt(r.gamma(4, 1 / 4, (COUNT, 1, 2))),
        "draws exact",
    ),
    "correlated": (
        lambda: turned(pm.MvNormal, MEAN.T, COV),
        lambda r: MEAN + r.multivariate_normal(np.zeros(3), COV, (COUNT, 2)).mT,
        "draws exact",
    ),
    "normal-wishart": (
        lambda: solved(wishart, **COORDS),
        lambda r: MEAN + stats.multivariate_t(shape=COV / 7, df=7).rvs((COUNT, 2), r).mT,
        "draws exact",
    ),
    "deterministic": (
        lambda: solved(product, **COORDS),
        lambda r: r.beta(A, 5, SHAPE) * r.gamma(3, 1, (COUNT, 3, 1)),
        "draws draws",
    ),
    "hierarchy": (lambda: solved(hierarchy, **COORDS), hierarchy_draws, "draws draws"),
}


@pytest.mark.parametrize("case", MATRICES)
def test_against_joint_draws(case):
    make, draw, methods = MATRICES[case]
    post, draws = make(), draw(np.random.default_rng(0))
    table, uplift = post.best("x", dim="arm"), post.uplift("x", "c", "a", dim="arm")
    assert [table.attrs["method"], uplift.attrs["method"]] == methods.split()
    assert table.index.equals(pd.MultiIndex.from_product([COORDS["device"], ARMS]))
    assert table.index.names == ["device", "arm"]
    for device, values in zip(COORDS["device"], np.moveaxis(draws, 2, 0), strict=True):
        assert_ranks_like(table.loc[device], values)
        row = uplift.select_dtypes(float).loc[device]
        assert_describes(row, values[:, 2] - values[:, 0])


@settings(max_examples=6)
@given(st.permutations(["arm", "device", "week"]), st.integers(0, 100), st.booleans())
def test_any_order_of_dims(order, seed, named_tensors):
    coords, rng = {**COORDS, "week": [7, 5]}, np.random.default_rng(seed)
    shapes = xr.DataArray(10 ** rng.uniform(0, 2, (3, 2, 2)), coords)

    def build():
        if named_tensors:
            x = pmd.Gamma("x", pmd.as_xtensor(shapes), 1.0, dims=tuple(order))
            pmd.Deterministic("z", pmd.Normal("m", pmd.as_xtensor(shapes), dims=tuple(order)) * 2)
            assert x.dims == tuple(order)
        else:
            pm.Gamma("x", shapes.transpose(*order).values, 1, dims=order)
            pm.Deterministic("z", pm.Normal("m", shapes.transpose(*order).values) * 2, dims=order)

    post = solved(build, **coords)
    table = post.best("x", minimize=True, dim="arm").to_xarray()
    at = {"device": "desktop", "week": 7}
    first, *rivals = map(stats.gamma, shapes.sel(at).values)
    least = first.expect(lambda x: rivals[0].sf(x) * rivals[1].sf(x))
    assert_allclose(table.probability_best.sel(at | {"arm": "a"}), least, atol=1e-6)

    uplift = post.uplift("x", 5, 7, dim="week", relative=True, ci_prob=0.9).to_xarray()
    uplift = uplift.sel(COORDS).transpose(*DIMS)
    ratio = stats.betaprime(shapes.sel(week=5), shapes.sel(week=7), loc=-1)
    assert_allclose([uplift.eti90_lb, uplift.eti90_ub], ratio.interval(0.9), 1e-7)
    assert_allclose(uplift["mean"], ratio.mean())
    for name, factor in (("m", 1), ("z", 2)) if named_tensors else [("z", 2)]:
        gap = post.uplift(name, 5, 7, dim="week")["mean"].to_xarray().sel(COORDS)
        assert_allclose(gap.transpose(*DIMS), factor * (shapes.sel(week=5) - shapes.sel(week=7)))


def test_two_arms_and_one_without_labels():
    post = solved(lambda: pm.Normal("x", MEAN, [1, 2]))
    table = post.best("x", dim="x_dim_1")
    gaps = [stats.norm(second - first, 5**0.5) for first, second in MEAN]
    assert (table.attrs["method"], table.index.names) == ("exact", ["x_dim_0", "x_dim_1"])
    assert_allclose(table.expected_loss[:, 0], [gap.expect(lb=0) for gap in gaps], 1e-7)
    assert_allclose(table.probability_best[:, 1], [gap.sf(0) for gap in gaps])
    alone = solved(lambda: pm.Normal("x", shape=(1, 4))).best("x", dim="x_dim_0")
    assert alone.probability_best.tolist() == [1] * 4


def test_a_segment_with_infinite_losses_spoils_no_other():
    shapes = np.array([[3, 3, 0.5], [4, 0.5, 5]])
    post = solved(lambda: pm.InverseGamma("x", shapes, 1))
    loss = post.best("x", dim="x_dim_0").expected_loss
    first, second = stats.invgamma(3), stats.invgamma(4)
    assert_allclose(loss[0, 0], integrate.quad(lambda x: first.cdf(x) * second.sf(x), 0, np.inf)[0])
    assert np.isposinf(loss[2:]).all()


def test_updated_and_loaded(tmp_path):
    with pm.Model(coords=COORDS) as model:
        arm, device, y = (pm.Data(name, np.zeros(0, int)) for name in ("i", "j", "seen"))
        pm.Bernoulli("y", pm.Beta("x", 1, 1, dims=DIMS)[arm, device], observed=y)
    post = conjmc.posterior(model).update({"i": [0, 0, 1], "j": [1, 1, 1], "seen": [1, 1, 0]})
    post.save(tmp_path / "post.nc")
    for found in (post, conjmc.load(tmp_path / "post.nc", model)):
        table = found.best("x", dim="arm")
        # Beta(3, 1) against Beta(1, 2) and a uniform: the integral of 3x^2 (2x - x^2) x.
        assert_allclose(table.probability_best["desktop", "a"], 6 / 5 - 3 / 6)
        assert_allclose(table.probability_best["phone"], 1 / 3)
        assert table.has_data.tolist() == [False] * 3 + [True, True, False]
        uplift = found.uplift("x", "c", "a", dim="arm")
        assert uplift[["of_has_data", "over_has_data"]].values.tolist() == [[0, 0], [0, 1]]


def test_segments_share_their_draws(monkeypatch):
    monkeypatch.setattr(elements, "_MOST_DRAWS", 1000)
    post = solved(lambda: pm.Deterministic("x", pm.Beta("p", 2, 2, shape=(2, 50)) ** 2))
    counts, draw = [], Plan.draw
    monkeypatch.setattr(Plan, "draw", lambda s, rng, n: counts.append(n) or draw(s, rng, n))
    assert len(post.best("x", dim="x_dim_0")) == 100
    assert 1000 <= sum(counts) < 2000
    monkeypatch.setattr(memory, "available", lambda: 10_000)
    with pytest.raises(ValueError, match="`x` in 50 segments needs"):
        post.uplift("x", 0, 1, dim="x_dim_0")
