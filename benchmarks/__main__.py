"""Run benchmarks, and print their results as one Markdown table."""

import argparse
from collections.abc import Callable, Iterator

from benchmarks import (
    categorical,
    classifiers,
    defaults,
    fallback,
    hierarchies,
    import_time,
    latent,
    links,
    mixed,
    mixtures,
    ratings,
    scale,
    small_models,
    updating,
    wide,
    workflow,
)
from benchmarks.gallery import comparison
from benchmarks.measure import Result

# Each takes the number of repeats, and yields rows of the table.
BENCHMARKS: dict[str, Callable[[int], Iterator[Result]]] = {
    "import": import_time.run,
    "gallery": comparison.run,
    "scale": scale.run,
    "fallback": fallback.run,
    "workflow": workflow.run,
    "small": small_models.run,
    "hierarchies": hierarchies.run,
    "links": links.run,
    "mixtures": mixtures.run,
    "latent": latent.run,
    "ratings": ratings.run,
    "defaults": defaults.run,
    "categorical": categorical.run,
    "classifiers": classifiers.run,
    "mixed": mixed.run,
    "updates": updating.run_chain,
    "cluster": updating.run_cluster,
    "routes": wide.run_routes,
    "calls": wide.run_calls,
    "estimators": wide.run_estimators,
    "jags": wide.run_jags,
    "growth": wide.run_growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs behind each median")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is named {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    print("| benchmark | case | conjmc | baseline | comparison | target |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in arguments.names or BENCHMARKS:
        for result in BENCHMARKS[name](arguments.repeats):
            print(f"| `{name}` | {' | '.join(result)} |", flush=True)


if __name__ == "__main__":
    main()
