"""Validate every builder in `conjmc.models` against PyMC's MCMC, and print a Markdown table.

The exit status is 0 only if every builder has a case, and every case agrees.
"""

import argparse
import inspect
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import conjmc
from conjmc import models
from conjmc.checks.report_table import largest_z

COLUMNS = ("Builder", "Data", "Route", "Elements", "Largest z", "Limit", "MCMC ESS", "Verdict")


@dataclass(frozen=True)
class Case:
    builder: str
    description: str
    arguments: dict[str, Any]


def case(builder: str, description: str, **arguments: Any) -> Case:
    return Case(builder, description, arguments)


def textbook_cases(rng: np.random.Generator) -> Iterator[Case]:
    """Few rows, so that the priors matter and the posteriors are far from normal."""
    yield case("beta_bernoulli", "20 flips", y=rng.random(20) < 0.2)
    yield case("beta_binomial", "3 batches", y=[3, 0, 7], n=[10, 4, 30])
    yield case("dirichlet_categorical", "20 labels", y=rng.choice(list("abcd"), 20))
    yield case("dirichlet_multinomial", "3 x 4 counts", y=rng.poisson([1, 2, 4, 8], (3, 4)))

    y = rng.normal(10, 2, 12)
    yield case("normal_mean", "12 values", y=y, sigma=2)
    yield case("normal_precision", "12 values", y=y, mu=10)
    yield case("normal_gamma", "12 values", y=y)
    yield case("student_t", "12 values and an outlier", y=np.append(y, 30))

    mu, cov = np.array([1.0, 0, -1]), 0.6 + 0.4 * np.eye(3)
    rows = rng.multivariate_normal(mu, cov, 15)
    yield case("mvnormal_mean", "15 x 3, gaps", y=with_gaps(rng, rows), cov=cov)
    yield case("mvnormal_precision", "15 x 3", y=rows, mu=mu)
    yield case("normal_wishart", "15 x 3", y=rows)
    outcome = 1 + rows @ [2, -1, 0] + rng.normal(size=15)
    yield case("linear_regression", "15 x 3", x=rows, y=outcome)

    x = np.linspace(-1, 1, 20)
    curve = {"x": x, "y": np.sin(np.pi * x) + rng.normal(0, 0.2, 20), "degree": 3}
    yield case("curve_fit", "20 points, precisions given", **curve, alpha=0.1, beta=25)
    yield case("curve_fit", "20 points, precisions learnt", **curve)


def latent_cases(rng: np.random.Generator) -> Iterator[Case]:
    def view(scores: Any, columns: int) -> Any:
        loadings = rng.normal(size=(scores.shape[1], columns))
        return scores @ loadings + rng.normal(0, 0.6, (len(scores), columns))

    z = rng.normal(size=(40, 3))  # one shared component, and one that is private to each view
    x, y = view(z[:, :2], 6), view(z[:, ::2], 5)
    yield case("ppca", "40 x 6", x=x, n_components=2)
    yield case("ppca", "40 x 6, gaps", x=with_gaps(rng, x), n_components=2)
    yield case("supervised_pca", "40 x (6 + 2)", x=x, y=view(z[:, :2], 2), n_components=2)
    yield case("pls", "40 x (6 + 2)", x=x, y=view(z[:, :1], 2), n_components=1, n_private=1)
    yield case("cca", "40 x (6 + 5)", x=x, y=y, n_components=1, n_private=1)

    answers = pd.DataFrame(with_gaps(rng, np.digitize(x[:, :5], [-0.7, 0.7])), dtype="Int64")
    yield case("categorical_pca", "40 x 5, 3 levels, gaps", y=answers, n_components=2)
    ratings = pd.Categorical(np.digitize(x[:, 1], [-0.7, 0.7]), ordered=True)
    counts = np.digitize(x[:, 3], [-1, 0, 0.5, 1, 1.5])
    table = pd.DataFrame(
        {"number": x[:, 0], "rating": ratings, "label": x[:, 2] > 0, "count": counts}
    )
    yield case(
        "mixed_pca", "40 x 4, one of each kind", y=table, n_components=1, kinds={"count": "count"}
    )


def mixture_cases(rng: np.random.Generator) -> Iterator[Case]:
    label = np.arange(40) % 3 == 0
    rows = rng.normal(8.0 * label[:, None], size=(40, 2))
    yield case("gaussian_mixture", "40 values", y=rows[:, 0], n_components=2)
    yield case("gaussian_mixture", "40 x 2, gaps", y=with_gaps(rng, rows), n_components=2)
    answers = with_gaps(rng, rng.binomial([1, 1, 1, 2], 0.1 + 0.8 * label[:24, None]))
    yield case("latent_classes", "24 x 4, gaps", y=answers, n_components=2)


def with_gaps(rng: np.random.Generator, table: Any) -> Any:
    return np.where(rng.random(table.shape) < 0.1, np.nan, table)


def all_cases() -> list[Case]:
    groups = textbook_cases, latent_cases, mixture_cases
    return [own for cases in groups for own in cases(np.random.default_rng(0))]


def builder_names() -> list[str]:
    return [name for name in models.__all__ if inspect.isfunction(getattr(models, name))]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_case(own: Case, seed: int) -> bool:
    model = getattr(models, own.builder)(**own.arguments)
    report = conjmc.validate(model, random_seed=seed, cores=1, progressbar=False, quiet=True)
    print_row(
        f"`{own.builder}`",
        own.description,
        report.idata["posterior"].attrs["conjmc_route"],
        len(report.table),
        f"{largest_z(report.table).max():.1f}",
        f"{report.critical_z:.1f}",
        f"{report.table['mcmc_ess'].min():,.0f}",
        report.verdict,
    )
    if not report.passed:
        print(f"{own.builder}: {report}", file=sys.stderr)
    return report.passed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builders", nargs="*", help="by default, all of them")
    parser.add_argument("--seed", type=int, default=0, help="seeds the samplers, not the data")
    options = parser.parse_args(arguments)
    wanted, cases = options.builders or builder_names(), all_cases()
    if missing := sorted(set(wanted) - {own.builder for own in cases}):
        raise SystemExit(f"There is no case for {', '.join(missing)}.")

    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    # A seed for each case, as one for all would give them the same luck.
    seeds = np.random.default_rng(options.seed).integers(2**31, size=len(cases)).tolist()
    chosen = [(own, seed) for own, seed in zip(cases, seeds, strict=True) if own.builder in wanted]
    if failed := [own.builder for own, seed in chosen if not run_case(own, seed)]:
        raise SystemExit(f"Not shown to agree with MCMC: {', '.join(failed)}.")


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    main()
