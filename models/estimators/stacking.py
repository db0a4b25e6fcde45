"""Move a latent model's draws between its named variables and one stacked loading matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from conjmc.models.builders.blocks import Structure
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.inputs.views import pooled
from conjmc.numerics.arrays import Array, consecutive


@dataclass(frozen=True)
class Stacking:
    """The columns of the views, side by side. The constant ones are not in the model."""

    widths: tuple[int, ...]
    mean: Array
    spread: Array  # the standard deviations, under the name that pickles hold
    standardize: bool

    @property
    def views(self) -> list[slice]:
        """Where each view's columns lie."""
        return consecutive(self.widths)

    @property
    def varying(self) -> Array:
        return self.spread > 0

    @property
    def unit(self) -> Array:
        """The scale on which columns are compared: their own sd, or else their view's."""
        if self.standardize:
            return np.where(self.spread > 0, self.spread, 1)
        units = [pooled(self.spread[self.modelled(view)])[0] for view in range(len(self.widths))]
        return np.repeat(units, self.widths)

    def modelled(self, view: int) -> slice | Array:
        """Return where a view's varying columns lie; as a slice if possible, to spare copies."""
        columns = self.views[view]
        varies = self.spread[columns] > 0
        return columns if varies.all() else columns.start + np.flatnonzero(varies)

    def read(self, idata: xr.DataTree, structure: Structure) -> FactorDraws:
        """Return the draws of all chains, in the data's units."""
        posterior: Any = idata["posterior"]
        n_draws = posterior.sizes["chain"] * posterior.sizes["draw"]

        def flat(name: str) -> Array:
            return np.reshape(posterior[name].values, (n_draws, *posterior[name].shape[2:]))

        loadings = np.zeros((n_draws, len(self.mean), structure.n_total))
        for block in structure.blocks():
            loadings[:, self.modelled(block.view), block.components] = flat(block.name)
        offset, noise_sd = np.tile(self.mean, (n_draws, 1)), np.zeros(loadings.shape[:2])
        for view in range(len(self.widths)):
            offset[:, self.modelled(view)] = flat(structure.name("mu", view))
            sigma = flat("sigma" if "sigma" in posterior else structure.name("sigma", view))
            noise_sd[:, self.modelled(view)] = sigma.reshape(n_draws, -1)
        return FactorDraws(
            loadings, offset, noise_sd * self.spread if self.standardize else noise_sd
        )

    def write(self, idata: xr.DataTree, structure: Structure, loadings: Array) -> None:
        """Replace the draws of the loadings by rotated ones."""
        posterior: Any = idata["posterior"]
        for block in structure.blocks():
            raw = posterior[block.name]
            rotated = loadings[:, self.modelled(block.view), block.components]
            posterior[block.name] = raw.copy(data=rotated.reshape(raw.shape))
            # These belong to axes that the rotation has mixed; only their sizes keep a meaning.
            if (name := f"{block.name}_relevance") in posterior:
                posterior[name] = posterior[name].copy(data=-np.sort(-posterior[name].values))
