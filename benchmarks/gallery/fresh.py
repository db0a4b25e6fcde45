"""Times conjmc in a process that has done nothing but import it and build one model."""

from time import perf_counter
from typing import NamedTuple
from unittest.mock import patch

import xarray as xr

import conjmc
from benchmarks.gallery.registry import Writer, build


class Timed(NamedTuple):
    """A model on the `mcmc` route has no draws, and `first` is the time that it took to decide."""

    route: str
    first: float
    warm: float = 0.0
    draws: xr.Dataset | None = None


class _HandedOver(Exception):
    pass


def timed(write: Writer) -> Timed:
    (model, var_names), seconds = build(write), []
    settings = {"var_names": var_names, "random_seed": 0, "progressbar": False, "quiet": True}
    with patch("conjmc.api.sample_with_pymc", side_effect=_HandedOver):
        for _ in range(2):
            start = perf_counter()
            try:
                posterior = conjmc.sample(model=model, **settings)["posterior"]
            except _HandedOver:
                return Timed("mcmc", perf_counter() - start)
            seconds.append(perf_counter() - start)
    draws = posterior.to_dataset()[[x.name for x in model.free_RVs]]
    return Timed(posterior.attrs["conjmc_route"], *seconds, draws)
