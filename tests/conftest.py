"""Fixtures for every test folder."""

import sys
from pathlib import Path

import pytest
from kernels import Kernel

# Folders and files that aren't even imported on another system, with what they need.
LINUX_ONLY = {
    "notebook/test_why.py": "Linux's signals and its log of kills",
    "sandbox": "seccomp",
    "spilling": "Linux, as spilling does",
    "watch": "/proc and RLIMIT_DATA",
}
NOT_ON_WINDOWS = dict.fromkeys(
    ["fixes/test_maps.py", "fixes/test_side_effects.py", "rehearsal/test_pools.py"], "fork"
)
LACKING = {"linux": {}, "win32": LINUX_ONLY | NOT_ON_WINDOWS}.get(sys.platform, LINUX_ONLY)


class SkippedModule(pytest.Module):
    """A file of tests that this system can't run."""

    def collect(self):
        pytest.skip(f"{self.path.name} needs {lacking_for(self.path)}")


def lacking_for(path):
    here = Path(__file__).parent
    return next((need for name, need in LACKING.items() if path.is_relative_to(here / name)), None)


def pytest_pycollect_makemodule(module_path, parent):
    return SkippedModule.from_parent(parent, path=module_path) if lacking_for(module_path) else None


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if a test is skipped")
    parser.addoption("--skips-to", metavar="FILE", help="add the skipped tests to this file")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    # Without their parameters, whose names may differ from one environment to the next.
    reports = reporter.stats.get("skipped", ())
    skipped = dict.fromkeys(report.nodeid.partition("[")[0] for report in reports)
    if skipped and session.config.getoption("--no-skips"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    if path := session.config.getoption("--skips-to"):
        with open(path, "a", encoding="utf-8") as file:
            file.write("".join(f"{test}\n" for test in skipped))


@pytest.fixture(scope="session", autouse=True)
def records_stay_out_of_the_home_folder(tmp_path_factory):
    """Every process that a test starts inherits this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def a_failed_rule_or_rewrite_raises():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEMGUARD_RAISE_FAILURES", "1")
        yield


@pytest.fixture(autouse=True)
def only_processor_time_counts(monkeypatch):
    """A rehearsal that waits for a core would otherwise try fewer items, or give up."""
    monkeypatch.setattr("memguard.rehearsal.model.clock.PATIENCE", 20)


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
