"""What XGBoost adds to the lists in ``watch/allowlist.py``."""

LIBRARIES = [("xgboost", "")]
GPU_USERS = ["xgboost"]
