"""Tests that start a cluster. They stay on the loopback interface: see local_cluster.py."""

import os
import sys
from pathlib import Path

import pytest
from kernels import Kernel

HELPER_FOLDER = str(Path(__file__).parents[2] / "demo_notebooks")
sys.path.append(HELPER_FOLDER)


@pytest.fixture(scope="module")
def cluster_kernel(tmp_path_factory):
    """A kernel, shared by a file's tests, that can import `local_cluster`."""
    path = os.pathsep.join(filter(None, [HELPER_FOLDER, os.environ.get("PYTHONPATH")]))
    with Kernel(tmp_path_factory.mktemp("kernel"), env={"PYTHONPATH": path}) as started:
        started.must("%load_ext memguard\nimport local_cluster, memguard")
        yield started
