"""The spawned child's side: contain itself, then do each piece of work that its parent sends."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from memguard.host.forks import SpawnedMemory, volunteer_for_oom_kill
from memguard.sandbox import caps, child, native_code, seccomp, system_limits, writes
from memguard.sandbox.channel import Kind, Receiver, Sender

GREETING = b"memguard's rehearsal\n"


@dataclass(frozen=True)
class Setup:
    """How a spawned child is to contain itself: see ``SpawnedChild``."""

    memory: int
    sealed: bool
    any_native_code: bool
    parent: int


_from_parent: Iterator[Any] = iter(())


def ask(question: object) -> Any:
    """In a spawned child: the parent's answer."""
    child.current().sender.send(Kind.QUESTION, question)
    return next(_from_parent)


def serve() -> NoReturn:
    """The whole life of the child, which ends when its parent closes the pipe or kills it."""
    global _from_parent
    try:
        _from_parent, sender = _values(Receiver(os.dup(0))), Sender(os.dup(1))
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        os.write(sender.descriptor, b"\n" + GREETING)
        setup, paths = next(_from_parent)
        folder = os.getcwd()
        try:
            _contain(setup, null)
        except Exception as error:
            sender.send(Kind.END, ("crashed", child.describe(error)))
            raise
        sys.path[:] = paths
        sender.send(Kind.MESSAGE, os.getpid())
        for work, memory in _from_parent:
            plan = child.ChildPlan(work, memory, nested=False)
            child.become(child.Child(plan, sender, null, SpawnedMemory(os.getpid())))
            child.do_work(plan, sender)
            # The next piece of work starts as this one did.
            caps.end_after(None)
            caps.set_room(setup.memory)
            writes.forget_all()
            os.chdir(folder)
            gc.unfreeze()
            gc.collect()
    finally:
        os._exit(0)


def _values(receiver: Receiver) -> Iterator[Any]:
    while not receiver.closed:
        for _, value in receiver.read():
            yield value


def _contain(setup: Setup, null: int) -> None:
    caps.lift()
    if sys.platform != "win32":
        child.leave_signals_behind(setup.parent)
        volunteer_for_oom_kill()
        caps.forbid_core_dumps()
        caps.shrink_native_stacks()
    if setup.sealed:
        seccomp.seal(nested=False, may_fork=False)
    else:
        system_limits.restrict()
    child.contain_python(null, sealed=setup.sealed)
    if not (setup.sealed or setup.any_native_code):
        native_code.keep_from_writing()
    caps.set_room(setup.memory)
