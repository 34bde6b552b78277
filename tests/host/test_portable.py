"""The readings for systems without /proc, on whichever system this is, and Windows' arithmetic."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from memguard.host import endings, portable, windows
from memguard.host.usage import Usage

GIB = 2**30


def test_a_child_is_found_measured_and_seen_to_end():
    code = "import os; held = b'x' * 80_000_000; print(os.getpid(), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as child:
        pid = int(child.stdout.readline())
        tree = portable.Tree(os.getpid())
        sizes = tree.sizes()
        child.communicate(b"\n")
    assert 80e6 < sizes[pid] < 120e6 and sizes[os.getpid()] > 10e6
    assert child.pid not in tree.sizes() and portable.usage(child.pid) is None
    ram = portable.ram(sizes[os.getpid()])
    assert 0 < ram.free < ram.total


def test_a_process_with_a_reused_id_is_not_taken_for_a_descendant(monkeypatch):
    # 3 names an earlier process with the id 1 as its parent.
    starts, parents = {1: 100, 2: 110, 3: 50, 4: 120, 5: 130}, {2: 1, 3: 1, 4: 3, 5: 1}
    system = SimpleNamespace(usage=lambda p: Usage(p, p, starts[p]), descendants=lambda _: parents)
    monkeypatch.setattr(portable, "_system", lambda: system)
    tree = portable.Tree(1)
    assert tree.sizes() == {1: 1, 2: 2, 5: 5}
    assert (tree.missed([], 120), tree.missed([2], 120)) == ({2}, set())
    starts[2] = 140
    assert tree.sizes() == {1: 1, 5: 5}


@pytest.mark.parametrize(
    ("page_files", "commit_limit", "free_commit", "free_disk", "room"),
    [
        pytest.param(["?:\\pagefile.sys"], 18, 3, 200, 13, id="a managed page file grows"),
        pytest.param(["c:\\pagefile.sys 0 0"], 18, 3, 5, 7, id="until its disk is full"),
        pytest.param(["c:\\pagefile.sys 2048 4096"], 18, 3, 200, 5, id="a set one to its size"),
        pytest.param([""], 16, 3, 200, 3, id="none"),
        pytest.param(["?:\\pagefile.sys"], 4, 3, 200, 3, id="a container's limit"),
    ],
)
def test_windows_room(monkeypatch, page_files, commit_limit, free_commit, free_disk, room):
    """Of 16 GiB of RAM, 2 are free and the caller holds 1."""
    status = windows.MemoryStatus(64, 0, 16 * GIB, 2 * GIB, commit_limit * GIB, free_commit * GIB)
    monkeypatch.setattr(windows, "memory_status", lambda: status)
    monkeypatch.setattr(windows, "_page_files", lambda: windows.parse_page_files(page_files))
    monkeypatch.setattr(windows, "_disk", lambda *_: (500 * GIB, free_disk * GIB))
    assert windows.ram(GIB)[:2] == (16 * GIB, room * GIB)
    # Untouched zeros may be committed beyond the size of the RAM.
    assert windows.ram(17 * GIB).total > 17 * GIB


def test_what_a_windows_exit_code_points_to():
    killed, crashed, odd, exited = map(endings.from_exit_code, (1, 0xC0000005, 0xC0000017, 70))
    assert killed.signal in endings.KILLS
    assert crashed.signal == "an access violation" and odd.signal in endings.CRASHES
    assert exited == (None, 70)
