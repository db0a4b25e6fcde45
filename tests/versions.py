"""Marks for tests that an older PyMC cannot pass."""

import pytest

from conjmc.graph.compat import FAULTY

needs_lkj = pytest.mark.skipif("LKJCorr" in FAULTY, reason="this PyMC's LKJ densities are wrong")
