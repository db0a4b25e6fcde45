"""The scales of a factor model: their prior, and the map between their slots and variables."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import TruncatedNormalRV

from conjmc import limits
from conjmc.errors import Kind, Refused
from conjmc.families.gamma import Gamma
from conjmc.families.priors import PRIORS
from conjmc.forms.base import Unsupported
from conjmc.graph.density.logp import runnable
from conjmc.graph.evaluate.program import Program
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.hierarchy import HierarchicalPrior
from conjmc.routes.factor.kernels.precisions import PlainPriors, PrecisionPrior
from conjmc.routes.factor.read.reading import Reading
from conjmc.routes.factor.read.recentring import Recentred

_MAX_LOG = 600


class Scales:
    """Rows of `slots` have a positive value for each slot of a scale, without slot 0."""

    def __init__(self, graph: ModelGraph, reading: Reading) -> None:
        self._graph, self._reading = graph, reading
        self._inputs = {v.name: v.symbol.type() for v in reading.scales}
        self._maps = {
            v.name: reading.recentred.get(v.name) or Recentred(v.symbol) for v in reading.scales
        }
        self._values = {name: x.inverse(self._inputs[name]) for name, x in self._maps.items()}
        sizes = [math.prod(reading.spans[name][1]) for name in self._inputs]
        self._owners = np.repeat(list(self._inputs), sizes)
        self._is_positive = ~np.isin(self._owners, list(reading.logged))

    def variables(self, slots: Array) -> dict[str, Array]:
        # A slot holds the exponential of a real variable, so a chain cannot pass about 700.
        far = np.any(np.abs(np.log(slots[:, ~self._is_positive])) > _MAX_LOG, axis=0)
        if names := set(self._owners[~self._is_positive][far].tolist()):
            reason = f"A parameter of a factor model's scales is beyond ±{_MAX_LOG}"
            raise Refused(names, reason, kind=Kind.NUMERICAL)
        values = self._expressions(slots)
        if self._reading.recentred:
            values |= zip(values, self._inverse(list(values.values()), len(slots)), strict=False)
        return values

    def slots(self, draws: Mapping[str, Array], count: int) -> Array:
        """The inverse of `variables`."""
        values = [draws[name] for name in self._inputs]
        if self._reading.recentred:
            values = self._forward(values, count)
        flat = np.hstack([np.empty((count, 0)), *(x.reshape(count, -1) for x in values)])
        return np.asarray(np.exp(flat, out=flat, where=~self._is_positive))

    def log_jacobian(self, slots: Array) -> float:
        """Of the map from the logs of one row of `slots` to the variables."""
        total = np.log(slots[self._is_positive]).sum()
        if self._reading.recentred:
            outputs = self._inverse(list(self._expressions(slots[None]).values()), 1)
            total += sum(x.sum() for x in outputs[len(self._inputs) :])
        return float(total)

    def prior(self, exponents: Array, held: Array) -> PrecisionPrior:
        """Of tau, which is the slots to these powers."""
        unshaped, scales = np.zeros(len(exponents)), self._reading.scales
        names = set[str]().union(*(v.parents | self._maps[v.name].parents for v in scales))
        if len(parents := 1 + np.flatnonzero(np.isin(self._owners, list(names)))):
            if len(parents) > limits.MAX_SCALE_PARENTS:
                raise Unsupported(
                    f"scales whose priors have {len(parents):,} unknowns: "
                    f"the limit is {limits.MAX_SCALE_PARENTS}"
                )
            if any(v.kind in ("Flat", "HalfFlat") for v in scales):
                raise Unsupported("a Flat prior in a hierarchy of scales")
            log_density = functools.partial(self._log_density, self._terms(), exponents)
            return HierarchicalPrior(unshaped, unshaped, log_density, held, parents=parents)

        plain = [self._as_plain(name, exponents) for name in self._inputs]
        if len(found := [x for x in plain if x is not None]) == len(plain):
            priors = PlainPriors(*np.hstack([np.empty((8, 0)), *found]))
            if np.all((priors.powers == 1) & (priors.rate > 0)):
                return PrecisionPrior(priors.shape, priors.rate, None, held)
            return PrecisionPrior(unshaped, unshaped, priors, held)
        log_density = functools.partial(self._log_density, self._terms(), exponents)
        return PrecisionPrior(unshaped, unshaped, log_density, held)

    def _expressions(self, slots: Array) -> dict[str, Array]:
        """For each variable, its own value or that of the expression that stands for it."""
        found = {}
        for name in self._inputs:
            start, shape = self._reading.spans[name]
            values = slots[:, start - 1 : start - 1 + math.prod(shape)].reshape(len(slots), *shape)
            found[name] = np.log(values) if name in self._reading.logged else values
        return found

    def _log_density(self, terms: Program, exponents: Array, logs: Array) -> Array:
        shape, logs = logs.shape, logs.reshape(-1, len(exponents)) / exponents
        found = terms(list(self._expressions(np.exp(logs)).values()), len(logs))
        logp = np.hstack([x.reshape(len(logs), -1) for x in found]) + self._is_positive * logs
        return np.asarray(logp.reshape(shape))

    def _terms(self) -> Program:
        """The log density of each expression."""
        terms = []
        for variable in self._reading.scales:
            term = pm.logp(variable.symbol, self._values[variable.name], warn_rvs=False)
            is_recentred = variable.name in self._reading.recentred
            terms.append(term + self._log_shrinkage(variable.name) if is_recentred else term)
        return self._program(terms)

    def _log_shrinkage(self, name: str) -> Symbol:
        return pt.second(self._inputs[name], -pt.log(pt.abs(self._maps[name].stretch)))

    @functools.cached_property
    def _inverse(self) -> Program:
        """From the expressions to the variables, and then the log Jacobian of each element."""
        return self._program([*self._values.values(), *map(self._log_shrinkage, self._inputs)])

    @functools.cached_property
    def _forward(self) -> Program:
        return self._program([x.symbol for x in self._maps.values()], self._inputs)

    def _program(
        self, outputs: Sequence[Symbol], variables: Mapping[str, Symbol] | None = None
    ) -> Program:
        graph, trial = self._graph, self._expressions(np.ones((1, len(self._owners))))
        outputs, aliases = runnable(graph, list(outputs))
        given = {graph.variables[name].symbol: x for name, x in (variables or self._values).items()}
        inputs = {self._inputs[name]: x for name, x in trial.items()}
        with np.errstate(all="ignore"):
            return Program(inputs, outputs, graph.data, {**graph.observations, **aliases, **given})

    def _as_plain(self, name: str, exponents: Array) -> Array | None:
        """The fields (8, elements) of `PlainPriors`, if the prior is such a one."""
        variable, shape = self._graph.variables[name], self._reading.spans[name][1]
        assert variable.node is not None
        op, evaluate = variable.node.op, self._graph.evaluator()
        powers, anywhere = 1 / exponents[self._owners == name].reshape(shape), (-np.inf, np.inf)
        if variable.kind in ("Gamma", "Exponential", "InverseGamma"):
            values = evaluate(list(variable.parameters.values()))
            parameters = dict(zip(variable.parameters, values, strict=True))
            gamma = PRIORS[variable.kind].build(shape, **parameters)
            assert isinstance(gamma, Gamma)
            powers *= -1 if gamma.inverse else 1
            fields = [powers, 0, np.inf, *anywhere, True, gamma.alpha, gamma.beta]
        elif (
            variable.kind in ("HalfNormal", "LogNormal", "Normal") or type(op) is TruncatedNormalRV
        ):
            mean, sd, *bounds = evaluate(list(op.dist_params(variable.node)))
            lower, upper = bounds or anywhere
            # PyMC's own density is the one to judge invalid parameters.
            if not np.all(np.isfinite(mean + sd) & (sd > 0) & (lower < upper)):
                return None
            is_logged = name in self._reading.logged or variable.kind == "LogNormal"
            fields = [powers, mean, sd, lower, upper, is_logged, not is_logged, 0]
        else:
            return None
        return np.array([np.broadcast_to(x, shape).ravel() for x in fields], dtype=float)
