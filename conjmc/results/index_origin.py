"""Reads ArviZ's `data.index_origin`. To import ArviZ takes longer than to solve a small model."""

import os
import sys


def index_origin() -> int:
    """The first label of an axis that has no coords."""
    if "arviz_base" not in sys.modules and not _has_rc_file():
        return 0  # nothing can have changed the default
    from arviz_base import rcParams

    return int(rcParams["data.index_origin"])


def _has_rc_file() -> bool:
    """Whether any folder that ArviZ searches, on any platform, has an `arvizrc`."""
    home = os.path.expanduser("~")
    configuration = os.environ.get("XDG_CONFIG_HOME", os.path.join(home, ".config"))
    folders = (
        os.curdir,
        os.environ.get("ARVIZ_DATA", os.curdir),
        os.path.join(configuration, "arviz"),
        os.path.join(home, ".arviz"),
    )
    return any(os.path.exists(os.path.join(folder, "arvizrc")) for folder in folders)
