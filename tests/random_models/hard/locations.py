"""An unknown place or period, for which the data hold rival candidates."""

import itertools

import numpy as np
from scipy import stats

from tests.random_models import expressions as ex
from tests.random_models.hard.pieces import contested, covariates, normal, positions, scale


class _Axis:
    """Shows places in (0, 1) to the model as years, days or any unit."""

    def __init__(self, d, rows):
        self.places, self._d = positions(d, rows), d
        self.origin, self.span = d.pick((0.0, rows), (0.0, 1.0), (1950.0, 70.0), (0.0, d.unit()))
        self.column = d.column(self.shown(self.places))

    def shown(self, places):
        return self.origin + self.span * np.asarray(places)

    def unknown(self, truth):
        d, middle = self._d, self.shown(0.5)
        x = d.choose(
            uniform=lambda: d.variable("Uniform", lower=self.origin, upper=self.shown(1)),
            bounded=lambda: d.variable("Uniform", lower=self.shown(0.05), upper=self.shown(0.95)),
            normal=lambda: d.variable("Normal", mu=middle, sigma=self.span * d.pick(0.25, 0.5)),
        )
        return d.set_truth(x, self.shown(truth))

    def between_rows(self):
        """A place in each interval on which a step's likelihood is constant."""
        edges = np.concatenate([[0], self.places, [1]])
        return self.shown((edges[1:] + edges[:-1]) / 2)


def _candidates(d):
    return d.pick(np.array, np.flip)([d.rng.uniform(0.15, 0.4), d.rng.uniform(0.6, 0.85)])


def _near(candidates, design):
    return [[design(x) for x in own + np.linspace(-0.08, 0.08, 9)] for own in candidates]


def _step(d, axis, when, before, after):
    t = axis.column
    return d.choose(
        switch=lambda: ex.where(t < when, before, after),
        at_least=lambda: ex.where(ex.at_least(when, t), before, after),
        indicator=lambda: before + (after - before) * (t > when),
        steep=lambda: before + (after - before) * ex.sigmoid((t - when) * (300 / axis.span)),
    )


def _observe(d, y, mean, unit, sigma):
    term, values = covariates(d, len(y), unit)
    d.observe("Normal", y.shape, data=unit * y + values, mu=mean + term, sigma=sigma)


def change_point(d, _):
    """One change is modelled. The data go up, and later come down."""
    rows, unit, height = d.pick(25, 50, 100), d.unit(), d.rng.uniform(2, 6)
    axis, candidates = _Axis(d, rows), _candidates(d)
    when, t = axis.unknown(candidates[0]), axis.places
    d.scan((when, axis.between_rows()))
    main, rival = height * (t > candidates[0]), -height * (t > candidates[1])
    designs = _near(candidates, lambda x: np.column_stack([t <= x, t > x]))
    if d.chance(0.25):
        d.tags.append("counts")
        root = contested(d, main, rival, designs)  # twice a count's root has unit variance
        y = np.round((root - root.min() + 1) ** 2 / 4).astype(int)
        alpha, beta = d.pick(1.0, 2.0), 1 / y.mean()
        rates = d.variable("Gamma", (2,), alpha=alpha, beta=beta)
        late = axis.column > when
        d.observe("Poisson", (rows,), data=y, mu=ex.where(late, rates[1], rates[0]))

        def guess(values):
            sides = np.stack([~late.array(values), late.array(values)])
            totals = (sides * y[:, None, None]).sum(1)
            return stats.gamma(alpha + totals, scale=1 / (beta + sides.sum(1)))

        d.node(rates).guess = guess
        return
    sigma = scale(d, unit, known=0.5)
    mean = _step(d, axis, when, normal(d, height * unit), normal(d, height * unit))
    _observe(d, contested(d, main, rival, designs, sigma), mean, unit, sigma)


