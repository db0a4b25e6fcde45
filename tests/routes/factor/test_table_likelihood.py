"""A table's likelihood, in NumPy and compiled, against SciPy's densities and their differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

from conjmc.forms.expression import call, leaf
from conjmc.likelihoods.elementwise import Elementwise
from conjmc.likelihoods.softmax import Items, Softmax
from conjmc.likelihoods.table import TableLikelihood

SIZES = [2, 4, 3, 4]  # of the softmaxes; two columns of counts follow
WIDTH = sum(SIZES) + 2
ETA, LOG_ALPHA, Y = map(leaf, range(3))
ALPHA = call("exp", LOG_ALPHA)
NEGATIVE_BINOMIAL = (
    call("gammaln", Y + ALPHA)
    - call("gammaln", ALPHA)
    + Y * (ETA - LOG_ALPHA)
    - (Y + ALPHA) * call("softplus", ETA - LOG_ALPHA)
)


def table(rows, rng):
    """The families, and SciPy's log likelihood (items, rows) of a point."""
    columns = np.split(rng.permutation(sum(SIZES)), np.cumsum(SIZES)[:-1])
    counts, seen = rng.poisson(0.5, (WIDTH, rows)) * 1.0, rng.random((2, rows)) < 0.8
    seen[:, 0], slots = True, rng.integers(1, 3, (2, rows))
    groups = [np.transpose([c for c in columns if len(c) == size]) for size in (2, 3, 4)]
    families = [
        Softmax([Items(x, counts[x[1:]], counts[x].sum(0)) for x in groups], WIDTH),
        Elementwise(
            NEGATIVE_BINOMIAL, [slots], [counts[-2:]], seen, WIDTH - np.array([2, 1]), WIDTH
        ),
    ]

    def by_cell(loadings, design, logs):
        [eta], alpha, y = loadings @ design, np.exp(logs[0, slots]), counts[-2:]
        of_counts = stats.nbinom.logpmf(y, alpha, special.expit(np.log(alpha) - eta[-2:]))
        ordered = sorted(columns, key=lambda c: -len(c))
        of_labels = [(counts[c] * special.log_softmax(eta[c], axis=0)).sum(0) for c in ordered]
        return np.vstack([of_labels, (of_counts + special.gammaln(y + 1)) * seen])

    return families, by_cell


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("is_rounded", [False, True])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.integers(1, 1100), st.integers(1, 9), st.sampled_from([1, 1, 40, 500]), st.integers(0, 99)
)
def test_items_and_their_gradients(is_rounded, rows, width, steepness, seed):
    rng = np.random.default_rng(seed)
    families, by_cell = table(rows, rng)
    likelihood = TableLikelihood(families, rows, is_rounded)
    loadings, design = rng.normal(size=(1, WIDTH, width)) / width, rng.normal(size=(1, width, rows))
    loadings[:, :-2] *= steepness
    point = [loadings, design.astype(likelihood.dtype), np.array([[0, 0.5, -0.3]])]
    steps = [rng.normal(size=x.shape) for x in point]
    steps[2][:, 0] = 0

    def slope(index):
        ends = (
            [x + t * (i == index) * steps[i] for i, x in enumerate(point)] for t in (1e-6, -1e-6)
        )
        return np.subtract(*(by_cell(*end) for end in ends)) / 2e-6

    logp, by_loadings, by_logs = likelihood.by_item(*point, True)
    near = {"rtol": 1e-4, "atol": 1e-4 * steepness * np.sqrt(rows)}
    assert_allclose(logp[0], by_cell(*point).sum(1), **near)
    assert_allclose(np.sum(by_loadings * steps[0]), slope(0).sum(), **near)
    assert_allclose(np.sum(by_logs * steps[2]), slope(2).sum(), **near)

    by_row = [
        likelihood.by_row(
            likelihood.slopes(loadings), x.astype(likelihood.dtype), point[2], width, True
        )
        for x in (design, design + steps[1])
    ]
    change = by_cell(loadings, design + steps[1], point[2]) - by_cell(*point)
    near["atol"] = 1e-4 * steepness**2
    assert_allclose(by_row[1][0][0] - by_row[0][0][0], change.sum(0), **near)
    assert_allclose(np.sum(by_row[0][1] * steps[1], axis=(0, 1)), slope(1).sum(0), **near)


def test_curvatures():
    rng = np.random.default_rng(0)
    families, by_cell = table(30, rng)
    loadings, logs = rng.normal(size=(1, WIDTH, 2)), np.array([[0, 0.5, -0.3]])
    design, step = rng.normal(size=(2, 1, 2, 30))
    below, at, above = (by_cell(loadings, design + t * step, logs).sum(0) for t in (-1e-3, 0, 1e-3))
    found = TableLikelihood(families, 30).curvatures(loadings, design, logs, 2, slice(None))[0]
    bends = np.einsum("cjn,cnjk,ckn->n", step, found, step)
    assert_allclose(bends, (2 * at - above - below) / 1e-6, atol=1e-3)


def test_a_large_dispersion_keeps_its_digits_when_compiled():
    rng = np.random.default_rng(0)
    y, design = rng.poisson(3, (1, 500)) * 1.0, np.ones((2, 1, 500), np.float32)
    family = Elementwise(
        NEGATIVE_BINOMIAL, [np.ones((1, 1), int)], [y], y >= 0, np.zeros(1, int), 1
    )
    logs, eta = np.array([[0, 14.0]] * 2), np.array([1, 1.25])
    logp = TableLikelihood([family], 500, True).by_item(eta[:, None, None], design, logs, True)[0]
    poisson = stats.poisson.logpmf(y, np.exp(eta)[:, None]).sum(1)
    assert_allclose(np.diff(logp[:, 0]), np.diff(poisson), atol=0.01)
