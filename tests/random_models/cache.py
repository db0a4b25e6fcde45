"""Keeps an oracle's answers on disk, for as long as the harness does not change."""

import dataclasses
import functools
import hashlib
from pathlib import Path

import numpy as np

from tests.random_models import oracle


def reference(draft, seed, folder=None):
    return kept(oracle.GlobalReference, oracle.solve_globally, draft, seed, folder)


def kept(answer_type, solve, draft, seed, folder, package=""):
    """`package` has the source that the answers depend on, beside the integrators."""
    path = folder and folder / f"{_version(package)}-{draft.tags[0]}-{seed}.npz"
    if path and path.exists():
        with np.load(path) as stored:
            return answer_type(**stored)
    with np.errstate(all="ignore"):
        answer = solve(draft, np.random.default_rng(seed))
    if path:
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")  # an interrupt must not leave half a file
        np.savez(partial, **dataclasses.asdict(answer))
        partial.replace(path)
    return answer


@functools.cache
def _version(package):
    here = Path(__file__).parent
    integrators = (here / f"{name}.py" for name in ("importance", "integration", "search"))
    files = sorted({*(here / package).rglob("*.py"), *integrators})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
