"""LightGBM and XGBoost, whose training is sized by formulas."""

from memguard.adapters import Traits

TRAITS = Traits(is_compiled=True)
