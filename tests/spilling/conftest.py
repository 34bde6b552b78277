import pytest
from kernels import Kernel

HELPERS = """
%load_ext memguard
import gc, os, time, memguard, numpy as np, pandas as pd
def on_disk(patience=0):
    "The MB that are mapped from the spill folder, once that is 0 or the time is up."
    deadline = time.monotonic() + patience
    while True:
        lines = [line.split() for line in open("/proc/self/maps") if os.getcwd() in line]
        spans = {line[4]: [int(end, 16) for end in line[0].split("-")] for line in lines}
        size = sum(end - start for start, end in spans.values()) / 1e6
        if not size or time.monotonic() >= deadline:
            return size
        time.sleep(0.02)
def used():
    return memguard.budget().used / 1e6
"""


@pytest.fixture(scope="module")
def spilling_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spill")
    with Kernel(folder, {"MEMGUARD_SPILL_FOLDER": str(folder / "disk")}) as kernel:
        kernel.must(HELPERS)
        yield kernel


@pytest.fixture
def kernel(spilling_kernel):
    """A kernel with no variables and nothing on disk. The test must leave none there either."""
    spilling_kernel.must("_names = set(globals())")
    yield spilling_kernel
    spilling_kernel.must(
        "%memguard off\nfor _name in set(globals()) - _names:\n"
        "    if _name[0] != '_': del globals()[_name]\n%memguard free"
    )
    assert spilling_kernel.value("on_disk(patience=10)") == 0
