"""What a function changes beside giving a result, which decides whether it can be run elsewhere."""

from __future__ import annotations

import collections
import functools
import pickle
import random
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from memguard.rehearsal.loops.holders import name_of, reached_from
from memguard.values.tables import is_table

_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_RANDOM = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_PARTS = 1000
_MOST_UNPACKED, _DEEPEST = 32, 3
_LARGEST_TABLE_CELLS = 100_000


class ClosureSnapshot:
    """The variables that a function can reach, and the shared random state, as they are now."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._marks, self._random = self._summary(), _random_state()

    def _summary(self) -> dict[str, object]:
        reached = reached_from({name_of(self._function): self._function})
        return {name: _mark(value) for name, value in reached.items()}

    def changed(self) -> list[str]:
        return [
            name for name, mark in self._summary().items() if mark != self._marks.get(name, mark)
        ]

    def drew_random(self) -> bool:
        return _random_state() != self._random


def checksums(arguments: Iterable[Any]) -> list[object]:
    """Checksums that tell whether a task changes what it is given."""
    parts = (part for value in arguments for part in _unpacked(value, _DEEPEST))
    return [_checksum(part) for part in parts if not isinstance(part, _CODE)]


def _unpacked(value: Any, depth: int) -> Iterator[Any]:
    inner: Iterable[Any]
    if isinstance(value, functools.partial):
        inner = (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.MethodType):
        inner = (value.__self__,)
    elif isinstance(value, tuple | list | dict) and depth and len(value) <= _MOST_UNPACKED:
        inner = (*value, *value.values()) if isinstance(value, dict) else value
    else:
        yield value
        return
    for part in inner:
        yield from _unpacked(part, max(depth - 1, 0))


def _checksum(value: Any) -> object:
    try:
        # pandas may join or cache its blocks on a mere read.
        labelled = is_table(value) and hasattr(value, "iloc")
        return zlib.crc32(pickle.dumps((value.axes, value.to_numpy()) if labelled else value))
    except Exception:
        return _identities(getattr(value, "__dict__", {}))


def _mark(value: Any) -> object:
    """A summary that changes when the value does.

    It is cheap however large the value is, so a change deep inside can be missed.
    """
    if isinstance(value, _CODE):
        return None
    if isinstance(value, int | float | str | bytes | types.NoneType):
        return hash(value)
    if isinstance(value, _RANDOM):
        return _checksum(value)
    if is_table(value):
        small = np.prod(value.shape) <= _LARGEST_TABLE_CELLS
        return _checksum(value) if small else value.shape
    if isinstance(value, dict | list | set | collections.deque):
        return _identities(value)
    return _identities(getattr(value, "__dict__", {}))


def _identities(held: Any) -> object:
    parts = held.values() if isinstance(held, dict | types.MappingProxyType) else held
    return len(held), hash(tuple(map(id, parts))) if len(held) <= _MOST_PARTS else 0


def _random_state() -> object:
    return _checksum((random.getstate(), np.random.get_state()))
