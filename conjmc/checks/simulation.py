"""A private copy of a model, whose data is drawn afresh from the prior for each simulation."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
from pymc.pytensorf import compile as compile_draws
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import walk
from pytensor.scalar import Cast
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.xtensor.type import XTensorType, as_xtensor

from conjmc.errors import quoted
from conjmc.families.priors import IMPROPER_PRIORS
from conjmc.graph.compat import FAULTY, class_name
from conjmc.graph.density.logp import total_logp
from conjmc.graph.distributions import display_name, is_builtin
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.evaluate.generators import COMPILED, IN_NUMPY
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.pymc_model import read_model
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array

# Python runs a thousand draws of a graph sooner than Numba compiles it.
DRAW_MODE = "FAST_COMPILE"


class Simulator:
    """Draws parameters and data with PyMC's own generators, and puts the data in `model`.

    Only observed values change. Covariates, gaps, and whatever was computed from the user's data
    stay as they are.
    """

    def __init__(self, model: pm.Model, seed: int) -> None:
        graph = read_model(model)
        _check_generative(graph)
        self._shapes = {name: values.shape for name, values in graph.observed_data().items()}
        # PyMC's own copy rejects initial values.
        self.model = copy = cloudpickle.loads(cloudpickle.dumps(model))
        self._holders = {}
        for rv in copy.observed_RVs:
            data = _exclusive_data(copy, rv)
            self._holders[rv.name] = (
                _new_data(copy, rv, self._shapes[rv.name]) if data is None else data
            )
        self._symbols = [*copy.basic_RVs, *copy.deterministics]
        self._draw = compile_draws([], self._symbols, random_seed=seed, mode=DRAW_MODE)

    def simulate(self) -> dict[str, Array]:
        """Give `model` new data, and return the values that it was made with."""
        try:
            with np.errstate(all="ignore"):
                drawn = zip(self._symbols, self._draw(), strict=True)
        except NotImplementedError:
            raise _cannot_calibrate(_undrawable(self.model)) from None
        values = {symbol.name: np.array(value) for symbol, value in drawn}
        for rv in self.model.basic_RVs:
            if not np.isfinite(values[rv.name]).all():
                raise ValueError(f"The prior gave `{rv.name}` a value that is not finite.")
        for name, holder in self._holders.items():
            data = values.pop(name)
            if data.shape != self._shapes[name]:
                raise ValueError(
                    f"`{name}` has shape {data.shape}, but its data has {self._shapes[name]}."
                )
            stored = data.astype(holder.dtype)
            if data.dtype.kind != "f" and not np.array_equal(stored, data):
                raise ValueError(f"The values drawn for `{name}` overflow its {holder.dtype} data.")
            holder.set_value(stored)
        return values


class LogDensities:
    """Each observed variable's log likelihood, and the joint log density, on the current data."""

    def __init__(self, model: pm.Model) -> None:
        graph = read_model(model)
        self._free, self._aliases, self._terms = graph.free, dict(graph.observations), {}
        for variable in (v for v in graph.variables.values() if v.node is not None):
            self._terms[variable.name], aliases = total_logp(graph, variable)
            self._aliases |= aliases
        self._observed = [variable.name for variable in graph.observed]
        self.labels = [*(f"log likelihood of {name}" for name in self._observed), "log density"]

    def __call__(self, points: Mapping[str, Array]) -> Array:
        """The densities as (label, point), where `points` has each free variable by row."""
        count, known = len(next(iter(points.values()))), {}
        for variable in self._free:
            values = points[variable.name].astype(np.int64 if variable.discrete else float)
            known[variable.symbol] = Batch(variable.from_user_axes(values))
        with np.errstate(all="ignore"):
            logps = batch_evaluator(known, count, None, self._aliases)(list(self._terms.values()))
            terms = {name: per_draw(x, count) for name, x in zip(self._terms, logps, strict=True)}
            return np.stack([*(terms[name] for name in self._observed), sum(terms.values())])


def _check_generative(graph: ModelGraph) -> None:
    """Refuse a model whose density is not that of drawing from its prior, then its likelihood."""
    variables = graph.variables.values()
    causes = [f"`{v.name}` {v.obstacle}" for v in variables if v.obstacle]
    if improper := [v.name for v in graph.free if v.node and v.kind in IMPROPER_PRIORS]:
        causes.append(f"the prior of {quoted(improper)} is improper")
    for variable in (v for v in variables if v.node and v.name not in improper):
        for op in _untrusted([variable.node, *graph.random_nodes(variable.inputs)]):
            causes.append(
                f"`{variable.name}` cannot be drawn, as PyMC has no generator that follows the "
                f"density of {display_name(op)}"
            )
    if graph.potentials:
        causes.append(f"draws from the prior would ignore the Potential {quoted(graph.potentials)}")
    if not graph.free:
        causes.append("it has no free variables")
    if not any(map(graph.has_data, graph.observed)):
        causes.append("it has no observed data")
    if causes:
        raise _cannot_calibrate("; ".join(causes))


def _untrusted(nodes: Iterable[Node]) -> Iterator[Any]:
    """PyMC's distributions that no test holds to their density. A user's own is theirs to check."""
    trusted = {cls for cls in IN_NUMPY | COMPILED if class_name(cls) not in FAULTY}
    for op in (node.op for node in nodes if type(node.op) not in trusted):
        if isinstance(op, HasInnerGraph) and display_name(op) not in FAULTY:
            yield from _untrusted(op.fgraph.toposort())
        elif is_builtin(op) and type(op).__module__.startswith("pymc"):
            yield op


def _undrawable(model: pm.Model) -> str:
    """Name the first variable that has no generator, such as a `CustomDist` with only `logp`."""
    for rv in model.basic_RVs:
        try:
            pm.draw(rv, mode=DRAW_MODE)
        except NotImplementedError as error:
            return f"`{rv.name}` cannot be drawn ({str(error).splitlines()[0]})"
    return "a Deterministic cannot be computed"


def _cannot_calibrate(cause: str) -> ValueError:
    return ValueError(f"The model cannot be calibrated by simulation: {cause}.")


def _exclusive_data(model: pm.Model, rv: Symbol) -> Symbol | None:
    """The `pm.Data` that is observed as `rv`, if it can take any draw and has no other use."""
    data = model.rvs_to_values[rv]
    while data.owner and isinstance(core_op(data.owner.op), Cast):
        data = data.owner.inputs[0]
    if not isinstance(data, SharedVariable) or not np.can_cast(rv.dtype, data.dtype, "same_kind"):
        return None

    def read_by(symbol: Symbol) -> list[Symbol]:
        reads = symbol.owner and not isinstance(symbol.owner.op, Shape | Shape_i)
        return list(symbol.owner.inputs) if reads else []

    others = [model.rvs_to_values[other] for other in model.observed_RVs if other is not rv]
    used = set(walk([*model.basic_RVs, *model.deterministics, *others], read_by))
    return None if data in used else data


def _new_data(model: pm.Model, rv: Symbol, shape: tuple[int, ...]) -> Any:
    """Observe `rv` at a new shared variable, so that a sampler's compiled code can be reused."""
    old = model.rvs_to_values[rv]
    data = pytensor.shared(np.zeros(shape, rv.dtype), f"{rv.name}_simulated", shape=old.type.shape)
    value = as_xtensor(data, dims=old.type.dims) if isinstance(old.type, XTensorType) else data
    model.values_to_rvs.pop(old, None)
    model.rvs_to_values[rv], model.values_to_rvs[value], rv.tag.observations = value, rv, value
    return data
