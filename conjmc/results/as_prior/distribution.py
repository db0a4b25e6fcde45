"""A carried posterior as PyMC variables, with its density, its draws and its transforms.

Each variable has the density of its old prior. Each factor of the old likelihood is added to that
of the last variable that it reads. Draws are slices of one joint draw.
"""

import copy
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor.random.op import RandomVariable

from conjmc import limits
from conjmc.graph.compat import default_transform, logprob, set_print_name, support_point
from conjmc.graph.density.logp import own_logp, runnable
from conjmc.graph.model import Potential, Variable
from conjmc.graph.read.carried import CarriedPosterior, CarriedRV
from conjmc.graph.read.rebuild import substituted
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array
from conjmc.numerics.parallel import one_blas_thread
from conjmc.plan import Plan, plan_without_sampling
from conjmc.results.as_prior import steps
from conjmc.results.as_prior.rebuilding import Rebuilder

_BLOCK_DRAWS = 1000
_JOINT = "conjmc's posterior draw"


def add_variables(new: Rebuilder, posterior: CarriedPosterior) -> None:
    # The draws are made in NumPy, and that is nothing for the user to mend.
    warnings.filterwarnings("ignore", f"Numba will use object mode to run {_JOINT}")
    steps.offer_to_pymc()
    draws = _Draws(posterior)
    _, joint = _JointRV(draws)(rng=pt.random.shared_rng(seed=None), return_next_rng=True)
    start = 0
    for variable in posterior.graph.free:
        name, like = variable.name, posterior.point[variable.name]
        drawn = joint[start : (start := start + like.size)].reshape(like.shape)
        read = variable.parents.union(*(factor.parents for factor in _factors(posterior, name)))
        given = [other for other in new.tensors if other in read and other != name]
        inputs = [drawn.astype(variable.symbol.dtype), *(new.tensors[other] for other in given)]
        inner = [variable.symbol.type(), *(symbol.type() for symbol in inputs[1:])]
        output, ndim = inner[0].copy(), variable.support_ndim
        op = CarriedRV(inner, [output], posterior=posterior, key=name, given=given, ndim_supp=ndim)
        new.random(name, op(*inputs), variable.symbol)


def _factors(posterior: CarriedPosterior, name: str) -> list[Variable | Potential]:
    """The observations and Potentials whose density is added to this variable's."""
    graph = posterior.graph
    order = [variable.name for variable in graph.free if posterior.point[variable.name].size]
    factors: list[Variable | Potential] = [*graph.observed, *graph.potentials.values()]
    return [
        x for x in factors if max(x.parents & {*order}, key=order.index, default=order[0]) == name
    ]


def _given(op: CarriedRV, inputs: Sequence[Symbol]) -> dict[Symbol, Symbol]:
    """What the symbols of the carried graph are, for a node with these inputs."""
    variables, point = op.posterior.graph.variables, op.posterior.point
    empty = {name: pt.constant(x) for name, x in point.items() if not x.size}
    values = empty | dict(zip(op.given, inputs[1:], strict=True))
    return {variables[name].symbol: x for name, x in values.items()}


@logprob.register(CarriedRV)  # type: ignore[untyped-decorator]
def _log_density(op: CarriedRV, values: tuple[Symbol], *inputs: Symbol, **_: Any) -> Symbol:
    posterior, graph = op.posterior, op.posterior.graph
    variable = graph.variables[op.key]
    known = _given(op, inputs) | {variable.symbol: values[0]}

    def in_new_model(factor: Variable | Potential) -> Symbol:
        if isinstance(factor, Variable):
            term, aliases = own_logp(graph, factor)
        else:
            [term], aliases = runnable(graph, [factor.symbol])
        return substituted([term], known, aliases)[0]

    terms = [in_new_model(factor).sum() for factor in _factors(posterior, op.key)]
    if op.key == next(v.name for v in graph.free if posterior.point[v.name].size):
        terms.append(pt.constant(-posterior.log_normalizer, dtype="float64"))
    prior = in_new_model(variable)
    # PyMC needs a term for each element, to add the Jacobian to.
    return prior + pt.stack(terms).sum() / prior.size if terms else prior


