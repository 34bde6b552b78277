"""Telling whether an exception raised now would have to pass through unlisted native code.

Such code may ignore the error of a callback, go on with a result that isn't there, and crash.
"""

from __future__ import annotations

import functools
import importlib.machinery
import itertools
import os
import re
import sys
from collections.abc import Collection
from types import FrameType

from memguard.host import native_stack
from memguard.watch import allowlist, classes, frames

_PACKAGE = re.compile(r"(?:site|dist)-packages/_?([A-Za-z0-9]+)")
_FOREIGN_FUNCTIONS = ("_ctypes", "_cffi_backend", "libffi", "libc.")
# A library that calls these is ready for Ctrl-C.
_SIGNAL_CHECKS = ("PyErr_CheckSignals", "_PyErr_CheckSignalsTstate")
# What ctypes and cffi call can't be told of an error at all.
FFI = "ffi"


def on_this_thread(older: Collection[int], *, beyond: str | None = None) -> set[str] | None:
    """The unlisted native code on this thread's stack, or None where that can't be seen.

    ``older`` are the calls that were there before the run. With ``beyond``, a package, the search
    begins at that package's innermost call.
    """
    addresses = native_stack.addresses()
    if addresses is None:
        return None
    every = zip(addresses, map(native_stack.place, addresses), strict=True)
    places = [place for address, place in every if address not in older or not _owner(place.path)]
    while places and _owner(places[-1].path):  # What started the thread.
        places.pop()
    if beyond:
        places = list(itertools.dropwhile(lambda place: _owner(place.path) != beyond, places))
    found: set[str] = set()
    asked_for_signals = False
    for is_native, run in itertools.groupby(places, lambda place: bool(_owner(place.path))):
        if not is_native:
            asked_for_signals = list(run)[-1].function in _SIGNAL_CHECKS
        elif not asked_for_signals:
            found.update(_owner(place.path) for place in run)
    return found - allowlist.PASSES_ON_ERRORS


def suspected(stack: list[FrameType]) -> set[str]:
    """As ``on_this_thread``, by a thread's Python frames: their packages that have native code."""
    packages = {frames.module(frame).partition(".")[0] for frame in stack}
    return (packages & _native_packages(len(sys.modules))) - allowlist.PASSES_ON_ERRORS


@functools.lru_cache(maxsize=256)
def _owner(path: str) -> str:
    """The package that a library belongs to, or nothing for Python's own."""
    if os.path.basename(path).startswith(_FOREIGN_FUNCTIONS):
        return FFI
    if package := _PACKAGE.search(path):
        return package[1]
    is_pythons = path == native_stack.interpreter() or "lib-dynload" in path
    return "" if is_pythons else path or "generated code"


@functools.lru_cache(maxsize=1)
def _native_packages(module_count: int) -> set[str]:
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    return {
        name.partition(".")[0]
        for name, module in sys.modules.copy().items()
        if str(classes.members(module).get("__file__")).endswith(suffixes)
    } - {*sys.stdlib_module_names, "debugpy", "tornado", "zmq"}
