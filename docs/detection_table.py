"""Rewrites the table in detection.md from the registries: `python docs/detection_table.py`."""

import re
from pathlib import Path

from conjmc.families.base import Accepts
from conjmc.families.likelihoods import GAUSSIAN_LIKELIHOODS, LIKELIHOODS, Role
from conjmc.families.priors import GAUSSIAN_PRIORS, PRIORS

PAGE = Path(__file__).with_name("detection.md")
ACCEPTED_BY = {
    Role.PROBABILITY: [Accepts.PROBABILITY],
    Role.SIMPLEX: [Accepts.SIMPLEX, Accepts.PROBABILITY],
    Role.POSITIVE: [Accepts.RATE, Accepts.SCALE],
}


def priors(accepts: list[Accepts]) -> str:
    return ", ".join(p.spelling for kind in accepts for p in PRIORS.values() if p.accepts is kind)


def table() -> str:
    rows = [(name, priors(ACCEPTED_BY[x.role]), x.advice) for name, x in LIKELIHOODS.items()]
    for name, advice in GAUSSIAN_LIKELIHOODS.items():
        scale = priors(ACCEPTED_BY[Role.POSITIVE] + [Accepts.MATRIX] * (name == "MvNormal"))
        mean = "" if name == "ZeroSumNormal" else f"mean: {', '.join(GAUSSIAN_PRIORS)}; "
        rows.append((name, f"{mean}scale: {scale}", advice))
    lines = [("Likelihood", "Priors", "The usual spelling"), ("---",) * 3, *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def updated_page() -> str:
    return re.sub(r"^\| Likelihood .*\n(\|.*\n)*", lambda _: table(), PAGE.read_text(), flags=re.M)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
