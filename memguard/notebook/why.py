"""``%memguard why``: keeping a record of every cell that runs, and explaining the last death."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType
from typing import Any

from memguard import settings, watch
from memguard.errors import OptionError
from memguard.notebook.identity import owner_of
from memguard.notebook.live import show
from memguard.notebook.patching import patched
from memguard.notebook.running import outermost_result
from memguard.views import death as deaths
from memguard.views.model import Card
from memguard.watch.archive import Archive
from memguard.watch.death import Damaged
from memguard.watch.diary import Diary

_NAMELESS = (
    "Neither that kernel nor this one knows its notebook's name. It ran in the same folder, but"
    " may have been another notebook's."
)


def install(shell: Any, undo: ExitStack) -> None:
    """Say if the last kernel died, and keep a record for the next one."""
    recorder = _Recorder(shell)
    for event, callback in (("pre_run_cell", recorder.begin), ("post_run_cell", recorder.end)):
        shell.events.register(event, callback)
        undo.callback(shell.events.unregister, event, callback)
    shell.observe(recorder.on_exit, "exit_now")
    undo.callback(shell.unobserve, recorder.on_exit, "exit_now")
    undo.enter_context(patched(shell, "run_code", recorder.run_code))
    undo.callback(recorder.close)
    atexit.register(recorder.close)
    undo.callback(atexit.unregister, recorder.close)
    try:
        if settings.record():
            _announce(shell, _archive(shell))
    except OptionError as error:
        shell.show_usage_error(error)
    # The rest of the cell that loads the extension can die like any other.
    if result := outermost_result():
        recorder.begin(result.info)


def explain(shell: Any) -> None:
    archive, remarks = _archive(shell), []
    if not settings.record():
        remarks.append("Recording is off: `%config MemGuard.record = True` turns it on.")
    elif obstacle := archive.obstacle():
        remarks.append(
            f"No record can be kept in {archive.folder} ({obstacle}):"
            " `%config MemGuard.record_folder` names another place."
        )
    show(shell, _account(archive, tuple(remarks)))


def _account(archive: Archive, remarks: tuple[str, ...]) -> Card:
    entry = archive.latest()
    if entry is None:
        summary = (
            "no kernel of this notebook is known to have died. An ordinary restart leaves no"
            " record, nor does a kernel in which memguard was not loaded."
        )
        return Card("memguard", summary, quiet=True, notes=remarks)
    death = entry.death
    if isinstance(death, Damaged):
        summary = f"a kernel left a record that can't be read: {death}. It is {entry.path}."
        return Card("memguard", summary, quiet=True, notes=remarks)
    which = "The last kernel" if death.told in (None, archive.kernel) else "An earlier kernel"
    if not entry.is_certain:
        which, remarks = "A kernel in this folder", (_NAMELESS, *remarks)
    restarted = archive.has_restarted(death)
    return deaths.account(death, which=which, restarted=restarted, remarks=remarks)


def _announce(shell: Any, archive: Archive) -> None:
    archive.prune()
    entry = archive.latest()
    if entry is None or not entry.is_certain:
        return
    if isinstance(entry.death, Damaged):
        # It can't be marked as told, so it is mentioned only while it is news.
        with suppress(OSError):
            if time.time() - os.stat(entry.path).st_mtime < 3600:
                show(shell, _account(archive, ()))
    elif entry.death.told is None:
        archive.mark_told(entry)
        if entry.death.cause != "told to end":
            show(shell, deaths.line(entry.death))


def _archive(shell: Any) -> Archive:
    import platformdirs

    base = settings.record_folder() or platformdirs.user_state_dir()
    # A relative folder stays the same one wherever the cells move to.
    folder = os.path.join(shell.starting_dir, os.path.expanduser(base), "memguard")
    return Archive(folder, owner_of(shell))


class _Recorder:
    """Follows the outermost running cell. A fault here must never reach the user's cell."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._pid = shell, os.getpid()
        self._diary: Diary | None = None
        self._folder: str | None = None
        self._running: Any = None
        self._filename: str | None = None
        self._first_line = 0

    def begin(self, info: Any) -> None:
        # Magics such as %%capture run a cell within the cell, and keep it out of the history.
        if (self._running is not None and not info.store_history) or os.getpid() != self._pid:
            return
        with suppress(Exception):
            if not settings.record():
                return self.close()
            if self._diary is None or self._folder != settings.record_folder():
                self.close()
                self._folder = settings.record_folder()
                self._diary = watch.open_diary(_archive(self._shell))
            code = info.raw_cell
            self._running, self._filename = info, None
            # IPython drops leading blank lines, and makes one statement of a cell magic.
            body = code.lstrip()
            self._first_line = code.count("\n", 0, len(code) - len(body))
            if body.startswith("%%"):
                is_as_typed = body.startswith("%%memguard") and "--fix" not in body.split("\n")[0]
                self._first_line, self._filename = 0, None if is_as_typed else ""
            self._diary.begin(code, getattr(outermost_result(), "execution_count", None))

    def run_code(self, original: Callable[..., Any], code: Any, *args: Any, **kwargs: Any) -> Any:
        """IPython calls this for each top-level statement."""
        if self._diary and self._running and isinstance(code, CodeType):
            self._diary.await_watcher()
            self._filename = code.co_filename if self._filename is None else self._filename
            if code.co_filename == self._filename:
                lines = (line for start, _, line in code.co_lines() if line and start)
                self._diary.reach(self._first_line + next(lines, code.co_firstlineno))
        return original(code, *args, **kwargs)

    def end(self, result: Any) -> None:
        if getattr(result, "info", self._running) is self._running and os.getpid() == self._pid:
            self._running = None
            if self._diary:
                self._diary.end()

    def on_exit(self, change: Any) -> None:
        """A restart sets ``exit_now`` even while a cell keeps the kernel from ending."""
        if change.new and self._diary:
            self._diary.leave()

    def close(self) -> None:
        if self._diary and os.getpid() == self._pid:
            self._diary.leave()
        self._diary = self._running = None
