"""A mixture that is ready to sample: its sweep, held to PyMC's density, and its symmetries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conjmc.errors import numerical_refusal, quoted
from conjmc.graph.model import ModelGraph
from conjmc.mcmc.convergence import Quantity
from conjmc.mcmc.naming import Names
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.mixture import symmetry
from conjmc.routes.mixture.checking import INVALID, check_density
from conjmc.routes.mixture.labelling import Labelling
from conjmc.routes.mixture.parameters import Layout, Parameters, is_possible
from conjmc.routes.mixture.read.labels import Labels
from conjmc.routes.mixture.read.reading import read_conjugate
from conjmc.routes.mixture.shrinking import is_lost, rounding
from conjmc.routes.mixture.starts import Starts
from conjmc.routes.mixture.sweep import Crossing, MixtureState, MixtureSweep
from conjmc.routes.mixture.symmetry import Action
from conjmc.routes.mixture.updates import Updates

_MOST_ROUNDING = 1e-11  # in a row's log density, past which the means are measured from the data
_MOST_CHANGE = 1e-3  # in a row's log density, by rounding alone
_REACHES = np.geomspace(0.1, 100, 40)[:, None]


def read_sweep(
    labels: Labels, shapes: Mapping[str, Shape], centres: Mapping[str, Array] | None = None
) -> MixtureSweep:
    """With no constraint of order and no relabelling."""
    reading, marginal = read_conjugate(labels, shapes, centres or {})
    table = reading.recorder.table(labels.components)
    parameters = Parameters(reading, marginal, table, Layout(labels.rest, shapes))
    return MixtureSweep(parameters, Labelling(table, labels.components), Updates(parameters))


@dataclass(frozen=True)
class Mixture:
    """A sweep, and the relabellings that are left to its output.

    Attributes
    ----------
    alike
        The sets of components that the prior treats alike. The chains keep to any one labelling,
        and each draw is then given another: a random one, or that which puts an `ordered` role in
        order.
    likely
        A few values of the parameters.
    """

    labels: Labels
    sweep: MixtureSweep
    alike: Sequence[Action]
    ordered_roles: Sequence[int | None]
    likely: Array

    @property
    def layout(self) -> Layout:
        return self.sweep.parameters.layout

    @property
    def names(self) -> list[str]:
        return list(self.layout.shapes)

    @property
    def symmetries(self) -> list[Action]:
        return [x for x, role in zip(self.alike, self.ordered_roles, strict=True) if role is None]

    @property
    def work(self) -> int:
        """Of one chain's sweep."""
        marginal, features = self.sweep.parameters.marginal, len(self.sweep.parameters.kind)
        remainder = 3 * marginal.dimension * (marginal.work + features)
        return int(self.sweep.labelling.work + remainder + 10 * features)

    def reaching(self, values: Array) -> MixtureSweep:
        """The sweep, with crossings whose steps are as long as these values are apart."""
        crossings = [
            replace(x, reach=float(np.ptp(values[x.action.places[:, x.role]])))
            for x in self.sweep.crossings
        ]
        return replace(self.sweep, crossings=crossings)

    def relabelled(self, values: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Draws as they are to be returned, with their log prior and their labels' coefficients."""
        parameters, drawn = self.sweep.parameters, values
        for action, role in zip(self.alike, self.ordered_roles, strict=True):
            drawn = action.shuffled(drawn, rng) if role is None else action.sorted_by(drawn, role)
        remainder = parameters.remainder_of(drawn)
        log_prior = self.sweep.log_prior(drawn, remainder)
        if self.alike:  # priors that agree where they were tried may differ elsewhere
            before = self.sweep.log_prior_of(values)
            counts = np.all([np.isfinite(before), *(x.keeps_digits(values) for x in self.alike)], 0)
            if np.any(counts & ~np.isclose(log_prior, before, 1e-6, 1e-6)):
                raise numerical_refusal(self.names, "The priors of {} differ only in places")
        features = parameters.features(drawn, remainder.givens)
        return drawn, log_prior, self.sweep.labelling.coefficients(features)

    def logits(self, values: Array, labels: Array | None) -> Array:
        labelling, coefficients = self.sweep.labelling, self.sweep.coefficients_of(values)
        if labels is None:
            return labelling.all_logits(coefficients)
        return labelling.logits(coefficients, labelling.design(labelling.row_of[labels]))

    def invariants(self, values: Array) -> Array:
        return symmetry.invariants(self.layout, self.alike, values)

    def check_actions(
        self, values: Array, densities: Callable[[Array], Array], rng: np.random.Generator
    ) -> None:
        """Relabelling must keep some rows' `densities` at all the draws, as it did at a few points.

        Only the remainder's functions can agree in some places and not in others.
        """
        sweep, parameters = self.sweep, self.sweep.parameters
        actions = [*self.alike, *sweep.trades, *(x.action for x in sweep.crossings)]
        for action in actions if parameters.marginal.dimension else ():
            before = densities(sweep.coefficients_of(values))
            after = densities(sweep.coefficients_of(action.shuffled(values, rng)))
            if np.any((np.abs(after - before) > _MOST_CHANGE) & action.keeps_digits(values)):
                raise numerical_refusal(self.names, "The components of {} differ only in places")

    def quantity(self, index: int, names: Names) -> Quantity:
        """By its place among the log likelihood, the parameters, and some rows' densities."""
        if not 0 < index <= self.layout.size:
            return Quantity("the density of one row" if index else "the log likelihood")
        name, span = next(x for x in self.layout.spans.items() if index <= x[1].stop)
        element = names.at(name, self.layout.shapes[name], index - 1 - span.start)
        is_moved = name in symmetry.moved_names(self.layout, self.alike)
        return (
            Quantity(f"{element.name}, with the components sorted by it,") if is_moved else element
        )


def prepare(
    graph: ModelGraph,
    labels: Labels,
    sweep: MixtureSweep,
    ordered: Sequence[str],
    shapes: Mapping[str, Shape],
) -> Mixture:
    """`graph` is the whole component. Raises `Refused` if the density is not PyMC's."""
    rng = np.random.default_rng(0)
    state = _trial(sweep, rng)
    if rounding(sweep, state).min() > _MOST_ROUNDING and sweep.parameters.reading.gaussians:
        sweep = read_sweep(labels, shapes, _centres(sweep, rng))
        state = _trial(sweep, rng)
    if np.all(np.isfinite(state.log_likelihood) & ~is_possible(state.log_likelihood)):
        names = {case.variable.name for case in labels.cases if not case.is_weight}
        raise ValueError(f"some data of {quoted(names)} is impossible under every component")
    if not (usable := np.flatnonzero(~is_lost(sweep, state))).size:
        raise numerical_refusal(shapes, "No start was found at which {} has any density")
    values, parameters = state.values[:, usable], sweep.parameters
    layout = parameters.layout
    for name in parameters.reading.families:
        if graph.variables[name].kind == "Beta":  # a draw that rounds to 0 or 1 has no density
            margin = rng.uniform(1e-4, 1e-3, (shares := values[layout.spans[name]]).shape)
            shares.clip(margin, 1 - margin, out=shares)
    if labels.explicit and _may_be_invalid(parameters, state.remainder.points[:, usable[0]], rng):
        raise numerical_refusal(layout.shapes, INVALID)

    # Components may hold the same function of the rows in different statistics.
    probes = rng.standard_normal((4, sweep.labelling.rows)) @ sweep.labelling.statistics
    terms = parameters.features_of, sweep.labelling.uses()
    actions = symmetry.find_actions(labels, layout, sweep.coefficients_of, values, probes, terms)
    alike, roles, trades, crossings = list[Action](), list[int | None](), [], []
    constrained = list(ordered)
    for action in actions:
        sets = symmetry.alike(action, sweep.log_prior_of, values)
        is_whole = bool(sets) and len(sets[0].components) == len(action.components)
        touched = [name for name in ordered if name in symmetry.moved_names(layout, [action])]
        if not touched:
            alike, roles = [*alike, *sets], [*roles, *[None] * len(sets)]
            trades += [] if is_whole else [action]
            continue
        role = action.role_of(layout.places(touched[0]))
        if role is None or touched[1:] or len(layout.shapes[touched[0]]) != 1:
            raise numerical_refusal(touched, "The order of {} is not that of the components alone")
        if is_whole:
            alike, roles = [*alike, action], [*roles, role]
            constrained.remove(touched[0])
        else:
            crossings.append(Crossing(action, role, float(np.ptp(values[action.places[:, role]]))))
    points = np.hstack([values[:, :1], values[:, -1:]])
    for action in actions:  # the second point also shows that the action keeps to the support
        points[:, 1:] = action.traded(points[:, 1:], 0, len(action.places) - 1)
    logits = sweep.labelling.all_logits(sweep.coefficients_of(points))
    check_density(graph, labels, layout.split(points), sweep.log_prior_of(points), logits)
    updates = Updates(parameters, constrained) if constrained else sweep.updates
    sweep = replace(sweep, updates=updates, trades=trades, crossings=crossings)
    return Mixture(labels, sweep, alike, roles, values)


def _may_be_invalid(parameters: Parameters, point: Array, rng: np.random.Generator) -> bool:
    """Whether a rate, a scale or a probability is negative somewhere about this point."""
    keys = parameters.reading.recorder.given.positive()
    if not (len(point) and len(keys)):
        return False
    steps = _REACHES * rng.standard_normal((len(_REACHES), len(point))) * (1 + np.abs(point))
    return bool(np.any(parameters.remainder_at(point + steps)[0].givens[keys] < -1e-9))


def _trial(sweep: MixtureSweep, rng: np.random.Generator) -> MixtureState:
    """A few likely values, each of which differs in every component."""
    starts = Starts(sweep, rng)
    return starts.fitted(starts.sums(2))


def _centres(sweep: MixtureSweep, rng: np.random.Generator) -> dict[str, Array]:
    """The Normal variables if every component had all the rows."""
    labelling, parameters = sweep.labelling, sweep.parameters
    state = _trial(sweep, rng)
    weights = labelling.feature_weights(
        labelling.sums(np.ones((labelling.components, labelling.rows, 2)))
    )
    values = np.where(np.isfinite(state.values), state.values, 1)
    sweep.updates.gaussians(values, state.remainder.givens, weights, rng)
    return {name: parameters.layout.of(values, name)[0] for name in parameters.reading.gaussians}
