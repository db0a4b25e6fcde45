"""Runs JAGS from its command line, as a peer."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

PROCESSES, CHAINS_EACH, BURN_IN, DRAWS = 2, 2, 200, 1000


def is_installed() -> bool:
    return shutil.which("jags") is not None


def sample(code: str, data: Mapping[str, Any], names: Sequence[str]) -> tuple[float, xr.DataTree]:
    """The seconds that its processes take to compile, run and write their draws, and the draws."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.bug").write_text(f"model {{\n{code}\n}}\n")
        (folder / "data.R").write_text("".join(_dumped(*item) for item in data.items()))
        for process in range(PROCESSES):
            (folder / f"{process}.cmd").write_text(_script(folder, process, names))
        start = perf_counter()
        running = [
            subprocess.Popen(["jags", f"{process}.cmd"], cwd=folder, stdout=subprocess.DEVNULL)
            for process in range(PROCESSES)
        ]
        if any([process.wait() for process in running]):  # noqa: C419  (wait for them all)
            raise RuntimeError("JAGS failed")
        seconds = perf_counter() - start
        files = sorted(folder.glob("*chain*.txt"))
        columns = [pd.read_csv(file, sep=r"\s+", header=None)[1].to_numpy() for file in files]
    draws = np.stack(columns).reshape(len(files), -1, DRAWS)
    posterior = xr.Dataset({"all": (("chain", "element", "draw"), draws)})
    return seconds, xr.DataTree.from_dict({"posterior": posterior})


def _script(folder: Path, process: int, names: Sequence[str]) -> str:
    lines = ["load glm", "model in model.bug", "data in data.R", f"compile, nchains({CHAINS_EACH})"]
    for chain in range(1, CHAINS_EACH + 1):
        seed = process * CHAINS_EACH + chain
        rng = f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {seed}\n'
        (folder / f"seed{seed}.R").write_text(rng)
        lines.append(f"parameters in seed{seed}.R, chain({chain})")
    lines += ["initialize", f"update {BURN_IN}", *(f"monitor {name}" for name in names)]
    return "\n".join([*lines, f"update {DRAWS}", f"coda *, stem(run{process})", "exit\n"])


def _dumped(name: str, values: Any) -> str:
    array = np.asarray(values, dtype=float)
    cells = f"c({', '.join(map(repr, array.ravel('F').tolist()))})"
    if array.ndim > 1:
        cells = f"structure({cells}, .Dim = c{array.shape})"
    return f'"{name}" <- {cells}\n'
