"""How a child ends, what arrives from it, and the state in which it leaves its parent."""

import contextlib
import ctypes
import errno
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest

from memguard.host.forks import data_size
from memguard.sandbox import (
    ChildEnding,
    allow_memory,
    available,
    extend_time,
    forking,
    run_contained,
    run_nested,
    seccomp,
)

pytestmark = pytest.mark.skipif(not available(), reason="needs seccomp")

MB = 10**6


def run(work, seconds=60, memory=200 * MB, **options):
    return run_contained(work, seconds=seconds, memory=memory, **options)


def run_inside(work, seconds=60, memory=200 * MB):
    outer = run(
        lambda send: send(run_nested(work, seconds=seconds, memory=memory)), memory=600 * MB
    )
    assert outer.how == "finished", outer
    return outer.messages[0]


@pytest.fixture(params=[run, run_inside])
def runner(request):
    return request.param


def hang(send):
    send(os.getpid())
    time.sleep(600)


def test_messages_arrive_in_order_as_they_were_when_sent(runner):
    def work(send):
        growing = [1]
        send(growing)
        growing.append(2)
        send(b"x" * 3 * MB)
        send(None)

    assert runner(work) == ChildEnding([[1], b"x" * 3 * MB, None], "finished", "")


def test_a_child_that_overruns_is_killed_and_reaped(runner):
    ending = runner(hang, seconds=1)
    assert (ending.how, ending.detail) == ("time", "it took more than 1 s")
    assert not psutil.pid_exists(ending.messages[0])


def test_a_child_that_never_stops_sending_still_runs_out_of_time():
    def chatter(send):
        while True:
            send(0)

    assert run(chatter, seconds=0.2).how == "time"


@pytest.mark.parametrize(
    ("act", "detail"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda: sys.exit(4), "SystemExit: 4"),
        (lambda: os._exit(3), "it exited with status 3"),
        (lambda: ctypes.string_at(0), "it was ended by signal 11 (Segmentation fault)"),
        (os.abort, "it was ended by signal 6 (Aborted)"),
        (input, "it asks for input"),
    ],
)
def test_a_crash_is_named_and_earlier_messages_arrive(runner, act, detail):
    assert runner(lambda send: (send("before"), act())) == ChildEnding(
        ["before"], "crashed", detail
    )


def test_a_message_that_the_parent_cannot_unpickle_is_a_crash():
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    ending = run(lambda send: (send(1), send(Unreadable())))
    assert (ending.messages, ending.how) == ([1], "crashed")
    assert "could not be read: ValueError" in ending.detail


def test_nested_children_each_start_from_the_same_state():
    state = []

    def change(send):
        state.append(1)
        send((len(state), random.random()))

    def work(send):
        for _ in range(2):
            send(run_nested(change, seconds=60, memory=50 * MB).messages)

    assert run(work).messages == [[(1, random.random())]] * 2
    assert state == []


def test_extra_time_reaches_every_waiting_parent():
    def slow(send):
        extend_time(60)
        time.sleep(1.5)

    def work(send):
        send(run_nested(slow, seconds=1, memory=50 * MB).how)

    assert run(work, seconds=1) == ChildEnding(["finished"], "finished", "")


@pytest.mark.parametrize(
    "call",
    [lambda: allow_memory(1), lambda: extend_time(1), lambda: run_nested(id, seconds=1, memory=1)],
)
def test_the_calls_for_a_child_refuse_to_touch_the_parent(call):
    with pytest.raises(RuntimeError, match="only inside a contained child"):
        call()


