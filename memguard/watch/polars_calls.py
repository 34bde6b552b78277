"""Interrupting polars, which aborts the process when an allocation fails.

Its native calls run with the limit lifted. They give way only to the SIGINT handler that polars
installs as it loads, which ipykernel overwrites after every cell. So the guard finds that handler
again, and calls it.
"""

from __future__ import annotations

import ctypes
import functools
import signal
import subprocess
import sys
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from memguard.host import native, proc
from memguard.watch.clamp import Clamp
from memguard.watch.patches import Patches

_RUNTIMES = (
    *(f"_polars_runtime_{kind}._polars_runtime" for kind in ("32", "64", "compat")),
    *("polars._plr", "polars.polars"),
)
_CLASSES = ("PySeries", "PyDataFrame", "PyLazyFrame")
# These are called all the time and allocate next to nothing.
_ACCESSORS = ("_", "get_", "len", "height", "width", "shape", "name", "dtype", "columns")
_FUNCTIONS = ("collect_all", "concat_df", "concat_series", "eager_")

# Run in a fresh interpreter, this prints where the handler lies in the library, and how it begins.
_LOCATE = """
import ctypes, importlib.util, sys
path, name = sys.argv[1:3]
def handler():
    action = (ctypes.c_void_p * 64)()
    ctypes.CDLL(None).sigaction(2, None, action)
    return action[0]
before = handler()
spec = importlib.util.spec_from_file_location(name, path)
spec.loader.exec_module(importlib.util.module_from_spec(spec))
if handler() == before:
    sys.path[:] = sys.argv[3:]
    import polars
assert handler() != before
entry = ctypes.cast(ctypes.CDLL(path)["PyInit_" + name], ctypes.c_void_p).value
print(handler() - entry, ctypes.string_at(handler(), 64).hex())
"""


class PolarsCalls:
    def __init__(self, clamp: Clamp) -> None:
        self._clamp = clamp
        self._running: list[None] = []
        self._path = ""
        self._handler: Callable[..., None] | None = None
        self._restore_sigint: Callable[[], None] | None = None
        self._owed = 0
        # Whether a KeyboardInterrupt may be this object's doing.
        self.interrupted = False

    @property
    def running(self) -> bool:
        return bool(self._running)

    def exempt(self, patches: Patches) -> None:
        runtime = next((sys.modules[name] for name in _RUNTIMES if name in sys.modules), None)
        if runtime is None or not hasattr(runtime, _CLASSES[0]):
            return
        self._path = runtime.__file__ or ""
        for owner in (getattr(runtime, name, object) for name in _CLASSES):
            for name, value in list(vars(owner).items()):
                is_call = isinstance(value, types.MethodDescriptorType | staticmethod)
                if is_call and not name.startswith(_ACCESSORS):
                    patches.wrap(owner, name, self._wrap)
        for name in [name for name in vars(runtime) if name.startswith(_FUNCTIONS)]:
            patches.wrap(runtime, name, self._wrap)

    def interrupt(self) -> None:
        if self._running and self._handler and self._restore_sigint:
            self.interrupted, self._owed = True, 1
            details = ctypes.create_string_buffer(1024)
            self._handler(signal.SIGINT, details, details)

    def close(self) -> None:
        if self._restore_sigint and threading.current_thread() is threading.main_thread():
            self._restore_sigint()
            self._restore_sigint = None
        self._owed = 0

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._clamp.exempt(function, before=self._enter, after=self._running.pop)

    def _enter(self) -> None:
        if self._restore_sigint is None:
            self._prepare()
        self._running.append(None)

    def _prepare(self) -> None:
        """Polars passes the signal on to Python, where it must not look like the user's."""
        previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(previous):
            return
        self._handler = _find_handler(self._path)

        def on_sigint(number: int, frame: types.FrameType | None) -> None:
            owed, self._owed = self._owed, 0
            if not owed:
                previous(number, frame)

        def restore() -> None:
            if signal.getsignal(signal.SIGINT) is on_sigint:
                _set_python_handler(previous)

        _set_python_handler(on_sigint)
        self._restore_sigint = restore


def _set_python_handler(handler: Any) -> None:
    """As ``signal.signal``, but a native handler that is in place stays in place."""
    sigaction = native.function("sigaction", ctypes.c_int, ctypes.c_int, *[ctypes.c_char_p] * 2)
    action = ctypes.create_string_buffer(512)
    sigaction(signal.SIGINT, None, action)
    signal.signal(signal.SIGINT, handler)
    sigaction(signal.SIGINT, action, None)


@functools.cache
def _find_handler(path: str) -> Callable[..., None] | None:
    name = path.rpartition("/")[2].partition(".")[0]
    with suppress(OSError, ValueError, AttributeError, subprocess.SubprocessError):
        command = [sys.executable, "-I", "-S", "-c", _LOCATE, path, name, *sys.path]
        offset, code = subprocess.run(command, capture_output=True, timeout=30).stdout.split()
        entry = ctypes.cast(ctypes.CDLL(path)[f"PyInit_{name}"], ctypes.c_void_p).value or 0
        # The file may have been upgraded since this process loaded it.
        if proc.own_bytes(entry + int(offset), 64).hex() == code.decode():
            kind = ctypes.PYFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)
            return kind(entry + int(offset))
    return None
