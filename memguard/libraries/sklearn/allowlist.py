"""What scikit-learn adds to the lists in ``watch/allowlist.py``."""

PASSES_ON_ERRORS = ["sklearn"]
FILL_THEIR_ARRAYS = ["sklearn."]
