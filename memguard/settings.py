"""Defaults for the options: ``%config MemGuard.<name>`` first, then ``MEMGUARD_<NAME>``."""

from __future__ import annotations

import math
import os

from memguard.errors import OptionError
from memguard.sizes import parse_size

DEFAULT_REHEARSE_SECONDS = 2.0

# What `%config MemGuard.<name>` has set; the notebook layer writes here.
configured: dict[str, object] = {}


def limit() -> str | int | None:
    """The default limit as a SIZE, if one is set."""
    value, origin = _lookup("limit")
    if value is None:
        return None
    try:
        parse_size(value)
    except OptionError as error:
        raise OptionError(f"{origin}: {error}") from None
    return value if isinstance(value, int) else str(value)


class DefaultSeconds(float):
    """A time that comes from a standing setting, and was not given for this cell."""


def rehearse() -> float | None:
    """The default rehearsal time in seconds, if one is set."""
    value, origin = _lookup("rehearse")
    return None if value is None else DefaultSeconds(parse_seconds(value, origin))


def arrow_system_pool() -> bool:
    """Whether loading the extension may choose Arrow's system allocator."""
    return _switch("arrow_system_pool", default=True)


def progress() -> bool:
    """Whether long loads show a progress bar."""
    return _switch("progress", default=True)


def record() -> bool:
    """Whether a running cell is recorded for ``%memguard why``."""
    return _switch("record", default=True)


def rescue() -> bool:
    """Whether the variables of a kernel that is lost are saved."""
    return _switch("rescue", default=True)


def record_folder() -> str | None:
    """The folder in which to keep the folder of records, if one is set."""
    return _folder("record_folder")


def spill_folder() -> str | None:
    """The folder for spilled arrays and rescued variables, if one is set."""
    return _folder("spill_folder")


def _folder(name: str) -> str | None:
    value, origin = _lookup(name)
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if path is None or (isinstance(path, str) and "\0" not in path and 0 < len(path) < 1000):
        return path
    raise OptionError(f"{origin} takes the path of a folder, not {repr(value)[:60]}.")


def parse_seconds(value: object, origin: str) -> float:
    """Read a time, or raise an ``OptionError`` that names ``origin``."""
    try:
        seconds = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        seconds = math.nan
    if isinstance(value, bool) or not 0 <= seconds < math.inf:
        raise OptionError(f"{origin} takes a number of seconds, such as 2 or 0.5, not {value!r}.")
    return seconds


def _switch(name: str, *, default: bool) -> bool:
    value, origin = _lookup(name)
    if value is None:
        return default
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise OptionError(f"{origin} takes true or false, not {value!r}.")
    return word in ("1", "true", "yes", "on")


def _lookup(name: str) -> tuple[object | None, str]:
    if configured.get(name) is not None:
        return configured[name], f"MemGuard.{name}"
    variable = f"MEMGUARD_{name.upper()}"
    return os.environ.get(variable) or None, variable
