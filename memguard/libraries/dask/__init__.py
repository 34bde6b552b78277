"""Dask DataFrame: sizing a query, handing a cell over to it, and what a cluster holds."""

from memguard.adapters import Traits

TRAITS = Traits(out_of_reach="{library} computes lazily, elsewhere")
