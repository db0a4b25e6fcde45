"""Adds a solved model's variables to another model, with their names, dims and coords."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor import as_xtensor

from conjmc.errors import quoted
from conjmc.graph.compat import default_transform
from conjmc.graph.evaluate.interpreter import evaluator
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Shape
from conjmc.results.tree import Labels


class Rebuilder:
    """Adds variables to a model. Its arguments and `tensors` keep the old graph's order of axes.

    Attributes
    ----------
    created
        The new variables as the user sees them.
    renamed
        The new names of the free variables that do not keep theirs.
    """

    def __init__(self, model: Any, graph: ModelGraph, labels: Labels) -> None:
        self._model, self._graph, self._labels = model, graph, labels
        self.created: dict[str, Symbol] = {}
        self.tensors: dict[str, Symbol] = {}
        self.renamed: dict[str, str] = {}

    def add_dims(self, shapes: Mapping[str, Shape]) -> None:
        """Add the dims of these variables. If anything clashes, the model is left as it was."""
        model, lengths = self._model, {}
        names = (self.renamed.get(name, name) for name in shapes)
        if taken := [name for name in names if model.name_for(name) in model.root.named_vars]:
            raise ValueError(f"the model already has {quoted(taken)}, which `as_prior` creates")
        for name, shape in shapes.items():
            for dim, axis in zip(self._dims(name) or (), self._axes(name, shape), strict=False):
                if dim is not None:
                    self._check_dim(name, dim, shape[axis])
                    lengths[dim] = shape[axis]
        for dim in (dim for dim in lengths if dim not in model.coords):
            model.add_coord(dim, self._coord(dim), length=lengths[dim])

    def random(self, name: str, distribution: Symbol, prior: Symbol = None) -> Symbol:
        """Register an unnamed distribution as a free variable, with the support of any `prior`."""
        dims, value, options = self._dims(name), distribution, {}
        if self._is_labelled(name):
            value = self._labelled(name, distribution)
            order = np.argsort(self._axes(name, value.type.shape))
            symbol_dims = tuple(np.array(dims, dtype=object)[order])
            support = distribution if prior is None else prior
            options = {"default_transform": _labelled_transform(support, symbol_dims)}
        new_name = self.renamed.get(name, name)
        return self._keep(name, self._model.register_rv(value, new_name, dims=dims, **options))

    def deterministic(self, name: str, value: Symbol) -> Symbol:
        if not self._is_labelled(name):
            return self._keep(name, pm.Deterministic(name, value, dims=self._dims(name)))
        import pymc.dims

        return self._keep(name, pymc.dims.Deterministic(name, self._labelled(name, value)))

    def copied(self, symbol: Symbol) -> Symbol:
        """The same expression in the new variables, with its data frozen."""
        graph, inputs = self._graph, symbol.owner.inputs
        old = {**graph.deterministics, **{name: v.symbol for name, v in graph.variables.items()}}
        copies = {old[name]: tensor for name, tensor in self.tensors.items() if name in old}
        ends = {*copies, *graph.observations}
        for leaf in ancestors(inputs, ends):
            if isinstance(leaf.type, RandomType) and isinstance(leaf, SharedVariable):
                copies[leaf] = pytensor.shared(np.random.default_rng())
            elif leaf in graph.observations or (leaf in graph.data and hasattr(leaf, "dtype")):
                [value] = graph.evaluator()([leaf])
                copies[leaf] = leaf.type.make_constant(np.array(value, dtype=leaf.dtype))
        for node in toposort([symbol], blockers=list(copies)):
            clone = node.clone_with_new_inputs([copies.get(x, x) for x in node.inputs])
            copies |= dict(zip(node.outputs, clone.outputs, strict=True))
        return copies[symbol]

    def _keep(self, name: str, variable: Symbol) -> Symbol:
        self.created[name] = self.tensors[name] = variable
        if self._is_labelled(name):
            axes = self._axes(name, variable.type.shape)
            self.tensors[name] = variable.values.transpose(np.argsort(axes).tolist())
        return self.tensors[name]

    def _check_dim(self, name: str, dim: str, length: int) -> None:
        if dim not in self._model.coords:
            return
        ours, theirs = self._coord(dim), self._model.coords[dim]
        [own_length] = evaluator({})([self._model.dim_lengths[dim]])
        both = ours is not None and theirs is not None
        if own_length != length or (both and not np.array_equal(ours, np.array(theirs))):
            raise ValueError(
                f"the model's `{dim}` differs from that of `{name}` in its labels, their order or "
                f"their number. Leave `{dim}` out of `coords`, and `as_prior` adds it."
            )

    def _coord(self, dim: str) -> Any:
        return self._labels.tuples.get(dim, self._labels.coords.get(dim))

    def _dims(self, name: str) -> tuple[str | None, ...] | None:
        return tuple(self._labels.dims[name]) if name in self._labels.dims else None

    def _axes(self, name: str, shape: Iterable[Any]) -> tuple[int, ...]:
        variable = self._graph.variables.get(name)
        return variable.axes if variable else tuple(range(len(tuple(shape))))

    def _is_labelled(self, name: str) -> bool:
        """Whether it came from `pymc.dims`. Such a variable is read as a tensor with no name."""
        variable = self._graph.variables.get(name)
        symbol = variable.symbol if variable else self._graph.deterministics.get(name)
        return symbol is not None and symbol.name is None

    def _labelled(self, name: str, tensor: Symbol) -> Symbol:
        axes = self._axes(name, tensor.type.shape)
        in_order = tensor if axes == tuple(sorted(axes)) else tensor.transpose(axes)
        return as_xtensor(in_order, dims=self._dims(name) or ())


def _labelled_transform(distribution: Symbol, dims: tuple[str, ...]) -> Any:
    """The default transform, as `pymc.dims` spells it. `dims` are the distribution's own."""
    from pymc.dims.distributions import transforms

    node = distribution.owner
    default = default_transform(node.op, distribution)
    match getattr(default, "name", None):
        case "simplex":
            return transforms.SimplexTransform(dims[-1])
        case "zerosum":
            return transforms.ZeroSumTransform(dims[-node.op.ndim_supp :])
        case "interval":
            bounds = evaluator({})(default.args_fn(*node.inputs))
            return transforms.IntervalTransform(*(_labelled_bound(x, dims) for x in bounds))
        case "log":
            return transforms.LogTransform()
        case "logodds":
            return transforms.LogOddsTransform()
        case "circular":  # PyMC 6.3 has neither this nor a circular distribution with dims
            return transforms.CircularTransform()
    return None


def _labelled_bound(bound: Any, dims: tuple[str, ...]) -> Symbol:
    pairs = zip(reversed(dims), reversed(np.shape(bound)), strict=False)
    return as_xtensor(np.squeeze(bound), dims=[dim for dim, length in pairs if length != 1][::-1])
