"""What SciPy adds to the lists in ``watch/allowlist.py``."""

PASSES_ON_ERRORS = ["scipy"]
FILL_THEIR_ARRAYS = ["scipy.sparse._", "scipy.spatial."]
