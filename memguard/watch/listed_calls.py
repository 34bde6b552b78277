"""Library calls that run under the address-space limit even in a statement that isn't listed."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from memguard.watch import classes
from memguard.watch.board import Refusable

# Generous bounds, which only keep small calls from paying for the limit.
_BYTES_A_ROW, _BYTES_A_FILE_BYTE, _BYTES_A_CHARACTER = 10_000, 1000, 50


class ListedCall(NamedTuple):
    refusable: Refusable
    # From the call's arguments, the most memory that it could take, or 0 if it runs other code.
    most_bytes: Callable[..., float]


def _parsed(decoder: Any, text: Any, *_: Any, **__: Any) -> float:
    has_hooks = decoder.object_hook or decoder.object_pairs_hook
    return 0 if has_hooks else len(text) * _BYTES_A_CHARACTER


def _computed(*arguments: Any, **_: Any) -> float:
    arrays = (each for each in arguments if type(each).__module__.startswith(("numpy", "pyarrow")))
    return max((len(a) for a in arrays if hasattr(a, "__len__")), default=0) * _BYTES_A_ROW


def _file(source: Any, *_: Any, **__: Any) -> float:
    if not isinstance(source, str | os.PathLike):
        source = source.name  # pandas opens the file itself.
    return math.inf if os.path.isdir(source) else os.path.getsize(source) * _BYTES_A_FILE_BYTE


def _csv(source: Any, options: dict[str, Any]) -> float:
    is_plain = options.get("engine") != "pyarrow" and not options.get("converters")
    return _file(source) if is_plain else 0


_JSON = ListedCall(Refusable.AT_ANY_LIMIT, _parsed)
_COMPUTE = ListedCall(Refusable.AT_REAL_LIMIT, _computed)
_FILE = ListedCall(Refusable.AT_REAL_LIMIT, _file)
_METHOD_ON_FILE = ListedCall(Refusable.AT_REAL_LIMIT, lambda _, source, *__, **___: _file(source))

# Each is a module, a class in it or nothing, and a function.
_CALLS = {
    ("json.decoder", "JSONDecoder", "raw_decode"): _JSON,
    ("pandas.io.parsers.readers", "", "_read"): ListedCall(Refusable.AT_REAL_LIMIT, _csv),
    ("pandas.io.parquet", "PyArrowImpl", "read"): _METHOD_ON_FILE,
    ("pyarrow.parquet", "", "read_table"): _FILE,
    # How pandas joins, sorts, filters and transforms the text that it keeps in Arrow.
    **{
        ("pyarrow.compute", "", name): _COMPUTE
        for name in (
            *("take", "filter", "cast", "if_else", "binary_join_element_wise", "binary_repeat"),
            *("replace_substring", "replace_substring_regex", "utf8_lower", "utf8_upper"),
        )
    },
}


def loaded() -> Iterator[tuple[Any, str, ListedCall]]:
    """The owner and name of each listed call whose library is loaded."""
    for (module, kind, name), call in _CALLS.items():
        if owner := sys.modules.get(module):
            owner = classes.members(owner).get(kind) if kind else owner
            if name in classes.members(owner):
                yield owner, name, call
