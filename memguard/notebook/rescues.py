"""Keeping the kernel ready to save its variables, as long as the setting ``rescue`` is on."""

from __future__ import annotations

import atexit
import functools
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType
from typing import TYPE_CHECKING, Any

from memguard import settings, watch
from memguard.errors import OptionError
from memguard.host import facilities, machine_code
from memguard.notebook import history
from memguard.notebook.patching import patched
from memguard.notebook.why import archive_of
from memguard.watch import frames
from memguard.watch.archive import Archive
from memguard.watch.link import Link, ProcessLink

if TYPE_CHECKING:
    from memguard.rescue.handlers import Handlers

_DOTTED = re.compile(r"\w+(?:\.\w+)+")
_IMPORT = re.compile(r"\bimport[ \t].*")


def is_possible() -> bool:
    return sys.platform == "linux" and facilities.available().proc and machine_code.can_run()


def install(shell: Any, undo: ExitStack) -> None:
    """Be ready from now on, until the extension is unloaded or the kernel is asked to end."""
    rescues = _Rescues(shell)
    undo.enter_context(patched(shell, "run_code", rescues.run_code))
    shell.observe(rescues.disarm, "exit_now")
    undo.callback(shell.unobserve, rescues.disarm, "exit_now")
    atexit.register(rescues.disarm)
    undo.callback(atexit.unregister, rescues.disarm)
    undo.callback(rescues.disarm)
    try:
        settings.rescue()
    except OptionError as error:
        shell.show_usage_error(error)
    rescues.follow_setting()


class _Rescues:
    """Arms the rescue, and tells the saver what it needs to know of the shell."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._pid, self._request = shell, os.getpid(), None
        self.namespace = shell.user_ns
        self.statement: CodeType | None = None
        self._handlers: Handlers | None = None
        self._link: Link | None = None

    def run_code(self, original: Callable[..., Any], code: Any, *args: Any, **kwargs: Any) -> Any:
        self.statement = code if isinstance(code, CodeType) else None
        self.follow_setting()
        return original(code, *args, **kwargs)

    def follow_setting(self) -> None:
        """Arm or disarm. A fault here must never reach the user's cell."""
        if os.getpid() != self._pid:
            return
        # Only the thread that serves a request can tell which it is.
        self._request = getattr(self._shell, "parent_header", None)
        with suppress(Exception):
            if settings.rescue() and is_possible():
                return self._arm(watch.watcher_link())
        self.disarm()

    def archive(self) -> Archive:
        return archive_of(self._shell)

    def _arm(self, link: Link) -> None:
        if link is self._link or not isinstance(link, ProcessLink):
            return
        # It is imported now, since there will be no memory to spare for that.
        from memguard.rescue.saver import Saver

        self._link, state = link, link.shared.rescue
        self._handlers = handlers = _handlers()
        if handlers:
            handlers.on_resume = Saver(self, state, handlers.end_process).resume
            handlers.arm(state, link.wake_descriptor)

    def disarm(self, change: object = None) -> None:
        if self._handlers:
            self._handlers.disarm()
        self._handlers = self._link = None

    def names(self) -> list[str]:
        names = [name for name in list(self.namespace) if type(name) is str]
        is_special = re.compile(r"__\w+__").fullmatch
        return [n for n in names if not is_special(n) and not history.is_ipythons(self._shell, n)]

    def submodules(self, module: str) -> list[str]:
        cells = self._shell.history_manager.input_hist_raw
        lines = (line for cell in cells for line in _IMPORT.findall(cell))
        named = {name for line in lines for name in _DOTTED.findall(line)}
        return sorted(
            name for name in named if name.startswith(f"{module}.") and name in sys.modules
        )

    def tell(self, text: str) -> None:
        kernel = getattr(self._shell, "kernel", None)
        if kernel is None:
            print(text, file=sys.__stderr__, flush=True)
            return
        # A halted thread may have sent half a message, which this one would be added to.
        sending = sys._current_frames()[kernel.iopub_thread.thread.ident]
        if any(frames.module(frame).startswith("zmq") for frame in frames.stack(sending)):
            return
        content = {"name": "stderr", "text": f"{text}\n"}
        kernel.session.send(kernel.iopub_thread.socket, "stream", content, self._request)


@functools.cache
def _handlers() -> Handlers | None:
    from memguard.rescue.handlers import Handlers

    with suppress(OSError):
        return Handlers()
    return None
