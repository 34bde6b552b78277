"""Fixtures for every test folder."""

import pytest
from kernels import Kernel


@pytest.fixture(scope="session", autouse=True)
def records_stay_out_of_the_home_folder(tmp_path_factory):
    """Every process that a test starts inherits this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def kernel(tmp_path):
    """A fresh kernel in ``tmp_path``, with memguard loaded."""
    with Kernel(tmp_path) as started:
        started.must("%load_ext memguard")
        yield started


@pytest.fixture(scope="module")
def module_kernel(tmp_path_factory):
    """As ``kernel``, but shared by a file's tests, which saves a second on each."""
    with Kernel(tmp_path_factory.mktemp("kernel")) as started:
        started.must("%load_ext memguard")
        yield started
