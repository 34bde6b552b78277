"""Loading rescued variables. Only this module unpickles, and only for ``%memguard restore``."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import zlib
from typing import Any

from memguard.rescue import builders, index

_PIECE = 2**22


class Unloadable(Exception):
    """Raised for a variable that can't be restored. The message says why, for the user."""


class Loader:
    """Loads the variables of one rescue, each after those that it needs."""

    def __init__(self, rescue: index.Index, namespace: dict[str, Any]) -> None:
        self._rescue = rescue
        seen: dict[Any, Any] = {}
        self._named = {
            **builders.BUILDERS,
            **{
                name: functools.partial(builders.BUILDERS[name], seen)
                for name in ("atoms", "shared")
            },
            builders.NAMESPACE: namespace,
        }
        self._needed = {number for each in rescue.saved() for number in each.needs}
        self._memo: Any = None

    def load(self, variable: index.Variable) -> Any:
        """The whole value. Raises ``Unloadable``, or whatever its own unpickling does."""
        if variable.has_code and (then := self._rescue.python) != index.PYTHON:
            raise Unloadable(f"it has code for Python {then}, and this is {index.PYTHON}")
        try:
            raw = _Pieces(index.file_of(self._rescue.folder, variable.number))
        except OSError as error:
            raise Unloadable(f"its file can't be opened: {error.strerror}") from None
        with io.BufferedReader(raw) as file:
            checksum = 0
            while piece := file.read(_PIECE // 16):
                checksum = zlib.crc32(piece, checksum)
            if (file.tell(), checksum) != (variable.size, variable.checksum):
                raise Unloadable("its file is damaged")
            file.seek(0)
            shares = bool(variable.needs) or variable.number in self._needed
            unpickler: Any = (_SharingUnpickler if shares else _Unpickler)(file, self._named)
            if shares and self._memo is not None:
                # Each unpickler gets a copy. The one in C makes its own.
                unpickler.memo = dict(self._memo) if type(self._memo) is dict else self._memo
            value = unpickler.load()
        if variable.number in self._needed:
            self._memo = unpickler.memo
        return value


class _Pieces(io.FileIO):
    """Reads a few megabytes at a time, so that the guard can stop a load between them."""

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[:_PIECE]) or 0


class _Builders:
    """Gives an unpickler the objects that persistent ids name."""

    def __init__(self, file: Any, named: dict[str, Any]) -> None:
        super().__init__(file)  # type: ignore[call-arg]
        self._named = named

    def persistent_load(self, name: str) -> Any:
        return self._named[name]


class _Unpickler(_Builders, pickle.Unpickler):
    """Python's unpickler in C."""


class _PlainUnpickler(_Builders, pickle._Unpickler):
    """Python's slower unpickler, whose memo is a dict."""


# Since Python 3.15, the one in C hands on only part of a memo that has gaps.
_SharingUnpickler = _PlainUnpickler if sys.version_info >= (3, 15) else _Unpickler
