"""What spaCy adds to the lists in ``watch/allowlist.py``."""

PASSES_ON_ERRORS = ["spacy"]
