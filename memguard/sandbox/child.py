"""The child's side: cut every tie to the outside, do the work and leave without cleaning up.

``live`` is the life of a forked child. ``spawned_child`` uses the same parts.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from memguard.host.forks import ForkMemory, MemoryMap, SpawnedMemory, volunteer_for_oom_kill
from memguard.sandbox import (
    arrow_files,
    caps,
    cutoff,
    forking,
    inherited,
    libc,
    refusals,
    seccomp,
    shared_memory,
    silence,
    writes,
)
from memguard.sandbox.channel import Kind, Sender
from memguard.sandbox.outcomes import Blocked, How, Work

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class ChildPlan:
    """A child's work, and the memory that it may add. A nested child is a fork's fork."""

    work: Work
    memory: int
    nested: bool


@dataclass(frozen=True)
class Child:
    """What a running child knows of itself."""

    plan: ChildPlan
    sender: Sender
    null: int  # /dev/null, opened for writing while that was still allowed
    memory: ForkMemory | SpawnedMemory


_current: Child | None = None


def current() -> Child:
    if _current is None:
        raise RuntimeError("this works only inside a contained child")
    return _current


def become(child: Child) -> None:
    global _current
    _current = child


def allow_memory(extra: int) -> None:
    """Refuse allocations that go more than ``extra`` beyond now.

    A spawned child's parent holds it to that too, within the cap on all that it holds.
    """
    memory = current().memory
    caps.set_room(extra)
    if isinstance(memory, SpawnedMemory):
        current().sender.send(Kind.MEMORY_CAP, memory.count_from_now() + extra)


@contextlib.contextmanager
def memory_apart(most: int, then: int) -> Iterator[None]:
    """Let the block take ``most`` on top of this child's cap, and allow ``then`` after it."""
    child = current()
    before = child.memory.ceiling()
    allow_memory(most)
    if child.plan.nested:
        child.sender.send(Kind.MORE_MEMORY, most)
    try:
        yield
    finally:
        allow_memory(then)
        if child.plan.nested:
            child.sender.send(Kind.MORE_MEMORY, min(child.memory.ceiling() - before - most, 0))


def extend_time(seconds: float) -> None:
    """Move the deadline of every waiting parent. A negative number takes time back."""
    current().sender.send(Kind.MORE_TIME, float(seconds))


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the time that this takes, up to ``IMPORT_SECONDS``, off every parent's clock."""
    started = time.monotonic()
    extend_import_time(cutoff.IMPORT_SECONDS)
    try:
        yield
    finally:
        extend_import_time(time.monotonic() - started - cutoff.IMPORT_SECONDS)


def extend_import_time(seconds: float) -> None:
    cutoff.allow_for_imports(seconds)
    current().sender.send(Kind.IMPORT_TIME, float(seconds))


def has_taken(share: float) -> bool:
    """Whether this is a child that has taken that share of its memory, copied pages included."""
    return _current is not None and taken_if_near(share) > _current.plan.memory * share


def taken_if_near(share: float) -> int:
    """What this child has taken; 0 if that is surely under the share, which is cheaper to tell."""
    memory = current().memory
    return memory.measure() if memory.ceiling() > current().plan.memory * share else 0


def describe(error: BaseException) -> str:
    if isinstance(error, Blocked):
        return error.reason
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:500]


def cause_of_exit(code: int) -> tuple[How, str]:
    """The ending of a child that died without telling why."""
    if code == caps.OUT_OF_TIME:
        return "processor", "its processor time was up"
    if code >= 0:
        return "crashed", f"it exited with status {code}"
    return "crashed", f"it was ended by signal {-code} ({signal.strsignal(-code)})"


def live(plan: ChildPlan, pipe: int, parent: int) -> NoReturn:
    """The whole life of a fork. ``os._exit`` skips atexit handlers, finalizers and flushes."""
    try:
        sender = Sender(pipe)
        do_work(plan, sender, functools.partial(_contain_fork, plan, sender, parent))
    finally:
        os._exit(0)


def do_work(plan: ChildPlan, sender: Sender, prepare: Callable[[], None] = lambda: None) -> None:
    """Do the work, and tell the parent how it ended."""
    ending: tuple[How, str] = ("finished", "")
    try:
        prepare()
        refusals.run_work(plan.work, functools.partial(sender.send, Kind.MESSAGE))
    except BaseException as error:
        caps.lift()
        ending = ("memory" if isinstance(error, MemoryError) else "crashed", describe(error))
    sender.send(Kind.END, ending)


def _contain_fork(plan: ChildPlan, sender: Sender, parent: int) -> None:
    # Collecting inherited objects would copy their pages and run their finalizers.
    gc.freeze()
    caps.lift()
    leave_signals_behind(parent)
    null = current().null if plan.nested else inherited.open_null()
    become(Child(plan, sender, null, ForkMemory(os.getpid())))
    if not plan.nested:
        os.setsid()  # No terminal, no Ctrl-C, and one group to kill.
        volunteer_for_oom_kill()
        caps.forbid_core_dumps()
        memory_map = MemoryMap()
        inherited.make_mappings_private(memory_map.shared_writable(), copy_up_to=plan.memory // 4)
        caps.tame_native_libraries(memory_map.libraries())
    inherited.detach_descriptors(null, keep=sender.descriptor)
    seccomp.seal(nested=plan.nested, may_fork=not plan.nested)
    if not plan.nested:
        contain_python(null, sealed=True)
    caps.set_room(plan.memory)


def contain_python(null: int, *, sealed: bool) -> None:
    """Silence output, discard writes, and refuse input, programs and connections."""
    silence.silence_output()
    writes.discard_writes(null)
    arrow_files.discard_arrow_writes()
    shared_memory.keep_private(sealed=sealed)
    refusals.refuse_input()
    refusals.refuse_reaching_out()
    refusals.listen(writes.AUDITED)
    if not sealed:
        refusals.refuse_changes()
    caps.make_room_for_python_threads()


def leave_signals_behind(parent: int) -> None:
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    with contextlib.suppress(ValueError):
        signal.set_wakeup_fd(-1)
    # The supervisor, and the child's own timer, end it with these.
    fatal = {signal.SIGTERM, signal.SIGVTALRM, signal.SIGPROF}
    for number in {*forking.python_handlers(), *fatal, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, fatal)
