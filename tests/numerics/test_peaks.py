"""Prominent peaks, against SciPy's."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import signal

from conjmc.numerics.peaks import prominent_peaks


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([-1e300, *range(7)]), min_size=1, max_size=40), st.integers(0, 5))
def test_peaks_are_those_of_scipy(values, prominence):
    values = np.array(values, dtype=float)
    expected, _ = signal.find_peaks(values, prominence=prominence)
    assert_array_equal(prominent_peaks(values, prominence), expected)
