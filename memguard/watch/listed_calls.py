"""Library calls that run under the address-space limit even in a statement that isn't listed.

pandas is limited only here. Any of its statements may build a hash table, which crashes if refused.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from memguard.values import pandas_compat
from memguard.watch import classes, frames
from memguard.watch.shared_state import Refusable

# Generous bounds, which only keep small calls from paying for the limit.
_BYTES_A_ROW, _BYTES_A_CHARACTER, _BYTES_A_NUMBER = 100_000, 50, 32
# Once its quick calls have cost this many microseconds in a tick, a function is left alone for a
# while. The others are what it takes to check a call, and to set the limit or the hook for it.
_MOST_COST, _COST_OF_A_CHECK, _COST_OF_A_LIMIT = 200, 15, 100
_QUICK_SECONDS = 0.01
# Swapping a method slows its callers for a while, so one in a hot loop stays unwrapped this long.
_BACKOFF_SECONDS = 0.25


class ListedCall(NamedTuple):
    """At which limit a library's function may be refused memory, and how to bound its need."""

    refusable: Refusable
    # From the call's arguments, the most memory that it could take, or 0 if it runs other code.
    most_bytes: Callable[..., float]


def _decoded(decoder: Any, text: str, *_: Any, **__: Any) -> float:
    has_hooks = decoder.object_hook or decoder.object_pairs_hook
    return 0 if has_hooks else len(text) * _BYTES_A_CHARACTER


def _encoded(encoder: Any, value: Any) -> float:
    is_plain = type(encoder).__module__ == "json.encoder" and "default" not in vars(encoder)
    return len(value) * _BYTES_A_ROW if is_plain and type(value) in (list, dict) else 0


def _by_rows(*arguments: Any, **_: Any) -> float:
    packages = ("numpy", "pandas", "pyarrow")
    arrays = (each for each in arguments if type(each).__module__.startswith(packages))
    return max((len(a) for a in arrays if hasattr(a, "__len__")), default=0) * _BYTES_A_ROW


def _converted(values: Any, dtype: Any, *_: Any, **__: Any) -> float:
    is_numpys = type(dtype).__module__.startswith("numpy")  # Categories take a hash table.
    return _by_rows(values) if is_numpys else 0


def _joined_frames(parts: Any, axes: Any, *_: Any, **__: Any) -> float:
    return math.prod(map(len, axes)) * _BYTES_A_NUMBER


def _joined_columns(parts: Any, *_: Any, **__: Any) -> float:
    return sum(map(len, parts)) * _BYTES_A_NUMBER


def _file(source: Any, *_: Any, **__: Any) -> float:
    if not isinstance(source, str | os.PathLike):
        source = source.name  # pandas opens the file itself.
    # A few compressed kilobytes can fill any room.
    return math.inf if os.path.exists(source) else 0


def _file_of_method(reader: Any, source: Any, *_: Any, **__: Any) -> float:
    return _file(source)


def _csv(source: Any, options: dict[str, Any]) -> float:
    is_plain = options.get("engine") != "pyarrow" and not options.get("converters")
    return _file(source) if is_plain else 0


_ANY, _REAL = Refusable.AT_ANY_LIMIT, Refusable.AT_REAL_LIMIT
_ROWS = ListedCall(_REAL, _by_rows)
# How pandas joins, sorts, filters and transforms the text that it keeps in Arrow.
_ARROW_FUNCTIONS = """take filter cast if_else coalesce list_flatten binary_join
    binary_join_element_wise binary_repeat replace_substring replace_substring_regex split_pattern
    split_pattern_regex utf8_capitalize utf8_center utf8_lower utf8_lpad utf8_ltrim_whitespace
    utf8_normalize utf8_rpad utf8_rtrim_whitespace utf8_slice_codeunits utf8_split_whitespace
    utf8_title utf8_trim utf8_trim_whitespace utf8_upper"""

