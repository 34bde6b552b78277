"""The saving thread's work: one step after another, any of which may hang or crash.

The watcher then interrupts the thread, and ``resume`` is called again on top of the lost step.
"""

from __future__ import annotations

import errno
import functools
import gc
import math
import os
import signal
import sys
import time
import types
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from memguard import settings, watch
from memguard.cells.functions import package_of
from memguard.errors import OptionError
from memguard.rescue import builders, index, store
from memguard.rescue.in_use import names_in_use
from memguard.rescue.memo import Memo
from memguard.rescue.parts import Call
from memguard.rescue.pickler import Pickler
from memguard.rescue.reductions import Unsavable, module_name
from memguard.rescue.variable_file import VariableFile, to_leave_free
from memguard.watch import record_files
from memguard.watch.archive import Archive
from memguard.watch.rescue_state import Interruption, RescueState

NO_MEMORY = "saving it needed more memory than was left"
_INTERRUPTED = {
    Interruption.TIME: "saving it took too long",
    Interruption.MEMORY: NO_MEMORY,
    Interruption.CRASH: "saving it crashed",
}
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
# What is saved first needs no memory, and a table that is saved makes room for the rest.
_DEFINITION, _CONSTANT, _TABLE, _VIEW, _CONTAINER, _OTHER = range(6)
_AMPLE_ROOM = 10**9
_RECURSION_LIMIT = 6000
# For ZeroMQ's own thread to send the last message.
_SENDING_SECONDS = 0.05


class Notebook(Protocol):
    """What the saver needs of the shell."""

    namespace: dict[str, Any]
    # The running cell's top-level statement.
    statement: types.CodeType | None

    def archive(self) -> Archive: ...

    def names(self) -> list[str]:
        """The user's own variables."""

    def submodules(self, module: str) -> list[str]:
        """Those that cells have imported under this name."""

    def tell(self, text: str) -> None:
        """Print under the running cell, with no help from another thread."""


class _Step(NamedTuple):
    run: Callable[[], object]
    give_up: Callable[[str], object] = len


@dataclass
class _Variable:
    number: int
    names: list[str]
    rank: tuple[int, int]
    is_retry: bool = False


