"""`reduce_rows` pairs the right rows or refuses, and leaves them on the workers."""

import itertools
import os
import signal
import subprocess
import sys

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from conjmc.cluster import is_lazy, reduce_rows

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers need not import the tests

ROWS = 240
COLUMNS = list("abcde")
TABLE = pd.DataFrame({name: np.arange(ROWS) * (i + 2.0) for i, name in enumerate(COLUMNS)})
TABLE["y"] = np.arange(ROWS)
ARRAY = da.arange(ROWS, chunks=50)


def joined(parts):
    return list(itertools.chain(*parts))


def blocks(**columns):
    return reduce_rows(columns, lambda block: [block], joined)


def assert_paired(found, expected=TABLE):
    assert_array_equal(np.concatenate([block["x"] for block in found]), expected[COLUMNS])
    assert_array_equal(np.concatenate([block["y"] for block in found]), expected["y"])
    assert all(len(block["x"]) == len(block["y"]) for block in found)


@pytest.fixture(scope="module")
def parquet(tmp_path_factory):
    """Twelve files, whose row labels all start at 0."""
    folder = tmp_path_factory.mktemp("parquet")
    for i in range(12):
        part = TABLE[20 * i : 20 * i + 20].assign(u=0, v=0, w=0)
        part.to_parquet(folder / f"{i:02}.parquet", index=False)
    return folder


def test_is_lazy():
    frame, array = dd.from_pandas(TABLE, 2), da.ones(3)
    assert all(map(is_lazy, [frame, frame["y"], array, xr.DataArray(array)]))
    eager = xr.DataArray(np.ones(3), coords={"lazy": ("row", array)}, dims="row")
    assert not any(map(is_lazy, [TABLE, TABLE["y"], np.ones(3), eager, [1], 1.0, None]))


