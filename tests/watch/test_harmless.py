"""Code that has nothing to do with memory behaves under the guard as it does without."""


def test_an_error_that_only_mentions_memory_stays_what_it_is(script):
    script("""
        import sqlite3
        from concurrent.futures import Future

        def fail(error):
            future = Future()
            future.set_exception(error)
            future.result()

        class ClientError(Exception):
            pass

        for kind, call in [
            (KeyError, lambda: {}["Out of memory"]),
            (ValueError, lambda: float("out of memory")),
            (sqlite3.Error, lambda: sqlite3.connect(":memory:").execute("drop table bad_alloc")),
            (ClientError, lambda: fail(ClientError("failed to allocate an address"))),
        ]:
            try:
                with guard("+500MB"):
                    call()
            except kind:
                assert memguard.last_report().outcome == "failed"
            else:
                raise AssertionError(kind)

        with stops(), guard("+500MB"):
            fail(RuntimeError("Allocator: can't allocate memory for 'x'"))
        assert "RuntimeError: Allocator: can't allocate" in " ".join(memguard.last_report().notes)
    """)


def test_a_data_limit_that_the_code_sets_is_kept(script):
    script("""
        kind = resource.RLIMIT_DATA
        before = resource.getrlimit(kind)
        with guard("+300MB"):
            assert resource.getrlimit(kind) == before
            resource.setrlimit(kind, (2**36, 2**37))
            assert resource.getrlimit(kind) == (2**36, 2**37)
            assert resource.prlimit(0, kind)[0] < 2**36
            os.system("true")
        assert resource.getrlimit(kind) == (2**36, 2**37) and not memguard.last_report().notes
        with stops(), guard("+300MB"):
            resource.setrlimit(kind, (2**35, 2**35))
            b"x" * 600 * MB
        assert resource.getrlimit(kind) == (2**35, 2**35)
    """)


def test_what_the_guard_wraps_can_be_kept_and_pickled(script):
    script("""
        import functools, inspect, mmap, pickle
        with guard("+500MB"):
            for value in (mmap.mmap, threading.Thread.start):
                assert pickle.loads(pickle.dumps(value)) is value
            assert repr(os.system) == "<built-in function system>"
            assert str(inspect.signature(os.system)) == "(command)"
            job = functools.partial(os.system, "true")

            class Shell:
                run = os.system

        assert pickle.loads(pickle.dumps(job)).func is os.system
        assert job() == Shell().run("true") == 0
    """)


def test_a_mock_that_spans_runs(script):
    script("""
        from unittest import mock
        real, patch = os.system, mock.patch("os.system")
        with guard("+500MB"):
            patch.start()
        with guard("+500MB"):
            os.system("false")
            assert os.system.call_count == 1
            patch.stop()
        assert os.system is real
    """)
