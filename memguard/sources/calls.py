"""The arguments of a reader's call, and the local file that they point to."""

from __future__ import annotations

import inspect
import io
import os
import random
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from memguard.sources.load import Unsized


def bind(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the call gives, by name, with ``**kwargs`` spread among them."""
    signature = inspect.signature(function)
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            named.update(value)
        else:
            named[name] = value
    return named


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def local_path(source: Any) -> str:
    """The path of a local file or folder, given as a path or as a plain open file."""
    if not is_path(source):
        # tempfile's wrapper keeps the real file in `file`.
        plain = source.file if type(source).__module__ == "tempfile" else source
        for layer in ("buffer", "raw"):
            plain = getattr(plain, layer, plain) if isinstance(plain, io.IOBase) else plain
        if not isinstance(plain, io.FileIO) or not is_path(source.name):
            raise Unsized(f"a {type(source).__name__} can't be looked at without consuming it")
        if source.closed:
            raise ValueError("I/O operation on closed file.")
        source = source.name
    # The text of a remote path object shows its scheme, and fspath on one might download it.
    for spell in (str, os.fsdecode):
        path = spell(source)
        if "://" in path and not path.startswith("file://"):
            raise Unsized("it is a download, and a forecast never makes one")
    path = unquote(urlsplit(path).path) if path.startswith("file://") else os.path.expanduser(path)
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise Unsized("a pipe or a device can be read only once")
    return path


def position(source: Any) -> int:
    """Where reading would start: 0 for a path, and the current position of an open file."""
    try:
        return 0 if is_path(source) else int(source.tell())
    except OSError:
        # A text file won't tell once next() has been called on it.
        return 0


def require_local(filesystem: object) -> None:
    if filesystem is not None and type(filesystem).__name__ != "LocalFileSystem":
        raise Unsized("it is on a remote file system, and a forecast never downloads")


@contextmanager
def quietly() -> Iterator[None]:
    """Show no warnings, and undo what callbacks like ``skiprows`` draw from global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
