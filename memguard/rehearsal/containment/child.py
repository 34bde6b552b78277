"""The child's side: cut every tie to the outside, do the work and leave without cleaning up."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from memguard.host.forks import ForkMemory, MemoryMap, volunteer_for_oom_kill
from memguard.rehearsal.containment import (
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
from memguard.rehearsal.containment.channel import Kind, Sender
from memguard.rehearsal.containment.outcomes import Blocked, How, Work

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Plan:
    work: Work
    memory: int
    sealed: bool
    nested: bool


@dataclass(frozen=True)
class Child:
    plan: Plan
    sender: Sender
    null: int  # /dev/null, opened for writing while that was still allowed
    memory: ForkMemory


_current: Child | None = None


def current() -> Child:
    if _current is None:
        raise RuntimeError("this works only inside a contained child")
    return _current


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


def live(plan: Plan, pipe: int, parent: int) -> NoReturn:
    """The whole life of a child. ``os._exit`` skips atexit handlers, finalizers and flushes."""
    try:
        sender = Sender(pipe)
        ending: tuple[How, str] = ("finished", "")
        try:
            _contain(plan, sender, parent)
            refusals.run_work(plan.work, functools.partial(sender.send, Kind.MESSAGE))
        except BaseException as error:
            caps.lift()
            ending = ("memory" if isinstance(error, MemoryError) else "crashed", describe(error))
        sender.send(Kind.END, ending)
    finally:
        os._exit(0)


def _contain(plan: Plan, sender: Sender, parent: int) -> None:
    global _current
    # Collecting inherited objects would copy their pages and run their finalizers.
    gc.freeze()
    caps.lift()
    _leave_signals_behind(parent)
    null = current().null if plan.nested else inherited.open_null()
    _current = Child(plan, sender, null, ForkMemory(os.getpid()))
    if not plan.nested:
        os.setsid()  # No terminal, no Ctrl-C, and one group to kill.
        volunteer_for_oom_kill()
        caps.forbid_core_dumps()
        memory_map = MemoryMap()
        inherited.make_mappings_private(memory_map.shared_writable(), copy_up_to=plan.memory // 4)
        caps.tame_native_libraries(memory_map.libraries())
    inherited.detach_descriptors(null, keep=sender.descriptor)
    if plan.sealed:
        seccomp.seal(nested=plan.nested)
    if not plan.nested:
        silence.silence_output()
        writes.discard_writes(null)
        arrow_files.discard_arrow_writes()
        shared_memory.keep_private(sealed=plan.sealed)
        refusals.refuse_input()
        if plan.sealed:
            refusals.refuse_reaching_out()
        refusals.listen(writes.AUDITED)
        caps.make_room_for_python_threads()
    caps.set_room(plan.memory)


def _leave_signals_behind(parent: int) -> None:
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    with contextlib.suppress(ValueError):
        signal.set_wakeup_fd(-1)
    fatal = {signal.SIGTERM, signal.SIGVTALRM}  # The supervisor ends children with these.
    for number in {*forking.python_handlers(), *fatal, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, fatal)
