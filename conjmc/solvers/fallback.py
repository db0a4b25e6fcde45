"""Runs `pm.sample`, on the untouched model or on the parts of it that have no structure."""

from collections.abc import Mapping, Set
from typing import Any

import pymc as pm
import xarray as xr


def sample_with_pymc(**options: Any) -> Any:
    result = pm.sample(**options)
    if isinstance(result, xr.DataTree) and "posterior" in result:
        result["posterior"].attrs["conjmc_route"] = "mcmc"
    return result


def sample_some(model: Any, names: Set[str], options: Mapping[str, Any]) -> xr.DataTree:
    """Sample the variables and Potentials in `names`, which must depend on no others."""
    options = {key: value for key, value in options.items() if key != "idata_kwargs"}
    if (starts := options.get("initvals")) is not None:
        values = {model.rvs_to_values[rv].name for rv in model.free_RVs if rv.name in names}

        def own(start: Any) -> dict[Any, Any]:
            return {
                key: x
                for key, x in (start or {}).items()
                if getattr(key, "name", key) in {*names, *values}
            }

        options["initvals"] = own(starts) if isinstance(starts, Mapping) else list(map(own, starts))
    result: xr.DataTree = pm.sample(model=_submodel(model, names), **options)
    return result


def _submodel(model: Any, names: Set[str]) -> Any:
    """A model that shares these variables with `model`. PyMC's own copy rejects initial values."""
    part = pm.Model(model=None, check_bounds=model.check_bounds)
    for kind in ("free_RVs", "observed_RVs", "potentials"):
        for symbol in (symbol for symbol in getattr(model, kind) if symbol.name in names):
            getattr(part, kind).append(symbol)
            part.add_named_variable(symbol)
            if kind != "potentials":
                value, transform = model.rvs_to_values[symbol], model.rvs_to_transforms[symbol]
                part.create_value_var(
                    symbol, transform=transform, default_transform=None, value_var=value
                )
            if kind == "free_RVs":
                part.rvs_to_initial_values[symbol] = model.rvs_to_initial_values[symbol]
    return part
