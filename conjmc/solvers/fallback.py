"""The `mcmc` route: `pm.sample` on the untouched model."""

from typing import Any

import pymc as pm
import xarray as xr


def sample_with_pymc(**options: Any) -> Any:
    result = pm.sample(**options)
    if isinstance(result, xr.DataTree) and "posterior" in result:
        result["posterior"].attrs["conjmc_route"] = "mcmc"
    return result
