"""CatBoost's models."""

from memguard.adapters import Traits

TRAITS = Traits(is_compiled=True)
