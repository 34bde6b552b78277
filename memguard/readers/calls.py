"""What the readers need to know about their arguments and their caller."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from memguard.readers.parts import NotLean

_NOT_THE_CALLER = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


class Rereadable:
    """A local file, or an open one that can seek."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._start: int | None = None
        self.size: int | None = None
        if (path := local_file(source)) is not None:
            self.name, self.size = os.path.basename(path), os.path.getsize(path)
            return
        try:
            if not source.seekable():
                raise NotLean("it can be read only once")
            self._start = source.tell()
        except (AttributeError, OSError, ValueError):
            raise NotLean("it is not a local file") from None
        self.name = os.path.basename(str(getattr(source, "name", "reading")))

    @contextmanager
    def rewound(self) -> Iterator[Any]:
        self.rewind()
        yield self._source

    def rewind(self) -> None:
        if self._start is not None:
            self._source.seek(self._start)


def local_file(source: Any) -> str | None:
    """The path, if ``source`` names a regular file here."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = os.path.expanduser(os.fspath(source))
    return path if isinstance(path, str) and os.path.isfile(path) else None


def position_in(handle: Any) -> int:
    """How far an open file has been read, in bytes on disk."""
    try:
        return os.lseek(handle.fileno(), 0, os.SEEK_CUR)
    except (AttributeError, OSError, ValueError):
        return 0


def split_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A call's first argument, and the others that it gives, by name."""
    signature = inspect.signature(function)
    try:
        given = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise NotLean(str(error)) from None
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            given.update(given.pop(parameter.name, {}))
    return given.pop(next(iter(signature.parameters))), given


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        with naming_undecodable(name):
            yield
    except ValueError as error:
        if not isinstance(error, MemoryError) and name not in str(error):
            error.args = (f"{name}: {str(error).strip()}",)
        raise


@contextmanager
def naming_undecodable(name: str) -> Iterator[None]:
    """Say which file isn't in the encoding that it is read in, and which option that takes."""
    try:
        yield
    except UnicodeDecodeError as error:
        if "encoding=" not in error.reason:
            error.reason += (
                f". {name} is not all {error.encoding}: pass encoding= with the encoding that it"
                " was saved in"
            )
        raise


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside memguard."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def quiet(again: bool = True) -> Iterator[None]:
    """Keep a second reading of the same lines from repeating pandas' warnings."""
    if not again:
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