@support_point.register(CarriedRV)  # type: ignore[untyped-decorator]
def _start(op: CarriedRV, rv: Symbol, *_: Symbol) -> Symbol:
    return pt.constant(op.posterior.point[op.key].astype(rv.dtype))


@default_transform.register(CarriedRV)  # type: ignore[untyped-decorator]
def _transform(op: CarriedRV, _: Symbol) -> Any:
    variable = op.posterior.graph.variables[op.key]
    transform = variable.transform or default_transform(variable.symbol.owner.op, variable.symbol)
    return transform and _PriorTransform(transform, op)


class _PriorTransform(Transform):  # type: ignore[misc]
    """The old prior's transform, which takes that prior's parameters, as for its bounds."""

    def __init__(self, transform: Any, op: CarriedRV) -> None:
        self._transform, self._op = transform, op
        self.name, self.ndim_supp = transform.name, transform.ndim_supp

    def forward(self, value: Symbol, *inputs: Symbol) -> Symbol:
        return self._transform.forward(value, *self._parameters(inputs))

    def backward(self, value: Symbol, *inputs: Symbol) -> Symbol:
        return self._transform.backward(value, *self._parameters(inputs))

    def log_jac_det(self, value: Symbol, *inputs: Symbol) -> Symbol:
        return self._transform.log_jac_det(value, *self._parameters(inputs))

    def _parameters(self, inputs: Sequence[Symbol]) -> list[Symbol]:
        prior = self._op.posterior.graph.variables[self._op.key].symbol
        return substituted(prior.owner.inputs, _given(self._op, inputs))


class _Draws:
    """Joint draws, with the variables end to end. PyMC asks for one at a time, which is slow.

    So they are made in blocks. A block goes on only while the generator does, from where the last
    call left it, and so a seed always gives the same draws.
    """

    def __init__(self, posterior: CarriedPosterior) -> None:
        self._posterior = posterior
        self.size = sum(x.size for x in posterior.point.values())
        self._waiting: dict[int, Iterator[Array]] = {}

    def __call__(self, rng: np.random.Generator) -> Array:
        seed = int(rng.integers(2**63))
        draws = self._waiting.pop(seed, None) or self._blocks(np.random.default_rng(seed))
        draw = next(draws)
        self._waiting = {int(copy.deepcopy(rng).integers(2**63)): draws}
        return draw

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._posterior,)

    @functools.cached_property
    def _plan(self) -> Plan:
        """Solved anew from the statistics, as the old plan holds the rows."""
        return plan_without_sampling(self._posterior.graph)

    def _blocks(self, rng: np.random.Generator) -> Iterator[Array]:
        count = int(np.clip(limits.CHUNK_STACK // self.size, 1, _BLOCK_DRAWS))
        while True:
            with one_blas_thread():
                draws = self._plan.draw(rng, count)
            columns = [draws[v.name].reshape(count, -1) for v in self._posterior.graph.free]
            yield from map(np.array, np.hstack(columns, dtype=float))


class _JointRV(RandomVariable):  # type: ignore[misc]
    __props__ = (*RandomVariable.__props__, "draws")
    name, signature, dtype = "posterior", "->(n)", "float64"

    def __init__(self, draws: _Draws, **props: Any) -> None:
        self.draws = draws
        super().__init__(**props)

    def __str__(self) -> str:
        return _JOINT

    def _supp_shape_from_params(self, *_: Any, **__: Any) -> tuple[int]:
        return (self.draws.size,)

    def rng_fn(self, rng: np.random.Generator, size: tuple[int, ...] | None) -> Array:
        draws = [self.draws(rng) for _ in np.ndindex(size or ())]
        return np.reshape(draws, (*(size or ()), self.draws.size))


set_print_name(_JointRV, "Posterior")
