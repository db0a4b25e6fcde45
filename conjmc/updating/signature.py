"""Tells whether two models have the same variables, coords, priors and likelihoods.

They are compared by their values on trial inputs, not by their graphs, which change with PyMC.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.errors import FAILURES, quoted
from conjmc.graph.density.variable import Density
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.rows.inputs import fixed_parts, parameters_of
from conjmc.graph.walk import Symbol, Walker
from conjmc.numerics.arrays import Array, compact
from conjmc.routes.component import Point
from conjmc.updating.statistics import KeyedStats, Rows
from conjmc.updating.template import Template, dims_of, resized
from conjmc.updating.updatable import UpdatableModel

type Fact = tuple[str, str]  # what it is about, and the name of that
type Texts = Mapping[Fact, list[str]]

_WORDS = {
    "variables": "the free variables",
    "observed": "the observed variables",
    "potentials": "the Potentials",
    "distribution": "the distribution of `{}`",
    "shape": "the shape of `{}`",
    "coords": "the coords of `{}`",
    "picked": "the coords of `{}`",
    "inputs": "the inputs of `{}`",
    "prior": "the prior of `{}`",
    "potential": "the Potential `{}`",
    "likelihood": "the likelihood of `{}`. A value that may differ belongs in `pm.Data`",
    "fixed": "a threshold or a table of `{}`",
    "earlier": "the data behind the prior that `as_prior` made",
    "rows": "the rows of `{}`, which the model mixes",
}
_GROWTH = ({"shape"}, {"coords"}, {"shape", "coords"})
_EXTEND = (
    ". To add or reorder labels, take the posterior of the old model (load a file with that one), "
    "and call `extend` on it with the new model."
)


@dataclass(frozen=True)
class Signature:
    """A model's fingerprint. `numbers` are computed at `point`, on the made-up rows `probes`."""

    texts: Texts
    numbers: Mapping[Fact, list[Array]]
    point: Point
    probes: Mapping[str, Sequence[Rows]]


def of(updatable: UpdatableModel) -> Signature:
    probes = {name: x.template.probes() for name, x in updatable.summarisers.items()}
    facts = _facts(updatable)
    numbers = {fact: _numbers(updatable, fact, updatable.point, probes) for fact in facts}
    return Signature(dict(_texts(updatable)), numbers, updatable.point, probes)


def difference(signature: Signature, updatable: UpdatableModel) -> str:
    """The first thing in which the model is not as the signature says, if there is one."""
    texts = dict(_texts(updatable))
    if found := _text_difference(signature.texts, texts):
        return found + (_EXTEND if _has_more_labels(signature.texts, texts) else "")
    for fact, expected in signature.numbers.items():
        try:
            values = _numbers(updatable, fact, signature.point, signature.probes)
            same = len(values) == len(expected) and all(map(close, values, expected))
        except FAILURES:
            same = False
        if not same:
            return _words(fact)
    return ""


def structural_difference(first: UpdatableModel, second: UpdatableModel) -> str:
    """The first difference in which variables there are, or in their distributions."""
    kinds = ("variables", "observed", "potentials", "distribution", "earlier")
    texts = ({k: x for k, x in _texts(model) if k[0] in kinds} for model in (first, second))
    return _text_difference(*texts)


def _text_difference(first: Texts, second: Texts) -> str:
    for fact in {**first, **second}:
        before, after = first.get(fact, []), second.get(fact, [])
        if before != after:
            changed = set(before) - set(after), set(after) - set(before)
            shown = [quoted(names) or "none" for names in changed]
            return f"{_words(fact)}: {' against '.join(shown) if any(changed) else 'the order'}"
    return ""


def _has_more_labels(first: Texts, second: Texts) -> bool:
    """Whether one model may be the other's extension: they differ in shapes and coords alone."""
    changed = {fact for fact in {*first, *second} if first.get(fact) != second.get(fact)}
    coords = [[set(x.get(k, ())) for x in (first, second)] for k in changed if k[0] == "coords"]
    nested = all(a <= b for a, b in coords) or all(a >= b for a, b in coords)
    return nested and {about for about, _ in changed} - {"inputs", "picked"} in _GROWTH


def _words(fact: Fact) -> str:
    return _WORDS[fact[0]].format(fact[1])


def close(first: Array, second: Array) -> bool:
    rounding = 1e-13 * np.abs(first[np.isfinite(first)]).max(initial=0)
    return bool(np.allclose(first, second, rtol=1e-10, atol=rounding, equal_nan=True))


