"""What tests must allow for on the lowest versions."""

import pandas as pd
import pymc as pm
import pytest
from packaging.version import Version

from conjmc.graph.compat import FAULTY

IS_OLD_PYMC = Version(pm.__version__) < Version("6.4")
OLD_ROUNDING = 1e-7 if IS_OLD_PYMC else 0  # it holds some constants of a density in float32

needs_lkj = pytest.mark.skipif("LKJCorr" in FAULTY, reason="this PyMC's LKJ densities are wrong")
needs_pandas_3 = pytest.mark.skipif(
    Version(pd.__version__).major < 3, reason="pandas cannot read a later one's pickles"
)
