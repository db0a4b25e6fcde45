"""Dask input reduces where it lies, and gives the posterior that the rows in memory give."""

import os
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import conjmc
from tests.streams import ALL, COORDS, GROUPS
from tests.updating.test_updating import assert_same, prepared


@pytest.mark.parametrize(
    "name", ["regression", "multinomial", "normal_wishart", "centred_multilevel", "switched_arms"]
)
def test_arrays_in_unlike_chunks(name):
    data, prior, whole = prepared(name)
    chunks = enumerate(data.items())
    assert_same(prior.update({k: da.from_array(x, 2 + 5 * i) for i, (k, x) in chunks}), whole)


def test_parquet_columns_on_a_cluster(cluster, tmp_path):
    build, columns = ALL["crossed_slopes"]
    data = columns(3000)
    table = pd.DataFrame(data["X"], columns=COORDS["feature"]).assign(
        y=data["y"], g=np.array(GROUPS)[data["g"]], h=data["h"]
    )
    dd.from_pandas(table, npartitions=11).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    batch = {"y": frame["y"], "X": frame[["w", "v", "u"]], "g": frame["g"], "h": frame["h"]}
    post = prepared("crossed_slopes")[1].update(batch)
    assert_same(post, conjmc.posterior(build(data)))


def die_once(block, marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os._exit(1)
    return block


def test_a_worker_that_dies_changes_nothing(cluster, tmp_path):
    data, prior, whole = prepared("regression")
    blocks = [da.from_array(block) for block in np.split(data["y"], 8)]
    dying = dask.delayed(die_once)(blocks[5], str(tmp_path / "died"))
    blocks[5] = da.from_delayed(dying, blocks[5].shape, float)
    post = prior.update(data | {"y": da.concatenate(blocks)})
    assert (tmp_path / "died").exists()
    assert_same(post, whole)


def test_a_bad_block_is_named():
    with pytest.raises(ValueError, match=r"`y`.*0 or 1, but holds 3"):
        prepared("coin")[2].update({"y": da.from_array(np.array([0, 1, 1, 3, 0]), 2)})


def test_rows_with_no_statistics_are_refused():
    with pytest.raises(ValueError, match=r"`y` \(StudentT\) have no statistics"):
        prepared("student_t")[2].update({"y": da.ones(10)})


@pytest.mark.parametrize("on_cluster", [False, True])
def test_arrays_from_separate_shuffles_are_refused(on_cluster, request):
    if on_cluster:
        request.getfixturevalue("cluster")
    data, prior, whole = prepared("known_errors")
    left, right = (pd.DataFrame({key: x, "row": range(len(x))}) for key, x in data.items())
    frame = dd.from_pandas(left, npartitions=4).merge(
        dd.from_pandas(right, npartitions=3), on="row"
    )
    with pytest.raises(ValueError, match="`w`, `y` come from a Dask shuffle"):
        prior.update({name: frame[name].values for name in data})
    both = frame[["y", "w"]].values
    assert_same(prior.update({"y": both[:, 0], "w": both[:, 1]}), whole)
    assert_same(prior.update(frame[["y", "w"]]), whole)
