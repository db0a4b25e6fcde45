"""The refusal of a search, and of the routes that start from one, when the numerics fail."""

from collections.abc import Collection

from conjmc.errors import Kind, Refused, quoted


def numerical_refusal(names: Collection[str], reason: str, remedy: str = "") -> Refused:
    """`reason` has `{}` where the names go."""
    return Refused(names, reason.format(quoted(names)), remedy, Kind.NUMERICAL)
