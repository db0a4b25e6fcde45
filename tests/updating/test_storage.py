"""Saved posteriors open whole, and other files are refused."""

import os
import pickle

import h5py
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import integrate, stats

import conjmc
from tests import FILES
from tests.streams import ALL, rows
from tests.updating.test_updating import assert_same, prepared

FORMAT_1 = FILES / "posterior_format_1.nc"


@pytest.fixture
def saved(tmp_path):
    prepared("regression")[2].save(tmp_path / "post.nc")
    return tmp_path / "post.nc"


def load(path, name="regression"):
    build, columns = ALL[name]
    return conjmc.load(path, build(columns(5, seed=1)))  # other rows, which must not count


@pytest.mark.parametrize("name", ALL)
def test_save_load_and_go_on(name, tmp_path):
    data, prior, whole = prepared(name)
    prior.update(rows(data, slice(20))).save(str(tmp_path / "post.nc"))
    resumed = load(tmp_path / "post.nc", name).update(rows(data, slice(20, None)))
    assert_allclose(resumed.log_evidence, whole.log_evidence, rtol=0, atol=1e-9 + 4 * whole.error)


def test_a_prior_is_saved_too(saved):
    data, prior, whole = prepared("regression")
    prior.save(saved)
    assert_same(load(saved).update(data), whole)


def test_descent_and_discount_are_saved(saved):
    data, _, whole = prepared("regression")
    with pytest.raises(ValueError, match="same data"):
        conjmc.merge([whole, load(saved)])
    whole.update(data, discount=0.5).save(saved)
    with pytest.raises(ValueError, match="`discount`"):
        _ = load(saved).log_evidence


def test_a_model_that_mixes_rows_opens_only_on_its_own_rows(tmp_path):
    def build(x):
        with pm.Model() as model:
            x = pm.Data("x", x)
            pm.Normal("y", pm.Normal("b") * (x - x.mean()), 1, observed=[1.0, 3.0])
        return model

    conjmc.posterior(build([0.0, 2.0])).save(tmp_path / "post.nc")
    assert_allclose(conjmc.load(tmp_path / "post.nc", build([0.0, 2.0]))["b"].mean(), 2 / 3)
    with pytest.raises(ValueError, match="which the model mixes"):
        conjmc.load(tmp_path / "post.nc", build([0.0, 4.0]))


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_save_leaves_the_old_file(saved, monkeypatch, failure):
    def fail(_):
        raise failure

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        prepared("regression")[1].save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_a_link_and_the_permissions(saved):
    saved.chmod(0o600)
    (link := saved.with_name("link.nc")).symlink_to(saved)
    prepared("regression")[1].save(link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600
    assert load(saved).log_evidence == pytest.approx(0, abs=1e-12)


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent.nc")
    with pytest.raises(FileNotFoundError, match=r"absent.post\.nc"):
        prepared("coin")[2].save(tmp_path / "absent" / "post.nc")


@pytest.mark.parametrize("share", [0, 0.001, 0.3, 0.999])
def test_a_truncated_file(saved, share):
    saved.write_bytes(saved.read_bytes()[: int(share * saved.stat().st_size)])
    with pytest.raises(ValueError, match="cut short"):
        load(saved)


def test_a_changed_number(saved):
    with h5py.File(saved, "r+") as file:
        file["floats"][-2] += 1e-9
    with pytest.raises(ValueError, match="checksum"):
        load(saved)


def test_a_newer_file(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(ValueError, match=r"format version 3.*newer conjmc"):
        load(saved)


def test_foreign_files_run_nothing(saved):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(saved.with_name("ran")),)

    saved.write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ValueError, match="not a saved posterior"):
        load(saved)
    assert not saved.with_name("ran").exists()
    prepared("regression")[2].sample(5).to_netcdf(saved, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"not one that `Posterior\.save` wrote"):
        load(saved)


