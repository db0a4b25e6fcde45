"""Errors, and the refusals that say why a route cannot take a model."""

import contextlib
import enum
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

FAILURES = (ValueError, IndexError, AssertionError)  # of ops, on values that do not suit them


class NotConjugateError(ValueError):
    """The model cannot take the route that was asked for."""


class OtherModelError(ValueError):
    """A saved posterior is that of another model."""


class ImproperError(ValueError):
    """The posterior has no finite integral."""


class Kind(enum.Enum):
    """The cause of a refusal, for programs."""

    NOT_CONJUGATE = enum.auto()
    UNSUPPORTED = enum.auto()  # an op, a transform or a structure that the route cannot read
    NOT_LINEAR = enum.auto()  # a link is over more than a linear predictor
    TOO_MANY_UNKNOWNS = enum.auto()  # that have no closed form
    TOO_EXPENSIVE = enum.auto()  # in time or memory
    NUMERICAL = enum.auto()  # a method does not converge, or floating point fails it
    IMPROPER = enum.auto()  # the posterior may have no finite integral
    GUARD = enum.auto()  # a density of ours differs from PyMC's


@dataclass(frozen=True)
class Refusal:
    """Why a route cannot take some variables.

    A `reason` that rests on a limit gives the figure and the limit. A `remedy` is another way to
    write the same model, never another model, so most refusals have none.
    """

    variables: frozenset[str]
    reason: str
    remedy: str = ""
    kind: Kind = Kind.NOT_CONJUGATE

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}".strip()


class Refused(Exception):
    """Carries a `Refusal` up to the planner."""

    def __init__(
        self,
        variables: Iterable[str],
        reason: str,
        remedy: str = "",
        kind: Kind = Kind.NOT_CONJUGATE,
    ) -> None:
        self.refusal = Refusal(frozenset(variables), reason, remedy, kind)
        super().__init__(str(self.refusal))

    @staticmethod
    def of(refusal: Refusal) -> "Refused":
        return Refused(refusal.variables, refusal.reason, refusal.remedy, refusal.kind)


@contextlib.contextmanager
def without_fallback() -> Iterator[None]:
    """Where no other route can take over, a refusal reaches the user as a `NotConjugateError`."""
    try:
        yield
    except Refused as refused:
        raise NotConjugateError(str(refused)) from None


def numerical_refusal(names: Collection[str], reason: str, remedy: str = "") -> Refused:
    """`reason` has `{}` where the names go."""
    return Refused(names, reason.format(quoted(names)), remedy, Kind.NUMERICAL)


def quoted(names: Iterable[str], most: int = 6) -> str:
    """List names for a message."""
    names = sorted(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"`{name}`" for name in names[:most]) + rest
