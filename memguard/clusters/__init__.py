"""Ray and Dask clusters that the user has connected. memguard never starts one."""

from memguard.clusters.meters import Meter, meters

__all__ = ["Meter", "meters"]
