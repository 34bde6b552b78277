"""guard() in threads, tasks and workers, nested, and where the platform offers less."""

import itertools
import time

import pytest

from memguard.host.proc import Status
from memguard.watch import thresholds
from memguard.watch.poller import MemoryPoller
from memguard.watch.shared_state import FileLock, Refusable, SharedState


def test_the_tighter_of_nested_guards_wins(script):
    script("""
        with guard("+400MB") as outer:
            with stops(), guard("+100MB") as inner:
                hoard()
            afterwards = b"1" * (200 * MB)
        del afterwards
        assert inner.report.peak <= 100 * MB < outer.report.peak
        assert outer.report.outcome == "finished"

        with stops(), guard("+100MB") as outer:
            with guard("+400MB") as inner:
                b"1" * (300 * MB)
        assert inner.report.budget.limit == outer.report.budget.limit

        with stops(), guard("+100MB"):
            with guard(watch_only=True):
                hoard()
    """)


def test_watch_only_never_stops(script):
    script("""
        with guard("+20MB", watch_only=True) as run:
            held = b"1" * (100 * MB)
            time.sleep(0.2)
        assert run.report.outcome == "finished" and run.report.kept > 95 * MB
    """)


def test_a_second_try_inside_the_except_block_is_guarded_too(script):
    script("""
        try:
            with guard("+100MB"):
                b"1" * (500 * MB)
        except MemoryLimitError:
            with guard("+100MB") as run:
                fallback = b"1" * MB
            with stops(), guard("+100MB"):
                hoard()
        assert run.report.outcome == "finished"
    """)


def test_off_the_main_thread_only_that_thread_is_stopped(script):
    script("""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool, stops():
            future = pool.submit(guard("+200MB")(hoard))
            while not future.done():
                time.sleep(0.01)
            future.result()
        assert memguard.last_report().peak <= 200 * MB
    """)


def test_in_async_code_other_tasks_go_on(script):
    script("""
        import asyncio

        @guard("+200MB")
        async def grow():
            kept = []
            while len(kept) < 1000:
                kept.append(b"1" * MB)
                await asyncio.sleep(0.001)

        async def main():
            bystander = asyncio.create_task(asyncio.sleep(100))
            with stops():
                await grow()
            with stops():
                async with guard("+200MB"):
                    await asyncio.to_thread(hoard)
            await asyncio.sleep(0.1)
            assert not bystander.done()

        asyncio.run(main())
    """)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_worker_processes(script, method):
    script(f"""
        import multiprocessing

        def work():
            assert resource.prlimit(0, resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY
            with guard("+100MB"):
                hoard()

        if __name__ == "__main__":
            with guard("+600MB"), multiprocessing.get_context({method!r}).Pool(1) as pool:
                try:
                    pool.apply(work)
                except MemoryLimitError as error:
                    assert error.report.outcome == "stopped"
                else:
                    raise AssertionError
    """)


def test_as_a_pytest_fixture(script, tmp_path):
    (tmp_path / "test_inner.py").write_text(
        "import memguard, pytest, time\n"
        "@pytest.fixture\n"
        "def bounded():\n"
        "    with memguard.guard('+100MB'):\n"
        "        yield\n"
        "def test_runaway(bounded):\n"
        "    kept = [time.sleep(0.0002) or b'1' * 10**6 for _ in range(900)]\n"
        "def test_next(bounded):\n"
        "    assert b'1' * 10**6\n"
    )
    output = script("""
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        import pytest
        pytest.main(["-q", "-p", "no:faulthandler", "test_inner.py"])
    """)
    assert "MemoryLimitError" in output
    assert "1 failed, 1 passed" in output


@pytest.mark.parametrize(
    ("facilities", "notes"),
    [
        pytest.param("True, False, False, True", ["can't refuse"], id="no data limit"),
        pytest.param("False, False, False, True", ["can't refuse"], id="macOS, gVisor"),
        pytest.param(
            "False, False, False, False", ["No watcher", "can't refuse"], id="a frozen program"
        ),
    ],
)
def test_with_fewer_facilities_it_stops_what_it_can_and_says_so(script, facilities, notes):
    output = script(f"""
        import subprocess
        host.facilities.available = lambda: host.facilities.Facilities({facilities})
        sys.frozen = {"No watcher" in notes}
        with stops(), guard("+200MB") as run:
            assert resource.prlimit(0, resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY
            child = subprocess.Popen(["sleep", "100"])
            hoard()
        assert child.wait(5) and run.report.peak > 100 * MB
        print(" ".join(repr(run.report).split()))
    """)
    assert [note for note in ("No watcher", "can't refuse") if note in output] == notes


def test_without_proc_the_watcher_sees_a_call_that_holds_the_gil(script):
    script("""
        import functools
        host.facilities.available = lambda: host.facilities.Facilities(False, False, False, True)
        with stops(), guard("+100MB") as run:
            shared = memguard.watch._supervisor.link.shared
            waiting = iter(functools.partial(getattr, shared, "breached"), 1)
            # One call of C makes the block, keeps it until the watcher has seen it, and drops it.
            all(zip(map(b"1".__mul__, [200 * MB]), map(sum, [waiting])))
        assert run.report.peak > 100 * MB
    """)


