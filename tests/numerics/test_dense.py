import numpy as np
import pytest
import scipy

from conjmc.numerics import dense
from conjmc.numerics.arrays import broadcast, logsumexp


@pytest.mark.parametrize("count", [5, 200])
@pytest.mark.parametrize("width", [1, 2, 3, 6, 7])
def test_a_stack_is_factored_as_lapack_would_with_nan_where_that_fails(count, width):
    roots = np.random.default_rng(width).normal(size=(count, width, width + 2))
    matrices = roots @ roots.mT
    expected = np.linalg.cholesky(matrices)
    matrices[1, 0, 0], matrices[2, -1, -1], matrices[3] = -1, -1, 0
    expected[1:4] = np.nan
    np.testing.assert_allclose(dense.cholesky_or_nan(np.tril(matrices)), expected, atol=1e-10)


@pytest.mark.parametrize(
    "values", [[1e3, 999, -np.inf], [-1e4], [-np.inf, -np.inf], [0, np.inf], [0, np.nan], []]
)
def test_logsumexp_is_scipys(values):
    values = np.array(values, dtype=float)
    np.testing.assert_allclose(logsumexp(values), scipy.special.logsumexp(values))


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 1), (2, 3)])
@pytest.mark.parametrize(
    "array", [2, np.float32(1.5), np.ones((1, 1), bool), np.arange(3.0), np.arange(9)[4::9]]
)
def test_broadcast_is_numpys(array, shape):
    try:
        expected = np.broadcast_to(array, shape)
    except ValueError:
        with pytest.raises(ValueError, match=r"broadcast|dimensions"):
            broadcast(array, shape)
    else:
        np.testing.assert_array_equal(found := broadcast(array, shape), expected, strict=True)
        assert not found.flags.writeable


@pytest.mark.parametrize("width", [3, 20])
def test_bad_matrices_spoil_only_their_own_factors(width):
    roots = np.tril(np.random.default_rng(0).uniform(0, 0.1, (9, width, width))) + np.eye(width)
    matrices = roots @ roots.mT
    matrices[1], matrices[3], matrices[4, 0, 1], matrices[7, 2, 2] = 1, -matrices[3], 0.5, np.nan
    roots[[1, 3, 4, 7]] = np.nan
    np.testing.assert_allclose(dense.checked_cholesky_or_nan(matrices), roots)
