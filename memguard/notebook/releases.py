"""How much memory an action gives back: measured as it is done, or beforehand in a fork."""

from __future__ import annotations

import gc
from collections.abc import Callable

from memguard import host, sandbox
from memguard.host import native


def release_spare() -> None:
    """Collect garbage, and have the allocators return what they keep for reuse."""
    gc.collect()
    native.release_unused()


def freed_by(action: Callable[[], object]) -> int:
    """Do the action. The fall in used memory is negative where the action took some."""
    before = host.used()
    action()
    release_spare()
    return before - host.used()


def would_free(
    action: Callable[[], object], *, seconds: float, first: Callable[[], None] = lambda: None
) -> int | None:
    """What the action frees in a sandboxed fork, after ``first``. None if that can't be told.

    Only a trial sees every holder, such as a library's cache, and what the allocators then keep.
    """
    if not sandbox.available():
        return None

    def trial(send: Callable[[object], None]) -> None:
        # The sandbox hides the kernel's objects from the collector, and these may be garbage.
        gc.disable()
        gc.unfreeze()
        first()
        before = host.used_by_this_process()
        action()
        send(before - host.used_by_this_process())

    room = min(ceiling.free for ceiling in host.enforced_ceilings()) // 2
    ending = sandbox.run_contained(trial, seconds=seconds, memory=room)
    return next((size for size in ending.messages if isinstance(size, int)), None)
