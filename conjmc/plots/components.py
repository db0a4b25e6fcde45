"""The parameters of a mixture's components and weights, read from its graph for each draw."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.subtensor import AdvancedSubtensor

from conjmc.graph.density.forward import compute_deterministics
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable, with_parameters
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.matching import Matched, spaced
from conjmc.routes.mixture.read.gaps import read_mask
from conjmc.routes.mixture.read.labels import Case

_MOST_DRAWS, _FEWEST_DRAWS, _WORK = 1000, 40, 1e7


@dataclass(frozen=True)
class Outcome:
    """An observed variable of a mixture, with a case for each component."""

    fit: Matched
    cases: Sequence[Case]

    @classmethod
    def all_of(cls, fit: Matched) -> dict[str, "Outcome"]:
        cases: dict[str, list[Case]] = {}
        for case in (x for x in fit.mixture.labels.cases if not x.is_weight):
            cases.setdefault(case.variable.name, []).append(case)
        return {name: cls(fit, by_component) for name, by_component in cases.items()}

    @property
    def name(self) -> str:
        return self.cases[0].variable.name

    @property
    def kinds(self) -> set[str | None]:
        return {case.variable.kind for case in self.cases}

    @property
    def y(self) -> Array:
        """With NaN in any gaps."""
        variable = self.cases[0].variable
        y, masked = self._graph.evaluator()([variable.value])[0], read_mask(self._graph, variable)
        return np.asarray(y if masked is None else np.where(masked.seen, y, np.nan))

    @property
    def membership(self) -> Array:
        owners = self.cases[0].owners
        return np.asarray(self.fit.membership[owners.reshape(len(owners), -1)[:, 0]])

    def weights(self, most: int = _MOST_DRAWS) -> Array:
        """(draw, component), averaged over the rows."""
        first = self.cases[0].owners.max()
        cases = (x for x in self.fit.mixture.labels.cases if x.is_weight and first in x.owners)
        variable = next(cases).variable
        [p] = self._evaluated([variable.parameters["p"]], most)
        p = np.stack([1 - p, p], axis=-1) if variable.kind == "Bernoulli" else p
        return np.asarray(p.reshape(len(p), -1, p.shape[-1]).mean(1))

    def parameters(self, component: int, most: int = _MOST_DRAWS) -> list[Array]:
        """Those of one row, after an axis of draws. They must be the same in all rows."""
        case = self.cases[component]
        masked = read_mask(self._graph, case.variable)
        variable: Variable = masked.whole if masked else case.variable
        symbols = variable.op.dist_params(variable.node)
        cores = variable.distribution.core_ndims if variable.distribution else [0] * len(symbols)
        found = []
        for x, core in zip(self._evaluated(symbols, most), cores, strict=True):
            x = np.expand_dims(x, tuple(range(1, case.owners.ndim + core + 2 - x.ndim)))
            if masked and core == 1:
                x = np.where(masked.seen, x, np.nan)
            low, high = np.fmin.reduce(x, axis=1), np.fmax.reduce(x, axis=1)
            if not np.allclose(low, high, rtol=1e-9, atol=0, equal_nan=True):
                raise ValueError(
                    f"The components of `{self.name}` differ from row to row, as in a regression "
                    "or a long table, so they have no one shape to draw."
                )
            found.append(low)
        return found

    def affordable_draws(self) -> int:
        return int(np.clip(_WORK // self.y.size, _FEWEST_DRAWS, _MOST_DRAWS))

    @np.errstate(all="ignore")  # a component may rule some values out
    def densities(self, grid: Array) -> Array:
        """(component, draw, point), times the components' weights."""
        most, logps = self.affordable_draws(), []
        for k, case in enumerate(self.cases):
            assert case.variable.node is not None
            given = [pt.constant(x.reshape(-1, 1)) for x in self.parameters(k, most)]
            part = with_parameters(case.variable.node, given).default_output()
            logps += self._graph.evaluator()([pm.logp(part, grid)])
        return np.asarray(np.exp(logps) * self.weights(most).T[..., None])

    @property
    def _graph(self) -> ModelGraph:
        return self.fit.mixture.labels.rest

    def _evaluated(self, symbols: Sequence[Symbol], most: int) -> list[Array]:
        named = {f"{self.name}[{i}]": self._one_row(x) for i, x in enumerate(symbols)}
        graph, values = (
            dataclasses.replace(self._graph, deterministics=named),
            spaced(self.fit.values, most),
        )
        draws = self.fit.mixture.layout.split(values)
        return list(compute_deterministics(graph, named, draws, values.shape[1]).values())

    def _one_row(self, symbol: Symbol) -> Symbol:
        """`p[label]` would repeat a component's parameters for every row."""
        node = symbol.owner
        if node and isinstance(node.op, AdvancedSubtensor) and node.op.idx_list == (0,):
            source, index = node.inputs
            if (
                index.ndim == 1
                and index.dtype != "bool"
                and not free_ancestors(self._graph, [index])
            ):
                [picks] = self._graph.evaluator()([index])
                return source[picks[:1]] if np.all(picks == picks[:1]) else symbol
        return symbol