def test_conjmc_needs_no_dask():
    program = (
        "import sys; sys.modules['dask'] = None; import conjmc.cluster, conjmc.models;"
        "assert not conjmc.cluster.is_lazy([1])"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def chunkings(cuts):
    return tuple(np.diff([0, *sorted(cuts), ROWS]).tolist())


CHUNKS = st.lists(st.sampled_from([0, 1, 7, 100, 120, 239, ROWS]), max_size=12).map(chunkings)


@given(CHUNKS, CHUNKS)
def test_any_two_chunkings_pair_in_order(first, second):
    x = da.from_array(TABLE[COLUMNS].to_numpy(), chunks=(first, (2, 3)))
    assert_paired(blocks(x=x, y=da.from_array(TABLE["y"].to_numpy(), chunks=(second,))))


def indexed(frame):
    return frame.assign(i=frame["y"]).set_index("i", divisions=[0, 50, 120, ROWS])


PAIRS = {
    "columns": lambda f: (f[COLUMNS], f["y"]),
    "derived": lambda f: (f[COLUMNS] * 1, f["y"] + 0 * f["u"]),
    "values": lambda f: (f[COLUMNS].values, f["y"].values),
    "frame and values": lambda f: (f[COLUMNS], f["y"].values),
    "frame and array": lambda f: (f[COLUMNS], da.arange(ROWS, chunks=50)),
    "frame and numpy": lambda f: (f[COLUMNS], np.arange(ROWS)),
    "list": lambda f: (f[COLUMNS].values, list(range(ROWS))),
    "repartitioned": lambda f: (f[COLUMNS], f["y"].repartition(npartitions=5)),
    "one partition": lambda f: (f[COLUMNS], f["y"].repartition(npartitions=1)),
    "persisted": lambda f: ((g := f.persist())[COLUMNS], g["y"]),
    "to_dask_array": lambda f: (f[COLUMNS].to_dask_array(), f["y"].to_dask_array()),
    "filtered values": lambda f: ((g := f[f["u"] == 0])[COLUMNS].values, g["y"].values),
    "mapped values": lambda f: (f[COLUMNS].map_partitions(abs).values, f["y"].values),
    "statistics": lambda f: (f[COLUMNS], f["y"] + f["u"].mean() * f["a"].quantile(0.3)),
    "statistics, values": lambda f: (f[COLUMNS].values, (f["y"] + f["u"].std()).values),
    "repartitioned values": lambda f: (f[COLUMNS].values, f["y"].repartition(npartitions=5).values),
    "array operations": lambda f: (f[COLUMNS], (y := ARRAY[::-1][np.arange(ROWS)[::-1]]) - y.min()),
    "rechunked by peers": lambda f: (f[COLUMNS], ARRAY.rechunk(70, method="p2p")),
    "sort, persist": lambda f: (
        (g := f.sort_values("a").persist())[COLUMNS].values,
        g["y"].values,
    ),
    "two indexes": lambda f: (indexed(f[[*COLUMNS, "y"]])[COLUMNS], indexed(f)["y"]),
    "sorted": lambda f: ((g := f.sort_values("a"))[COLUMNS], g["y"]),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_rows_of_one_parquet_table_pair(cluster, parquet, pair):
    x, y = PAIRS[pair](dd.read_parquet(parquet))
    assert_paired(blocks(x=x, y=y))


@pytest.mark.parametrize("scheduler", ["synchronous", "threads", "processes"])
def test_local_schedulers(parquet, scheduler):
    frame = dd.read_parquet(parquet)
    with dask.config.set(scheduler=scheduler, num_workers=1):
        assert_paired(blocks(x=frame[COLUMNS], y=frame["y"]))


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
def test_filtered_rows_and_empty_partitions(cluster, parquet, filesystem):
    frame = dd.read_parquet(parquet, filesystem=filesystem)
    frame = frame[frame["y"] > 110]
    found = blocks(x=frame[COLUMNS], y=frame["y"])
    assert_paired(found, frame.compute())
    assert sorted(len(block["y"]) for block in found) == [0] * 5 + [9] + [20] * 6


def test_shuffled_rows_stay_together(cluster, parquet):
    frame = dd.read_parquet(parquet).shuffle("a")
    found = blocks(x=frame[COLUMNS], y=frame["y"])
    order = np.concatenate([block["y"] for block in found])
    assert sorted(order) == list(range(ROWS))
    assert_paired(found, TABLE.iloc[order])


def looked_up(frame, **options):
    return frame.merge(lazy(TABLE[["a"]].assign(z=1.0), 3), on="a", **options)


SHUFFLES = {
    "on disk": lambda f: f.shuffle("a", shuffle_method="disk"),
    "by tasks": lambda f: f.shuffle("a", shuffle_method="tasks"),
    "by peers": lambda f: f.shuffle("a", shuffle_method="p2p"),
    "merge": lambda f: looked_up(f, broadcast=False),
    "merge by peers": lambda f: looked_up(f, broadcast=False, shuffle_method="p2p"),
    "merge by tasks": lambda f: looked_up(f, broadcast=False, shuffle_method="tasks"),
    "broadcast merge": lambda f: looked_up(f, broadcast=True),
    "sort": lambda f: f.sort_values("a", ascending=False),
}
APART = {
    "values": lambda f, g: (g[COLUMNS].values, g["y"].values),
    "array operations": lambda f, g: (g[COLUMNS].values * 2, g["y"].values),
    "frame and values": lambda f, g: (g[COLUMNS], g["y"].values),
    "frame and numpy": lambda f, g: (g[COLUMNS], np.arange(ROWS)),
    "before and after": lambda f, g: (g[COLUMNS], f["y"]),
}


@pytest.mark.parametrize("pair", APART)
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_rows_that_a_shuffle_may_part_are_refused(parquet, shuffle, pair):
    x, y = APART[pair](frame := dd.read_parquet(parquet), SHUFFLES[shuffle](frame))
    with pytest.raises(ValueError, match=r"`x`.* come from a Dask shuffle"):
        blocks(x=x, y=y)


@pytest.mark.parametrize("partitions", [3, 2])
def test_repeated_labels_pair_only_within_one_shuffle(partitions):
    frame = lazy(TABLE.assign(i=TABLE["y"] % 7))
    one, other = (
        x.set_index("i", divisions=[0, 2, 4, 6]) for x in (frame, frame.repartition(npartitions=3))
    )
    with pytest.raises(ValueError, match="repeated labels"):
        blocks(x=one[COLUMNS], y=other["y"].repartition(npartitions=partitions))
    found = blocks(x=one[COLUMNS], y=one["y"])
    assert_paired(found, TABLE.iloc[np.concatenate([block["y"] for block in found])])


def test_a_shuffle_of_one_partition_has_one_order(cluster):
    frame = lazy(TABLE, 1).shuffle("a", npartitions=3, shuffle_method="disk")
    found = blocks(x=frame[COLUMNS].values, y=frame["y"].values)
    assert_paired(found, TABLE.iloc[np.concatenate([block["y"] for block in found])])


def test_a_shuffle_is_refused_under_any_name(monkeypatch):
    from dask.dataframe.dask_expr._shuffle import DiskShuffle

    layer = DiskShuffle._layer

    def renamed_layer(self):
        tasks = layer(self)
        names = {key[0] for key in tasks} - {self._name}
        new = {name: f"novel{'abc'[i]}-{name[-32:]}" for i, name in enumerate(sorted(names))}

        def renamed(x):
            if type(x) in (tuple, list):
                return type(x)(map(renamed, x))
            return new.get(x, x) if isinstance(x, str) else x

        return {renamed(key): renamed(task) for key, task in tasks.items()}

    monkeypatch.setattr(DiskShuffle, "_layer", renamed_layer)
    monkeypatch.setattr(DiskShuffle, "_funcname", "novel")
    frame = lazy(TABLE).shuffle("a", shuffle_method="disk")
    x, y = frame[COLUMNS].values, frame["y"].values
    assert not any(word in str(list(x.dask)) for word in ("shuffle", "partd", "barrier"))
    assert sorted(y.compute()) == list(range(ROWS))
    with pytest.raises(ValueError, match="`x`, `y` come from a Dask shuffle"):
        blocks(x=x, y=y)


def test_parquet_files_are_read_once_and_only_the_columns_used(parquet, monkeypatch):
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    frame, reads, read = dd.read_parquet(parquet), [], ArrowDatasetEngine.read_partition

    def counted(*args, **kwargs):
        part = read(*args, **kwargs)
        reads.append(list(part.columns))
        return part

    monkeypatch.setattr(ArrowDatasetEngine, "read_partition", counted)
    blocks(x=frame[COLUMNS], y=frame["y"])
    assert reads == [[*COLUMNS, "y"]] * 12


def lazy(table, partitions=4):
    return dd.from_pandas(table, partitions, sort=False)


MISALIGNED = {
    "shorter array": lambda f: da.arange(ROWS - 1, chunks=60),
    "longer numpy": lambda f: np.arange(ROWS + 1),
    "filtered": lambda f: f["y"][f["y"] > 3],
    "filtered values": lambda f: f["y"][f["y"] > 3].values,
    "reversed": lambda f: lazy(TABLE["y"][::-1]),
    "reversed, other partitions": lambda f: lazy(TABLE["y"][::-1], 3),
    "reversed pandas": lambda f: TABLE["y"][::-1],
    "reversed xarray": lambda f: TABLE["y"][::-1].to_xarray().chunk(50),
    "one partition of four": lambda f: f["y"].partitions[0],
}


@pytest.mark.parametrize("case", MISALIGNED)
def test_misaligned_rows_are_refused(cluster, case):
    frame = lazy(TABLE)
    with pytest.raises(ValueError, match=r"`x`.*`y`"):
        blocks(x=frame[COLUMNS], y=MISALIGNED[case](frame))


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
def test_two_filters_that_keep_equally_many_rows_are_refused(parquet, filesystem):
    frame = dd.read_parquet(parquet, filesystem=filesystem)
    with pytest.raises(ValueError, match=r"`x`.*`y`"):
        blocks(x=frame[frame["y"] != 3][COLUMNS], y=frame[frame["y"] != 4]["y"])


def test_chunks_that_misstate_their_length_are_refused():
    y = da.arange(ROWS, chunks=60).map_blocks(lambda block: np.r_[block, 0], dtype=int)
    with pytest.raises(ValueError, match="`y` has 61 rows"):
        blocks(x=TABLE, y=y)


@pytest.mark.parametrize("y", [1.0, da.ones(3).sum(), lazy(TABLE)["y"].sum(), dask.delayed([1])])
def test_single_values_are_refused(y):
    with pytest.raises(ValueError, match="`y` has no rows"):
        blocks(x=da.ones(3), y=y)


def test_blocks_keep_their_containers_and_labels(cluster):
    index = pd.Index(np.arange(6) * 10, name="row")
    table = pd.DataFrame({"n": [1, None, 3, 4, 5, 6], "g": list("abcabc")}, index)
    table = table.astype({"n": "Int64", "g": "category"})
    cube = xr.DataArray(np.arange(12).reshape(6, 2), {"row": index, "side": ["l", "r"]}, name="c")
    found = blocks(frame=lazy(table, 2), series=table["g"], cube=cube.chunk(row=4, side=1))
    assert [list(block) for block in found] == [["frame", "series", "cube"]] * 3
    pd.testing.assert_frame_equal(pd.concat(block["frame"] for block in found), table)
    pd.testing.assert_series_equal(pd.concat(block["series"] for block in found), table["g"])
    xr.testing.assert_identical(xr.concat([block["cube"] for block in found], "row"), cube)


def test_no_rows_at_all():
    (found,) = blocks(x=da.ones((0, 2)), y=np.ones(0))
    assert found["x"].shape == (0, 2)


def test_an_exception_arrives_as_it_is(cluster):
    def fail(block):
        raise KeyError("unknown label")

    with pytest.raises(KeyError) as raised:
        reduce_rows({"y": da.ones(4, chunks=2)}, fail, sum)
    assert raised.type is KeyError
    assert raised.value.args == ("unknown label",)


def test_functions_are_not_shipped_with_every_task(cluster):
    shipped = []

    class Costly:
        def __reduce__(self):
            shipped.append(1)
            return int, ()

    costly = Costly()

    def times_shipped(chunks):
        shipped.clear()
        columns = {"y": da.ones(40, chunks=40 // chunks)}
        assert reduce_rows(columns, lambda block: len(block["y"]) + costly, sum) == 40
        return len(shipped)

    assert times_shipped(40) == times_shipped(2) > 0


def test_a_killed_worker_changes_nothing(cluster, tmp_path):
    marker = tmp_path / "killed"

    def dying(block):
        if 120 in block["y"].to_numpy() and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return [block]

    frame, before = lazy(TABLE, 24), set(cluster.run(os.getpid).values())
    assert_paired(reduce_rows({"x": frame[COLUMNS], "y": frame["y"]}, dying, joined))
    assert int(marker.read_text()) in before


def test_no_rows_reach_the_client(cluster, tmp_path):
    """Rows leave a trace when they are unpickled in this process, which holds the scheduler too."""
    client, trace = os.getpid(), tmp_path / "arrived"

    def arrive(value):
        if os.getpid() == client:
            trace.touch()
        return Row(value)

    class Row(int):
        def __reduce__(self):
            return arrive, (int(self),)

    numbers = da.arange(ROWS, chunks=20)
    rows = numbers.map_blocks(lambda block: np.frompyfunc(Row, 1, 1)(block), dtype=object)
    columns = {"x": rows[numbers >= 0], "y": da.arange(ROWS, chunks=50)}
    total = reduce_rows(columns, lambda block: int(block["x"] @ block["y"]), sum)
    assert total == sum(i * i for i in range(ROWS))
    assert not trace.exists()
    rows.compute()
    assert trace.exists()


def test_files_with_columns_in_another_order_are_read_by_name(tmp_path):
    """Dask's `compute` matches the columns by name, but leaves each partition as its file was."""
    TABLE[:100].to_csv(tmp_path / "0.csv", index=False)
    TABLE[100:].iloc[:, ::-1].to_csv(tmp_path / "1.csv", index=False)
    frame = dd.read_csv(tmp_path / "*.csv")
    assert_paired(blocks(x=frame[COLUMNS], y=frame["y"]))
    for others in ({}, {"y": np.arange(ROWS)}):
        assert_array_equal(np.vstack([x["x"] for x in blocks(x=frame, **others)]), TABLE)


def test_a_partition_with_other_columns_is_refused():
    frame = dd.from_map(lambda other: TABLE[["a", other]], ["b", "c"])
    with pytest.raises(ValueError, match=r"`x` has the columns \['a', 'c'\].*\['a', 'b'\]"):
        blocks(x=frame)
