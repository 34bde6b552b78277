"""What holds memory: values as the blocks that they keep alive, each counted once.

``survey`` walks the values, ``crowds`` samples long containers, and ``blocks`` finds the buffers of
arrays. None of it runs a value's own Python code, or imports a library.
"""

from memguard.holdings.shares import Holding, Shares, shares_of, size_of
from memguard.holdings.survey import Bundle

__all__ = ["Bundle", "Holding", "Shares", "shares_of", "size_of"]