def test_a_huge_allocation_is_refused_and_tells_its_size(runner):
    ending = runner(lambda send: np.empty(10**9 // 8))
    assert ending.how == "memory"
    assert "954. MiB" in ending.detail


def test_allow_memory_moves_the_limit_both_ways():
    def work(send):
        for extra in (2000 * MB, 10 * MB):
            allow_memory(extra)
            try:
                send(np.empty(1000 * MB, "u1").size)
            except MemoryError:
                send("refused")

    assert run(work).messages == [1000 * MB, "refused"]


def test_copy_on_write_pages_count(runner):
    inherited = np.ones(150 * MB, "u1")
    ending = runner(lambda send: (inherited.fill(2), time.sleep(600)), memory=50 * MB)
    assert (ending.how, ending.detail) == ("memory", "it used more than 50 MB")
    assert inherited.max() == 1


def test_reading_inherited_pages_and_churning_temporaries_do_not_count():
    inherited = np.ones(150 * MB, "u1")

    def work(send):
        for _ in range(6):
            send(len(b"x" * 40 * MB) + int(inherited.max()))

    assert run(work, memory=70 * MB).how == "finished"


@pytest.mark.parametrize("told_late", [False, True])
def test_the_outer_cap_covers_child_and_grandchild_together(told_late):
    def slow_fork(fork=forking.fork):
        if pid := fork():
            time.sleep(0.6)
        return pid

    def fill_and_wait(send):
        send(len(_kept := b"x" * 70 * MB))
        time.sleep(600)

    def work(send):
        send(len(_kept := b"x" * 70 * MB))
        if told_late:
            forking.fork = slow_fork
        run_nested(fill_and_wait, seconds=60, memory=100 * MB)

    assert run(work, memory=100 * MB).how == "memory"


def test_thread_stacks_do_not_use_up_the_room(runner):
    def work(send):
        barrier = threading.Barrier(41)
        for _ in range(40):
            threading.Thread(target=barrier.wait).start()
        send(np.empty(25 * MB, "u1").size)
        barrier.wait()

    assert runner(work, memory=30 * MB) == ChildEnding([25 * MB], "finished", "")


def test_the_child_has_its_own_room_under_a_guards_limit():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    tight = (data_size() + 20 * MB, before[1])
    resource.setrlimit(resource.RLIMIT_DATA, tight)
    try:
        ending = run(lambda send: send(np.empty(150 * MB, "u1").size))
        assert resource.getrlimit(resource.RLIMIT_DATA) == tight
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert ending.messages == [150 * MB]


def test_the_child_is_the_oom_killers_first_choice_and_dumps_no_core(runner):
    def work(send):
        send(Path("/proc/self/oom_score_adj").read_text())
        send(resource.getrlimit(resource.RLIMIT_CORE)[1] <= 1)

    assert runner(work).messages == ["1000\n", True]


def parent_state():
    native = (ctypes.c_long * 32)()
    ctypes.CDLL(None).sigaction(signal.SIGINT, None, native)
    return (
        sorted(os.listdir("/proc/self/fd")),
        [signal.getsignal(number) for number in signal.valid_signals()],
        native[0],
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        {child.pid for child in psutil.Process().children()},
        list(warnings.filters),
        dict(os.environ),
        random.getstate(),
        resource.getrlimit(resource.RLIMIT_DATA),
        [line for line in Path("/proc/self/status").read_text().split("\n") if "Seccomp" in line],
        Path("/proc/self/oom_score_adj").read_text(),
    )


def test_the_parent_is_left_as_it_was(runner):
    done = threading.Event()
    threading.Thread(target=done.wait).start()  # Python 3.12 warns of a fork beside a thread.
    # A native handler behind Python's back, as polars installs one.
    c_library = ctypes.CDLL(None)
    c_library.signal(signal.SIGINT, c_library.getpid)
    try:
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("always")
            before = parent_state()
            available.cache_clear()
            runner(lambda send: None)
            runner(hang, seconds=0.05)
            assert parent_state() == before
    finally:
        done.set()
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
    assert shown == []


def test_what_a_fork_hook_prints_shows_only_if_it_is_the_parents():
    code = """
import os
from memguard.sandbox import run_contained
for moment in ("before", "after_in_child", "after_in_parent"):
    os.register_at_fork(**{moment: lambda text=moment: os.write(2, text.encode() + b" ")})
assert run_contained(lambda send: None, seconds=60, memory=10**8).how == "finished"
os.write(2, b"later")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr == "before after_in_parent later"


def test_a_failed_fork_is_an_ending(monkeypatch):
    def no_memory():
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(os, "fork", no_memory)
    before = parent_state()
    detail = "it could not be started: [Errno 12] Cannot allocate memory"
    assert run(hang) == ChildEnding([], "crashed", detail)
    assert parent_state() == before


def test_the_work_never_runs_if_the_seal_fails(monkeypatch):
    def refuse(**_):
        raise OSError(errno.EINVAL, "no filter")

    monkeypatch.setattr(seccomp, "seal", refuse)
    assert run(hang) == ChildEnding([], "crashed", "OSError: [Errno 22] no filter")


def test_a_parent_that_ignores_sigchld_gets_its_ending(runner):
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert runner(lambda send: send(1)) == ChildEnding([1], "finished", "")
    finally:
        signal.signal(signal.SIGCHLD, previous)


@contextlib.contextmanager
def waiting_parent():
    """A separate Python, with a child and a grandchild that hang."""
    code = """if True:
        import signal, sys, time
        from memguard.sandbox import run_contained, run_nested
        signal.signal(signal.SIGINT, signal.default_int_handler)
        caps = {"seconds": 60, "memory": 10**8}
        try:
            run_contained(lambda _: run_nested(lambda _: time.sleep(60), **caps), **caps)
        except KeyboardInterrupt:
            sys.exit(42)
    """
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        while len(family := psutil.Process(parent.pid).children(recursive=True)) < 2:
            assert parent.poll() is None
            time.sleep(0.02)
        yield parent, family


def test_an_interrupt_propagates_and_leaves_not_even_a_zombie():
    with waiting_parent() as (parent, family):
        parent.send_signal(signal.SIGINT)
        assert parent.wait(30) == 42
        assert not any(process.is_running() for process in family)


def test_an_interrupt_during_the_fork_is_not_lost(monkeypatch):
    def interrupted_fork(real=os.fork):
        if pid := real():
            signal.raise_signal(signal.SIGINT)
        return pid

    monkeypatch.setattr(os, "fork", interrupted_fork)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    before = parent_state()
    with pytest.raises(KeyboardInterrupt):
        run(hang)
    assert parent_state() == before
    signal.signal(signal.SIGINT, previous)


def test_children_die_with_their_parent():
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    with waiting_parent() as (parent, family):
        parent.kill()
        deadline = time.monotonic() + 20
        while any(map(is_alive, family)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
