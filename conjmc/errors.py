"""Why a model has no closed form."""

import enum
from collections.abc import Iterable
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
    GUARD = enum.auto()  # a density of ours differs from PyMC's
    TOO_EXPENSIVE = enum.auto()  # conjugate, but for the time or memory to integrate it out


@dataclass(frozen=True)
class Refusal:
    """What keeps some variables from being integrated out, and the nearest way round it."""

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


def quoted(names: Iterable[str], most: int = 6) -> str:
    """List names for a message."""
    names = sorted(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"`{name}`" for name in names[:most]) + rest
