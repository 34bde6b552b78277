"""Fixtures for every test folder."""

import pytest
from kernels import Kernel


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if a test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def records_stay_out_of_the_home_folder(tmp_path_factory):
    """Every process that a test starts inherits this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def only_processor_time_counts(monkeypatch):
    """A rehearsal that waits for a core would otherwise try fewer items, or give up."""
    monkeypatch.setattr("memguard.rehearsal.clock.PATIENCE", 20)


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