def test_xarray_opens_the_file(saved):
    with xr.open_dataset(saved, engine="h5netcdf") as dataset:
        assert dataset.attrs["format_version"] == 2


# The stored file holds each kind of statistic, and kept rows. It must never be written again.
STORED = {
    "g": np.array([0, 1, 1, 0, 1]),
    "x": np.array([0.5, 1.0, 2.0, 1.5, 3.0]),
    "line": np.array([0.1, 1.2, 2.3, 0.4, 3.5]),
    "hits": np.array([1, 0, 0, 1, 1]),
    "events": np.array([2, 0, 5, 1, 7]),
    "choice": np.array([2, 0, 2, 2, 1]),
    "pair": np.array([[1.0, 0.0], [2, 1], [0, 0], [1, 3], [1, 1]]),
    "heavy": np.array([0.3, -0.2, 9.0, 0.1, 0.6]),
}


def stored_model(data):
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        g, x = pm.Data("g", data["g"]), pm.Data("x", data["x"])
        tau = pm.Gamma("tau", 2, 1)
        a, b = pm.Normal("a", 0, tau=tau, dims="group"), pm.Normal("b", 0, tau=tau)
        pm.Normal("line", a[g] + b * x, tau=tau, observed=data["line"])
        pm.Bernoulli("hits", pm.Beta("p", 1, 1, dims="group")[g], observed=data["hits"])
        pm.Poisson("events", x * pm.Gamma("rate", 1, 1, dims="group")[g], observed=data["events"])
        pm.Categorical("choice", pm.Dirichlet("q", np.ones(3)), observed=data["choice"])
        pm.MvNormal("pair", pm.Normal("m", shape=2), cov=np.eye(2), observed=data["pair"])
        pm.StudentT("heavy", nu=3, mu=pm.Normal("c"), sigma=1, observed=data["heavy"])
    return model


@pytest.mark.parametrize("path", [FORMAT_1, FILES / "posterior_pymc_6_3.nc"], ids=lambda x: x.stem)
def test_a_file_of_an_older_format_or_another_pymc_opens(path):
    post = conjmc.load(path, stored_model(rows(STORED, slice(0))))
    design = np.column_stack([np.eye(2)[STORED["g"]], STORED["x"]])
    line = np.linalg.solve(design.T @ design + np.eye(3), design.T @ STORED["line"])
    assert_allclose([*post["a"].mean(), post["b"].mean()], line)
    assert_allclose(post["p"].mean(), [3 / 4, 2 / 5])
    assert_allclose(post["rate"].mean(), [4 / 3, 13 / 7])
    assert_allclose(post["q"].mean(), np.array([2, 2, 4]) / 8)
    assert_allclose(post["m"].mean(), [5 / 6, 5 / 6])
    c = np.linspace(-8, 8, 2001)
    density = stats.norm.pdf(c) * stats.t(3, c[:, None]).pdf(STORED["heavy"]).prod(1)
    expected = integrate.simpson(c * density) / integrate.simpson(density)
    assert_allclose(post["c"].mean(), expected, rtol=1e-6)
    assert_allclose(post.log_evidence, conjmc.log_evidence(stored_model(STORED)), atol=1e-7)


def test_format_1_opens_with_coords_of_several_levels():
    def build(days):
        cells = pd.MultiIndex.from_product([["mean"], days])
        pairs = pd.MultiIndex.from_product([[1], [10, 200]])
        with pm.Model(coords={"cell": cells, "pair": pairs}) as model:
            mu = pm.Normal("mu", dims="cell") + 0 * pm.Normal("idle", dims="pair")
            pm.Normal("y", mu, 1, observed=np.empty((0, 2)))
        return model

    path, days = FORMAT_1.with_name("pivot_format_1.nc"), pd.date_range("2020-01-01", periods=2)
    assert_allclose(conjmc.load(path, build(days))["mu"].mean(), [1, 3])
    with pytest.raises(ValueError, match="the coords of `cell`"):
        conjmc.load(path, build(days[::-1]))