def two_change_points(d, _):
    """The data have two or three. The unknowns are not ordered, so they can also swap."""
    rows, unit, height = d.pick(20, 30, 45), d.unit(), d.rng.uniform(3, 7)
    axis = _Axis(d, rows)
    first, second, third = d.rng.permutation([0.25, 0.5, 0.75]) + d.rng.uniform(-0.05, 0.05, 3)
    t, whens = axis.places, [axis.unknown(first), axis.unknown(second)]
    d.scan(*((when, axis.between_rows()) for when in whens))
    signs = np.where(np.abs(np.array([first, second, third]) - 0.5) < 0.1, -height, height)
    main, rival = signs[0] * (t > first) + signs[1] * (t > second), signs[2] * (t > third)
    designs = _near([second, third], lambda x: np.column_stack([t <= x, t > x, t > first]))
    sigma = scale(d, unit, known=0.5)
    y = contested(d, main, rival * d.pick(0, 1, 1), designs, sigma)
    levels, late = normal(d, height * unit, (3,)), [axis.column > when for when in whens]
    mean = d.choose(
        nested=lambda: ex.where(late[1], levels[2], ex.where(late[0], levels[1], levels[0])),
        jumps=lambda: levels[0] + levels[1] * late[0] + levels[2] * late[1],
    )
    d.observe("Normal", (rows,), data=unit * y, mu=mean, sigma=sigma)


def threshold(d, _):
    """A line that bends or jumps once, for data that do so twice."""
    rows, unit, height = d.pick(30, 60, 100), d.unit(), d.rng.uniform(3, 9)
    axis, candidates = _Axis(d, rows), _candidates(d)
    knot, t = axis.unknown(candidates[0]), axis.places
    d.scan((knot, axis.between_rows()))
    beyond = (axis.column - knot) / axis.span
    bends = d.choose(broken_stick=lambda: True, jump=lambda: False)
    if bends:
        term = d.choose(
            maximum=lambda: ex.maximum(beyond, 0.0),
            switch=lambda: ex.where(axis.column > knot, beyond, 0.0),
            absolute=lambda: ex.absolute(beyond) / 2,
        )
        height *= 10
    else:
        term = axis.column > knot

    def shape(x):
        return np.maximum(t - x, 0) if bends else 1.0 * (t > x)

    designs = _near(candidates, lambda x: np.column_stack([1 + 0 * t, t, shape(x)]))
    sigma = scale(d, unit, known=0.3)
    y = contested(d, height * shape(candidates[0]), -height * shape(candidates[1]), designs, sigma)
    level, slope, change = (normal(d, height * unit) for _ in range(3))
    _observe(d, y, level + slope * d.column(t) + change * term, unit, sigma)


def bump(d, _):
    """One peak is modelled, and the data have two."""
    rows, unit, height = d.pick(40, 80, 130), d.unit(), d.rng.uniform(4, 12)
    axis, candidates, width = _Axis(d, rows), _candidates(d), d.rng.uniform(1, 3) / rows
    where, t = axis.unknown(candidates[0]), axis.places
    d.scan((where, axis.shown(np.arange(width / 4, 1, width / 2))))
    d.start((where, axis.shown(candidates[1])))
    spread = width * axis.span
    if d.chance(0.35):
        spread = d.set_truth(d.variable("LogNormal", mu=np.log(spread), sigma=0.5), spread)
    squares = ((axis.column - where) / spread) ** 2
    curve, shape = d.choose(
        gaussian=lambda: (ex.exp(-0.5 * squares), lambda x: np.exp(-0.5 * ((t - x) / width) ** 2)),
        lorentzian=lambda: (1 / (1 + squares), lambda x: 1 / (1 + ((t - x) / width) ** 2)),
    )
    designs = [[np.column_stack([1 + 0 * t, shape(x)])] for x in candidates]
    sigma = scale(d, unit, known=0.4)
    y = contested(d, *(height * shape(x) for x in candidates), designs, sigma)
    amplitude = scale(d, height * unit) if d.chance(0.4) else normal(d, height * unit)
    d.observe("Normal", (rows,), data=unit * y, mu=normal(d, unit) + amplitude * curve, sigma=sigma)


class _Cycle:
    """An unknown period or frequency. `turns` counts the cycles in the whole record."""

    def __init__(self, d, t, span, turns, most):
        self._span, self._is_period = span, d.choose(period=lambda: True, frequency=lambda: False)
        low, high = np.sort(self.shown(np.array([1.5, most])))
        middle, spread = np.log(low * high) / 2, np.log(high / low) / 3
        self.unknown = x = d.choose(
            uniform=lambda: d.variable("Uniform", lower=low, upper=high),
            bounded=lambda: d.variable("Uniform", lower=low, upper=high),
            log_normal=lambda: d.variable("LogNormal", mu=middle, sigma=spread / 2),
        )
        d.set_truth(x, self.shown(turns))
        # A peak is one turn wide. An unbounded prior reaches aliases beyond `most`.
        reach = most if d.node(x).family == "Uniform" else 4 * most
        self.grid = (x, self.shown(np.arange(1.55, reach, 1 / 6)))
        self.angle = 2 * np.pi * t / x if self._is_period else 2 * np.pi * x * t

    def shown(self, turns):
        return self._span / turns if self._is_period else turns / self._span


