"""Chooses a Gaussian estimator's model: its components, and its kind of noise."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from conjmc.models.builders.blocks import Structure
from conjmc.models.estimators.algebra.row_stats import RowStats
from conjmc.models.estimators.full.sampler import FullPosterior
from conjmc.models.estimators.selection.choice import RequestedSizes, choose
from conjmc.models.estimators.training_data import TrainingData

type NoiseKind = Literal["auto", "full", "shared", "per_view", "diagonal"]

# The noise of so many targets is drawn whole at each sweep.
_MOST_FULL_TARGETS = 300
_FEW_CORRELATIONS, MOST_RANK = 5, 20
_LEAST_ROWS = 3


@dataclass(frozen=True)
class Specification:
    """The model to fit. `posterior` is given if its noise is full.

    `tested` are the standardised rows, if "auto" took a factor model because they allow it.
    """

    noise: NoiseKind
    structure: Structure
    posterior: FullPosterior | None = None
    tested: RowStats | None = None


def specify(
    data: TrainingData,
    request: RequestedSizes,
    noise: NoiseKind,
    finds_rank: bool,
    rng: np.random.Generator,
) -> Specification:
    """Return the model to fit. With `finds_rank`, full noise has slopes of the rank found."""
    widths = data.widths
    if request.is_sized:
        structure = Structure(request.n_shared or 0, tuple(x or 0 for x in request.n_private))
        structure.check_fits(data.n_rows, sum(widths))
        if noise not in ("auto", "full"):
            return Specification(noise, structure)
    rows = data.standardised()
    if rows.n_labelled < _LEAST_ROWS:
        raise ValueError(
            f"A fit needs {_LEAST_ROWS} rows with data, but n_samples = {rows.n_labelled}."
        )
    completions, stacking = rows.completions(rng), data.stacking
    views = [slice(0, widths[0]), slice(widths[0], None)][: len(widths)]
    may_be_diagonal = noise not in ("shared", "per_view")
    unscaled = stacking.unit[stacking.varying] ** -2
    n_targets = sum(widths[1:])
    may_be_full = noise in ("auto", "full") and n_targets <= _MOST_FULL_TARGETS
    if may_be_full:  # its components are scores of `X`
        request = replace(request, most_shared=min(request.most_shared, widths[0]))
    stats = rows.stats(completions)
    choice = choose(stats, views, request, may_be_diagonal, unscaled, may_be_full)
    structure = choice.structure
    structure.check_fits(data.n_rows, sum(widths))

    obstacle = ""
    if n_targets > _MOST_FULL_TARGETS:
        obstacle = f"at most {_MOST_FULL_TARGETS} columns in `y`, not {n_targets:,}"
    elif structure.n_shared > widths[0]:
        obstacle = f"no more components than `X` has columns ({widths[0]})"
    if noise == "full" and obstacle:
        raise ValueError(f"noise='full' needs {obstacle}.")
    if noise == "auto" and (choice.is_low_rank or obstacle):
        # With a shared component for each target the zero block is only a rotation. Left in the
        # model, it would tie the chains to a direction that the data hardly determine.
        is_rotated = request.may_rotate and n_targets <= structure.n_shared
        structure = replace(structure, is_rotated=is_rotated)
        return Specification(
            "diagonal" if choice.is_diagonal else "per_view", structure, tested=stats
        )
    if noise not in ("auto", "full"):
        return Specification(noise, structure)
    rank = max(choice.n_correlated, structure.n_shared)
    # Full rank needs no chain, and suits many weak correlations. It overstates a few strong ones.
    is_sparse = rank <= _FEW_CORRELATIONS or (choice.is_separated and rank <= MOST_RANK)
    is_reduced = finds_rank and is_sparse and rank < n_targets and 2 * max(widths) < rows.n_labelled
    if len(rows.gappy) and not rows.is_long:
        completions = rows.refined(completions[-1], rng)
    return Specification(
        "full", structure, FullPosterior.of(rows, completions, rank if is_reduced else None)
    )
