"""polars' frames, queries and readers, and interrupting a query."""

from memguard.adapters import Traits

TRAITS = Traits(
    survives_fork=False, pickling_only_reads=True, memory_is_visible=True, is_compiled=True
)
