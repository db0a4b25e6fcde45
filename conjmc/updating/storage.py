"""Saves absorbed data as one netCDF file. docs/updating.md describes the format."""

import hashlib
import io
import json
import math
import os
import shutil
import uuid
from pathlib import Path
from typing import IO, Any

import numpy as np

from conjmc.errors import OtherModelError
from conjmc.numerics.arrays import Array
from conjmc.updating import migration, signature
from conjmc.updating.absorbed import AbsorbedData
from conjmc.updating.signature import Signature
from conjmc.updating.statistics import KeyedStats, SufficientStats
from conjmc.updating.updatable import UpdatableModel

VERSION = 2
_FORMAT = "conjmc.Posterior"
_POOLS = {"floats": "<f8", "integers": "<i8"}


def save(absorbed: AbsorbedData, path: str | os.PathLike[str]) -> None:
    model, pools = signature.of(absorbed.updatable), {pool: list[Array]() for pool in _POOLS}
    sizes = dict.fromkeys(_POOLS, 0)

    def place(array: Array) -> dict[str, Any]:
        pool = "floats" if array.dtype.kind == "f" else "integers"
        pools[pool].append(array.ravel())
        sizes[pool] += array.size
        return {"$array": pool, "start": sizes[pool] - array.size, "shape": array.shape}

    contents = {
        "origins": sorted(absorbed.origins),
        "discounted": absorbed.discounted,
        "columns": list(absorbed.columns.items()),
        "texts": list(model.texts.items()),
        "numbers": list(model.numbers.items()),
        "point": list(model.point.items()),
        "probes": list(model.probes.items()),
        "tallies": [[name, _fields(stats.folded())] for name, stats in absorbed.statistics.items()],
    }
    text = json.dumps(contents, default=place).encode()
    arrays = {"contents": np.frombuffer(text, np.uint8)}
    # A netCDF dimension of length 0 is an unlimited one, so each pool ends in a spare zero.
    arrays |= {k: np.concatenate([*pools[k], [0]], dtype=dtype) for k, dtype in _POOLS.items()}
    buffer = io.BytesIO()  # HDF5 does not recover well from a failed write
    with _open(buffer, "w") as dataset:
        dataset.attrs.update(format=_FORMAT, format_version=VERSION, sha256=_digest(arrays))
        for name, values in arrays.items():
            dataset.dimensions[f"{name}_index"] = len(values)
            dataset.create_variable(name, (f"{name}_index",), data=values)
    _replace(Path(path).expanduser().resolve(), buffer.getbuffer())


def load(path: str | os.PathLike[str], updatable: UpdatableModel) -> AbsorbedData:
    arrays, version = _read(Path(path).expanduser())

    def fetch(entry: dict[str, Any]) -> Any:
        if "$array" not in entry:
            return entry
        start, shape = entry["start"], entry["shape"]
        return arrays[entry["$array"]][start : start + math.prod(shape)].reshape(shape)

    try:
        contents = json.loads(arrays["contents"].tobytes(), object_hook=fetch)
        if version == 1:  # it held no labels but the model's
            contents["columns"] = []
        columns = {(key, axis): tuple(labels) for (key, axis), labels in contents["columns"]}
        texts, numbers = ({tuple(k): x for k, x in contents[key]} for key in ("texts", "numbers"))
        saved = Signature(texts, numbers, dict(contents["point"]), dict(contents["probes"]))
        statistics = {name: _stats(**fields) for name, fields in contents["tallies"]}
        origins, discounted = frozenset(contents["origins"]), bool(contents["discounted"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"`{path}` is damaged: its contents cannot be read") from error
    if version == 1:
        saved = migration.with_current_coords(saved, updatable)
    if difference := signature.difference(saved, updatable):
        if (moved := migration.from_mixtures(saved, statistics, updatable)) is None:
            raise OtherModelError(
                f"the posterior in `{path}` and this model differ in {difference}"
            )
        statistics = moved
    statistics = {
        k: updatable.summarisers[k].verified(stats, saved.point) for k, stats in statistics.items()
    }
    return AbsorbedData(updatable, statistics, origins, discounted, columns)


def _fields(stats: SufficientStats) -> dict[str, Any]:
    fields = dict(vars(stats))
    return {"tables": list(map(vars, fields.pop("keyed"))), **fields}


def _stats(tables: list[dict[str, Any]], kept: list[list[Array]], **sums: float) -> SufficientStats:
    keyed = tuple(KeyedStats(**fields) for fields in tables)
    return SufficientStats(keyed, kept=tuple(map(tuple, kept)), **sums)


def _digest(arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in ("contents", *_POOLS):
        digest.update(np.ascontiguousarray(arrays[name], _POOLS.get(name)).data)
    return digest.hexdigest()


def _open(file: IO[bytes], mode: str) -> Any:
    import h5netcdf

    return h5netcdf.File(file, mode)


def _replace(path: Path, contents: memoryview) -> None:
    """Write beside the file, then rename: a reader finds the old one or the new, whole."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path) -> tuple[dict[str, Array], int]:
    with path.open("rb") as file:
        try:
            with _open(file, "r") as dataset:
                attrs, arrays = dict(dataset.attrs), {}
                known = str(attrs.get("format")), str(attrs.get("format_version"))
                if known[0] == _FORMAT and known[1] in map(str, range(1, VERSION + 1)):
                    arrays = {name: dataset[name][...] for name in ("contents", *_POOLS)}
        except Exception as error:  # HDF5 has many ways to fail on bytes that are not its own
            raise ValueError(
                f"`{path}` is not a saved posterior, or is cut short or damaged"
            ) from error
    if known[0] != _FORMAT:
        raise ValueError(f"`{path}` is a netCDF file, but not one that `Posterior.save` wrote")
    if not arrays:
        raise ValueError(
            f"`{path}` has format version {known[1]}, and this conjmc reads up to {VERSION}. "
            "A newer file needs a newer conjmc."
        )
    if _digest(arrays) != attrs.get("sha256"):
        raise ValueError(f"`{path}` is damaged: its checksum does not match")
    return arrays, int(known[1])
