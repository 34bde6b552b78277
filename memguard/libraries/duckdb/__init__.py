"""DuckDB's queries."""

from memguard.adapters import Traits

TRAITS = Traits(is_compiled=True)
