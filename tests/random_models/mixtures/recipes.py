"""Draws a mixture at random: its size, its clusters, its priors and its spelling."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import special

from tests.random_models.mixtures.columns import Answers, Normal, Pairs, Rate
from tests.random_models.mixtures.priors import Positive, Weights
from tests.random_models.mixtures.spelling import BINARY, EXPLICIT, IMPLICIT, Spelling

SIZES = {"few rows": 0.45, "groups": 0.25, "many rows": 0.3}
LAYOUTS = {"apart": 0.15, "overlapping": 0.2, "surplus": 0.25, "two rows": 0.3, "too few": 0.1}
PRIORS = {"alike": 0.3, "differing": 0.2, "ordered": 0.2, "vague": 0.3}
_MOST_LABELS = {2: 12, 3: 9, 4: 7}  # that are enumerated, for so many components
_SCALES = {"HalfNormal": 1, "Exponential": 1, "HalfCauchy": 1, "LogNormal": 1, "Uniform": 1}
_SCALES |= {"Gamma": -2, "InverseGamma": 2}


@dataclass
class Draft:
    tags: list
    columns: list
    weights: Weights
    spelling: Spelling

    @property
    def model(self):
        with pm.Model() as model:
            self.spelling.begin(self.weights.declare(), len(self.weights.a))
            for column in self.columns:
                column.observe(self.spelling)
        return model


def generate(seed):
    return _Recipe(np.random.default_rng([seed, 17])).draft()


class _Recipe:
    """Each row has a `place`: where its cluster is, in standard deviations."""

    def __init__(self, rng):
        self.rng = rng
        self.size, self.layout, self.priors = map(self.pick, (SIZES, LAYOUTS, PRIORS))
        self.is_long = self.size == "many rows"
        self.count = 2 if self.is_long else self.pick({2: 0.45, 3: 0.45, 4: 0.1})
        self.differ = self.priors == "differing" or (self.priors == "ordered" and self.chance(0.5))
        self.is_vague = self.priors == "vague"
        most = _MOST_LABELS[self.count]
        labels = rng.integers(50, 201) if self.is_long else rng.integers(most - 2, most + 1)
        rows = rng.integers(50, 301) if self.size == "groups" else labels
        self.owners = np.sort(
            np.append(np.arange(labels), rng.integers(labels, size=rows - labels))
        )
        self.place = self._places(labels, rows / labels)[self.owners]

    def pick(self, options):
        shares = list(options.values()) if isinstance(options, dict) else None
        return list(options)[self.rng.choice(len(options), p=shares)]

    def chance(self, share):
        return self.rng.random() < share

    def draft(self):
        kinds = {self.normal: 0.5, self.rate: 0.2, self.answers: 0.22, self.pairs: 0.08}
        if self.is_long:
            kinds = {self.normal: 0.45, self.rate: 0.3, self.answers: 0.25}
        columns = [(kind := self.pick(kinds))()]
        if not self.is_long and kind == self.normal and self.chance(0.2):
            columns.append(self.pick([self.rate, self.answers])())
        first = columns[0]
        is_plain = not columns[1:] and self.size != "groups"
        is_plain &= not (isinstance(first, Answers) and first.y.shape[1] > 1)
        spellings = [
            *EXPLICIT,
            *IMPLICIT * is_plain,
            *BINARY * (self.count == 2 and kind != self.pairs),
        ]
        ordered = self._orderable(first) if self.priors == "ordered" and self.count < 4 else ""
        spelling = Spelling(self.pick(spellings), self.owners, self.chance(0.2), ordered)
        priors = "differing" if self.differ else "vague" if self.is_vague else "alike"
        tags = [kind.__name__, self.size, self.layout, "ordered" if ordered else priors]
        return Draft([*tags, spelling.kind], columns, self.weights(), spelling)

    def weights(self):
        kind = self.pick(["Dirichlet"] * 5 + ["sticks", "fixed"] + ["Beta"] * 3 * (self.count == 2))
        if kind == "fixed":
            return Weights(kind, special.softmax(np.log(self.each(1.0))))
        a = self.pick({1.0: 0.55, 4.0: 0.1, 0.3: 0.15, 0.05: 0.12, 0.005: 0.08})
        return Weights(kind, self.each(max(a, 0.3) if kind == "sticks" else a))

    def each(self, value, count=None):
        """A positive hyperparameter for each component."""
        return value * np.exp(self.differ * self.rng.normal(0, 0.5, count or self.count))

    def normal(self):
        rng, rows = self.rng, len(self.place)
        x = rng.normal(size=rows) if not self.is_long and self.chance(0.2) else None
        y = rng.normal(self.place * (1 if x is None else x))
        if self.is_long:  # on a lattice, so that many labellings have the same sums
            y = np.round(2 * y) / 2
        centres = self.differ * rng.normal(0, 2, self.count)
        spread = 10 ** rng.uniform(1.5, 4) if self.is_vague else rng.uniform(2, 8)
        how = self.pick(["known", "shared"] + ["own"] * 4 * (not self.is_long))
        kind = self.pick(
            ["Gamma", "InverseGamma", "HalfNormal"] if self.is_vague else list(_SCALES)
        )
        typical = self.each(rng.uniform(1, 2), 1 if how == "shared" else None)
        shape = self.pick([0.001, 0.01, 0.1]) if self.is_vague else 2.0
        typical *= 30 if self.is_vague and kind == "HalfNormal" else 1
        scale = 1.0 if how == "known" else Positive(kind, typical, shape, _SCALES[kind])
        twists = [{}] * 6 + [{"unit": 1e9}, {"unit": 1e-9}, {"is_log": True}]
        return Normal(
            y, centres, spread, scale, x, **self.pick(twists + [{"offset": 1e9}] * (x is None))
        )

    def rate(self):
        rng, are_counts = self.rng, self.is_long or self.chance(0.7)
        if are_counts:
            y = rng.poisson((0.8 + (self.place - self.place.min()) / 2) ** 2)
        else:
            y = rng.exponential(np.exp(0.7 * self.place))
        kind = "Gamma"
        if self.size == "few rows" and not self.is_vague:
            kind = self.pick(["Gamma", "Gamma", "HalfNormal", "LogNormal", "HalfCauchy"])
        shape = self.pick([0.001, 0.01, 0.1] if self.is_vague else [1.0, 2.0])
        return Rate(y, Positive(kind, self.each(5.0 if are_counts else 1.0), shape, centre=30.0))

    def answers(self):
        rng, categories = self.rng, 2 if self.is_long else self.pick([2, 2, 3])
        items = 1 if self.is_long or categories > 2 else self.pick([1, 3, 8])
        trials = self.pick([4, 10] if self.is_long else [1, 1, 5] if items > 1 else [1, 6, 12])
        logits = self.place[:, None, None] * rng.normal(0, 0.6, (items, categories))
        p = special.softmax(logits, axis=2)
        is_absent = categories == 2 and self.count == 2 and self.chance(0.3)
        if is_absent:
            p[self.place < np.median(self.place)] = 1, 0
        a = self.each(0.3 if self.is_vague else 1.0, (self.count, items, categories))
        return Answers(rng.multinomial(trials, p), a, is_absent)

    def pairs(self):
        y = self.rng.normal(self.place[:, None] * [0.8, -0.6])
        centres = self.differ * self.rng.normal(0, 1, (self.count, 2))
        return Pairs(y, centres, 1e-4 if self.is_vague else 0.1)

    def _places(self, labels, rows_each):
        rng, layout = self.rng, self.layout
        clusters = self.count + {"surplus": -1, "two rows": -1, "too few": 1}.get(layout, 0)
        gap = rng.uniform(1, 2.5) if layout == "overlapping" else rng.uniform(4, 7)
        places = gap * (np.arange(labels) % clusters - (clusters - 1) / 2)
        if layout == "two rows":  # about as far out as makes a component of their own worth while
            places[-2:] = places.max() + rng.uniform(2, 5)
        return places / rows_each**0.35

    def _orderable(self, column):
        if isinstance(column, Normal):
            scale = column.scale
            has_scales = isinstance(scale, Positive) and not column.is_shared and scale.power == 1
            return "sigma" if has_scales and scale.kind != "Uniform" and self.chance(0.3) else "mu"
        return "rate" if isinstance(column, Rate) else ""