# By a module, a class in it or nothing, and a name.
_CALLS = {
    ("json.decoder", "JSONDecoder", "raw_decode"): ListedCall(_ANY, _decoded),
    ("json.encoder", "JSONEncoder", "encode"): ListedCall(_ANY, _encoded),
    **dict.fromkeys(pandas_compat.ROW_CONVERTERS, _ROWS),
    pandas_compat.DTYPE_CONVERTER: ListedCall(_REAL, _converted),
    # These end a loop over many small pieces, which has used up the calls of NumPy's hook. They
    # get no limit, and only put the hook back.
    **dict.fromkeys(pandas_compat.COLUMN_JOINERS, ListedCall(Refusable.NO, _joined_columns)),
    pandas_compat.FRAME_JOINER: ListedCall(Refusable.NO, _joined_frames),
    pandas_compat.PARQUET_READER: ListedCall(_REAL, _file_of_method),
    pandas_compat.CSV_READER: ListedCall(_REAL, _csv),
    **{("pyarrow.compute", "", name): _ROWS for name in _ARROW_FUNCTIONS.split()},
    ("pyarrow.parquet", "", "read_table"): ListedCall(_REAL, _file),
}

# Given how a call may be refused and its most bytes: what to run it in, or None for nothing.
Limiter = Callable[[Refusable, float], AbstractContextManager[None] | None]


class Wrappers:
    """Wraps the listed calls of the libraries that are loaded."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        self._made: dict[tuple[Any, str], _ListedCallWrapper] = {}
        self._module_count = 0

    def install(self, *, afresh: bool) -> None:
        """Wrap the functions that aren't wrapped yet. Call it for each tick.

        ``afresh``, for each statement, also wraps those that are backing off.
        """
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for owner, name, listed in _loaded():
                if (owner, name) not in self._made:
                    self._made[owner, name] = _ListedCallWrapper(owner, name, listed, self._limiter)
        for wrapper in self._made.values():
            if wrapper.is_due and (afresh or time.monotonic() > wrapper.backoff_until):
                wrapper.install()

    def remove(self) -> None:
        for wrapper in self._made.values():
            wrapper.remove()


class _ListedCallWrapper:
    """Runs one function's large calls under the limit, and backs off if it is called too often."""

    def __init__(self, owner: Any, name: str, listed: ListedCall, limiter: Limiter) -> None:
        self._owner, self._name, self._listed, self._limiter = owner, name, listed, limiter
        self._members, self._cost = classes.members(owner), 0
        # Whether it has been called or removed since it was last installed.
        self.is_due, self.backoff_until = True, 0.0
        self._function = function = self._members[name]

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                limit = self._limit_for(args, kwargs)
                if limit is None:
                    return function(*args, **kwargs)
                began = time.monotonic()
                with limit:
                    result = function(*args, **kwargs)
                self._charge(_COST_OF_A_LIMIT * (time.monotonic() < began + _QUICK_SECONDS))
                return result
            except BaseException as error:
                frames.hide_from(error)
                raise

        # pandas blames a warning on the first frame that isn't in its own folder.
        if hasattr(function, "__code__") and function.__module__.startswith("pandas."):
            call.__code__ = call.__code__.replace(co_filename=function.__code__.co_filename)
        self._call = functools.wraps(function)(call)

    def install(self) -> None:
        self._cost, self.is_due = 0, False
        if self._members.get(self._name) is self._function:
            setattr(self._owner, self._name, self._call)

    def remove(self) -> None:
        if self._members.get(self._name) is self._call:
            setattr(self._owner, self._name, self._function)
        self.is_due = True

    def _limit_for(self, args: Any, kwargs: Any) -> AbstractContextManager[None] | None:
        try:
            size = self._listed.most_bytes(*args, **kwargs)
        except Exception:  # The call itself will say what is wrong with its arguments.
            size = 0
        self._charge(_COST_OF_A_CHECK)
        return self._limiter(self._listed.refusable, size) if size else None

    def _charge(self, cost: int) -> None:
        self._cost, self.is_due = self._cost + cost, True
        if self._cost > _MOST_COST:
            self.backoff_until = time.monotonic() + _BACKOFF_SECONDS
            self.remove()


def _loaded() -> Iterator[tuple[Any, str, ListedCall]]:
    for (module, kind, name), listed in _CALLS.items():
        owner = sys.modules.get(module)
        owner = classes.members(owner).get(kind) if kind else owner
        if name in classes.members(owner):
            yield owner, name, listed
