"""SciPy's sparse matrices, and its matrices of all pairs."""

from memguard.adapters import Traits

TRAITS = Traits(pickling_only_reads=True, is_compiled=True, spills=("{folder}/*",))
