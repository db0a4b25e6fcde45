"""Ctrl-C in a chain keeps the draws so far, as in PyMC."""

import itertools
import signal
import subprocess
import sys
import time

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import conjmc
from conjmc import limits, models, run
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.mcmc.kernels import independence
from conjmc.routes.collapsed import sampler as collapsed
from conjmc.routes.factor import sampler as gibbs
from conjmc.routes.factor.kernels.hamiltonian import HamiltonianSweep
from conjmc.routes.factor.kernels.sweep import GibbsSweep
from conjmc.routes.mixture.labelling import Labelling
from conjmc.routes.nearly_conjugate.kernel import Correction
from tests import ROOT, route_models
from tests.route_models import QUIET

STEPS = {
    route_models.collapsed: (independence, "_visited"),
    route_models.factors: (GibbsSweep, "step"),
    route_models.categorical: (HamiltonianSweep, "step"),
}


def interrupt(monkeypatch, owner, name, after):
    """Press Ctrl-C once, when this function has been called `after` times."""
    calls, function = itertools.count(), getattr(owner, name)

    def interrupted(*arguments, **keywords):
        if next(calls) == after:
            raise KeyboardInterrupt
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(collapsed, "_POINT_WORK", 1e6)
    monkeypatch.setattr(limits, "CHUNK_SWEEPS", 10)
    monkeypatch.setattr(  # a search takes any number of sweeps
        gibbs, "search", lambda own, chains: [own.starts(c, True)[-1] for c in range(chains)]
    )


@pytest.mark.parametrize("build", STEPS)
def test_the_draws_so_far_are_those_of_the_whole_run(build, monkeypatch, short_chunks, caplog):
    with build() as model:
        pm.Deterministic("twice", 2 * pm.Normal("child", model[route_models.small(model)]))
        options = {"draws": 150, "tune": 20, "random_seed": 0, **QUIET}
        whole = conjmc.sample(**options)
        interrupt(monkeypatch, *STEPS[build], after=2 if build is route_models.collapsed else 75)
        cut = conjmc.sample(**options)
    kept = cut["posterior"].sizes["draw"]
    assert 0 < kept < 150
    assert f"{kept} of its 150 draws" in caplog.text
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(
            cut[group].to_dataset(), whole[group].to_dataset().isel(draw=slice(kept))
        )


