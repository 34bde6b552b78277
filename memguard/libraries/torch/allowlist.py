"""What PyTorch adds to the lists in ``watch/allowlist.py``."""

_NEVER_REFUSED = """UntypedStorage compile distributed empty empty_like empty_strided from_file hub
    mmap new_empty resize_"""

LIBRARIES = [("torch", _NEVER_REFUSED)]
GPU_USERS = ["torch"]
PASSES_ON_ERRORS = ["torch"]
