"""Ray and Dask clusters that the user has connected. memguard never starts one."""

import sys

from memguard.clusters.readings import Meter, meters

__all__ = ["SPILLS_AT", "Meter", "may_concern", "meters"]

# Ray begins to write objects to disk when the store is this full.
SPILLS_AT = 0.8


def may_concern(code: str) -> bool:
    """False for a cell that surely uses neither Ray nor Modin."""
    words = ("import ray", "from ray", "modin")
    return "ray" in sys.modules or "modin" in sys.modules or any(word in code for word in words)
