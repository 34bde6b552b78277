"""NumPy's arrays, and the working memory of its native code."""

from memguard.adapters import Traits

TRAITS = Traits(
    pickling_only_reads=True, memory_is_visible=True, is_compiled=True, spills=("{folder}/*",)
)
