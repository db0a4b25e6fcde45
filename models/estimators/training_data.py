"""The views that a Gaussian estimator is fitted to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from conjmc.models.estimators.algebra.row_stats import RowStats
from conjmc.models.estimators.full.rows import TrainingRows, distinct_if_wide
from conjmc.models.estimators.stacking import Stacking
from conjmc.models.inputs.views import View

# From here on, sufficient statistics are much quicker to fit than the rows are.
_MANY_ROWS, _MANY_ROWS_A_COLUMN = 20_000, 10


class TrainingData:
    """The views, and their sufficient statistics `stats` if the rows are many and complete.

    Dask data comes as its `stats`, with `views` that hold none of its rows.
    """

    def __init__(
        self, views: Sequence[View], standardize: bool, stats: RowStats | None = None
    ) -> None:
        self.is_lazy, tables = stats is not None, [view.table for view in views]
        widths = tuple(len(view.columns) for view in views)
        is_long = len(tables[0]) >= max(_MANY_ROWS, _MANY_ROWS_A_COLUMN * sum(widths))
        if is_long and not any(np.isnan(table.sum()) for table in tables):
            stats = RowStats.of(tables)
        if stats is None:
            self.n_rows = int(np.sum(~np.all([np.isnan(x).all(axis=1) for x in tables], axis=0)))
            mean, sd = np.hstack([view.moments() for view in views])
        else:
            self.n_rows, mean, sd = stats.count, stats.mean, stats.sd
        self.views, self.stats = views, stats
        self.stacking = Stacking(widths, mean, sd, standardize)
        self.widths = [int(np.count_nonzero(sd[span])) for span in self.stacking.views]
        if 0 in self.widths:
            name = views[self.widths.index(0)].name
            raise ValueError(f"Every column of `{name}` is constant (n_samples = {self.n_rows}).")

    def varying(self, views: Sequence[View]) -> list[View]:
        """Return `views` without their constant columns, which leaves `widths` many."""
        masks = (self.stacking.varying[view] for view in self.stacking.views)
        return [
            view if mask.all() else View(view.name, view.table[:, mask], view.columns[mask])
            for view, mask in zip(views, masks, strict=True)
        ]

    def pseudo_rows(self, n_components: int) -> list[View]:
        """Return the views with a few rows that have the mean and covariance of `stats` exactly.

        There are just enough for the sampler to compress, or as many as the data has.
        """
        assert self.stats is not None
        mean, root = self.stats.mean, self.stats.root
        count = min(self.n_rows, len(mean) + n_components + 2)
        weights = np.zeros((count, len(mean)))
        weights[1 : 1 + len(root)] = root * np.sqrt(count / self.n_rows)
        # Cosines are orthonormal, and all but the first sum to zero.
        table = mean + scipy.fft.idct(weights, norm="ortho", axis=0)
        pairs = zip(self.views, self.stacking.views, strict=True)
        return [replace(view, table=table[:, span]) for view, span in pairs]

    def standardised(self) -> TrainingRows:
        """Return the rows of the varying columns, centred and in the stacking's units."""
        varying, width = self.stacking.varying, self.widths[0]
        origin, unit = self.stacking.mean[varying], self.stacking.unit[varying]
        if self.stats is None:
            table = np.hstack(distinct_if_wide([view.table for view in self.varying(self.views)]))
            return TrainingRows.of_table((table - origin) / unit, width)
        root = self.stats.root[:, varying] / unit
        return TrainingRows.of_stats(RowStats(self.n_rows, np.zeros(len(unit)), root), width)