def _record(d, rows):
    """Places in (0, 1), their times and span, and the most turns that the prior allows."""
    places, span = positions(d, rows), d.pick(rows, rows, 10.0, d.unit())
    return places, d.column(span * places), span, rows * d.pick(0.25, 0.48)


def _waves(places, turns):
    return np.column_stack([np.sin(2 * np.pi * turns * places), np.cos(2 * np.pi * turns * places)])


def _signals(d, places, most, count):
    """Turns that lie apart, and a wave with a random phase at each."""
    edges = np.geomspace(max(2.5, most / 20), 0.95 * most, 2 * count)
    turns = d.rng.permutation(d.rng.uniform(edges[::2], edges[1::2]))
    phases = d.rng.uniform(0, 2 * np.pi, count)
    return turns, phases, np.sin(2 * np.pi * turns[:, None] * places + phases[:, None])


def cycle(d, _):
    """One cycle is modelled. The data have one or two."""
    rows, unit, height = d.pick(40, 70, 120, 200, 365, 730), d.unit(), d.rng.uniform(1.5, 4)
    places, t, span, most = _record(d, rows)
    turns, phases, waves = _signals(d, places, most, 2)
    sigma, own = scale(d, unit, known=0.3), _Cycle(d, t, span, turns[0], most)
    designs = [[_waves(places, x)] for x in turns]
    y = contested(d, height * waves[0], height * waves[1] * d.pick(0, 1, 1, 1), designs, sigma)
    size, other = height * unit, (own.unknown, own.shown(turns[1]))
    if d.choose(sin_and_cos=lambda: True, amplitude_and_phase=lambda: False):
        mean = normal(d, size) * ex.sin(own.angle) + normal(d, size) * ex.cos(own.angle)
        d.scan(own.grid)
        d.start(other)
    else:
        lower = d.pick(0.0, -np.pi)
        phases = (phases - lower) % (2 * np.pi) + lower
        phase = d.set_truth(d.variable("Uniform", lower=lower, upper=lower + 2 * np.pi), phases[0])
        amplitude = scale(d, size) if d.chance(0.7) else normal(d, size)
        mean = amplitude * ex.sin(own.angle + phase)
        d.scan(own.grid, (phase, lower + np.linspace(0.1, 2 * np.pi - 0.1, 7)))
        # A peak may wrap round the ends of the phase's range.
        for x, at in itertools.product(turns, lower + np.array([0.1, 2 * np.pi - 0.1])):
            d.start((own.unknown, own.shown(x)), (phase, at))
        d.start(other, (phase, phases[1]))
    mean = mean + normal(d, unit) if d.chance(0.6) else mean
    d.observe("Normal", (rows,), data=unit * y, mu=mean, sigma=sigma)


def two_cycles(d, _):
    """Two cycles are modelled, which can swap. The data have two or three."""
    rows, unit, height = d.pick(40, 60), d.unit(), d.rng.uniform(2, 4)
    places, t, span, most = _record(d, rows)
    turns, _, waves = _signals(d, places, most, 3)
    sigma = scale(d, unit, known=0.4)
    designs = [[np.hstack([_waves(places, turns[0]), _waves(places, x)])] for x in turns[1:]]
    main, rival = height * (1.5 * waves[0] + waves[1]), height * waves[2] * d.pick(0, 1)
    y, mean = contested(d, main, rival, designs, sigma), 0.0
    cycles = [_Cycle(d, t, span, x, most) for x in turns[:2]]
    for own in cycles:
        weights = normal(d, height * unit, (2,))
        mean = mean + weights[0] * ex.sin(own.angle) + weights[1] * ex.cos(own.angle)
        d.scan(own.grid)
    for pair in itertools.permutations(turns, 2):
        d.start(*((own.unknown, own.shown(x)) for own, x in zip(cycles, pair, strict=True)))
    d.observe("Normal", (rows,), data=unit * y, mu=mean, sigma=sigma)
