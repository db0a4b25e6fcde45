"""Refuses, before any sampling, a request whose result cannot be held."""

from collections.abc import Iterable, Mapping
from typing import Any

from conjmc.errors import quoted
from conjmc.mcmc import memory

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
        f"this process may use only {memory.available() / 1e9:,.2f} GB more. Take fewer `draws`, "
        "or give `var_names` that leave out what is large."
    )


def fitted_to_memory(
    options: Mapping[str, Any], sizes: Mapping[str, int], kept: Iterable[str], free: Iterable[str]
) -> dict[str, Any]:
    """The options of `pm.sample`, with a sampler that has room to store the names in `kept`."""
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
    return needed < _SURELY_FITS or needed <= memory.available()