@pytest.mark.parametrize("chunk_bytes", [2**16, 2**13])
def test_an_interrupt_in_a_mixture(chunk_bytes, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_DRAW_BYTES", chunk_bytes)
    options = {"draws": 150, "model": route_models.mixture(), "random_seed": 0, **QUIET}
    whole = conjmc.sample(**options)["posterior"].to_dataset()
    interrupt(monkeypatch, Labelling, "draw_labels", after=1)
    cut = conjmc.sample(**options)["posterior"].to_dataset()
    assert 0 < cut.sizes["draw"] < 150
    xr.testing.assert_equal(cut, whole.isel(draw=slice(cut.sizes["draw"])))


def test_an_interrupt_in_the_correction_of_a_gaussian_model(monkeypatch, caplog):
    """Its warm-up takes any number of steps, so those of the draws are counted from its end."""
    monkeypatch.setattr(limits, "CHUNK_COLLAPSED_WORK", 1)
    options = {"draws": 1500, "model": route_models.logistic(), "random_seed": 0, **QUIET}
    whole, add = conjmc.sample(**options), run._Record.add

    def add_and_interrupt(*arguments):
        add(*arguments)
        interrupt(monkeypatch, Correction, "step", after=3)

    monkeypatch.setattr(run._Record, "add", add_and_interrupt)
    cut = conjmc.sample(**options)
    kept = cut["posterior"].sizes["draw"]
    assert f"{kept} of its 1500 draws" in caplog.text.replace(",", "")
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(
            cut[group].to_dataset(), whole[group].to_dataset().isel(draw=slice(kept))
        )
    interrupt(monkeypatch, Correction, "step", after=0)
    with pytest.raises(KeyboardInterrupt):  # while the route is still being chosen
        conjmc.sample(**options)


def test_an_interrupt_among_branches_and_several_parts(monkeypatch, short_chunks):
    with route_models.factors():
        noise = pm.HalfNormal("noise", shape=4)
        pm.Normal("other", pm.Normal("level"), noise, observed=route_models.table()[:, :4])
        whole = conjmc.sample(4000, random_seed=0, **QUIET)["posterior"].to_dataset()
        interrupt(monkeypatch, independence, "_visited", after=30)
        cut = conjmc.sample(4000, random_seed=0, **QUIET)["posterior"].to_dataset()
    assert cut.sizes["draw"] < 4000
    xr.testing.assert_equal(cut, whole.isel(draw=slice(cut.sizes["draw"])))


def test_a_chunk_that_is_half_stored_is_dropped(monkeypatch, short_chunks):
    with route_models.collapsed() as model:
        pm.Deterministic("twice", 2 * model["scale"])
        interrupt(monkeypatch, run, "compute_deterministics", after=2)
        draws = conjmc.sample(**QUIET)["posterior"]
    assert_array_equal(draws["twice"], 2 * draws["scale"])


@pytest.mark.parametrize("build", STEPS)
def test_an_interrupt_before_any_draw_is_pymcs_error(build, monkeypatch):
    model = build()
    interrupt(monkeypatch, *STEPS[build], after=0 if build is route_models.collapsed else 5)
    with pytest.raises(ValueError, match="Not enough samples to build a trace"):
        conjmc.sample(model=model)


@pytest.mark.parametrize("after", [5, 75], ids=["warm-up", "draws"])
def test_an_interrupted_fit_is_no_fit(after, monkeypatch, short_chunks):
    """Otherwise a search over estimators would carry on."""
    interrupt(monkeypatch, GibbsSweep, "step", after)
    with pytest.raises(KeyboardInterrupt):
        models.PPCA(2, tune=20).fit(route_models.table())


def test_without_a_chain_an_interrupt_passes(monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_DRAW_BYTES", 5000)
    interrupt(monkeypatch, ClosedForm, "draw", after=3)
    with pytest.raises(KeyboardInterrupt):
        conjmc.sample(model=route_models.exact())


def test_chains_that_nutpie_left_unequal_are_cut_to_whole_draws(monkeypatch):
    def interrupted(**_):
        scale = np.where(np.arange(9) < np.c_[[9, 0, 7, 8]], 1.5, np.nan)
        dims = ("chain", "draw")
        posterior = xr.Dataset({"scale": (dims, scale)}, attrs={"tuning_steps": 400})
        stats = xr.Dataset({"energy": (dims, scale)})
        return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": stats})

    monkeypatch.setattr(pm, "sample", interrupted)
    with route_models.mcmc():
        pm.Bernoulli("flips", pm.Beta("p", 1, 1), observed=[0, 1])
        draws = conjmc.sample(var_names=["scale", "p"], **QUIET)["posterior"]
    assert draws["p"].shape == (3, 7)
    assert_array_equal(draws["scale"], 1.5)


SIGNALLED = """
import signal, numpy as np, conjmc
from tests import route_models
from conjmc.run import _Record

def announce(record, *arguments, add=_Record.add):
    add(record, *arguments)
    _Record.add = add
    print("drawing", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
for build in route_models.CHAINS:
    model, _Record.add = build(), announce
    name = route_models.small(model)
    draws = conjmc.sample(200_000, model=model, tune=20, var_names=[name], **route_models.QUIET)
    values = draws["posterior"][name].values
    print(values.shape[1], np.isfinite(values).all() and values.all(), flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_a_real_signal():
    command, here = [sys.executable, "-c", SIGNALLED], ROOT
    with subprocess.Popen(command, cwd=here, stdout=subprocess.PIPE, text=True) as child:
        try:
            for _ in route_models.CHAINS:
                assert child.stdout.readline() == "drawing\n"
                time.sleep(0.05)
                child.send_signal(signal.SIGINT)
                kept, filled = child.stdout.readline().split()
                assert 0 < int(kept) < 200_000
                assert filled == "True"
        finally:
            child.kill()
