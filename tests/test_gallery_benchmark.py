"""The gallery benchmark's models build, and its comparison can fail."""

import numpy as np
import pytest
import xarray as xr

from benchmarks.gallery.comparison import MOST_ERRORS, largest_gap
from benchmarks.gallery.registry import build, writers


@pytest.mark.filterwarnings("ignore")
def test_forty_models_build():
    models = [build(write)[0] for write in writers().values()]
    assert len(models) == 40
    assert all(model.free_RVs and (model.observed_RVs or model.potentials) for model in models)
    assert not any("," in dim for model in models for dim in model.coords)  # nutpie would fail


def test_a_shifted_mean_shows():
    first, second = np.random.default_rng(0).normal(size=(2, 4, 1000, 3))
    ours, same, shifted = (
        xr.Dataset({"b": (("chain", "draw", "k"), x)})
        for x in (first, second, np.add(second, [0, 0.3, 0]))
    )
    assert largest_gap(ours, same)[0] < MOST_ERRORS < largest_gap(ours, shifted)[0]
