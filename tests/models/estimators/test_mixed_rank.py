"""The number of components that `MixedPCA` and `CategoricalPCA` choose."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conjmc.models.builders.mixed_priors import Priors
from conjmc.models.estimators.mixed.rank import choose_rank
from conjmc.models.inputs.levels import Column
from tests.models.estimators.mixed_tables import columns_of, random_draws, simulate_cells


def planted(n_rows, sizes, rank, loading_sd, offset_sd, gaps=0, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n_rows, rank))
    logits = (z @ rng.normal(0, loading_sd, (rank, n)) + rng.normal(0, offset_sd, n) for n in sizes)
    codes = np.transpose([np.argmax(x + rng.gumbel(size=x.shape), axis=1) for x in logits])
    return np.where(rng.random(codes.shape) < gaps, np.nan, codes)


def rank_of(codes, sizes):
    return choose_rank([Column(j, pd.RangeIndex(n)) for j, n in enumerate(sizes)], codes, Priors())


@pytest.mark.parametrize(
    ("sizes", "rank", "offset_sd", "gaps"),
    [([2] * 30, 3, 0.5, 0), ([7] * 10, 2, 0.5, 0), ([2, 3, 4, 5] * 6, 4, 2, 0.25)],
    ids=["binary", "many levels", "unbalanced, with gaps"],
)
def test_a_planted_rank_is_found(sizes, rank, offset_sd, gaps):
    assert rank_of(planted(400, sizes, rank, 1.5, offset_sd, gaps), sizes) == rank


@pytest.mark.parametrize("sizes", [[2] * 30, [6] * 10], ids=["difficulty", "horseshoe"])
def test_the_curve_of_one_steep_component_is_not_a_second(sizes):
    codes = planted(800, sizes, 1, 4, 3)
    indicators = np.hstack([cells[:, None] == np.unique(cells)[1:] for cells in codes.T])
    edge = (1 + np.sqrt(indicators.shape[1] / len(codes))) ** 2  # of noise (Marchenko and Pastur)
    assert np.linalg.eigvalsh(np.corrcoef(indicators.T))[-2] > 1.3 * edge
    assert rank_of(codes, sizes) == 1


def test_independent_columns_get_one_component():
    assert rank_of(planted(500, [3] * 12, 1, 0, 1), [3] * 12) == 1


@pytest.mark.parametrize(
    ("columns", "rank"),
    [
        (columns_of(ratings=[5, 3, 7] * 4), 2),
        (columns_of(n_counts=10), 1),
        (columns_of([2, 4] * 2, [5] * 5, 6, 3), 3),
    ],
    ids=["ratings", "counts", "mixed"],
)
def test_a_planted_rank_is_found_in_any_kind_of_column(columns, rank):
    cells, _ = simulate_cells(columns, random_draws(columns, rank, 1.5)[0], 400, gaps=0.1)
    assert choose_rank(columns, cells, Priors()) == rank


@settings(max_examples=10)
@given(st.lists(st.integers(2, 5), min_size=1, max_size=4), st.integers(2, 30), st.integers(0, 99))
def test_any_small_table_gets_a_rank_that_the_builder_takes(sizes, n_rows, seed):
    codes = planted(n_rows, sizes, 2, 5, 3, 0.3, seed)
    codes[0] = 0
    assert 1 <= rank_of(codes, sizes) <= sum(sizes) - len(sizes)
