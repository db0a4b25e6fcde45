import numpy as np
import pytest
import scipy

from conjmc.gaussian.pattern import Factors, Pattern


@pytest.mark.parametrize("count", [3, 600])
@pytest.mark.parametrize("paired", [False, True])
def test_short_and_long_batches_are_factored_as_dense_matrices_are(count, paired):
    """Two shared unknowns beside 40 effects, of which some are alone or all are in pairs."""
    size, rng = 42, np.random.default_rng(0)
    links = np.eye(size + 1, dtype=bool)
    links[2 : size if paired else 30, :2] = links[0, 1] = links[-1] = True
    if paired:
        links[np.arange(2, size, 2), np.arange(3, size, 2)] = True
    links |= links.T
    noise = rng.uniform(-0.5, 0.5, (count, *links.shape))
    matrices = (noise + noise.mT) * links + size * np.eye(size + 1)

    pattern = Pattern(scipy.sparse.csr_array(1.0 * links[:-1, :-1]))
    i, j = np.nonzero(np.triu(links))
    values = np.zeros((pattern.stored, count))
    values[pattern.entries(i, j)] = matrices[:, i, j].T
    factors = Factors(pattern, values, np.ones((size + 1, count)))

    assert all(level.alike for level in pattern.levels)
    precision, linear = matrices[:, :-1, :-1], matrices[:, :-1, -1]
    mean = -np.linalg.solve(precision, linear[..., None])[..., 0]
    volume = (size * np.log(2 * np.pi) - np.linalg.slogdet(precision).logabsdet) / 2
    minimum = matrices[:, -1, -1] + np.vecdot(linear, mean)
    np.testing.assert_allclose(factors.log_integral, volume - minimum / 2)
    np.testing.assert_allclose(factors.solve(np.zeros((size, count))).T, mean, atol=1e-12)
