"""The guard on Windows. Every runaway gives up by itself, in case it isn't stopped."""

import psutil
import pytest

MB = 10**6

WORKERS = """
import time

def hoard(_=None):
    held = []
    while len(held) < 600:
        held.append(b"1" * 1_000_000)
        time.sleep(0.005)
    time.sleep(60)
"""


def stop(kernel, code, limit="+200MB"):
    result = kernel.run(f"%%memguard --force --rehearse 0 --limit {limit}\n{code}", timeout=300)
    assert result.error == "MemoryLimitError", result
    report = kernel.report()
    assert report["outcome"] == "stopped"
    assert not any("watcher" in note or "failed" in note for note in report["notes"]), report
    return report


def children(kernel):
    return psutil.Process(kernel.value("os.getpid()")).children()


def test_a_loop_is_stopped(kernel):
    report = stop(
        kernel,
        "held = []\nwhile len(held) < 1500:\n    held.append(b'1' * 1_000_000); time.sleep(0.005)",
    )
    assert report["stop"]["line"] in (3, 4) and report["stop"]["partial_results"][0][0] == "held"
    assert report["peak"] == pytest.approx(kernel.value("len(held)") * MB, abs=30 * MB)
    assert 140 * MB < report["peak"] < 1400 * MB


@pytest.mark.parametrize(
    "code",
    ["np.ones(10**8)", "np.zeros(10**8)", "np.arange(10_000.0)[:, None] * np.arange(10_000.0)"],
)
def test_a_large_array_is_denied(kernel, code):
    report = stop(kernel, f"big = {code}")
    assert report["stop"]["requested"] == 800 * MB and report["peak"] < 50 * MB
    assert not kernel.value("'big' in globals()")


def test_arrays_that_fit_one_after_another_are_not_denied(kernel):
    kernel.must(
        "%%memguard --rehearse 0 --limit +200MB\nfor _ in range(5): np.ones(15_000_000).sum()"
    )


def test_a_pools_map_is_stopped(kernel, folder):
    (folder / "workers.py").write_text(WORKERS)
    kernel.must("import importlib; importlib.invalidate_caches()\nimport multiprocessing, workers")
    before = children(kernel)
    report = stop(kernel, "pool = multiprocessing.Pool(2)\npool.map(workers.hoard, range(2))")
    assert report["peak"] > 140 * MB
    assert not psutil.wait_procs(set(children(kernel)) - set(before), 30)[1]
    assert not kernel.value("pool._result_handler.join(60) or pool._result_handler.is_alive()")


def test_a_call_that_holds_the_gil_is_seen(kernel):
    # After a larger block, Windows' own peak can't tell of this one.
    kernel.must("import ctypes; nap = ctypes.PyDLL('kernel32').Sleep; len(b'1' * 400_000_000)")
    # It is one call of C, from the block's allocation to its release.
    report = stop(kernel, "all(zip(map(b'1'.__mul__, [300_000_000]), map(nap, [5000])))")
    assert report["peak"] == pytest.approx(300 * MB, rel=0.1)


@pytest.fixture
def short_cells(kernel):
    """However slow the machine, each cell passes for one too short to start a process."""
    kernel.must(
        "from memguard.host import portable, windows\nfrom memguard.watch import session\n"
        "least, session._LEAST_TO_START_A_PROCESS = session._LEAST_TO_START_A_PROCESS, 600"
    )
    yield
    kernel.must("session._LEAST_TO_START_A_PROCESS = least")


def test_a_process_that_was_never_listed_is_neither_counted_nor_killed(kernel, short_cells):
    kernel.must("%memguard on --rehearse 0 --limit +200MB")
    # A silent request is no cell, and so is like a thread that works between cells.
    kernel.client.execute(
        "import subprocess, sys\n"
        "code = 'held = b\"1\" * 300_000_000; print(flush=True); input()'\n"
        "older = subprocess.Popen([sys.executable, '-c', code], stdin=-1, stdout=-1, stderr=-3)\n"
        "older.stdout.readline(); time.sleep(0.1)",
        silent=True,
    )
    try:
        assert kernel.value("older.poll()") is None
        kernel.must("x = np.sqrt(time.sleep(1) or 4)")
        assert kernel.report()["peak"] < 50 * MB
        assert kernel.value("older.pid not in portable.descendants(search=False)")
        stopped = kernel.run("x = np.ones(time.sleep(0) or 10**8)")
        assert stopped.error == "MemoryLimitError" and kernel.report()["outcome"] == "stopped"
        assert kernel.value("older.poll()") is None
    finally:
        kernel.must("older.communicate(b'\\n')")


def test_a_trivial_cell_lists_no_processes(kernel, short_cells):
    kernel.must("%memguard on")
    kernel.must(
        "searches, search = [], windows.descendants\n"
        "windows.descendants = lambda root: searches.append(root) or search(root)"
    )
    kernel.must("y = np.sqrt(4)")
    outcome, searches = kernel.report()["outcome"], kernel.value("searches")
    kernel.must("windows.descendants = search")
    assert (outcome, searches) == ("finished", [])


def test_a_thread_takes_over_from_a_killed_watcher(kernel):
    watcher = "__import__('memguard.watch').watch._supervisor.link.pid"
    first = kernel.value(watcher)
    result = kernel.run(
        "%%memguard --force --rehearse 0 --limit +200MB\n"
        f"os.kill({first}, 15); held = []\n"
        "while len(held) < 1500:\n    held.append(b'1' * 1_000_000); time.sleep(0.005)"
    )
    assert result.error == "MemoryLimitError" and "a thread watched" in " ".join(
        result.card.split()
    )
    assert kernel.value(watcher) not in (0, first)
