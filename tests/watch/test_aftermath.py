"""What a stop leaves behind, and what a report says."""

import itertools
import time

import pytest

from memguard.host import proc
from memguard.watch import leftovers
from memguard.watch.timeline import MOST_POINTS, Timeline


def test_partial_results_are_kept_and_temporaries_released(script):
    script("""
        def work():
            temporary = b"1" * (60 * MB)
            while True:
                rows.append(b"1" * MB)

        earlier, rows, before = b"1" * (5 * MB), [], host.used()
        try:
            with guard("+200MB") as run:
                work()
        except MemoryLimitError as error:
            kept_error = error
        stop = run.report.stop
        assert stop.code == "work()" and "rows" in str(kept_error)
        assert [name for name, _ in stop.partial_results] == ["rows"]
        assert abs(stop.partial_results[0][1] - len(rows) * MB) < 5 * MB
        assert abs(host.used() - before - len(rows) * MB) < 25 * MB
        with guard(1000):
            saved = len(rows)
            del rows
    """)


def test_a_stop_waits_for_a_finalizer_to_end(script):
    script("""
        class Handle:
            def __del__(self):
                kept.append(b"1" * (240 * MB))
                time.sleep(0.5)
                kept.append("released")

        kept = []
        with stops(), guard("+300MB"):
            Handle()
            time.sleep(60)
        assert kept[-1] == "released"
    """)


def test_among_many_variables_those_that_the_code_reaches_are_partial_results():
    variables = {"__name__": "__main__", **{f"older_{n}": [] for n in range(300)}}
    setup = """
by_function, by_method, by_name, untouched = ([b"1" * 2_000_000] for _ in range(4))
def helper(): [by_function.append(b"1" * 5_000_000) for _ in "a"]
def work(): helper()
class Feeder:
    def feed(self): by_method.append(b"1" * 4_000_000)
feeder = Feeder()
"""
    exec(setup, variables)
    code = "work(); feeder.feed(); by_name.append(1); globals()['made' + '_up'] = b'1' * 1_500_000"
    before = leftovers.Snapshot(variables, code)
    exec(code, variables)
    found = [name for name, _ in leftovers.partial_results(variables, before)]
    assert found == ["by_function", "by_method", "by_name", "made_up"]


def test_only_the_runs_own_processes_are_ended(script):
    script("""
        import subprocess
        older = subprocess.Popen(["sleep", "100"])
        with stops(), guard("+100MB") as run:
            own = subprocess.Popen(["sleep", "100"])
            hoard()
        assert (older.poll(), own.wait(5)) == (None, -signal.SIGKILL)
        assert run.report.stop.ended_processes == 1
        with guard("+100MB"):
            own = subprocess.Popen(["sleep", "100"])
        assert own.poll() is None
        assert resource.prlimit(own.pid, resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY
        older.kill(), own.kill(), older.wait(), own.wait()
    """)


def test_an_older_pool_is_held_back_but_survives(script):
    script("""
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as pool:
            worker = pool.apply(os.getpid)
            with stops(), guard("+200MB"):
                pool.apply(hoard)
            assert pool.apply(os.getpid) == worker
    """)


def test_forks_that_copy_shared_pages_are_stopped(script):
    script("""
        import multiprocessing
        block = bytearray(b"1" * (250 * MB))

        def copy(_):
            for offset in range(0, len(block), 4096):
                block[offset] = 2
            time.sleep(50)

        with stops(), guard("+300MB") as run:
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(copy, "ab", 1)
        assert run.report.peak < 400 * MB
    """)


def test_everything_is_restored(script):
    script("""
        import _imp, json, numpy as np, pyarrow as pa, pyarrow.compute
        from memguard.watch import numpy_allocator
        held = pa.allocate_buffer(1000)
        resource.setrlimit(resource.RLIMIT_DATA, (2**36, 2**37))
        signal.signal(signal.SIGURG, print)

        def state():
            owners = (_imp, json.JSONDecoder, pa.compute, threading.Thread)
            return (
                [dict(vars(owner)) for owner in owners],
                numpy_allocator.find()._functions[:],
                [signal.getsignal(number) for number in signal.valid_signals()],
                resource.prlimit(0, resource.RLIMIT_DATA),
                (pa.default_memory_pool().backend_name, pa.total_allocated_bytes()),
                (threading.excepthook, sys.gettrace(), threading.enumerate()),
            )

        with guard(watch_only=True):
            pass
        before = state()
        with guard("+100MB"):
            assert state() != before
        assert state() == before
        with stops(), guard("+100MB"):
            hoard()
        assert state() == before
    """)


@pytest.mark.slow
def test_many_stops_leave_nothing_behind(script):
    script("""
        import numpy as np

        def holdings():
            return os.listdir("/proc/self/fd"), os.listdir("/proc/self/task"), children()

        def stop(number):
            with stops(), guard("+20MB"):
                hoard() if number % 2 else np.ones(60_000_000)

        for number in range(10):
            stop(number)
        before = host.used(), holdings()
        for number in range(200):
            stop(number)
        assert host.used() - before[0] < 3 * MB
        assert holdings() == before[1]
    """)


