"""`uncolour` undoes `colour`, whatever the pattern."""

import numpy as np
import pytest
import scipy

from conjmc.gaussian.pattern import Pattern
from conjmc.gaussian.whitening import Whitener

LINKS = {
    "diagonal": lambda i, j: i == j,
    "chain": lambda i, j: np.abs(i - j) < 2,
    "bordered pairs": lambda i, j: (i // 2 == j // 2) | (np.minimum(i, j) < 6),
    "dense": lambda i, j: i + j >= 0,
}


@pytest.mark.parametrize("name", LINKS)
@pytest.mark.parametrize("gaussians", [1, 3])
def test_it_gives_back_the_noise(name, gaussians):
    rng, size = np.random.default_rng(0), 220
    links = LINKS[name](*np.indices((size, size)))
    pattern, (i, j) = Pattern(scipy.sparse.csr_array(1.0 * links)), np.nonzero(np.triu(links))
    values = np.zeros((pattern.stored, gaussians))
    values[pattern.entries(i, j)] = rng.uniform(-1, 1, (len(i), gaussians)) + 40 * (i == j)[:, None]
    gaussian, white = Whitener(pattern).factor(values), rng.standard_normal((size, 3))
    np.testing.assert_allclose(gaussian.uncolour(gaussian.colour(white)), white, atol=1e-10)
