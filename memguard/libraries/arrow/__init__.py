"""Arrow's tables, columns and buffers."""

from memguard.adapters import Traits

TRAITS = Traits(
    pickling_only_reads=True, memory_is_visible=True, is_compiled=True, spills=("*/libarrow.so*",)
)
