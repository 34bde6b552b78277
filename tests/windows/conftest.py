"""These run on Windows, and on Linux under Wine by way of `.ci/wine`."""

import sys

import pytest
from kernels import Kernel

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebooks")


@pytest.fixture(scope="session")
def shared_kernel(folder):
    """One kernel serves most tests, since under Wine a start takes long."""
    with Kernel(folder, {"MEMGUARD_RECORD_FOLDER": "state", "MEMGUARD_REHEARSE": "30"}) as kernel:
        kernel.must(
            "%load_ext memguard\n"
            "import os, time, memguard, numpy as np, pandas as pd\n"
            # Only processor time counts, as in the other folders' forecasts.
            "from memguard.rehearsal.model import clock; clock.PATIENCE = 20\n"
            "from memguard.sandbox import spawning\n"
            "spawning._START_SECONDS = 300\n"
            "earlier = list(range(1000))"
        )
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    """The shared kernel. It must outlive the test, with its earlier variables."""
    shared_kernel.must("_before = set(globals()) | {'_before'}")
    yield shared_kernel
    assert shared_kernel.value("sum(earlier)") == 499_500
    shared_kernel.must("%memguard off\n[globals().pop(name) for name in set(globals()) - _before];")
