"""What malloc holds for reuse, in a process with a heap of known shape."""

import subprocess
import sys

import pytest

SCRIPT = """
from memguard.host import native, pages
blocks = [bytearray(b"1") * 100_000 for _ in range(2000)]
del blocks[:-1]
print(pages.resident_spare())
native.release_unused()
print(pages.resident_spare())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_pages_that_were_given_back_are_not_spare():
    kept, trimmed = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert kept == pytest.approx(200e6, rel=0.1) and trimmed < 20e6
