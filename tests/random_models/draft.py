"""Writes one model twice, for PyMC and for SciPy, and simulates its data on the way."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm

from tests.random_models.densities import LAWS
from tests.random_models.expressions import Expr, affine, lift
from tests.random_models.supports import Support, default_support

_CONSTRUCTORS = {
    "Flat": lambda name, scale, **options: pm.Flat(name, **options),
    "HalfFlat": lambda name, scale, **options: pm.HalfFlat(name, **options),
    "CensoredExponential": lambda name, lam, upper, **options: pm.Censored(
        name, pm.Exponential.dist(lam), None, upper, **options
    ),
    "LKJCholeskyCov": lambda name, eta, sigma, **_: pm.LKJCholeskyCov(
        name, n=2, eta=eta, sd_dist=pm.HalfNormal.dist(sigma, shape=2), compute_corr=False
    ),
    "Wishart": lambda name, nu, V, **_: pm.Wishart(name, nu=nu, V=V),
}
_GAUSSIAN_PRIORS = ("Normal", "MvNormal", "ZeroSumNormal", "Flat")
_VECTORS = ("Dirichlet", "Multinomial", "MvNormal", "ZeroSumNormal", "Wishart", "LKJCholeskyCov")


@dataclass
class Node:
    """A variable. `value` is its data, or the truth that the data was simulated from.

    `second_start` is where the posterior may have another mode.
    `guess` gives its distribution given all the others, which the oracle tests before using.
    `standardise` gives a rough location and scale given earlier variables, to straighten a funnel.
    """

    name: str
    family: str
    parameters: dict[str, Expr]
    value: np.ndarray | None = None
    missing: np.ndarray | None = None
    support: Support | None = None
    second_start: np.ndarray | None = None
    levels: Sequence[int] = ()
    guess: Callable | None = None
    standardise: Callable | None = None
    is_linear: bool = False

    @functools.cached_property
    def size(self):
        return self.support.inverse(self.value).size

    def law(self, values):
        return LAWS[self.family](**{key: x.array(values) for key, x in self.parameters.items()})


class Draft:
    """`streams` says that whatever varies by row is a `pm.Data`, and so is in `batch`.

    `overflows` says that PyMC's graph is right only after its stabilising rewrites.
    `starts` and `scans` guide the oracle's global search.
    """

    def __init__(self, seed):
        self.rng, self.model = np.random.default_rng(seed), pm.Model()
        self.free, self.observed, self.potentials = [], [], []
        self.reported, self.batch, self.tags = {}, {}, []
        self.has_evidence, self.streams = True, self.chance(0.4)
        self.overflows, self.starts, self.scans = False, [], []
        self._count = 0

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def choose(self, **options):
        """Call one of the options, and note which."""
        self.tags.append(self.pick(*options))
        return options[self.tags[-1]]()

    def magnitude(self, low, high, shape=None):
        return 10 ** self.rng.uniform(low, high, shape)

    def unit(self):
        return self.magnitude(-8, 8) if self.chance(0.5) else self.magnitude(-1, 1)

    @property
    def truth(self):
        return {node.name: node.value for node in self.free}

    def at_truth(self, expression):
        return lift(expression).array(self.truth)[..., 0, 0]

    def node(self, variable):
        return next(node for node in self.free if {node.name} == variable.names)

    def set_truth(self, variable, value):
        node = self.node(variable)
        node.value = node.second_start = _like(node, value)
        return variable

    def start(self, *pairs):
        """A mode may lie near these (variable, value) pairs, with the rest at the truth."""
        self.starts.append({self.node(x).name: _like(self.node(x), value) for x, value in pairs})

    def scan(self, *pairs):
        """Every combination of the values in these (scalar variable, values) is to be tried."""
        self.scans.append({self.node(x).name: values for x, values in pairs})

    def constant(self, value):
        return self._data(value) if self.chance(0.15) else lift(value)

    def column(self, value):
        """A constant with one entry for each row."""
        if not self.streams:
            return self.constant(value)
        data = self._data(value)
        self.batch[data.tensor.name] = value
        return data

    def named(self, expression):
        name = self._name("derived")
        self.reported[name] = expression
        return affine(lambda x: pm.Deterministic(name, x), lambda x: x, expression)

    def maybe_named(self, expression):
        return self.named(expression) if expression.names and self.chance(0.15) else expression

    def variable(self, family, shape=(), *, levels=(), support=None, options=None, **parameters):
        node = self._node(family, parameters)
        node.value = node.second_start = node.law(self.truth).draw(self.rng, shape)
        node.levels, self.has_evidence = levels, self.has_evidence and "Flat" not in family
        if not levels:
            node.support = support or default_support(
                family, shape, lambda key: self.at_truth(parameters[key])
            )
        node.is_linear = family in _GAUSSIAN_PRIORS and support is None
        self.free.append(node)
        layout = {"shape": shape}
        if shape and self.chance(0.3):
            layout = {"dims": [f"{node.name}_axis{i}" for i in range(len(shape))]}
            for dim, length in zip(layout["dims"], shape, strict=True):
                self.model.add_coord(dim, [f"level {i}" for i in range(length)])
        tensor = self._create(node, **layout, **(options or {}))
        own = Expr(tensor, lambda values: values[node.name], frozenset([node.name]))
        self.reported[node.name] = own
        return own

    def maybe_surprise(self, move):
        """Simulate the data from a value of the last variable that its prior finds unlikely."""
        if self.chance(0.1):
            self.tags.append("conflict")
            self.free[-1].value = move(self.free[-1].value)

    def observe(self, family, shape, *, complete=False, data=None, **parameters):
        """`data` is for a model that is not how its data arose. By default it is simulated."""
        node = self._node(family, parameters)
        if data is None:
            node.value = node.law(self.truth).draw(self.rng, shape)
        else:
            node.value, complete = np.reshape(data, (*shape, 1, 1)), True
        data = node.value[..., 0, 0]
        if not np.all(np.abs(data) < (2**31 if data.dtype.kind == "i" else 1e100)):
            raise OverflowError  # PyMC would wrap it
        self.observed.append(node)
        self.batch[node.name] = data
        gaps = family not in (*_VECTORS, "CensoredExponential") and not (complete or self.streams)
        if gaps and data.size > 3 and self.chance(0.08):
            self.tags.append("gaps")
            node.missing = self.rng.permutation(data.size).reshape(shape) < 1 + data.size // 6
            data = np.ma.masked_array(data, node.missing)
        elif self.chance(0.15):
            data = self._data(data).tensor
        self._create(node, observed=data)
        return node.value

    def potential(self, expression):
        self.tags.append("potential")
        self.potentials.append(expression)
        self.has_evidence = False
        pm.Potential(self._name("potential"), expression.tensor)

    def log_joint(self, values, with_gaps=True):
        """For values with batch axes (N, 1). A density that cannot be computed is NaN."""
        terms = [expression.array(values) for expression in self.potentials]
        terms += [node.law(values).logpdf(values[node.name]) for node in self.free]
        for node in self.observed:
            own = node.law(values).logpdf(node.value)
            terms.append(own[~node.missing] if with_gaps and node.missing is not None else own)
        return sum(term.sum(tuple(range(term.ndim - 2)))[:, 0] for term in terms)

    def _name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def _data(self, value):
        return lift(value, pm.Data(self._name("data"), value))

    def _node(self, family, parameters):
        return Node(self._name(family), family, {key: lift(x) for key, x in parameters.items()})

    def _create(self, node, **options):
        constructor = _CONSTRUCTORS.get(node.family) or getattr(pm, node.family)
        return constructor(
            node.name, **{k: x.tensor for k, x in node.parameters.items()}, **options
        )


def _like(node, value):
    return np.broadcast_to(np.asarray(value, float)[..., None, None], node.value.shape)
