"""``%memguard why``: keeping a record of every cell that runs, and explaining the last death."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType
from typing import Any

from memguard import settings, watch
from memguard.errors import OptionError
from memguard.notebook.identity import owner_of
from memguard.notebook.patching import patched
from memguard.notebook.running import outermost_result
from memguard.rescue import store
from memguard.watch.archive import Archive
from memguard.watch.running_cell import RunningCell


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
        _announce(shell, archive_of(shell))
    except OptionError as error:
        shell.show_usage_error(error)
    # The rest of the cell that loads the extension can die like any other.
    if result := outermost_result():
        recorder.begin(result.info)


def explain(shell: Any) -> None:
    """Show why the last kernel died."""
    from memguard.notebook import death_cards

    death_cards.explain(shell, archive_of(shell))


def _announce(shell: Any, archive: Archive) -> None:
    entry = None
    if settings.record():
        archive.prune()
        entry = archive.latest()
    store.prune(getattr(entry and entry.death, "rescued", None))
    entry = entry if entry and entry.is_certain else None
    if entry or store.of_notebook(archive, None):
        from memguard.notebook import death_cards

        death_cards.announce(shell, archive, entry)


def archive_of(shell: Any) -> Archive:
    """The records of the shell's notebook."""
    import platformdirs

    base = settings.record_folder() or platformdirs.user_state_dir()
    # A relative folder stays the same one wherever the cells move to.
    folder = os.path.join(shell.starting_dir, os.path.expanduser(base), "memguard")
    return Archive(folder, owner_of(shell))


class _Recorder:
    """Follows the outermost running cell. A fault here must never reach the user's cell."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._pid = shell, os.getpid()
        self._running_cell: RunningCell | None = None
        self._folder: str | None = None
        self._info: Any = None
        self._filename: str | None = None
        self._first_line = 0

    def begin(self, info: Any) -> None:
        # Magics such as %%capture run a cell within the cell, and keep it out of the history.
        if (self._info is not None and not info.store_history) or os.getpid() != self._pid:
            return
        with suppress(Exception):
            if not settings.record():
                return self.close()
            if self._running_cell is None or self._folder != settings.record_folder():
                self.close()
                self._folder = settings.record_folder()
                self._running_cell = watch.track_running_cell(archive_of(self._shell))
            code = info.raw_cell
            self._info, self._filename = info, None
            # IPython drops leading blank lines, and makes one statement of a cell magic.
            body = code.lstrip()
            self._first_line = code.count("\n", 0, len(code) - len(body))
            if body.startswith("%%"):
                is_as_typed = body.startswith("%%memguard") and "--fix" not in body.split("\n")[0]
                self._first_line, self._filename = 0, None if is_as_typed else ""
            self._running_cell.begin(code, getattr(outermost_result(), "execution_count", None))

    def run_code(self, original: Callable[..., Any], code: Any, *args: Any, **kwargs: Any) -> Any:
        """Note the line of a top-level statement, and run it."""
        if self._running_cell and self._info and isinstance(code, CodeType):
            self._running_cell.await_watcher()
            self._filename = code.co_filename if self._filename is None else self._filename
            if code.co_filename == self._filename:
                lines = (line for start, _, line in code.co_lines() if line and start)
                self._running_cell.set_line(self._first_line + next(lines, code.co_firstlineno))
        return original(code, *args, **kwargs)

    def end(self, result: Any) -> None:
        if getattr(result, "info", self._info) is self._info and os.getpid() == self._pid:
            self._info = None
            if self._running_cell:
                self._running_cell.end()

    def on_exit(self, change: Any) -> None:
        """Note that the kernel was asked to end.

        A restart sets ``exit_now`` even while a cell keeps the kernel from ending.
        """
        if change.new and self._running_cell:
            self._running_cell.note_shutdown()

    def close(self) -> None:
        if self._running_cell and os.getpid() == self._pid:
            self._running_cell.note_shutdown()
        self._running_cell = self._info = None
