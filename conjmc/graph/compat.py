"""Every private name of PyMC, xarray and nutpie that conjmc uses, and how versions differ.

So an upgrade breaks one file.
"""

from collections.abc import Mapping
from typing import Any

import pymc as pm
import pytensor
import xarray as xr
from pymc.distributions import distribution, mixture, multivariate, shape_utils, transforms
from pymc.logprob import abstract


def _is_before(version: str, *release: int) -> bool:
    return tuple(map(int, version.split(".")[:2])) < release


CAST_PROPS = "" if _is_before(pytensor.__version__, 3, 4) else "o_type"

# Before 6.5, `constant_data` holds the data that observations are computed from, and
# pymc-marketing reads the scale of its target there.
STORES_OBSERVED_INPUTS = _is_before(pm.__version__, 6, 5)

# In PyMC 6.3, the LKJ densities have a wrong constant and their generator draws from another
# distribution, and two distribution functions are not those of their densities.
_HAS_FAULTS = _is_before(pm.__version__, 6, 4)
FAULTY = {"LKJCholeskyCov", "LKJCorr"} if _HAS_FAULTS else set()
FAULTY_CDFS = {"DiscreteUniform", "Wald"} if _HAS_FAULTS else set()

HurdleMixtureRV = mixture._HurdleRV
LKJCholeskyCovRV = multivariate._LKJCholeskyCovRV

# Functions that dispatch on the type of a distribution's op.
default_transform = transforms._default_transform
logprob, logcdf = abstract._logprob, abstract._logcdf
support_point = distribution._support_point
DISPATCHERS = (
    logprob,
    logcdf,
    abstract._logccdf,
    abstract._icdf,
    support_point,
    shape_utils._change_dist_size,
    default_transform,
)


def class_name(op_class: type) -> str:
    """The distribution's name, whether its class is public or private: "Hurdle" for `_HurdleRV`."""
    return op_class.__name__.strip("_").removesuffix("RV")


def set_print_name(op_class: type, name: str) -> None:
    """Name a distribution in a model's text and LaTeX representations."""
    op_class._print_name = (name, f"\\operatorname{{{name}}}")  # type: ignore[attr-defined]


def aligned_dataset(
    variables: Mapping[str, Any], indexes: Mapping[str, xr.Index], attrs: dict[str, Any]
) -> xr.Dataset:
    """A Dataset of variables that fit the index of each dim, without xarray's slow alignment."""
    coords = {dim: index.create_variables()[dim] for dim, index in indexes.items()}
    return xr.Dataset._construct_direct(
        {**variables, **coords}, set(coords), attrs=attrs, indexes=dict(indexes)
    )


def with_groups(groups: Mapping[str, xr.Dataset]) -> xr.DataTree:
    """A tree with an empty root, with which xarray would be slow to align each group."""
    tree = xr.DataTree(aligned_dataset({}, {}, {}))
    for name, group in groups.items():
        tree._children[name] = child = xr.DataTree(group, name=name)
        child._parent = tree
    return tree


def nutpie_settings() -> Any:
    """The class that makes nutpie's settings, for each kind of adaptation."""
    import nutpie

    return nutpie._lib.PyNutsSettings