class Saver:
    """Saves a notebook's variables, and ends the process."""

    def __init__(self, notebook: Notebook, state: RescueState, end: Callable[[int], None]) -> None:
        self._notebook, self._state, self._end = notebook, state, end
        self._steps = deque(map(_Step, [self._prepare, self._announce, self._open]))
        self._step: _Step | None = None
        self._folder, self._obstacle = "", "the saving failed"
        self._values: dict[int, Any] = {}
        self._file: VariableFile | None = None
        self._saved = self._in_all = 0

    def resume(self) -> None:
        gc.disable()  # A halted thread may be in the middle of a collection.
        if self._step:
            self._give_up(_INTERRUPTED.get(Interruption(self._state.interruption), ""))
        while self._steps or not self._state.is_finished:
            self._state.steps += 1
            self._state.is_finished = not self._steps
            self._step = self._steps.popleft() if self._steps else _Step(self._conclude)
            try:
                self._step.run()
            except BaseException as error:
                self._give_up(_reason(error))
            self._step = None
        time.sleep(_SENDING_SECONDS)
        self._end(self._state.fatal_signal)

    def _give_up(self, reason: str) -> None:
        step, self._step = self._step, None
        with suppress(Exception):
            if step:
                step.give_up(reason)

    def _prepare(self) -> None:
        if not settings.rescue():
            return self._end(self._state.fatal_signal)
        watch.remove_hooks()
        # A thread that is halted after it has asked for the GIL would be waited for.
        sys.setswitchinterval(self._state.total_seconds)
        sys.setrecursionlimit(_RECURSION_LIMIT)
        # The threads that would show these are halted.
        warnings.simplefilter("ignore")
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        return None

    def _announce(self) -> None:
        what = "is out of memory" if self._state.fatal_signal == signal.SIGKILL else "has crashed"
        self._notebook.tell(
            f"memguard: the kernel {what}. Saving its variables; don't restart yet."
        )

    def _open(self) -> None:
        try:
            self._folder = store.create(self._notebook.archive())
        except (OptionError, OSError) as error:
            self._obstacle = str(error).rstrip(".")
            return
        self._state.folder = os.fsencode(self._folder)
        os.close(index.private(os.path.join(self._folder, index.STAMP), os.O_CREAT))
        self._left_free = to_leave_free(self._folder)
        self._memo = Memo(os.path.join(self._folder, "memo"))
        self._pickler = Pickler(self._notebook.namespace, self._memo)
        variables = self._list_variables()
        header = {"format": index.FORMAT, "time": time.time(), "python": index.PYTHON}
        self._append({**header, "path": _added_to_path()}, *map(self._describe, variables))
        variables.sort(key=lambda each: each.rank)
        first_unknown = next((each for each in variables if each.rank[0] >= _CONTAINER), None)
        self._steps.append(_Step(self._note_names_in_use))
        for variable in variables:
            self._steps.extend([_Step(_use_one_thread)] * (variable is first_unknown))
            self._queue(variable)

    def _list_variables(self) -> list[_Variable]:
        found: dict[int, _Variable] = {}
        for name in self._notebook.names():
            value = self._notebook.namespace[name]
            if id(value) not in found:
                found[id(value)] = _Variable(len(found) + 1, [], self._rank(value))
                self._values[len(found)] = value
            found[id(value)].names.append(name)
            self._in_all += 1
        return list(found.values())

    def _rank(self, value: Any) -> tuple[int, int]:
        kind = type(value)
        if issubclass(kind, _DEFINITIONS):
            return _DEFINITION, 0
        if kind in (list, tuple, dict, set):
            return _CONTAINER, len(value)
        if kind.__module__ == "builtins":
            return _CONSTANT, 0
        with suppress(Exception):
            if package_of(kind) != "__main__" and self._pickler.reducer.adapter_for(kind):
                size = math.prod(value.shape)
                # A smaller view may be of the same data as a larger one.
                is_view = kind.__name__ == "ndarray" and value.base is not None
                return (_VIEW, -size) if is_view else (_TABLE, size)
        return _OTHER, 0

    def _describe(self, variable: _Variable) -> dict[str, Any]:
        return {
            "variable": variable.number,
            "names": variable.names,
            "kind": type(self._values[variable.number]).__name__,
            "is_definition": variable.rank[0] == _DEFINITION,
        }

    def _note_names_in_use(self) -> None:
        self._append({"in_use": names_in_use(self._notebook.namespace, self._notebook.statement)})

    def _queue(self, variable: _Variable) -> None:
        save, fail = (functools.partial(each, variable) for each in (self._save, self._fail))
        self._steps.append(_Step(save, fail))

    def _save(self, variable: _Variable) -> None:
        number, pickler, value = variable.number, self._pickler, self._values[variable.number]
        if name := module_name(value):
            value = Call(builders.module, name, self._notebook.submodules(name))
        path = index.file_of(self._folder, number)
        self._file = file = VariableFile(path, self._state, self._left_free)
        pickler.dump(value, file.write)
        file.close()
        facts = {"size": file.size, "checksum": file.checksum, "has_code": pickler.has_code}
        self._append({"saved": number, "needs": sorted(pickler.needs), **facts})
        pickler.keep(number)
        self._file, self._saved = None, self._saved + len(variable.names)
        if variable.rank[0] in (_TABLE, _VIEW) and self._state.room < _AMPLE_ROOM:
            self._steps.appendleft(_Step(functools.partial(self._release, variable)))

    def _release(self, variable: _Variable) -> None:
        for name in variable.names:
            del self._notebook.namespace[name]
        del self._values[variable.number]
        self._memo.release()

    def _fail(self, variable: _Variable, reason: str) -> None:
        file, self._file = self._file, None
        if file:
            file.discard()
        self._append({"failed": variable.number, "reason": reason})
        # Tables that are saved meanwhile make room. A refusal makes some libraries crash.
        may_pass = reason in (NO_MEMORY, _INTERRUPTED[Interruption.CRASH])
        if may_pass and not variable.is_retry:
            variable.is_retry = True
            self._queue(variable)

    def _conclude(self) -> None:
        if not self._folder:
            return self._notebook.tell(f"memguard: no variable could be saved: {self._obstacle}.")
        record_files.remove(os.path.join(self._folder, "memo"))
        if not self._in_all:
            return store.delete(self._folder)
        count = f"{self._saved} of {self._in_all}" if self._saved < self._in_all else "all"
        return self._notebook.tell(
            f"memguard: saved {count} variables. Once the kernel has restarted, run"
            " `%load_ext memguard` and `%memguard restore`."
        )

    def _append(self, *lines: dict[str, Any]) -> None:
        index.append(self._folder, *lines)


def _use_one_thread() -> None:
    """OpenMP ends the process if it can't start a thread."""
    from memguard.host.forks import MemoryMap
    from memguard.sandbox import caps

    caps.tame_native_libraries(MemoryMap().libraries())


def _added_to_path() -> list[str]:
    """Where the user's own modules may be. The working folder is on the path as an empty text."""
    installed = (sys.prefix + os.sep, sys.base_prefix + os.sep)
    places = (os.path.abspath(each) for each in sys.path if type(each) is str)
    return [place for place in places if not place.startswith(installed)]


def _reason(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return NO_MEMORY
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        return "the disk had no room for it"
    text = " ".join(str(error).split())[:200].rstrip(".")
    is_plain = isinstance(error, Unsavable) or "pickle" in text
    return text if is_plain else f"saving it raised {type(error).__name__}: {text}".rstrip(": ")