def test_the_kernel_is_not_left_clamped_if_the_watcher_dies(script):
    script("""
        import subprocess
        # It tells whether the limit is on, and then ends the watcher. Such code isn't listed.
        SPY = '''if True:
            import os, resource, signal, sys, time
            def await_limit(is_set):
                kind, none = resource.RLIMIT_DATA, resource.RLIM_INFINITY
                while (resource.prlimit(os.getppid(), kind)[0] != none) != is_set:
                    time.sleep(0.01)
            await_limit(True)
            os.kill(int(sys.argv[1]), signal.SIGKILL)
            await_limit(False)
            open("lifted", "w")
        '''
        with guard():
            pass
        spy = subprocess.Popen([sys.executable, "-c", SPY, str(*children())])
        with stops(), guard("+300MB") as run:
            while not os.path.exists("lifted"):
                time.sleep(0.01)
            kept = [time.sleep(0.0002) or b"1" * MB for _ in range(900)]
        assert "watcher process ended" in run.report.notes[-1] and spy.wait() == 0
        for _ in range(2):
            with stops(), guard("+300MB") as run:
                b"1" * (500 * MB)
            assert run.report.peak < 100 * MB
            assert not any("watcher" in note for note in run.report.notes)
            os.kill(*children(), signal.SIGKILL)
            while any(map(host.proc.status, children())):
                time.sleep(0.01)
            time.sleep(0.1)
    """)


def test_the_watcher_ends_with_the_kernel(script):
    code = """
        with guard():
            print(*children(), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    watcher, deadline = int(script(code, status=-9)), time.monotonic() + 20
    while proc.status(watcher) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert proc.status(watcher) is None


def test_a_retired_watcher_ends_after_the_last_run(script):
    script("""
        with guard():
            memguard.watch.shut_down_when_idle()
            assert children()
        assert not children()
    """)


def test_the_watcher_is_small_and_sleeps_between_runs(script):
    script("""
        with guard():
            time.sleep(0.2)
        [watcher] = children()
        status = host.proc.status(watcher)
        # The interpreter's file is shared with the kernel, and its size differs between builds.
        assert status.used < 8.4 * MB

        def wakes():
            time.sleep(0.5)
            text = host.proc.read(f"/proc/{watcher}/status")
            return host.proc.field(text, b"voluntary_ctxt_switches:")

        assert any(wakes() == wakes() for _ in range(5))
    """)


def test_the_peak_includes_a_spike_under_the_gil(script):
    script("""
        with guard(watch_only=True) as run:
            len(b"1" * (150 * MB))
        report = run.report
        assert abs(report.peak - 150 * MB) < 8 * MB and abs(report.kept) < 8 * MB
        assert max(used for _, used in report.timeline) - report.timeline[0][1] == report.peak
    """)


def test_the_timeline_goes_on_while_the_gil_is_held(script):
    script("""
        import ctypes
        with guard() as run:
            ctypes.PyDLL(None).sleep(2)
        times = [seconds for seconds, _ in run.report.timeline]
        assert times == sorted(times) and (times[0], times[-1]) == (0, run.report.seconds)
        assert sum(0.2 < seconds < 1.8 for seconds in times) >= 5
    """)


def test_a_long_timeline_is_bounded_and_keeps_its_peak():
    timeline = Timeline()
    for step in range(100_000):
        timeline.add(step * 0.1, 999 if step == 4321 else step % 7)
    times = [seconds for seconds, _ in timeline.points]
    assert MOST_POINTS // 2 <= len(times) <= MOST_POINTS
    assert (432.1, 999) in timeline.points
    assert max(b - a for a, b in itertools.pairwise(times)) < 100


def test_only_a_cell_that_caught_its_refusal_is_told_of_watch_only(script):
    script("""
        import numpy as np
        for allocate in (lambda: np.ones(10**8), lambda: b"x" * 8 * 10**8):
            with stops(), guard("+300MB"):
                try:
                    allocate()
                except MemoryError:
                    pass
            assert "watch_only" in repr(memguard.last_report())
            with stops(), guard("+300MB"):
                allocate()
            assert "watch_only" not in repr(memguard.last_report())
    """)


def test_the_look_at_many_variables_runs_no_code_of_a_metaclass():
    asked = []

    class Nosy(type):
        def __getattribute__(cls, name):
            asked.append(name)
            return super().__getattribute__(name)

    kind = Nosy("Lazy", (), {"__module__": "__main__"})
    variables = {"kind": kind, "one": kind(), **{f"older_{n}": n for n in range(300)}}
    asked.clear()
    leftovers.Snapshot(variables, "kind, one")
    assert asked == []
