from types import SimpleNamespace

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from arviz_base.rcparams import rc_params

import conjmc
from conjmc.results.index_origin import _settings_alone, index_origin
from conjmc.results.tree import Labels

LABELS = {
    "text": np.array(["a", "b"]),
    "list": ["a", "b"],
    "numbers": np.array([1.5, 2], dtype="float32"),
    "days": pd.date_range("2020", periods=2).to_numpy(),
    "index": pd.Index([3, 4], name="other"),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_a_dataset_is_what_xarrays_constructor_makes(labels):
    values = np.arange(12.0).reshape(2, 3, 2)
    made = Labels({"d": labels}, {"x": ["d"]}).dataset({"x": values}, ["chain", "draw"])
    coords = {"chain": range(2), "draw": range(3), "d": ("d", labels)}
    expected = xr.Dataset({"x": (["chain", "draw", "d"], values)}, coords, made.attrs)
    xr.testing.assert_identical(made, expected)
    assert made.coords.dtypes == expected.coords.dtypes
    assert made.indexes["d"].name == "d"


def test_the_tree_is_what_xarrays_constructor_makes():
    with pm.Model(coords={"arm": ["a", "b"]}):
        pm.Binomial("y", pm.Data("n", [5, 6]), pm.Beta("p", 1, 1, dims="arm"), observed=[1, 2])
        tree = conjmc.sample(10)
    expected = xr.DataTree.from_dict({name: x.to_dataset() for name, x in tree.children.items()})
    xr.testing.assert_identical(tree, expected)
    assert [x.path for x in tree.subtree] == [x.path for x in expected.subtree]
    assert all(x.parent is tree for x in tree.children.values())


def test_axes_are_numbered_from_arvizs_origin():
    with az.rc_context({"data.index_origin": 1}):
        assert list(Labels({}, {}).dataset({"x": np.zeros(2)})["x_dim_0"]) == [1, 2]


@pytest.mark.parametrize("folder", ["here", "data", "home/.config/arviz", "elsewhere"])
def test_the_origin_is_arvizs_before_it_is_imported(folder, tmp_path, monkeypatch):
    for name in {"here", folder}:
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / folder / "arvizrc").write_text("data.index_origin: 1")
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("ARVIZ_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    expected = rc_params()["data.index_origin"]
    monkeypatch.setattr("conjmc.results.index_origin.sys", SimpleNamespace(modules={}))
    monkeypatch.setattr("conjmc.results.index_origin._settings_alone", _settings_alone.__wrapped__)
    assert index_origin() == expected
