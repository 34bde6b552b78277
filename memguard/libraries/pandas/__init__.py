"""pandas' frames, and the rules for its joins, groups, reshaping and times."""

from memguard.adapters import Traits

TRAITS = Traits(
    pickling_only_reads=True, memory_is_visible=True, is_compiled=True, spills=("{folder}/*",)
)
