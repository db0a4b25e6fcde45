"""Judge many random models: `PYTHONPATH=tests python -m random_models 5000`."""

import argparse
import dataclasses
import gc
import json
import logging
import sys
from collections import Counter
from pathlib import Path

import pytensor

from random_models.judge import Verdict, judge

_ROUTES = ("exact", "quadrature", "collapsed", "gibbs", "mcmc", "error")
_FINDINGS = {
    "wrong": "Wrong",
    "guard": "Guard mismatch",
    "crash": "Crash",
    "unsure": "Oracle unsure",
}


def table(verdicts):
    lines = [
        ["Route", "Models", "Agree", *_FINDINGS.values(), "Also in batches"],
        ["---", *["--:"] * 7],
    ]
    for route in (*_ROUTES, "all"):
        if own := [verdict for verdict in verdicts if route in (verdict.route, "all")]:
            counts = [
                len(own),
                sum(bool(verdict.method) and not verdict.findings for verdict in own),
                *(sum(kind in verdict.findings for verdict in own) for kind in _FINDINGS),
                sum(verdict.updated for verdict in own),
            ]
            lines.append([route, *(f"{count:,}" for count in counts)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first model's seed")
    parser.add_argument("--log", type=Path, help="keep verdicts here, and skip those it has")
    options = parser.parse_args(arguments)
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    done = {verdict.seed: verdict for verdict in (Verdict(**json.loads(line)) for line in lines)}
    verdicts = []
    for seed in range(options.first, options.first + options.count):
        verdicts.append(verdict := done.get(seed) or judge(seed))
        if options.log and seed not in done:
            with options.log.open("a") as log:
                print(json.dumps(dataclasses.asdict(verdict)), file=log)
        for kind, details in verdict.findings.items():
            print(f"{seed} {verdict.route} {kind}: {'; '.join(details)}", flush=True)
    methods = Counter(v.method for v in verdicts if v.method and not v.findings)
    print(f"\n{table(verdicts)}\n\nAgreements by the oracle's method: {dict(methods)}")
    return int(any(verdict.findings.keys() - {"unsure"} for verdict in verdicts))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    # Building graphs is much of the time, and these make it quicker.
    pytensor.config.traceback__limit = 0
    gc.freeze()
    gc.set_threshold(100_000)
    sys.exit(main())
