"""What `import conjmc` adds to `import pymc`."""

import compileall
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import conjmc
from benchmarks.measure import Result, target

LIMIT_SECONDS = 0.2
PROGRAM = """
from time import perf_counter
start = perf_counter()
import pymc
between = perf_counter()
import conjmc
print(between - start, perf_counter() - between)
"""


def compile_conjmc() -> None:
    """pip compiles what it installs, PyMC included; a checkout may have no bytecode."""
    for folder in (*conjmc.__path__, *conjmc.models.__path__):
        compileall.compile_dir(folder, quiet=1)


def run(repeats: int) -> Iterator[Result]:
    compile_conjmc()
    outputs = [subprocess.check_output([sys.executable, "-c", PROGRAM]) for _ in range(repeats)]
    pymc, added = np.median([list(map(float, output.split())) for output in outputs], axis=0)
    yield Result(
        "`import conjmc`",
        f"{pymc + added:.2f} s",
        f"`import pymc` {pymc:.2f} s",
        f"+{added:.3f} s",
        target(f"under {LIMIT_SECONDS} s", added < LIMIT_SECONDS),
    )
