"""The posterior of the variables that were integrated out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate.groups import FixedGroup, VaryingGroup
from conjmc.eliminate.slots import Slots
from conjmc.errors import quoted
from conjmc.families.base import Family
from conjmc.families.gamma import Gamma
from conjmc.families.wishart import Wishart
from conjmc.forms.base import Form
from conjmc.gaussian.block import Block
from conjmc.gaussian.varying import Conditionals
from conjmc.numerics.arrays import Array, Shape, spans
from conjmc.numerics.parallel import in_chunks

_SHARES, _SHARED_FROM = 4, 200_000  # this many random numbers are worth sharing among threads


@dataclass(frozen=True)
class Probe:
    """A point, its posterior log density, and how much of that may be rounding error."""

    point: dict[str, Array]
    log_density: float
    rounding: float


@dataclass(frozen=True)
class ClosedForm:
    """Independent families, and Gaussian groups given them.

    Where there is a remainder, this holds one posterior for each of S values of it: `lead` is
    (S,), every family has that first axis, and `givens` has a column of g for each.
    `log_evidence` counts an improper prior's density as 1, and `rounding` is its likely error.
    """

    families: Mapping[str, Family]
    groups: Sequence[FixedGroup]
    varying: Sequence[tuple[VaryingGroup, Conditionals]]
    forms: Mapping[str, Form]
    slots: Slots
    lead: Shape
    givens: Array
    log_evidence: Array
    rounding: Array

    def draw(self, rng: np.random.Generator, count: int) -> dict[str, Array]:
        """Undo the eliminations in reverse: the families, then the groups given them.

        With a remainder, `count` is S, and there is one draw for each value of it.
        """
        draws = {name: self._draw(family, rng, count) for name, family in self.families.items()}
        for group in self.groups:
            noise = rng.standard_normal((*group.block.columns.shape, count))
            precision = self._precision(group.block, draws, count)
            draws |= group.variables(group.block.draw(noise, precision))
        for varying, factors in self.varying:
            noise = rng.standard_normal((varying.block.size, count))
            draws |= varying.variables(varying.block.draw(factors, noise))
        return self._completed(draws, count)

    def probe(self, rng: np.random.Generator) -> Probe:
        """A moderate point of the posterior, for the guard. S must be 1."""
        draws = {name: self._draw(f.tempered(), rng, 1) for name, f in self.families.items()}
        log_density, size = 0.0, abs(self.slots.constant)
        for name, family in self.families.items():
            kernel, normalizer = family.log_kernel(draws[name][0]), family.log_normalizer()
            log_density += np.sum(kernel - normalizer)
            size += np.sum(np.abs(kernel) + np.abs(normalizer))
            if isinstance(family, Wishart):
                size += np.sum(family.nu * family.condition()) / 64
        for group in self.groups:
            block = group.block
            noise = rng.standard_normal((*block.columns.shape, 1))
            precision = self._precision(block, draws, 1)
            draws |= group.variables(block.draw(noise, precision))
            log_dets = np.linalg.slogdet(precision).logabsdet
            log_density += (log_dets.mean() * len(noise) - np.sum(noise**2)) / 2
            log_density -= block.log_volume + group.log_jacobian
            diagonal = np.arange(block.columns.shape[1]) * (block.columns.shape[1] + 1)
            scales = self._rates(block.residuals.slot + diagonal, draws, 1)[0]
            size += np.sqrt(np.sum(scales * block.magnitude**2))
        for varying, factors in self.varying:
            noise = rng.standard_normal((varying.block.size, 1))
            log_density -= np.sum(noise**2) / 2 + factors.log_volume[0] + varying.log_jacobian
            unknowns = varying.block.draw(factors, noise)
            draws |= varying.variables(unknowns)
            size += varying.block.magnitude(factors, unknowns, self.givens)
        point = {name: values[0, ...] for name, values in self._completed(draws, 1).items()}
        rounding = 256 * np.finfo(float).eps * size + 64 * self.rounding.sum()
        return Probe(point, float(log_density), float(rounding))

    def describe(self, name: str) -> str:
        """The family of a variable's posterior, in words."""
        if name in self.families:
            return f"{self.families[name].parameters()['family']} posterior"
        text = "Normal posterior"
        for group in (*self.groups, *(group for group, _ in self.varying)):
            if name in group.forms:
                if isinstance(group, FixedGroup) and (given := self.slots.owners(group.block.slot)):
                    text += f" given {quoted(given)}"
                if others := set(group.forms) - {name}:
                    text += f", jointly with {quoted(others)}"
        return text

    def _draw(self, family: Family, rng: np.random.Generator, count: int) -> Array:
        if self.lead:
            return np.asarray(family.draw(rng, 1)[0])
        if count < _SHARES or count * family.proper().size < _SHARED_FROM:
            return family.draw(rng, count)
        [first] = family.draw(rng, 1)
        draws, step = (
            np.empty((count, *first.shape)),
            max(limits.CHUNK_ELEMENTWISE // first.size, 1),
        )
        draws[0] = first

        def fill(task: tuple[np.random.Generator, Array]) -> None:
            for span in spans(len(task[1]), step):  # fresh memory is slow, so touch it just once
                task[1][span] = family.draw(task[0], span.stop - span.start)

        shares = np.array_split(draws[1:], _SHARES)
        in_chunks(fill, list(zip(rng.spawn(_SHARES), shares, strict=True)))
        return draws

    def _completed(self, draws: Mapping[str, Array], count: int) -> dict[str, Array]:
        """Add the Gaussian variables with no unknown: empty ones, and zero sums of one term."""
        return {
            name: draws[name] if name in draws else np.zeros((count, *form.shape))
            for name, form in self.forms.items()
        }

    def _precision(self, block: Block, draws: Mapping[str, Array], count: int) -> Array:
        width = block.columns.shape[1]
        first = block.slot[:1] if np.all(block.slot == block.slot[0]) else block.slot
        entries = first[:, None, None] + np.arange(width**2).reshape(width, width)
        return np.moveaxis(self._rates(entries, draws, count), 0, 1)

    def _rates(self, slot: Array, draws: Mapping[str, Array], count: int) -> Array:
        rates = {}
        for name in self.slots.owners(slot):
            family = self.families[name]
            rates[name] = family.rate(draws[name]) if isinstance(family, Gamma) else draws[name]
        return self.slots.look_up(slot, rates, (count,))
