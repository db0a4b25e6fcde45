"""PyMC's rules for what a posterior predictive returns, takes from the trace, and makes afresh.

A symbol is *volatile* if its stored draws, if any, no longer hold: it is asked to be resampled, is
a random variable that the trace lacks, is data that has changed, or depends on one of these other
than through a frozen variable.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.type import RandomType

from conjmc.errors import quoted
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array
from conjmc.results.tree import Labels
from conjmc.workflow.evaluation import unsupported

type Names = Sequence[str] | None

_ROUNDINGS = 16


@dataclass(frozen=True)
class Volatility:
    """The `outputs` follow from the draws of those that are `kept`; `resampled` are drawn."""

    outputs: Sequence[Symbol]
    kept: Set[Symbol]
    resampled: Sequence[str]

    @classmethod
    def of(
        cls,
        model: Any,
        posterior: xr.Dataset,
        idata: xr.DataTree | None,
        var_names: Names,
        sample_vars: Names,
        freeze_vars: Names,
    ) -> "Volatility":
        """Raises `Refused` where PyMC has an error or a warning to give."""
        random, traceable = set(model.basic_RVs), [*model.free_RVs, *model.deterministics]
        stored = {symbol for symbol in traceable if symbol.name in posterior.data_vars}
        asked, frozen = ({model[name] for name in x or ()} for x in (sample_vars, freeze_vars))
        if not (asked <= {*random, *traceable} and frozen <= stored - asked):
            raise unsupported("`sample_vars` or `freeze_vars` name what they cannot")
        names = sample_vars if var_names is None else var_names
        outputs = _observables(model, idata) if names is None else [model[name] for name in names]
        implicit = (stored & random) - asked - frozen
        frozen |= implicit

        roots = [*outputs, *implicit]
        leaves = (symbol for symbol in ancestors(roots) if symbol.owner is None)
        sources = asked | (random - stored) | _changed(model, posterior, idata, leaves)
        for symbol in implicit:
            if not sources.isdisjoint(ancestors(symbol.owner.inputs)):
                raise unsupported(f"the draws of `{symbol.name}` rest on something that changes")
        volatile = set(sources)
        for node in toposort(roots):
            if not volatile.isdisjoint(node.inputs):
                volatile.update(x for x in node.outputs if x not in frozen)

        kept = stored - volatile
        used = set(ancestors(outputs, kept))
        if not outputs or any(symbol.name.endswith("__") for symbol in outputs):
            raise unsupported(f"the variables to return are [{quoted(x.name for x in outputs)}]")
        return cls(outputs, kept & used, sorted(x.name for x in (random & used) - kept))


def _observables(model: Any, idata: xr.DataTree | None) -> list[Symbol]:
    """What the model or the fit observed, and Deterministics of it, such as data with gaps."""
    names = idata["observed_data"] if idata is not None and "observed_data" in idata else ()
    observed = [*model.observed_RVs, *(model[name] for name in names if name in model)]
    seen, random = set(observed), model.basic_RVs
    return observed + [x for x in model.deterministics if seen & set(ancestors([x], random))]


def _changed(
    model: Any, posterior: xr.Dataset, idata: xr.DataTree | None, leaves: Iterable[Symbol]
) -> set[Symbol]:
    """The data and the lengths of dims that the trace does not show to be as they were."""
    has_data = idata is not None and "constant_data" in idata.children
    data: Any = idata["constant_data"] if idata is not None and has_data else xr.Dataset()
    before = {x: data[x.name].data for x in model.data_vars if x.name in data.data_vars}
    coords, labels = {**data.coords, **posterior.coords}, Labels.of(model).coords
    for dim, length in model.dim_lengths.items():
        if dim in coords and isinstance(length, SharedVariable):
            old, new = coords[dim].data, labels.get(dim)
            if new is None or (len(new) == len(old) and np.all(new == old)):
                before[length] = len(old)

    def has_changed(leaf: Symbol) -> bool:
        is_shared = isinstance(leaf, SharedVariable)
        if leaf not in before:
            return is_shared and not isinstance(leaf.type, RandomType)
        now = leaf.get_value(borrow=True) if is_shared else leaf.data
        return not _are_equal(np.asarray(before[leaf]), np.asarray(now))

    return set(filter(has_changed, leaves))


def _are_equal(old: Array, new: Array) -> bool:
    """To within rounding. PyMC allows 1e-8 plus 1e-5 of a value: five hours of a Unix time."""
    if old.shape != new.shape or new.dtype.kind != "f":
        return np.array_equal(old, new)
    return np.allclose(old, new, rtol=_ROUNDINGS * np.finfo(new.dtype).eps, atol=0, equal_nan=True)
