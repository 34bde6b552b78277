"""Finds the memory that values keep alive, with each block counted once.

``walk`` follows their references, ``large_containers`` samples long containers, and ``blocks``
finds the buffers of arrays. None of it runs a value's own Python code, or imports a library.
"""

from memguard.values.holdings.shares import Holding, Shares, shares_of, size_of, size_unless_small
from memguard.values.holdings.walk import Bundle

__all__ = ["Bundle", "Holding", "Shares", "shares_of", "size_of", "size_unless_small"]
