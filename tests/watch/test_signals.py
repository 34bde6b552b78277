"""The watcher's signal may come at any moment of the guard's own work."""


def test_a_signal_does_not_end_the_wait_for_the_boards_lock(script):
    script("""
        import subprocess
        from memguard.watch.shared_state import FileLock

        HOLDER = '''if True:
            import os, signal, time
            page = open("page", "w")
            os.lockf(page.fileno(), os.F_LOCK, 0)
            print("locked", flush=True)
            for _ in range(30):
                time.sleep(0.01)
                os.kill(os.getppid(), signal.SIGURG)
            print("done", file=page, flush=True)
        '''
        page, heard = open("page", "w"), []
        signal.signal(signal.SIGURG, lambda *_: heard.append(None))
        with subprocess.Popen([sys.executable, "-c", HOLDER], stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            assert FileLock(page.fileno()).acquire()
            assert heard and os.path.getsize("page")
    """)


def test_no_alarm_comes_once_the_users_handler_is_back(script):
    script("""
        heard, kept, set_handler = [], [], signal.signal

        def set_handler_slowly(number, handler):
            previous = set_handler(number, handler)
            time.sleep(0.1)
            return previous

        signal.signal(signal.SIGURG, lambda *_: heard.append(None))
        signal.signal = set_handler_slowly
        with stops(), guard("+300MB"):
            kept.append(b"1" * (240 * MB))
            time.sleep(60)
        assert heard == []
    """)


def test_a_stop_is_a_memory_limit_error_even_if_clearing_up_fails(script):
    script("""
        from memguard.watch import leftovers

        def fail(errors):
            raise OSError("no clearing up today")

        leftovers.release = fail
        with stops(), guard("+100MB") as run:
            hoard()
        assert "no clearing up today" in str(run.report)
        assert run.report.stop.code == "hoard()"

        with guard("+100MB") as run:
            pass
        assert run.report.outcome == "finished"
    """)


def test_a_pools_thread_that_has_just_finished_gets_no_stop(script):
    script("""
        from concurrent.futures import ThreadPoolExecutor
        from memguard.watch import interrupts

        began, may_end = threading.Event(), threading.Event()

        def task():
            began.set()
            may_end.wait()

        def finish_meanwhile(thread):
            may_end.set()
            first.result()
            time.sleep(0.1)

        pool = ThreadPoolExecutor(1)
        target = interrupts.StopTarget(None)
        first = pool.submit(task)
        began.wait()
        # The last thing that is asked before the stop is sent.
        interrupts._handled_in = finish_meanwhile
        assert target.stop_helpers(interrupts.Urgency.AT_STOP_THRESHOLD) and first.done()
        assert pool.submit(abs, -1).result(10) == 1
    """)


def test_a_native_handler_is_put_back(script):
    script("""
        import ctypes
        heard = []
        handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(heard.append)
        ctypes.CDLL(None).signal(signal.SIGURG, handler)
        with stops(), guard("+100MB"):
            hoard()
        signal.raise_signal(signal.SIGURG)
        assert heard == [signal.SIGURG]
    """)
