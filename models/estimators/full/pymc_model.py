"""The full model in PyMC, and its parameters' draws, both in the data's units."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from conjmc.models.builders.blocks import COLUMN_DIMS
from conjmc.models.builders.layout import new_model, observe
from conjmc.models.builders.marginal import Tensor, observe_seen_cells
from conjmc.models.estimators.full.covariance import InverseWishart
from conjmc.models.estimators.full.sampler import FullPosterior, Settings
from conjmc.models.inputs.views import View
from conjmc.numerics.arrays import Array
from conjmc.results.tree import Labels

MOST_COLUMNS = 2000  # beyond which one precision matrix takes over 32 MB
_ELEMENTS = 25_000_000


@dataclass(frozen=True)
class FullModel:
    """What it takes to make `model_` and `idata_`, which hold columns by columns matrices.

    Attributes
    ----------
    views
        The rows, without constant columns. They count as `total_size` many, if that is given.
    origin, unit
        Of the standardised columns that the `posterior` has.
    """

    posterior: FullPosterior
    views: Sequence[View]
    total_size: int | None
    origin: Array
    unit: Array
    settings: Settings
    seed: int

    def model(self) -> pm.Model:
        posterior, width = self.posterior, self.posterior.rows.width
        if len(self.unit) > MOST_COLUMNS:
            raise ValueError(
                f"With full noise, the model of {len(self.unit):,} columns is too large to write "
                f"out; the limit is {MOST_COLUMNS:,}. For a factor model, pass noise='diagonal'."
            )
        coords = {dim: view.columns for dim, view in zip(COLUMN_DIMS, self.views, strict=False)}
        coords |= {f"other_{dim}": labels for dim, labels in coords.items()}
        with new_model(len(self.views[0].table), **coords) as model:
            mean = pm.Flat(self._name("mu"), dims="feature")
            x_precision = _wishart(self._name("precision"), posterior.prior, self.unit[:width], 0)
            if posterior.ridge is None:
                self._observe(mean, x_precision)
                return model
            levels = np.diag(posterior.ridge.prior_matrix) / posterior.ridge.prior.scale
            y_unit = self.unit[width:] * np.sqrt(levels)
            y_precision = _wishart("precision_y", posterior.ridge.prior, y_unit, 1)
            slopes = self._slopes(y_precision)
            self._observe(
                mean, x_precision, pm.Flat("intercept", dims="target"), slopes, y_precision
            )
        return model

    def draws(self, model: pm.Model) -> xr.DataTree:
        """Return fresh draws of the model's variables, as many as fit in 200 MB."""
        width, chains = self.posterior.rows.width, self.settings.chains
        stride = -(-self.settings.draws * chains * len(self.unit) ** 2 // _ELEMENTS)
        settings = Settings(self.settings.draws, chains, self.settings.tune, stride)
        x_unit, y_unit = np.split(self.unit, [width])
        x_origin, y_origin = np.split(self.origin, [width])
        rng, parts = np.random.default_rng(self.seed), []
        for batch in self.posterior.batches(settings, rng):
            drawn = self.posterior.parameters(batch, rng)
            x_root, y_root = drawn.x_root / x_unit[:, None], drawn.y_root / y_unit[:, None]
            found = {
                self._name("mu"): x_origin + x_unit * drawn.mean,
                self._name("precision"): x_root @ x_root.mT,
            }
            if (factors := batch.regression) is not None:
                slopes = drawn.slopes / x_unit[:, None] * y_unit
                scales = np.exp(factors.log_variances / 2)
                found["precision_y"], found["w"] = y_root @ y_root.mT, slopes
                found["intercept"] = y_origin + y_unit * drawn.intercept - x_origin @ slopes
                if rank := self.posterior.n_strong:
                    found["w_x"] = np.linalg.solve(self._stretch, factors.low_left)
                    found["w_y"], found["w_x_scale"] = factors.low_right * y_unit, scales[:, :rank]
                if not self.posterior.rank:
                    found["w_scale"] = scales[:, -1]
            parts.append(found)
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        by_chain = {
            k: x.reshape(-1, chains, *x.shape[1:]).swapaxes(0, 1) for k, x in joined.items()
        }
        tree = xr.DataTree()
        tree["posterior"] = xr.DataTree(Labels.of(model).dataset(by_chain, ["chain", "draw"]))
        return tree

    def _slopes(self, precision: Tensor) -> Tensor:
        rank, unit = self.posterior.n_strong, self.unit[: self.posterior.rows.width]
        width, zeros = np.float64(len(unit)) ** -0.5, pt.zeros(precision.shape[0])
        root = pt.linalg.cholesky(pt.linalg.inv(precision))  # PyMC mishandles a batch of `tau`
        mean = zeros
        if rank:
            pm.modelcontext(None).add_coord("component", range(rank))
            sd = pm.HalfCauchy("w_x_scale", width, dims="component")
            left = pm.Normal("w_x", 0, sd, dims=("feature", "component"))
            right = pm.MvNormal("w_y", zeros, chol=root, dims=("component", "target"))
            mean = self._stretch / unit[:, None] @ left @ right
        if self.posterior.rank:
            return pm.Deterministic("w", mean, dims=COLUMN_DIMS)
        sd = pm.HalfCauchy("w_scale", width) / unit
        return pm.MvNormal("w", mean, chol=root * sd[:, None, None], dims=COLUMN_DIMS)

    @functools.cached_property
    def _stretch(self) -> Array:
        """What turns `w_x` into slopes on the standardised columns."""
        posterior = self.posterior
        assert posterior.ridge is not None
        [axes] = posterior.rows.scatters(posterior.completions[:1])[1].axes
        return np.asarray(np.eye(len(axes)) + axes * (posterior.ridge.stretch - 1) @ axes.T)

    def _name(self, stem: str) -> str:
        return f"{stem}_x" if len(self.views) > 1 else stem

    def _observe(self, mean: Tensor, precision: Tensor, *y: Tensor) -> None:
        """Observe the views, as one if they have gaps. `y` is its intercept, slopes, precision."""
        if not any(np.isnan(view.table).any() for view in self.views):
            data = [
                pm.Data(f"{name}_data", view.table, dims=("obs", dim))
                for name, dim, view in zip("xy", COLUMN_DIMS, self.views, strict=False)
            ]
            observe(pm.MvNormal, data[0], mu=mean, tau=precision, total_size=self.total_size)
            if y:
                fitted = y[0] + pm.modelcontext(None)["x"] @ y[1]
                observe(pm.MvNormal, data[1], mu=fitted, tau=y[2], total_size=self.total_size)
            return
        covariance = pt.linalg.inv(precision)
        if y:
            cross = covariance @ y[1]
            blocks = [covariance, cross], [cross.T, y[1].T @ cross + pt.linalg.inv(y[2])]
            covariance = pt.concatenate([pt.concatenate(row, axis=1) for row in blocks])
            mean = pt.concatenate([mean, y[0] + mean @ y[1]])
        signature = "(d),(d,d),(d)->(d)"
        observe_seen_cells(
            self.views, mean, covariance, logp=_log_density, random=_draw, signature=signature
        )


def _wishart(name: str, prior: InverseWishart, unit: Array, view: int) -> Tensor:
    dims = COLUMN_DIMS[view], f"other_{COLUMN_DIMS[view]}"
    nu = pt.constant(np.float64(prior.dof + len(unit) - 1))  # PyMC truncates a plain number
    return pm.Wishart(name, nu=nu, V=np.diag(1 / (prior.scale * unit**2)), dims=dims)


def _log_density(value: Tensor, mean: Tensor, covariance: Tensor, seen: Tensor) -> Tensor:
    """Return the seen cells' logp, by way of a standard normal at 0 in each gap."""
    padded = covariance * seen[..., None] * seen[..., None, :]
    padded += (1 - seen)[..., None] * pt.eye(seen.shape[-1])
    filler = (1 - seen).sum(-1) * np.log(2 * np.pi) / 2
    return pm.logp(pm.MvNormal.dist(mean * seen, padded), value * seen) + filler


def _draw(
    mean: Array,
    covariance: Array,
    seen: Array,
    rng: np.random.Generator,
    size: tuple[int, ...] | None,
) -> Array:
    """Draw whole rows, gaps included."""
    batch = np.broadcast_shapes(mean.shape[:-1], seen.shape[:-1]) if size is None else size
    noise = rng.standard_normal((*batch, mean.shape[-1]))
    return np.asarray(mean + np.matvec(np.linalg.cholesky(covariance), noise))
