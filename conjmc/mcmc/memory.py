"""How much more memory this process may use."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_GROUP_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroups 2 and 1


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
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                limit = _read(root / "sys/fs/cgroup" / controller / folder / name).strip()
                if limit.isdigit():
                    yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
