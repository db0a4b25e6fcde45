"""How many components stand out in a view, and whether they leave only independent noise.

The evidence is the variational bound for a product of Gaussian scores and loadings, each component
with a scale of its own, which has a closed form in the singular values (Nakajima, Sugiyama, Babacan
and Tomioka, Journal of Machine Learning Research 14, 2013). It treats rows and columns alike, so it
holds for wide tables too.
"""

import functools
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.numerics.arrays import Array

MOST_COMPONENTS = 40
_NOISE_FLOOR = 1e-12  # of the variance, as in the builders
# The noise levels get as many steps as this much arithmetic allows, within these bounds.
_WORK, _STEPS = 3e8, (4, 40)


@dataclass(frozen=True)
class Spectrum:
    """A view's scatter, with each column in units of its `noise` variance, up to one factor.

    Attributes
    ----------
    root, dof
        The scatter is ``root.T @ root``, and has that many degrees of freedom.
    is_diagonal
        Whether the noise differs by column.
    is_fitted
        Whether those differences are estimates, which cost evidence and degrees of freedom.
    """

    root: Array
    dof: float
    noise: Array
    is_diagonal: bool = False
    is_fitted: bool = False

    @functools.cached_property
    def whitened(self) -> Array:
        return np.asarray(self.root / np.sqrt(self.noise))

    @functools.cached_property
    def principal(self) -> tuple[Array, Array]:
        """The eigenvalues, largest first, and their axes."""
        rows = self.whitened
        is_wide = len(rows) < rows.shape[1]
        values, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
        values, vectors = np.maximum(values[::-1], 1e-16 * values[-1]), vectors[:, ::-1]
        return values, rows.T @ vectors / np.sqrt(values) if is_wide else vectors

    @functools.cached_property
    def costs(self) -> Array:
        """Minus twice the log evidence of 0, 1, 2, ... components, up to a constant."""
        values, width = self.principal[0], len(self.noise)
        short, long = min(len(values), int(self.dof)), max(self.dof, width)
        most = min(MOST_COMPONENTS, short - 1, int(self.dof // 2))
        counts = np.arange(min(most, _identified(width) if self.is_fitted else most) + 1)
        rest, aspect = np.cumsum(values[::-1])[::-1][counts], short / long
        noise = rest / ((short - counts) * (long - counts))
        noise = np.maximum(noise, _NOISE_FLOOR * rest[0] / (short * long))
        used = counts[:-1] < counts[:, None]
        excess = values[counts[:-1]] / (long * noise[:, None]) - 1 - aspect
        stands_out = excess > 2 * np.sqrt(aspect)
        excess = np.where(stands_out, excess, 2)
        signal = (excess + np.sqrt(excess**2 - 4 * aspect)) / 2
        each = long * (1 + aspect + aspect / signal + np.log1p(signal))
        each += short * np.log1p(signal / aspect)
        costs = short * long * np.log(noise) + rest / noise + np.sum(each, axis=1, where=used)
        costs += self.dof * np.log(self.noise).sum()
        costs += (width - 1) * np.log(max(self.dof, 4)) * self.is_fitted
        return np.where(np.any(used & ~stands_out, axis=1), np.inf, costs)

    @property
    def rank(self) -> int:
        return int(self.costs.argmin())

    def constraints(self, rank: int) -> float:
        """Return how many fewer parameters so many components have than a full covariance."""
        width = len(self.noise)
        left = max(width - rank, 0)
        return left * (left + 1) / 2 - (width if self.is_diagonal else 1)

    def sphericity(self, rank: int) -> float:
        """Return the p-value of John's test that the rest is noise, which holds at any width."""
        rest, left = self.principal[0][rank:], len(self.noise) - rank
        dof = self.constraints(rank) + (len(self.noise) - 1) * (self.is_diagonal > self.is_fitted)
        if dof < 1 or len(rest) < 2 or rest[0] < _NOISE_FLOOR * self.principal[0][0]:
            return 1.0
        dispersion = left * np.sum(rest**2) / np.sum(rest) ** 2 - 1
        return float(scipy.stats.chi2.sf((self.dof - rank) * left * dispersion / 2, dof))

    def refitted(self, rank: int) -> "Spectrum":
        """Return it after a step towards the noise levels that suit so many components."""
        values, axes = self.principal
        squares, shares = np.sum(self.whitened**2, axis=0), axes[:, :rank] ** 2
        ratios = np.maximum(squares - shares @ values[:rank], _NOISE_FLOOR * squares)
        ratios /= np.maximum(1 - shares.sum(axis=1), _NOISE_FLOOR)
        noise = self.noise * np.clip(ratios / np.exp(np.log(ratios).mean()), 0.1, 10)
        return Spectrum(self.root, self.dof, noise, is_diagonal=True, is_fitted=True)


def best_spectrum(root: Array, dof: float, may_be_diagonal: bool, unscaled: Array) -> Spectrum:
    """Return the noise levels of most evidence: equal ones, unless they `may_be_diagonal`.

    `unscaled` are those of noise that was equal before the columns were standardised.
    """
    width = root.shape[1]
    equal = Spectrum(root, dof, np.ones(width))
    if not may_be_diagonal or width == 1:
        return equal
    candidates = [equal, _with_fitted_noise(equal)]
    if np.ptp(unscaled):
        candidates.append(Spectrum(root, dof, unscaled, is_diagonal=True))
    return min(candidates, key=lambda spectrum: spectrum.costs.min())


def _with_fitted_noise(equal: Spectrum) -> Spectrum:
    """Alternate between the rank and the noise, then try the ranks on either side."""
    values, axes = equal.principal
    is_long = equal.dof > 2 * len(axes)
    # What the other columns leave unexplained bounds each one's noise.
    noise = 1 / (axes**2 @ (1 / np.maximum(values, 1e-10 * values[0]))) if is_long else equal.noise
    start = Spectrum(equal.root, equal.dof, noise, is_diagonal=True, is_fitted=True)
    steps = int(np.clip(_WORK / len(values) ** 3, *_STEPS))

    def settled(spectrum: Spectrum, rank: int | None) -> Spectrum:
        for _ in range(steps):
            last, spectrum = spectrum, spectrum.refitted(spectrum.rank if rank is None else rank)
            if np.std(np.log(spectrum.noise / last.noise)) < 0.05 / np.sqrt(equal.dof):
                break
        return spectrum

    best = settled(start, None)
    tried = {best.rank}
    while ranks := ({best.rank - 1, best.rank + 1} & set(range(len(best.costs)))) - tried:
        tried.add(rank := min(ranks))
        other = settled(start if is_long else best, rank)
        best = other if other.costs.min() < best.costs.min() else best
        if steps == _STEPS[0] and len(tried) > 2:
            break
    return best


def _identified(width: int) -> int:
    """Ledermann's bound: the most components that leave each column's noise identified."""
    return int((2 * width + 1 - np.sqrt(8 * width + 1)) / 2)
