"""What counts as used, measured exactly and by the watcher's running estimate."""

import json
import subprocess
import sys
import textwrap

import pytest

from memguard.host.breakdown import breakdown

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SCRIPT = """
import json, mmap, os, subprocess, sys, time
from memguard import host
from memguard.host.tree import Tree

def in_fork(work=lambda: None):
    done, tell = os.pipe()
    if os.fork() == 0:
        held = work()
        os.write(tell, b".")
        os.read(0, 1)
        os._exit(0)
    os.read(done, 1)

def touch(buffer):
    for offset in range(0, len(buffer), mmap.PAGESIZE):
        buffer[offset] = 2

block = bytearray(b"1" * 100_000_000)
tree = Tree(os.getpid())
before = host.used()
{action}
estimate = tree.read()
sizes = host.used(), estimate + tree.unseen(), tree.measure_now()
print(json.dumps([size - before for size in sizes]))
"""

ACTIONS = {
    "forks share pages": ("in_fork(); in_fork()", 0),
    "a fork's own memory": ("in_fork(lambda: b'1' * 60_000_000)", 60),
    "a fork copies pages": ("in_fork(lambda: touch(block))", 100),
    "shared memory counts once": (
        "m = mmap.mmap(-1, 80_000_000); touch(m); in_fork(lambda: touch(m))",
        80,
    ),
    "a mapped file doesn't count": (
        """
        with open(sys.executable, "rb") as file:
            maps = [mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) for _ in range(20)]
        total = sum(sum(m[::4096]) for m in maps)
        """,
        0,
    ),
    "an untouched reservation doesn't": ("m = mmap.mmap(-1, 10**9, mmap.MAP_PRIVATE)", 0),
}


@pytest.mark.parametrize(("action", "megabytes"), ACTIONS.values(), ids=ACTIONS)
def test_growth(action, megabytes):
    command = [sys.executable, "-c", SCRIPT.format(action=textwrap.dedent(action))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        exact, at_most, measured = (size / 1e6 for size in json.loads(process.stdout.readline()))
    assert exact == pytest.approx(megabytes, abs=12)
    assert measured == pytest.approx(megabytes, abs=12)
    assert at_most > megabytes - 12


def test_the_breakdown_adds_up_and_names_each_worker():
    code = "held = b'x' * 80_000_000; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as worker:
        worker.stdout.readline()
        parts = breakdown()
        worker.communicate(b"\n")
    assert 80e6 < dict(parts.workers)[worker.pid] < 100e6
    assert parts.kernel + sum(size for _, size in parts.workers) == parts.budget.used
