"""The conjugate part of a model, as a function of the remainder."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.groups import FixedGroup, VaryingGroup
from conjmc.eliminate.slots import Slots
from conjmc.errors import ImproperError, Kind, Refused
from conjmc.families.base import Family, Message
from conjmc.families.beta import Beta, RisingFactorials
from conjmc.families.priors import IMPROPER_PRIORS, PRIORS
from conjmc.families.wishart import Wishart
from conjmc.forms.algebra import Value
from conjmc.forms.base import Form
from conjmc.forms.scaled import Scaled
from conjmc.numerics.arrays import Array, Shape, compact

_EPSILON = np.finfo(float).eps
_SPECIAL_FUNCTION_WORK = 30


@dataclass(frozen=True)
class DeclaredPrior:
    """One variable's conjugate prior. Its parameters are constants, or given values."""

    kind: str
    shape: Shape
    parameters: Mapping[str, Value]

    @property
    def varies(self) -> bool:
        return any(isinstance(x, Scaled) for x in self.parameters.values())

    def at(self, givens: Array | None) -> Family | None:
        """The prior at each column of g; with None, the one that does not vary."""
        if givens is None:
            return PRIORS[self.kind].build(self.shape, **self.parameters)
        values = {
            k: x.values(givens) if isinstance(x, Scaled) else x for k, x in self.parameters.items()
        }
        return PRIORS[self.kind].build((givens.shape[1], *self.shape), **values)


class Conjugate:
    """The posterior of what is integrated out. Only `at` depends on the remainder."""

    def __init__(
        self,
        priors: Mapping[str, DeclaredPrior],
        groups: Sequence[FixedGroup],
        varying: Sequence[VaryingGroup],
        forms: Mapping[str, Form],
        slots: Slots,
    ) -> None:
        self.groups, self.varying, self.forms, self.slots = groups, list(varying), forms, slots
        self.tape, self.priors = slots.columns.tape, priors
        self._log_keys, self._log_weights = slots.given.logs()
        self._positive = slots.given.positive()
        counts = len(slots.accepts), self.tape.count
        decays = slots.given.decays(*counts) if self.tape.sources else None
        self._decay_keys, self._decay_weights = np.empty(0, dtype=int), np.empty(0)
        if decays is not None:  # those of slot 0, the number 1
            first = slice(decays.indptr[1])
            self._decay_keys, self._decay_weights = decays.indices[first], decays.data[first]
        self._constant, self._fixed, self._decays = slots.constant, {}, {}
        self._factorials: dict[str, RisingFactorials] = {}
        for name, prior in priors.items():
            decay = None if decays is None else decays[slots.span(name)]
            if prior.varies or (decay is not None and decay.nnz):
                self._decays[name] = decay
                if prior.kind == "Beta" and (found := RisingFactorials.of(slots.message(name))):
                    self._factorials[name] = found
                continue
            self._fixed[name], change, _ = _updated(prior, prior.at(None), slots.message(name))
            if not self._fixed[name].proper().all():
                raise ImproperError(
                    f"the posterior of `{name}` is improper: there is too little data"
                )
            if isinstance(family := self._fixed[name], Wishart) and not np.all(
                family.condition() < limits.MAX_CONDITION
            ):
                raise Refused(
                    [name],
                    f"The posterior of `{name}` is too near to singular to hold in floating point",
                    kind=Kind.NUMERICAL,
                )
            self._constant += float(change.sum())

    @property
    def work(self) -> int:
        """About how many array elements `at` computes for one value of the remainder."""
        elements = sum(math.prod(self.priors[name].shape) for name in self._decays)
        blocks = sum(group.block.work for group in self.varying)
        return blocks + 4 * (self.tape.count + self.tape.rows) + _SPECIAL_FUNCTION_WORK * elements

    @property
    def peak(self) -> int:
        sizes = [
            self.tape.count,
            self.tape.rows,
            *(math.prod(self.priors[name].shape) for name in self._decays),
            *(factorials.length for factorials in self._factorials.values()),
        ]
        return max([*sizes, *(group.block.peak for group in self.varying)])

    def recentre(self, sources: Sequence[Array], keep: bool) -> None:
        """Measure the Gaussian unknowns from their mean at this one value of the remainder.

        With `keep`, the earlier centres still serve wherever they round less.
        """
        givens = self.tape.run(sources, 1)[:, 0]
        self.varying = [
            dataclasses.replace(g, block=g.block.recentred(givens, keep)) for g in self.varying
        ]

    def alone(self) -> ClosedForm:
        """The posterior, where there is no remainder."""
        evidence, givens = np.asarray(self._constant), np.ones((1, 1))
        return ClosedForm(
            self._fixed, self.groups, [], self.forms, self.slots, (), givens, evidence, np.zeros(())
        )

    def at(self, sources: Sequence[Array], count: int, is_for_draws: bool = False) -> ClosedForm:
        """The posteriors at `count` values of the remainder, given those of `tape.sources`.

        If they are only for draws, the evidence is left NaN.
        """
        givens = self.tape.run(sources, count)
        log_evidence = self._constant + self._log_weights @ np.log(givens[self._log_keys])
        log_evidence -= np.einsum("k,ks->s", self._decay_weights, givens[self._decay_keys])
        valid, rounding = (givens[self._positive] >= 0).all(0), np.zeros(count)
        families = {name: family.repeated(count) for name, family in self._fixed.items()}
        for name, decays in self._decays.items():
            message, prior = self.slots.message(name), self.priors[name]
            if decays is not None and decays.nnz:
                decay = message.decay + (decays @ givens).T.reshape(count, *prior.shape)
                message = dataclasses.replace(message, decay=decay)
            before = prior.at(givens)
            assert before is not None
            if is_for_draws:
                families[name] = before.update(message)
                continue
            if name in self._factorials and (shared := _shared_parameters(before)):
                families[name] = before.update(message)
                change, size = self._factorials[name].log_evidence(*shared)
            else:
                families[name], change, size = _updated(prior, before, message)
            log_evidence += change.reshape(count, -1).sum(1)
            rounding += _EPSILON * size.reshape(count, -1).sum(1)
        varying = []
        for group in self.varying:
            factors = group.block.factor(givens)
            log_evidence += factors.log_integral
            rounding += factors.rounding
            varying.append((group, factors))
        log_evidence = np.where(valid, np.nan if is_for_draws else log_evidence, -np.inf)
        return ClosedForm(
            families,
            self.groups,
            varying,
            self.forms,
            self.slots,
            (count,),
            givens,
            log_evidence,
            rounding,
        )


def _shared_parameters(family: Family) -> list[Array] | None:
    """Of Betas along a first axis, if all the elements have the same."""
    assert isinstance(family, Beta)
    count, parameters = len(family.alpha), [compact(family.alpha), compact(family.beta)]
    if any(x.size != len(x) for x in parameters):
        return None
    return [np.broadcast_to(x.ravel(), count) for x in parameters]


def _updated(
    prior: DeclaredPrior, before: Family | None, message: Message
) -> tuple[Family, Array, Array]:
    """The posterior, each distribution's log evidence, and the size of what cancels."""
    assert before is not None
    after = before.update(message)
    log_evidence = after.log_normalizer()
    size = np.abs(log_evidence)
    if prior.kind in IMPROPER_PRIORS:
        return after, np.where(after.proper(), log_evidence, np.nan), size
    return after, np.where(before.proper(), log_evidence - before.log_normalizer(), -np.inf), size