def _texts(updatable: UpdatableModel) -> Iterator[tuple[Fact, list[str]]]:
    yield ("variables", ""), sorted(variable.name for variable in updatable.structure)
    yield ("observed", ""), sorted(updatable.summarisers)
    yield ("potentials", ""), sorted(updatable.graph.potentials)
    if updatable.graph.earlier:
        yield ("earlier", ""), ["some"]
    dims = []
    for variable in updatable.structure:
        transform = [variable.transform.name] if variable.transform else []
        yield ("distribution", variable.name), [variable.label, *transform]
        yield ("shape", variable.name), [str(updatable.point[variable.name].shape)]
        dims += updatable.dims.get(variable.name, ())
    for name, summariser in updatable.summarisers.items():
        yield ("distribution", name), [summariser.template.original.label]
        layouts = []
        for input_ in summariser.inputs:
            shape = ", ".join(map(str, resized(input_, "rows")))
            layouts.append(f"{input_.keys[0] if input_.keys else 'array'}[{shape}]")
            named = dims_of(input_, updatable.dims)
            dims += [dim for axis, dim in enumerate(named) if axis != input_.axis]
        yield ("inputs", name), layouts
    for dim in sorted(updatable.coords.keys() & dims):
        yield ("coords", dim), [str(label) for label in updatable.coords[dim]]
    yield from picked(updatable, beside=dims)


def picked(updatable: UpdatableModel, beside: Iterable[str]) -> Iterator[tuple[Fact, list[str]]]:
    """The labels that an index picks by, where only a Deterministic or a table has the dim."""
    for dim in sorted(updatable.picked_dims.difference(beside)):
        yield ("picked", dim), [str(label) for label in updatable.coords[dim]]


def _facts(updatable: UpdatableModel) -> list[Fact]:
    priors = [variable.name for variable in updatable.structure if variable.node]
    potentials, observed = updatable.graph.potentials, updatable.summarisers
    return [
        *(("prior", name) for name in priors),
        *(("potential", name) for name in potentials),
        *([("earlier", "")] if updatable.graph.earlier else []),
        *(("likelihood", name) for name in observed),
        *(("fixed", name) for name in (*priors, *potentials, *observed)),
        *(("rows", name) for name in observed if observed[name].template.mixing),
    ]


def _numbers(
    updatable: UpdatableModel, fact: Fact, point: Point, probes: Mapping[str, Sequence[Rows]]
) -> list[Array]:
    (about, name), graph = fact, updatable.graph
    evaluate = graph.evaluator(point)
    with np.errstate(all="ignore"):
        if about == "likelihood":
            template = updatable.summarisers[name].template
            values = [x for rows in probes[name] for x in likelihood(template, rows, point)]
        elif about == "fixed":
            values = evaluate(_fixed(updatable, name))
        elif about == "rows":  # Deterministics and predictions would use the model's own
            values = [
                x.data for x in updatable.summarisers[name].inputs if not x.holds_observations
            ]
        elif about == "earlier":
            values = earlier(graph, point)
        elif about == "potential":
            values = evaluate([graph.potentials[name].symbol])
        elif (variable := graph.variables[name]).distribution:
            values = evaluate(list(variable.parameters.values()))
        else:
            values = [np.asarray(Density(variable, graph).total(point[name], evaluate)[0])]
    return [np.array(compact(x), dtype=float) for x in values]


def earlier(graph: ModelGraph, point: Point) -> list[Array]:
    """What tells apart the data behind priors that `as_prior` made."""
    evaluate = graph.evaluator(point)
    with np.errstate(all="ignore"):
        return list(np.sum([_earlier(graph, v, evaluate) for v in graph.earlier], axis=0))


def _earlier(graph: ModelGraph, variable: Variable, evaluate: Walker) -> tuple[float, float]:
    """Sums, as equal data may be laid out in many ways. Rows may have no density at the point."""
    [y] = evaluate([variable.value])
    has_rows = not isinstance(graph.carried.sources.get(variable.name), KeyedStats)
    return Density(variable, graph).total(y, evaluate)[0], has_rows * float(np.abs(y).sum())


def likelihood(template: Template, rows: Rows, point: Point) -> list[Array]:
    """The observed value, the parameters, and the log density if they are of no known meaning.

    NaN stands for what cannot be computed from these rows.
    """
    variable, values = template.variable, []
    others = [] if variable.distribution else [template.log_density]
    for symbol in (variable.value, *parameters_of(variable), *others):
        try:
            values += template.evaluate([symbol], rows, point)
        except FAILURES:
            values.append(np.asarray(np.nan))
    return values


def _fixed(updatable: UpdatableModel, name: str) -> list[Symbol]:
    graph = updatable.graph
    if name in graph.potentials:
        return fixed_parts(graph, [graph.potentials[name].symbol], set())
    if name not in updatable.summarisers:
        return fixed_parts(graph, parameters_of(graph.variables[name]), set())
    return fixed(updatable.summarisers[name].template)


def fixed(template: Template) -> list[Symbol]:
    """The likelihood's thresholds, and the tables that its rows look up."""
    symbols = [template.variable.value, *parameters_of(template.variable)]
    return fixed_parts(template.graph, symbols, set(template.symbols))
