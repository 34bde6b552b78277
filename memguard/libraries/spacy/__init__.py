"""spaCy's pipelines."""

from memguard.adapters import Traits

TRAITS = Traits(pickling_only_reads=True, memory_is_visible=True)
