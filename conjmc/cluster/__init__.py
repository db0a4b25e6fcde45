"""Work on rows that Dask holds. Dask is imported only once it is met."""

from conjmc.cluster.blocks import map_rows, reduce_rows
from conjmc.cluster.pairing import is_lazy

__all__ = ["is_lazy", "map_rows", "reduce_rows"]
