"""Keeps the global oracle's answers on disk, for as long as the harness does not change."""

import dataclasses
import functools
import hashlib
from pathlib import Path

import numpy as np

from tests.random_models import oracle


def reference(draft, seed, folder=None):
    path = folder and folder / f"{_version()}-{draft.tags[0]}-{seed}.npz"
    if path and path.exists():
        with np.load(path) as stored:
            return oracle.GlobalReference(**stored)
    with np.errstate(all="ignore"):
        answer = oracle.solve_globally(draft, np.random.default_rng(seed))
    if path:
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")  # an interrupt must not leave half a file
        np.savez(partial, **dataclasses.asdict(answer))
        partial.replace(path)
    return answer


@functools.cache
def _version():
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
