"""Native code that calls back into Python, and the callback that the guard puts into NumPy."""

import pytest


def test_no_stop_is_raised_in_a_callback_from_c(script):
    """ctypes would print the error, and hand qsort a result that isn't there."""
    script("""
        import ctypes
        numbers, kept = (ctypes.c_int * 60)(*range(60, 0, -1)), []
        pointer = ctypes.POINTER(ctypes.c_int)

        @ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer)
        def compare(first, second):
            kept.append(b"1" * MB)
            time.sleep(0.002)
            return first[0] - second[0]

        with stops(), guard("+60MB"):
            ctypes.CDLL(None).qsort(numbers, 60, 4, compare)
            time.sleep(60)
        assert list(numbers) == list(range(1, 61)) and len(kept) > 100
    """)


def test_a_stop_passes_through_listed_native_code(script):
    script("""
        import numpy as np, pandas as pd
        for call in (pd.Series([1]).map, lambda f: np.vectorize(f)([1]), lambda f: max("a", key=f)):
            with stops(), guard("+100MB") as run:
                call(hoard)
            assert run.report.peak < 150 * MB
    """)


def test_numpy_is_guarded_from_the_moment_that_it_is_imported(script):
    script("""
        with stops(), guard("+200MB") as run:
            import numpy as np
            np.ones(80_000_000)
        assert run.report.peak < 100 * MB and run.report.stop.requested == 640 * MB
    """)


def test_numpy_is_guarded_again_soon_after_many_small_arrays(script):
    script("""
        import numpy as np
        with stops(), guard("+200MB") as run:
            for _ in range(50_000):
                np.zeros(3)
            time.sleep(1)
            np.ones(80_000_000)
        assert run.report.peak < 100 * MB
    """)


def test_an_error_from_a_signal_handler_in_the_allocator_is_not_lost(script):
    script("""
        import ctypes, numpy as np

        def time_is_up(number, frame):
            raise TimeoutError(frame.f_code.co_name)

        signal.signal(signal.SIGALRM, time_is_up)
        values, results = np.ones(10), []
        # All in C, so that the allocator's is the first Python code to run after the signal.
        raise_signal = ctypes.PyDLL(None)["raise"]
        steps = map(np.add, map(raise_signal, [signal.SIGALRM]), [values])
        try:
            with guard("+200MB"):
                results.extend(steps)
                time.sleep(60)
        except TimeoutError as error:
            assert error.args == ("_on_malloc",), error
        assert results[0].tolist() == [1] * 10 and memguard.last_report().outcome == "failed"
    """)


def test_endless_recursion_with_arrays_stays_a_recursion_error(script):
    script("""
        import numpy as np

        def deeper(values):
            return deeper(values + 1)

        try:
            with guard("+200MB"):
                deeper(np.ones(3))
        except RecursionError:
            assert memguard.last_report().outcome == "failed"
    """)


def test_another_threads_library_is_not_refused_memory(script):
    script("""
        import lzma
        from concurrent.futures import ThreadPoolExecutor
        began = []

        def compress():
            while not began:
                time.sleep(0.01)
            began.append(lzma.compress(b"short", preset=9))

        done = ThreadPoolExecutor(1).submit(compress)
        time.sleep(0.1)
        with guard("+300MB"):
            began.append(True)
            time.sleep(1)
        done.result()
    """)


@pytest.mark.parametrize("pool", ["get_context('fork').Pool(2)", "ThreadPool(2)"])
@pytest.mark.parametrize("call", ["pool.map(hoard, range(9))", "list(pool.imap(hoard, range(9)))"])
def test_a_stopped_pool_does_not_leave_its_caller_waiting(script, pool, call):
    """Off the main thread, as on Windows, no signal can end the wait."""
    script(f"""
        from concurrent.futures import ThreadPoolExecutor
        from multiprocessing import get_context
        from multiprocessing.pool import ThreadPool

        def work():
            with stops(), guard("+200MB"), {pool} as pool:
                {call}

        ThreadPoolExecutor(1).submit(work).result(50)
    """)
