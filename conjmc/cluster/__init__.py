"""Work on rows that Dask holds. Dask is imported only once it is met."""

from conjmc.cluster.pairing import is_lazy
from conjmc.cluster.rows import map_rows, reduce_rows

__all__ = ["is_lazy", "map_rows", "reduce_rows"]