def test_without_proc_the_limit_falls_as_others_take_memory(script):
    script("""
        from memguard.host import portable
        host.facilities.available = lambda: host.facilities.Facilities(False, False, False, True)
        sys.frozen = True  # So that it is this process that asks the machine.
        with stops(), guard("+900MB") as run:
            most = host.used() + 150 * MB
            portable.all_ceilings = lambda held: [host.ceilings.Ceiling(most, most - held, "")]
            while memguard.watch._supervisor.link.shared.ceiling != most:
                time.sleep(0.01)
            hoard()
        assert run.report.budget.limit == most and "Other processes took" in repr(run.report)
    """)


def test_lightgbm_overshoots_the_users_limit_rather_than_crash(script):
    pytest.importorskip("lightgbm")
    script("""
        import lightgbm, numpy as np
        rows = np.random.default_rng(0).random((600, 200), dtype="float32")
        options = {"num_leaves": 300, "min_data_in_leaf": 2, "verbose": -1, "num_threads": 1}
        with stops(), guard("+60MB"):
            lightgbm.train(options, lightgbm.Dataset(rows, rows[:, 0].copy()), 3)
    """)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "pd.factorize(keys)",
        "pd.unique(keys)",
        "pd.Series(keys, copy=False).duplicated()",
        "pd.Index(keys, copy=False).is_unique",
        "pd.Index(keys, copy=False).get_indexer([1])",
        "frame.merge(frame, on='key')",
        "texts.to_numpy(zero_copy_only=False)",
    ],
)
def test_pandas_and_arrow_are_not_refused_what_would_crash_them(script, call):
    script(f"""
        import numpy as np, pandas as pd, pyarrow as pa
        keys = np.random.default_rng(0).permutation(3_000_000)
        frame, texts = pd.DataFrame({{"key": keys}}), pa.array(keys).cast(pa.string())
        from memguard.host import native
        native.release_unused()
        with stops(), guard("+45MB"):
            {call}
    """)


def test_imports_and_threads_start_with_little_room(script):
    script("""
        with guard("+70MB"):
            import numpy as np
            square = np.ones((300, 300))
            threads = [threading.Thread(target=time.sleep, args=[0.2]) for _ in range(30)]
            [thread.start() for thread in threads]
            assert (square @ square)[0, 0] == 300
    """)


def test_a_librarys_error_has_no_frame_of_the_guards(script):
    script("""
        import ctypes, traceback
        try:
            with guard():
                ctypes.CDLL("no such library")
        except OSError:
            ours = os.path.dirname(memguard.watch.__file__)
            assert sys.version_info < (3, 11) or ours not in traceback.format_exc()
    """)


def test_an_arena_that_arrow_maps_in_the_block_is_not_charged(script):
    script("""
        import numpy as np, pyarrow
        os.environ["MEM_LIMIT"] = str(host.used() + 1200 * MB)
        with guard():
            small = pyarrow.array(range(1000))
            filled = np.ones(50_000_000)
    """)


@pytest.mark.parametrize("used", range(0, 180, 30))
def test_under_a_real_limit_a_late_watcher_costs_nothing(used):
    """A list of 160 MB is reserved, and fills by 1 byte for each 4 that its items take."""
    limit, used = 200 * 10**6, used * 10**6
    shared = SharedState(limit=limit, ceiling=limit, refusable=Refusable.AT_ANY_LIMIT)
    mapped = used + 160 * 10**6 - used // 5
    allowed = thresholds.data_limit(shared, Status(used, 0, 0, mapped, 0, 1)) - mapped
    assert used + allowed * 1.25 < limit - 10 * 10**6


def test_unlisted_code_is_limited_only_when_the_system_is_about_to_kill():
    def limit(used, **more):
        shared = SharedState(limit=200 * 10**6, real_limit=400 * 10**6, ceiling=600 * 10**6, **more)
        return thresholds.data_limit(shared, Status(used * 10**6, 0, 0, used * 10**6, 0, 1))

    assert limit(190) is limit(450) is limit(520) is limit(560, has_swap=1) is None
    assert limit(535) == limit(590) == 580 * 10**6


def test_a_slow_grower_at_the_limit_is_not_given_more(monkeypatch):
    shared = SharedState(limit=10**9, ceiling=10**9, has_rlimit=1, soft=10**8)
    poller, clock = MemoryPoller(0, shared, FileLock(None), print), itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    for pages in range(1, 9):
        poller._grant_if_stalled(Status(pages * 4096, 0, 0, 10**8, 0, 1), 10**8)
    assert not shared.granted
    for _ in range(4):
        poller._grant_if_stalled(Status(0, 0, 0, 10**8, 0, 1), 10**8)
    assert shared.granted > shared.soft


def test_the_reserve_is_small():
    assert thresholds.for_limit(600 * 10**6, 0).stop >= 0.8 * 600e6
    assert thresholds.for_limit(16 * 10**9, 0).stop >= 15.5e9
    for room in (-(10**9), 0, 10**6, 10**8, 10**12):
        at = thresholds.for_limit(10**9 + room, 10**9)
        assert 10**9 < at.stop < at.refusal <= at.limit
