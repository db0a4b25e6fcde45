"""Judge many random models: `python -m tests.random_models 5000`."""

import argparse
import dataclasses
import functools
import gc
import json
import logging
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytensor

from tests.random_models import judge_mixtures as mixtures
from tests.random_models.hard import HARD_SHARES
from tests.random_models.judge import Verdict, judge
from tests.random_models.judge_hard import judge_hard, outcome
from tests.random_models.judge_links import ERRORS, judge_links, pooled
from tests.random_models.links.outcomes import OUTCOMES
from tests.random_models.mixtures.recipes import LAYOUTS, PRIORS, SIZES

_ROUTES = (
    "exact",
    "quadrature",
    "nearly_conjugate",
    "collapsed",
    "mixture",
    "gibbs",
    "mcmc",
    "error",
)
_FINDINGS = {
    "wrong": "Wrong",
    "guard": "Guard mismatch",
    "crash": "Crash",
    "unsure": "Oracle unsure",
}
_OUTCOMES = {
    "right": "Right",
    "flagged": "Flagged by R-hat",
    "declined": "Left to PyMC",
    "wrong": "Wrong",
    "crash": "Crash",
    "unsure": "Oracle unsure",
}


def table(verdicts):
    columns = {
        "Agree": lambda verdict: bool(verdict.method) and not verdict.findings,
        **{title: lambda v, kind=kind: kind in v.findings for kind, title in _FINDINGS.items()},
        "Also in batches": lambda verdict: verdict.updated,
    }
    return _table(verdicts, "Route", _ROUTES, lambda verdict: verdict.route, columns)


def hard_tables(verdicts):
    columns = {
        **{title: lambda v, kind=kind: outcome(v) == kind for kind, title in _OUTCOMES.items()},
        "Right, with a high R-hat": lambda verdict: outcome(verdict) == "right" and verdict.warned,
    }
    kinds = [kind.__name__ for kind in HARD_SHARES]
    by_kind = _table(verdicts, "Kind", kinds, lambda v: next(iter(v.tags), None), columns)
    return f"{by_kind}\n\n{_table(verdicts, 'Route', _ROUTES, lambda v: v.route, columns)}"


def link_tables(verdicts):
    columns = {title: lambda v, kind=kind: outcome(v) == kind for kind, title in _OUTCOMES.items()}
    columns["With an evidence"] = lambda verdict: verdict.evidence_error is not None
    kinds = [*(kind.__name__ for kind in OUTCOMES), "curve"]
    tables = [
        _table(verdicts, "Outcome", kinds, lambda v: next(iter(v.tags), None), columns),
        _table(verdicts, "Regime", ["ordinary"], lambda v: next(reversed(v.tags), None), columns),
        _table(verdicts, "Route", _ROUTES, lambda v: v.route, columns),
    ]
    lines = [["Pooled errors", "Models", *ERRORS], ["---", *["--:"] * (len(ERRORS) + 1)]]
    for role, (count, *errors) in pooled(verdicts).items():
        lines.append([role, str(count), *map("{:+.4f} ± {:.4f}".format, *errors)])
    tables.append(_markdown(lines))
    for route in _ROUTES:
        if seconds := [v.sampling_seconds for v in verdicts if v.route == route]:
            tables.append(f"{route}: median {np.median(seconds):.2f} s, most {max(seconds):.1f} s")
    return "\n\n".join(tables)


def mixture_tables(verdicts):
    titles = {"warned": "Warned", **_OUTCOMES, "guard": "Guard mismatch"}
    columns = {
        titles[kind]: lambda v, kind=kind: mixtures.outcome(v) == kind
        for kind in ("right", "warned", "declined", "wrong", "guard", "crash", "unsure")
    }
    columns["Warned, and off"] = lambda verdict: "flagged" in verdict.findings
    tables = [
        _table(verdicts, title, rows, lambda v, i=i: v.tags[i] if v.tags else None, columns)
        for i, (title, rows) in enumerate(
            [("Size", SIZES), ("Clusters", LAYOUTS), ("Priors", PRIORS)], 1
        )
    ]
    seconds = [verdict.sampling_seconds for verdict in verdicts]
    tables.append(_table(verdicts, "Route", _ROUTES, lambda v: v.route, columns))
    return "\n\n".join([*tables, f"Median {np.median(seconds):.2f} s, most {max(seconds):.1f} s"])


def _table(verdicts, title, rows, row_of, columns):
    lines = [[title, "Models", *columns], ["---", *["--:"] * (len(columns) + 1)]]
    for row in (*rows, "all"):
        if own := [verdict for verdict in verdicts if row in (row_of(verdict), "all")]:
            counts = [len(own), *(sum(map(counts, own)) for counts in columns.values())]
            lines.append([row, *(f"{count:,}" for count in counts)])
    return _markdown(lines)


def _markdown(lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first model's seed")
    parser.add_argument("--log", type=Path, help="keep verdicts here, and skip those it has")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--hard", action="store_true", help="models with several modes or overflow")
    kinds.add_argument("--links", action="store_true", help="models with a link, and curves")
    kinds.add_argument("--mixtures", action="store_true", help="mixtures and latent classes")
    parser.add_argument(
        "--cache", type=Path, help="for hard models and links, keep the oracle's answers here"
    )
    options = parser.parse_args(arguments)
    modes = {
        "hard": (judge_hard, hard_tables),
        "links": (judge_links, link_tables),
        "mixtures": (mixtures.judge_mixtures, mixture_tables),
    }
    special, tables = next((x for k, x in modes.items() if getattr(options, k)), (None, None))
    new = functools.partial(special, folder=options.cache) if special else judge
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    logged = (Verdict(**json.loads(line)) for line in lines)
    done = {v.seed: v for v in logged if all(getattr(v, k) == getattr(options, k) for k in modes)}
    verdicts = []
    for seed in range(options.first, options.first + options.count):
        verdicts.append(verdict := done.get(seed) or new(seed))
        if options.log and seed not in done:
            with options.log.open("a") as log:
                print(json.dumps(dataclasses.asdict(verdict)), file=log)
        for kind, details in verdict.findings.items():
            print(
                seed, *verdict.tags[:1], verdict.route, f"{kind}:", "; ".join(details), flush=True
            )
    if special:
        print(f"\n{tables(verdicts)}")
    else:
        methods = Counter(v.method for v in verdicts if v.method and not v.findings)
        print(f"\n{table(verdicts)}\n\nAgreements by the oracle's method: {dict(methods)}")
    return int(any(verdict.findings.keys() - {"unsure", "flagged"} for verdict in verdicts))


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    # The hard judge reads conjmc's warnings, so they are hidden, not disabled.
    logging.getLogger("conjmc").addFilter(lambda _: False)
    # Building graphs is much of the time, and these make it quicker.
    pytensor.config.traceback__limit = 0
    gc.freeze()
    gc.set_threshold(100_000)
    sys.exit(main())
