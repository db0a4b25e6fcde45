"""Refuses, before any sampling, a request whose result does not fit in memory."""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from conjmc.errors import quoted

_GROUP_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroups 2 and 1
_SURELY_FITS = 2**24
_PYMC_TUNE = 400  # the least that its samplers take by default


def check_memory(held: Mapping[str, int], count: int, besides: int = 0) -> None:
    """`held` has the bytes of one draw of each thing that is kept for all `count` draws."""
    if _fits(needed := count * sum(held.values()) + besides):
        return
    largest = max(held.values(), default=0)
    names = [name for name, size in held.items() if 10 * size >= largest]
    raise ValueError(
        f"Sampling needs {needed / 1e9:,.2f} GB, above all for the draws of {quoted(names)}, but "
        f"this process may use only {available() / 1e9:,.2f} GB more. Take fewer `draws`, "
        "or give `var_names` that leave out what is large."
    )


def fitted_to_memory(
    options: Mapping[str, Any], sizes: Mapping[str, int], kept: Iterable[str], free: Iterable[str]
) -> dict[str, Any]:
    """The options of `pm.sample`, with a sampler that can store the names in `kept`."""
    options = dict(options)
    if options.get("trace") is not None:  # it may be on disk
        return options
    # PyMC stores the warm-up too, and copies the draws into its result.
    tune = _PYMC_TUNE if options.get("tune") is None else options["tune"]
    count = int(options["chains"]) * (2 * int(options["draws"]) + int(tune))
    held = {name: sizes[name] for name in kept}
    # The other samplers store every free variable, whatever `var_names` says.
    with_free = held | {name: sizes[name] for name in free}
    if options.get("nuts_sampler") not in (None, "pymc"):
        held = with_free
    elif not _fits(count * sum(with_free.values())):
        options["nuts_sampler"] = "pymc"
    check_memory(held, count)
    return options


def _fits(needed: int) -> bool:
    return needed < _SURELY_FITS or needed <= available()


def available(root: Path = Path("/")) -> float:
    """The bytes left under the tightest limit; infinite if the system tells of none.

    What other processes hold is not counted: it changes, and may be swapped out.
    """
    if sys.platform == "win32":
        return math.inf
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    mapped, resident, _, _, _, data, _ = (
        page * int(pages) for pages in _read(root / "proc/self/statm").split() or "0" * 7
    )
    left = [limit - resident for limit in (page * os.sysconf("SC_PHYS_PAGES"), *_of_groups(root))]
    for kind, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(limit - used)
    return max(min(left), 0)


def _of_groups(root: Path) -> Iterator[int]:
    """The limits of the process's control group and those above it, as a container has."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if name := _GROUP_LIMITS.get(controller):
            path = Path(group.lstrip("/"))
            for folder in (path, *path.parents):
                limit = _read(root / "sys/fs/cgroup" / controller / folder / name).strip()
                if limit.isdigit():
                    yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
