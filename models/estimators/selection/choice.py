"""Choose the numbers of components and the kind of noise from the views' scatter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.models.builders.blocks import Structure
from conjmc.models.estimators.algebra.row_stats import RowStats
from conjmc.models.estimators.selection.rank import MOST_COMPONENTS, Spectrum, best_spectrum
from conjmc.numerics.arrays import Array

# A factor model is given up if a test of its fit has a lower p-value. What `y` learns from `X`
# matters most, so that test is the stricter.
_FITS, _MEDIATES = 1e-3, 1e-2
# Unless the user sizes it, it must also have this many fewer parameters for each column than a full
# covariance: otherwise the tests have little power, and it has little to gain.
_CONSTRAINTS_A_COLUMN = 3
_MOST_SAMPLED = 20  # components, beyond which its chains are slow
_TRACY_WIDOM_99 = 2.02


@dataclass(frozen=True)
class RequestedSizes:
    """The sizes that the user gave, with None for "auto", and the bounds of an automatic one."""

    n_shared: int | None
    n_private: Sequence[int | None]
    most_shared: int
    least_shared: int = 1
    may_rotate: bool = False  # whether the estimator can rotate the targets into a zero block

    @property
    def is_sized(self) -> bool:
        return self.n_shared is not None and None not in self.n_private


@dataclass(frozen=True)
class Choice:
    """What the scatter says.

    Attributes
    ----------
    n_correlated
        How many canonical correlations are above chance.
    is_separated
        Whether the last of those stands well clear of the next.
    is_diagonal
        Whether the noise of some view differs by column.
    is_low_rank
        Whether the factor model with these sizes is the better one to fit.
    """

    structure: Structure
    n_correlated: int
    is_separated: bool
    is_diagonal: bool
    is_low_rank: bool


def choose(
    stats: RowStats,
    views: Sequence[slice],
    request: RequestedSizes,
    may_be_diagonal: bool,
    unscaled: Array,
    may_be_full: bool,
) -> Choice:
    """Choose the sizes, and test the factor model that has them.

    `unscaled` is as in `best_spectrum`. If the noise `may_be_full`, what `y` has to itself
    is no reason for more shared components.
    """
    dof = stats.count - 1
    spectra = [best_spectrum(stats.root[:, v], dof, may_be_diagonal, unscaled[v]) for v in views]
    ranks = [spectrum.rank for spectrum in spectra]
    n_correlated, is_separated = 0, False
    if len(views) > 1:
        # Few directions give the test more power, and many find what is weak in its own view.
        broad = [max(rank, int(dof // 5), 1) for rank in ranks]
        narrow = [rank or count for rank, count in zip(ranks, broad, strict=True)]
        n_correlated, is_separated = max(_n_correlated(spectra, x) for x in (narrow, broad))

    structure = _structure(request, ranks, n_correlated, int(dof) - 1, may_be_full)
    counts = [structure.n_shared + n for n in structure.n_private]
    needed = n_correlated + sum(_unplaced(ranks, n_correlated, structure.n_private))
    is_low_rank = needed <= structure.n_shared and all(
        spectrum.sphericity(count) > _FITS for spectrum, count in zip(spectra, counts, strict=True)
    )
    if not request.is_sized:
        x = spectra[0]
        is_low_rank &= counts[0] == x.rank <= _MOST_SAMPLED
        is_low_rank &= x.constraints(x.rank) >= _CONSTRAINTS_A_COLUMN * len(x.noise)
    if is_low_rank and len(views) > 1:
        pairs = zip(spectra, counts, spectra[::-1], strict=True)
        is_low_rank = all(_mediation(*pair) > _MEDIATES for pair in pairs)
    is_diagonal = any(spectrum.is_diagonal for spectrum in spectra)
    return Choice(structure, n_correlated, is_separated, is_diagonal, is_low_rank)


def _structure(
    request: RequestedSizes,
    ranks: Sequence[int],
    n_correlated: int,
    most_in_view: int,
    may_be_full: bool,
) -> Structure:
    """Fill in the sizes that are None, with at most `most_in_view` components in a view."""
    n_shared, n_private = request.n_shared, request.n_private
    x_unplaced, *y_unplaced = _unplaced(ranks, n_correlated, n_private)
    for_y = 0 if may_be_full else sum(y_unplaced)
    if n_shared is None:
        most = min(
            request.most_shared, MOST_COMPONENTS, most_in_view - max(n or 0 for n in n_private)
        )
        n_shared = max(min(max(n_correlated + x_unplaced + for_y, request.least_shared), most), 1)
    # Shared components to spare serve `X`.
    served = max(n_shared - for_y, 0), min(n_shared, n_correlated)
    private = (
        max(min(rank - used, most_in_view - n_shared), 0) if n is None else n
        for rank, n, used in zip(ranks, n_private, served, strict=False)
    )
    return Structure(n_shared, tuple(private))


def _unplaced(
    ranks: Sequence[int], n_correlated: int, n_private: Sequence[int | None]
) -> list[int]:
    """How many components each view has to itself, beyond its private places."""
    pairs = zip(ranks, n_private, strict=True)
    return [0 if n is None else max(rank - n_correlated - n, 0) for rank, n in pairs]


def _scores(spectrum: Spectrum, count: int) -> Array:
    """Orthonormal scores on the leading axes, as far as the view varies along them."""
    values, axes = spectrum.principal
    count = min(count, int(np.sum(values > 1e-13 * values[0])))
    return np.asarray(np.linalg.qr(spectrum.whitened @ axes[:, :count]).Q)


def _n_correlated(spectra: Sequence[Spectrum], counts: Sequence[int]) -> tuple[int, bool]:
    """Count the canonical correlations above what unrelated scores reach with probability 0.01.

    The largest of those has a Tracy-Widom law (Johnstone, Annals of Statistics 36, 2008).
    Also says whether the last one counted has twice the odds of the next.
    """
    x, y = map(_scores, spectra, counts)
    squares = np.linalg.svd(x.T @ y, compute_uv=False) ** 2
    for found, square in enumerate(squares):
        sizes, dof = np.sort([x.shape[1], y.shape[1]]) - found, spectra[0].dof - found - 1
        if sizes.sum() >= dof:
            return found, False
        narrow, wide = 2 * np.arcsin(np.sqrt((sizes - 0.5) / dof))
        centre = 2 * np.log(np.tan((narrow + wide) / 2))
        scale = np.cbrt(16 / dof**2 / (np.sin(narrow + wide) ** 2 * np.sin(narrow) * np.sin(wide)))
        if square < scipy.special.expit(centre + _TRACY_WIDOM_99 * scale):
            return found, bool(found and squares[found - 1] > 2 * square / (1 + square))
    return len(squares), False


def _mediation(view: Spectrum, count: int, other: Spectrum) -> float:
    """Return the p-value of the test that a view's components hold all it says of the other.

    It is the least of two: for a little in many columns, and for much in one.
    """
    left, dof = len(view.noise) - count, view.dof - count
    if left < 1 or dof < 2:
        return 1.0
    scores = _scores(view, count)
    noise, theirs = view.whitened, _scores(other, max(other.rank, int(dof // 5), 1))
    noise, theirs = (rows - scores @ (scores.T @ rows) for rows in (noise, theirs))
    if np.sum(noise**2) < 1e-13 * np.sum(view.whitened**2):
        return 1.0
    squares, depth = np.sum(noise**2, axis=0), theirs.shape[1]
    explained = np.sum((noise.T @ np.linalg.qr(theirs).Q) ** 2, axis=1)
    in_many = scipy.stats.chi2.sf(dof * left * explained.sum() / squares.sum(), left * depth)
    largest = np.max(explained / (squares + 1e-13 * squares.max()))
    in_one = scipy.stats.beta.sf(largest, depth / 2, max(dof - depth, 1) / 2) * len(squares)
    return float(min(in_many, in_one))
