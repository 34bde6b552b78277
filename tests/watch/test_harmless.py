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
            os.system("true")
        assert resource.getrlimit(kind) == (2**36, 2**37) and not memguard.last_report().notes
        with stops(), guard("+300MB"):
            resource.setrlimit(kind, (2**35, 2**35))
            b"x" * 600 * MB
        assert resource.getrlimit(kind) == (2**35, 2**35)
        with stops(), guard("+300MB") as run:
            b"x" * 600 * MB
        assert resource.getrlimit(kind) == (2**35, 2**35) and run.report.peak < 300 * MB
    """)


def test_what_the_guard_wraps_can_be_kept_and_mocked(script):
    script("""
        import json, pickle
        from unittest import mock
        with guard("+500MB"):
            assert pickle.loads(pickle.dumps(threading.Thread.start)) is threading.Thread.start
            kept = json.JSONDecoder().raw_decode
            (patch := mock.patch("json.JSONDecoder.raw_decode", return_value=(7, 1))).start()
        with guard("+500MB"):
            assert json.loads("1") == 7
        patch.stop()
        assert json.loads("1") == 1 and kept("[2]") == ([2], 3)
    """)


def test_a_librarys_warning_still_points_at_the_users_line(script):
    script("""
        import warnings, pandas as pd
        open("ragged.csv", "w").write("a,b\\n1,2\\n3,4,5\\n")
        with warnings.catch_warnings(record=True) as heard, guard():
            pd.read_csv("ragged.csv", on_bad_lines="skip", skipfooter=1)
        assert heard and {warning.filename for warning in heard} == {__file__}
    """)
