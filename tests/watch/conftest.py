"""Guards are tried in processes of their own, so that a fault can't take the test run with it."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = '''\
import faulthandler, os, resource, signal, sys, threading, time
import memguard
from memguard import MemoryLimitError, guard, host
from contextlib import contextmanager
faulthandler.dump_traceback_later(100, exit=True)
MB = 10**6

def hoard(*_):
    """A runaway that gives up by itself, in case the guard doesn't stop it."""
    kept = []
    while len(kept) < 1000:
        kept.append(b"1" * MB)
        time.sleep(0.0002)
    os._exit(70)

@contextmanager
def stops():
    try:
        yield
    except MemoryLimitError as error:
        assert error.report.outcome == memguard.last_report().outcome == "stopped"
    else:
        raise AssertionError(f"not stopped: {memguard.last_report()}")

def children():
    return list(host.proc.descendants(os.getpid()))

'''


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs code as a plain script after the prelude, checks its status, and gives its output."""
    monkeypatch.setenv("MEMGUARD_REHEARSE", "0")

    def run(code, status=0):
        path = tmp_path / "script.py"
        path.write_text(PRELUDE + textwrap.dedent(code), encoding="utf-8")
        done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (status, ""), done.stdout + done.stderr
        return done.stdout

    return run
